#version 460
// A convolution with a large filter and one channel in each group, or with groups of a few fours of channels.
//
// An item is four channels of RUN_X outputs in a row. Its terms come in jobs: one row of the filter, and with wider
// groups one four of their channels. SLICES invocations share out the jobs and then add up their sums. So a small image
// keeps the device busy, no invocation runs for long, and the code is short whatever the filter's height.
// Under a dilated filter the outputs of an item are SPREAD apart, so that they still share their inputs.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "depthwise_window.glsl"
INPUT(w)
#include "depthwise_store.glsl"

const uint ITEMS = THREADS / SLICES, FOURS = (FAN_IN + 3) / 4, TURNS = (RUN_X + SLICES - 1) / SLICES;
#if SLICES > 1
shared real4 shares[RUN_X][THREADS];
#endif
real4 sums[RUN_X];

void add_job(uint job, uint image, uint top, uint left, uint quad) {
    uint ky = job / FOURS, four = job % FOURS;
#define LOAD_CELL(x) cell(image, top + ky * DILATION_Y, left + (x) * PITCH_X, quad * 4, four * 4)
    LOAD_ROW
    UNROLLED(kx, KERNEL_X) UNROLLED(i, min(FAN_IN, 4)) {
        real4 weight = real4(w_load4((((four * 4 + i) * KERNEL_Y + ky) * KERNEL_X + kx) * p.quads.value + quad));
        UNROLLED(x, RUN_X) {
            real4 values = ROW_CELL((x * SPREAD * STRIDE_X + kx * DILATION_X) / PITCH_X);
            sums[x] += (FAN_IN == 1 ? values : real4(values[i])) * weight;
        }
    }
}

void main() {
    if (group_index() >= p.groups) return;
    uint t = gl_LocalInvocationID.x, slice = t / ITEMS, image = group_index() * ITEMS + t % ITEMS, quad = peel(image, p.quads);
    bool exists = image < p.tiles;
    image = min(image, p.tiles - 1);  // Invocations past the last item must still reach the barrier.
    uint tile = peel(image, p.tiles_x), left = tile / SPREAD * SPREAD * RUN_X + tile % SPREAD, y = peel(image, p.tiles_y);

    UNROLLED(x, RUN_X) sums[x] = real4(0);
    [[dont_unroll]] for (uint job = slice; job < KERNEL_Y * FOURS; job += SLICES)
        add_job(job, image, y * STRIDE_Y - p.pad_y, left * STRIDE_X - p.pad_x, quad);
#if SLICES > 1
    UNROLLED(x, RUN_X) shares[x][t] = sums[x];
    barrier();
#endif
    UNROLLED(turn, TURNS) {
        uint x = turn * SLICES + slice;
        if (!all(bvec3(exists, x < RUN_X, left + x * SPREAD < p.y_width))) continue;
#if SLICES > 1
        real4 sum = real4(0);
        UNROLLED(other, SLICES) sum += shares[x][other * ITEMS + t % ITEMS];
#else
        real4 sum = sums[turn];
#endif
        finish_quad(image * p.y_image + y * p.y_row + (left + x * SPREAD) * p.y_column, quad * 4, sum);
    }
}
