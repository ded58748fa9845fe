// Computes one column of one 4×4 tile again, as a direct convolution, and stores it over what Winograd gave.
//
// The transforms mix all the inputs of a tile, so a NaN or an infinity among them spoils outputs that do not read it,
// and an infinity turns into NaN. Only such tiles come here. Include this after pieces.glsl and epilogue.glsl, with
// DIRECT_FIELDS among the push constants. `taps` are the weights as they were given.
INPUT(taps)

// Every input and weight of a tile reaches one of its corners.
#define IS_SPOILT(tile) is_not_finite(tile[0][0] + tile[0][3] + tile[3][0] + tile[3][3])

// `at` is the index in y of the tile's first element, `size` is the height and width of y, and `pitch` the distance
// between its pixels.
void convolve_directly(uint image, uvec2 corner, uint column, uint at, uvec2 size, uint pitch, uint channels) {
#define within_tile(k) (uvec2(k / 4, k % 4) * DILATION)
    // Outputs past the edge start as NaN, so that they do not hold up the early exit.
    float sums[16];
    UNROLLED(k, 16) sums[k] = all(lessThan(corner + within_tile(k), size)) ? 0.0 : NAN;
    uint tap = 0, channel = 0;
    [[dont_unroll]] while (tap < 9) {
        uvec2 first = corner + uvec2(tap / 3, tap % 3) * DILATION - uvec2(p.pad_y, p.pad_x);
        uint pixel = image * p.x_image + first.x * p.x_row + first.y * p.x_column;
        float weight = taps_load(p.w_origin + column * p.w_column + channel * p.w_channel + tap / 3 * p.w_tap_y + tap % 3 * p.w_tap_x);
        // A convolution multiplies its padding by the weight, but a transposed one has no such term.
        float padding = TRANSPOSED == 0 && is_not_finite(weight) ? NAN : 0.0;
#define READ_AGAIN(t, unit, start) UNROLLED(k, 16) { \
            bool is_inside = all(lessThan(first + within_tile(k), uvec2(p.x_height, p.x_width))); \
            float value = t##_load(mix(0u, (pixel + within_tile(k).x * p.x_row + within_tile(k).y * p.x_column) * unit + channel - start, is_inside)); \
            sums[k] += mix(padding, weight * value, is_inside); \
        }
        IN_PIECE(channel, READ_AGAIN)
        // Deep in a network whole regions are NaN, and no later term can change that.
        bool is_settled = true;
        UNROLLED(k, 16) is_settled = all(bvec2(is_settled, isnan(sums[k])));
        if (is_settled) break;
        if (++channel == channels) channel = 0, tap++;
    }
    // Shifting the sums keeps them in registers, with just one copy of the epilogue.
    [[dont_unroll]] for (uint k = 0; k < 16; k++) {
        if (all(lessThan(corner + within_tile(k), size)))
            finish_with(operands_at(at + (within_tile(k).x * size.y + within_tile(k).y) * pitch, column), real4(sums[0]));
        UNROLLED(next, 15) sums[next] = sums[next + 1];
    }
}
