#version 460
// Adds up the p.parts of a weight gradient's 36 products, and transforms them into the 3×3 taps of one pair of an input
// channel and an output channel.
//
// Taps that Winograd leaves with a NaN or an infinity are computed again as direct sums. For that each pair has a TEAM
// of invocations, which share out the pixels. With finite operands only the first of them has any work.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor columns, width, height;
    uint pairs, parts, pixels, x_height, x_width, x_image, x_row, x_column, pad_y, pad_x, dy_image, dy_row, dy_column;
    uint w_column, w_channel, w_tap_y, w_tap_x;
} p;
INPUT(products)
INPUT(x)
INPUT(dy)
OUTPUT(dw)

const uint PAIRS = THREADS / TEAM;
#if TEAM > 1
shared bool spoilt[PAIRS];
shared float shares[9][THREADS];
#endif
float taps[9];

void transform(uint pair) {
    Line tile[6];
    UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] = products_load((i * 6 + j) * p.pairs + pair);
    for (uint part = 1; part < p.parts; part++)
        UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] += products_load((part * 36 + i * 6 + j) * p.pairs + pair);
    TRANSFORM(tile, to_weights)
    UNROLLED(k, 9) taps[k] = tile[k / 3][k % 3];
}

void sum_directly(uint channel, uint column, uint member) {
    UNROLLED(k, 9) taps[k] = 0;
    [[dont_unroll]] for (uint pixel = member; pixel < p.pixels; pixel += TEAM) {
        uint image = pixel, x = peel(image, p.width), y = peel(image, p.height);
        float grad = dy_load(image * p.dy_image + y * p.dy_row + x * p.dy_column + column);
        bool is_settled = true;
        UNROLLED(k, 9) {
            uvec2 place = uvec2(y, x) + uvec2(k / 3, k % 3) * DILATION - uvec2(p.pad_y, p.pad_x);
            bool is_inside = all(lessThan(place, uvec2(p.x_height, p.x_width)));
            float value = x_load(mix(0u, image * p.x_image + place.x * p.x_row + place.y * p.x_column + channel, is_inside));
            taps[k] += mix(is_not_finite(grad) ? NAN : 0.0, grad * value, is_inside);
            is_settled = all(bvec2(is_settled, isnan(taps[k])));
        }
        if (is_settled) break;
    }
}

void main() {
    if (group_index() >= p.groups) return;
    uint t = gl_LocalInvocationID.x, member = t / PAIRS, pair = group_index() * PAIRS + t % PAIRS;
    uint channel = pair, column = peel(channel, p.columns);
    bool leads = member == 0 && pair < p.pairs;
    UNROLLED(k, 9) taps[k] = 0;
    if (leads) transform(pair);
    float probe = 0;
    UNROLLED(k, 9) probe += taps[k];
    bool is_spoilt = is_not_finite(probe);
#if TEAM > 1
    if (member == 0) spoilt[t] = is_spoilt;
    barrier();
    is_spoilt = spoilt[t % PAIRS];
#endif
    [[dont_flatten]] if (is_spoilt) sum_directly(channel, column, member);
#if TEAM > 1
    if (is_spoilt) UNROLLED(k, 9) shares[k][t] = taps[k];
    barrier();
    if (leads && is_spoilt) [[dont_unroll]] for (uint other = 1; other < TEAM; other++) UNROLLED(k, 9) taps[k] += shares[k][t + other * PAIRS];
#endif
    if (leads) UNROLLED(k, 9) dw_store(column * p.w_column + channel * p.w_channel + k / 3 * p.w_tap_y + k % 3 * p.w_tap_x, taps[k]);
}
