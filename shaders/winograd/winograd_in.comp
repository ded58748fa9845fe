#version 460
// Transforms SIDE×SIDE elements of x into the 36 of a Winograd tile.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd_planes.glsl"
INPUT(x)
#include "pieces.glsl"
OUTPUT(y)

#if SIDE == 6
#define from_given from_input
#elif SIDE == 4
#define from_given from_output
#else
#define from_given from_weights
#endif

void main() {
    Corner corner;
    if (!locate(corner)) return;
    Line tile[6];
    UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] = 0;
#define READ(t, unit, start) \
    UNROLLED(i, SIDE) UNROLLED(j, SIDE) tile[i][j] = inside(corner, i, j) ? t##_load(element(corner, i, j) * unit + (unit > 1 ? corner.channel - start : 0)) : 0.0;
    IN_PIECE(corner.channel, READ)
    TRANSFORM(tile, from_given)
#if IN_BLOCKS  // the layout in which winograd_fused.comp reads weights
    uint at = (corner.channel / 32 * p.tiles + divide(thread_index(), p.channels)) * 36 * 32 + corner.channel % 32;
    UNROLLED(i, 6) UNROLLED(j, 6) y_store(at + (i * 6 + j) * 32, tile[i][j]);
#else
    UNROLLED(i, 6) UNROLLED(j, 6) y_store(transformed(i * 6 + j), tile[i][j]);
#endif
}
