#version 460
// The mean and the variance of each group of channels, in one pass over channels-last images.
//
// With x, a workgroup measures its part of the pixels. If there are several parts, it writes their means and sums of
// squared deviations to `partial`, and a second dispatch joins those. `partial` has them for each channel.
// With y, the last dispatch standardizes x too. Each of its workgroups then finds the moments of its whole block anew.
// The size of a group is no define: in a network, the first use of each kernel waits microseconds for its code.
#include "prelude.glsl"
#ifndef y_DTYPE
#include "math.glsl"
#endif
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    real eps;
    Divisor blocks, parts, pieces, group;
    uint pixels, part_pixels, piece_pixels, channels, x_image, x_pixel, w_origin, w_step;
} p;
#define SUMS 2
#include "pixel_sums.glsl"
#define group_size p.group.value
#define FOURS ceil_divide(p.channels, 4)
#define partial_at(part) ((image * p.parts.value + (part)) * 2 * FOURS)  // of the means, which the squares follow

#ifdef y_DTYPE
#include "pixel_scaling.glsl"
shared real centres[4 * ACROSS], scales[4 * ACROSS];
#elif defined(mean_DTYPE)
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
#endif

#if !SPLITS
void conclude(uint image, uint channel, real mean, real squares) {
    real variance = op_max(op_div(squares, real(p.pixels) * group_size), real(0)), rstd = op_rsqrt(variance + p.eps);
    uint at = image * p.channels + channel;
#ifdef y_DTYPE
    centres[channel - block * 4 * ACROSS] = mean, scales[channel - block * 4 * ACROSS] = rstd;
#elif defined(scale_DTYPE)
    mean_store(at, mean);
    scale_store(at, rstd * real(weight_load(p.w_origin + channel * p.w_step)));
#else
    if (peel(at, p.group) == 0) mean_store(at, mean), variance_store(at, variance), rstd_store(at, rstd);
#endif
}
#endif

#if !JOINS
#if SPLITS
OUTPUT(partial)
#endif
#define of_channel(s, c) totals[s][(c) / 4][(c) % 4]
// This takes four channels at a time, of which the last may lie past the group.
#define EACH_IN_GROUP(i) [[dont_unroll]] for (uint four = 0; four < group_size; four += 4) UNROLLED(i, 4)
#define of_member(s, i) of_channel(s, start + min(four + i, group_size - 1))
#define if_member(i, value) mix(real(0), value, four + i < group_size)

void measure() {
#ifdef y_DTYPE
    first = 0, end = p.pixels;
    fetch_pixels(own / ACROSS);
#else
    begin();
#endif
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
        uint start = divide(place, p.group) * group_size, channel = block * 4 * ACROSS + place;
        if (channel >= p.channels) break;
        real mean = 0, squares = 0;
        EACH_IN_GROUP(i) mean += if_member(i, of_member(0, i) - of_channel(0, start));
        mean = of_channel(0, start) + mean / group_size;
        EACH_IN_GROUP(i) {
            real gap = of_member(0, i) - mean;
            squares += if_member(i, of_member(1, i) + real(count) * gap * gap);
        }
#if SPLITS
        partial_store(partial_at(part) * 4 + channel, mean), partial_store((partial_at(part) + FOURS) * 4 + channel, squares);
#else
        conclude(image, channel, mean, squares);
#endif
    }
}
#else
INPUT(partial)

void measure() {
#ifndef y_DTYPE
    uint image = group_index(), block = peel(image, p.blocks);
#endif
    const uint APART = THREADS / ACROSS, IN_FLIGHT = 2;
    uint four = min(block * ACROSS + own % ACROSS, FOURS - 1), part = own / ACROSS;
    real4 means[IN_FLIGHT], squares[IN_FLIGHT];
#define FETCH UNROLLED(i, IN_FLIGHT) { \
    uint at = partial_at(min(part + i * APART, p.parts.value - 1)) + four; \
    means[i] = real4(partial_load4(at)), squares[i] = real4(partial_load4(at + FOURS)); \
}
    // The loads that the loop starts with go out together with the pilot's.
    FETCH
    real4 pilot = real4(partial_load4(partial_at(0) + four)), sums[SUMS] = real4[](real4(0), real4(0));
    [[dont_unroll]] while (true) {
        UNROLLED(i, IN_FLIGHT) {
            uint each = part + i * APART;
            real count = real(min(p.part_pixels, p.pixels - each * p.part_pixels)) * group_size;
            real4 gap = means[i] - pilot;
            sums[0] += mix(real4(0), count * gap, bvec4(each < p.parts.value));
            sums[1] += mix(real4(0), squares[i] + count * gap * gap, bvec4(each < p.parts.value));
        }
        if ((part += IN_FLIGHT * APART) >= p.parts.value) break;
        FETCH
    }
    ADD_UP(sums, ACROSS)
    // Four invocations that have the same pilot each take one lane.
    [[dont_unroll]] for (uint lane = own / ACROSS; lane < 4 && own < APART * ACROSS; lane += APART) {
        uint channel = (block * ACROSS + own % ACROSS) * 4 + lane;
        real total = totals[0][own % ACROSS][lane], gap = op_div(total, real(p.pixels) * group_size);
        if (channel < p.channels) conclude(image, channel, pilot[lane] + gap, totals[1][own % ACROSS][lane] - gap * total);
    }
}
#endif

void main() {
    if (group_index() >= p.groups) return;
#ifdef y_DTYPE
    begin_scaling();
    measure();
    barrier();
    real4 centre, scale;
    UNROLLED(i, 4) centre[i] = centres[own % ACROSS * 4 + i], scale[i] = scales[own % ACROSS * 4 + i];
    store_scaled(centre, scale);
#else
    measure();
#endif
}
