#version 460
// The mean and the variance of each GROUP of channels, in one pass over channels-last images.
//
// With x, a workgroup measures its part of the pixels. If there are several parts, it writes their means and sums of
// squared deviations to `partial`, and a second dispatch joins those, with a workgroup for each group of each image.
#include "prelude.glsl"
#include "math.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    real eps;
    Divisor blocks, parts;
    uint pixels, part_pixels, channels, x_image, x_pixel, w_origin, w_step;
} p;
#define SUMS 2
#include "pixel_sums.glsl"

#ifdef mean_DTYPE
OUTPUT(mean)
#ifdef scale_DTYPE
OUTPUT(scale)
#else
OUTPUT(variance)
OUTPUT(rstd)
#endif
#ifdef weight_DTYPE
INPUT(weight)
#else
#define weight_load(i) 1
#endif

void conclude(uint image, uint channel, real mean, real squares) {
    real variance = op_max(op_div(squares, real(p.pixels) * GROUP), real(0)), rstd = op_rsqrt(variance + p.eps);
    uint at = image * p.channels + channel;
#ifdef scale_DTYPE
    mean_store(at, mean);
    scale_store(at, rstd * real(weight_load(p.w_origin + channel * p.w_step)));
#else
    if (channel % GROUP == 0) mean_store(at / GROUP, mean), variance_store(at / GROUP, variance), rstd_store(at / GROUP, rstd);
#endif
}
#endif

#ifdef x_DTYPE
#ifndef mean_DTYPE
OUTPUT(partial)
#endif
#define of_channel(s, c) totals[s][(c) / 4][(c) % 4]
#if GROUP <= 16
#define EACH_IN_GROUP(i) UNROLLED(i, GROUP)
#else
#define EACH_IN_GROUP(i) for (uint i = 0; i < GROUP; i++)
#endif

void main() {
    if (group_index() >= p.groups) return;
    begin();
    // Squares are taken about the median of three pixels, so that little cancels, and one outlier does no harm.
    uint count = end - first;
    real4 a = pixel_at(first + count / 4), b = pixel_at(first + count / 2), c = pixel_at(end - 1 - count / 4);
    real4 pilot = max(min(a, b), min(max(a, b), c));
    add_pixels(pilot);
    if (own < ACROSS) {
        real4 gap = totals[0][own] / real(count);
        totals[1][own] -= gap * totals[0][own];
        totals[0][own] = pilot + gap;
    }
    barrier();
    [[dont_unroll]] for (uint place = own; place < 4 * ACROSS; place += THREADS) {
        uint start = place / GROUP * GROUP, channel = block * 4 * ACROSS + place;
        if (channel >= p.channels) break;
        real mean = 0, squares = 0;
        EACH_IN_GROUP(i) mean += of_channel(0, start + i) - of_channel(0, start);
        mean = of_channel(0, start) + mean / GROUP;
        EACH_IN_GROUP(i) {
            real gap = of_channel(0, start + i) - mean;
            squares += of_channel(1, start + i) + real(count) * gap * gap;
        }
#ifdef mean_DTYPE
        conclude(image, channel, mean, squares);
#else
        uint at = ((image * p.channels + channel) / GROUP * p.parts.value + part) * 2;
        if (place == start) partial_store(at, mean), partial_store(at + 1, squares);
#endif
    }
}
#else
INPUT(partial)

void main() {
    if (group_index() >= p.groups) return;
    uint start = group_index() * p.parts.value * 2;
    // The loads that the loop starts with go out together with the pilot's.
    uint part = own, at = start + 2 * min(part, p.parts.value - 1);
    real pilot = partial_load(start), mean = partial_load(at), squares = partial_load(at + 1);
    real4 sums[SUMS] = real4[](real4(0), real4(0));
    [[dont_unroll]] while (part < p.parts.value) {
        real count = real(min(p.part_pixels, p.pixels - part * p.part_pixels)) * GROUP, gap = mean - pilot;
        sums[0].x += count * gap, sums[1].x += squares + count * gap * gap;
        if ((part += THREADS) < p.parts.value) mean = partial_load(start + 2 * part), squares = partial_load(start + 2 * part + 1);
    }
    ADD_UP(sums, 1)
    real gap = op_div(totals[0][0].x, real(p.pixels) * GROUP);
    uint groups = p.channels / GROUP;
    for (uint place = own; place < GROUP; place += THREADS)
        conclude(group_index() / groups, group_index() % groups * GROUP + place, pilot + gap, totals[1][0].x - gap * totals[0][0].x);
}
#endif
