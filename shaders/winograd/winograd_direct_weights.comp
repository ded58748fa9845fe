#version 460
// Computes again, as a direct sum, the 3×3 weight gradients that Winograd left with a NaN or an infinity.
// An invocation takes one input channel and one output channel over one chunk of pixels. If `given` is finite there,
// which it nearly always is, the invocation ends at once.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor channels, columns, width, height;
    uint pixels, x_height, x_width, x_image, x_row, x_column, pad_y, pad_x, dy_image, dy_row, dy_column;
    uint w_column, w_channel, w_tap_y, w_tap_x;
} p;
INPUT(x)
INPUT(dy)
INPUT(given)
OUTPUT(sums)  // one gradient for each chunk, laid out as `given` is

#define TAP(k) (at + k / 3 * p.w_tap_y + k % 3 * p.w_tap_x)

void main() {
    uint chunk = thread_index(), channel = peel(chunk, p.channels), column = peel(chunk, p.columns);
    if (chunk * CHUNK >= p.pixels) return;
    uint at = column * p.w_column + channel * p.w_channel;
    float sums[9], probe = 0;
    UNROLLED(k, 9) probe += given_load(TAP(k)), sums[k] = 0;
    if (!is_not_finite(probe)) return;

    [[dont_unroll]] for (uint pixel = chunk * CHUNK; pixel < min((chunk + 1) * CHUNK, p.pixels); pixel++) {
        uint image = pixel, x = peel(image, p.width), y = peel(image, p.height);
        float grad = dy_load(image * p.dy_image + y * p.dy_row + x * p.dy_column + column);
        bool is_settled = true;
        UNROLLED(k, 9) {
            uvec2 place = uvec2(y + k / 3 - p.pad_y, x + k % 3 - p.pad_x);
            bool is_inside = all(lessThan(place, uvec2(p.x_height, p.x_width)));
            float value = x_load(mix(0u, image * p.x_image + place.x * p.x_row + place.y * p.x_column + channel, is_inside));
            sums[k] += mix(is_not_finite(grad) ? NAN : 0.0, grad * value, is_inside);
            is_settled = all(bvec2(is_settled, isnan(sums[k])));
        }
        if (is_settled) break;
    }
    at += chunk * 9 * p.channels.value * p.columns.value;
    UNROLLED(k, 9) sums_store(TAP(k), sums[k]);
}
