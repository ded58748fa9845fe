#version 460
// Implicit GEMM with no shared memory and no barriers, which CPU drivers run slowly. It is also the fallback for any
// device. Each invocation owns TM rows and all BN columns of the tile, so that B is the same for the whole workgroup.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#define V 4
#include "gemm_problem.glsl"

#if WEIGHT_GRADIENT
#define row_of(i) (tile.row + ((i) / 4 * THREADS + gl_LocalInvocationID.x) * 4 + (i) % 4)
#else
#define row_of(i) (tile.row + (i) * THREADS + gl_LocalInvocationID.x)
#endif

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    if (row_of(0) >= rows) return;
    real4 sums[TM][BN / 4];
    UNROLLED(i, TM) UNROLLED(j, BN / 4) sums[i][j] = real4(0);
#if WEIGHT_GRADIENT
    Taps taps[TM / 4];
    UNROLLED(i, TM / 4) taps[i] = taps_at(row_of(i * 4));
    for (uint k = tile.start; k < tile.end; k++) {
        real4 a[TM / 4];
        Place pixel = pixel_at(k);
        UNROLLED(i, TM / 4) a[i] = a_chunk(pixel, taps[i]);
        UNROLLED(j, BN / 4) {
            real4 b = b_within(k, tile.column + j * 4);
            UNROLLED(i, TM) sums[i][j] += a[i / 4][i % 4] * b;
        }
    }
#else
    Place pixels[TM];
    UNROLLED(i, TM) pixels[i] = pixel_at(row_of(i));
    for (uint k = tile.start; k < tile.end; k += 4) {
        real4 a[TM];
        Taps taps = taps_at(k);
        UNROLLED(i, TM) a[i] = a_chunk(pixels[i], taps);
        UNROLLED(step, 4) UNROLLED(j, BN / 4) {
            real4 b = b_within(X_CHUNKED != 0 ? k + step : min(k + step, depth - 1), tile.column + j * 4);
            if (X_CHUNKED == 0) b = mix(real4(0), b, bvec4(k + step < depth));
            UNROLLED(i, TM) sums[i][j] += a[i][step] * b;
        }
    }
#endif
    UNROLLED(i, TM) UNROLLED(j, BN / 4) store(aim(tile.split, tile.product, row_of(i), tile.column + j * 4), sums[i][j]);
}
