#version 460
// A convolution or its weight gradient through shared memory. A workgroup owns a BM×BN tile, and each invocation
// TM×TN of its sums. Nothing depends on the subgroup size.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#define V 4
#include "gemm_problem.glsl"
#include "gemm_fetch.glsl"

// Both tiles are stored by depth. The lines are padded, so that the writes that transpose an operand spread over the
// banks.
const uint A_PITCH = BM / 4 + 1, B_PITCH = BN / 4;
const uint DOWN = BM / TM, ACROSS = BN / TN;
shared real4 a_tile[BUFFERS * BK * A_PITCH], b_tile[BUFFERS * BK * B_PITCH];

void keep(uint first) {
#if !A_ALONG_DEPTH
    EACH_A(load) a_tile[(first + a_line(load)) * A_PITCH + a_place] = a_next[load];
#else
    EACH_A(load) UNROLLED(i, 4) a_tile[(first + a_place * 4 + i) * A_PITCH + a_line(load) / 4][a_line(load) % 4] = a_next[load][i];
#endif
    EACH_B(load) b_tile[(first + b_line(load)) * B_PITCH + b_place] = b_next[load];
}

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    // 32 neighbouring invocations form a block 8 wide, so that they read few distinct addresses.
    const uint WIDE = min(ACROSS, 8), TALL = min(DOWN, 32 / WIDE);
    uint t = gl_LocalInvocationID.x, block = t / (WIDE * TALL);
    uint down = block / (ACROSS / WIDE) * TALL + t / WIDE % TALL, across = block % (ACROSS / WIDE) * WIDE + t % WIDE;

    real4 sums[TM][TN / 4];
    UNROLLED(i, TM) UNROLLED(j, TN / 4) sums[i][j] = real4(0);
    prepare(tile);
    fetch(tile, tile.start);
    uint first = 0;
    [[dont_unroll]] for (uint k = tile.start; k < tile.end; k += BK) {
        keep(first);
        barrier();
        if (k + BK < tile.end) fetch(tile, k + BK);
        MAYBE_UNROLLED(step, BK) {
            real4 a[TM / 4], b[TN / 4];
            UNROLLED(i, TM / 4) a[i] = a_tile[(first + step) * A_PITCH + down + i * DOWN];
            UNROLLED(j, TN / 4) b[j] = b_tile[(first + step) * B_PITCH + across + j * ACROSS];
            UNROLLED(i, TM) UNROLLED(j, TN / 4) sums[i][j] += a[i / 4][i % 4] * b[j];
        }
        if (BUFFERS == 1) barrier();
        else first = BK - first;
    }
    UNROLLED(j, TN / 4) UNROLLED(i, TM / 4) {
        Target targets[4];
        UNROLLED(k, 4) targets[k] = aim(tile.split, tile.product, tile.row + (down + i * DOWN) * 4 + k, tile.column + (across + j * ACROSS) * 4);
        UNROLLED(k, 4) store(targets[k], sums[i * 4 + k][j]);
    }
}
