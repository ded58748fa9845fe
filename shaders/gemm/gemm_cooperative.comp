#version 460
// gemm_shared.comp on cooperative matrices. A workgroup owns a BM×BN tile, and each subgroup TM×TN of its sums.
#include "cooperative.glsl"
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#define V 8
#include "gemm_problem.glsl"
#include "gemm_fetch.glsl"

// Lines are padded by 16 bytes, which spreads a fragment's rows over the banks. There is one buffer: a second
// costs more in workgroups that no longer fit on a unit than it saves in barriers.
const uint A_PITCH = A_LINE + 1, B_PITCH = B_LINE + 1, B_START = A_LINES * A_PITCH;
shared uvec4 tiles[max(B_START + B_LINES * B_PITCH, STRIPS)];

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    uint down = gl_SubgroupID / (BN / TN) * TM, across = gl_SubgroupID % (BN / TN) * TN;

    Sums sums[TM / FM][TN / FN];
    UNROLLED(i, TM / FM) UNROLLED(j, TN / FN) sums[i][j] = Sums(0);
    prepare(tile);
    fetch(tile, tile.start);
    [[dont_unroll]] for (uint k = tile.start; k < tile.end; k += BK) {
        EACH_A(load) tiles[a_line(load) * A_PITCH + a_place] = a_next[load];
        EACH_B(load) tiles[B_START + b_line(load) * B_PITCH + b_place] = b_next[load];
        barrier();
        if (k + BK < tile.end) fetch(tile, k + BK);
        UNROLLED(step, BK / FK) {
            FragmentA a[TM / FM];
            UNROLLED(i, TM / FM)
#if !A_ALONG_DEPTH
                coopMatLoad(a[i], tiles, step * FK * A_PITCH + (down + i * FM) / 8, A_PITCH, BY_COLUMNS);
#else
                coopMatLoad(a[i], tiles, (down + i * FM) * A_PITCH + step * FK / 8, A_PITCH, BY_ROWS);
#endif
            UNROLLED(j, TN / FN) {
                FragmentB b;
                coopMatLoad(b, tiles, B_START + step * FK * B_PITCH + (across + j * FN) / 8, B_PITCH, BY_ROWS);
                UNROLLED(i, TM / FM) sums[i][j] = coopMatMulAdd(a[i], b, sums[i][j]);
            }
        }
        barrier();
    }
#define aim_own(i, own_row, own_column) aim(tile.split, tile.product, tile.row + down + i * FM + own_row, tile.column + across + own_column)
    DRAIN(tiles, sums)
}
