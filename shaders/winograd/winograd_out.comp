#version 460
// Transforms a tile's 36 products into SIDE×SIDE elements of y. A weight gradient has p.parts, which are added first.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd_planes.glsl"
INPUT(products)
#define Y_LANES 1
#include "epilogue.glsl"
#if SIDE == 4
INPUT(x)
#include "pieces.glsl"
#include "winograd_direct.glsl"
#endif

void main() {
    Corner corner;
    if (!locate(corner)) return;
    Line tile[6];
    UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] = products_load(transformed(i * 6 + j));
    Operands operands[SIDE][SIDE];
    UNROLLED(i, SIDE) UNROLLED(j, SIDE)
        operands[i][j] = operands_at(inside(corner, i, j) ? element(corner, i, j) : 0, corner.channel);
#if SIDE == 3
    for (uint part = 1; part < p.parts; part++)
        UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] += products_load(transformed(part * 36 + i * 6 + j));
    TRANSFORM(tile, to_weights)
#else
    TRANSFORM(tile, to_output)
#endif
    UNROLLED(i, SIDE) UNROLLED(j, SIDE) if (inside(corner, i, j)) finish_with(operands[i][j], real4(tile[i][j]));
#if SIDE == 4
    [[dont_flatten]] if (IS_SPOILT(tile))
        convolve_directly(corner.image, uvec2(corner.y, corner.x), corner.channel, corner.at, uvec2(p.height, p.width), p.channels.value, p.x_channels);
#endif
}
