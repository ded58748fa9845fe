#version 460
// Adds up the parts of a product whose depth was split, always in the same order, and stores the result.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#ifdef MATMUL
#include "matmul_problem.glsl"
#else
#include "gemm_problem.glsl"
#endif
INPUT(partial)

void main() {
    uint index = thread_index(), across = ceil_divide(p.columns, 4), down = all_rows;
#if ROWS_ADJOIN
    // Weights are stored with the taps fastest and the output channels slowest, so neighbours take neighbours there.
    const uint TAPS = KERNEL_Y * KERNEL_X;
    uint row = index % down % TAPS * p.channels.value + index % down / TAPS, column = index / down % across * 4;
#else
    uint column = index % across * 4, row = index / across % down;
#endif
    uint product = index / across / down;
    if (product >= p.products) return;
    begin(product);
    Target target = aim(0, product, row, column);
    real4 sums = real4(0);
    for (uint split = 0; split < p.splits; split += 8) {
        // Several loads are in flight at once.
        real4 parts[8];
        UNROLLED(i, 8) parts[i] = split + i < p.splits ? partial_load4(partial_at(split + i, product, row, column)) : real4(0);
        UNROLLED(i, 8) sums += parts[i];
    }
    store(target, sums);
}
