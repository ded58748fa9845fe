#version 460
// Transforms a tile's 36 products into 4×4 elements of y.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd_planes.glsl"
INPUT(products)
#define Y_LANES 1
#include "epilogue.glsl"
INPUT(x)
#include "pieces.glsl"
#include "winograd_direct.glsl"

void main() {
    Corner corner;
    if (!locate(corner)) return;
    Line tile[6];
    UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] = products_load(transformed(i * 6 + j));
#if FETCHES_LATE  // There are too few registers for the epilogue's operands of a whole tile.
    TRANSFORM(tile, to_output)
    UNROLLED(i, 4) UNROLLED(j, 4) if (inside(corner, i, j)) finish(element(corner, i, j), corner.channel, real4(tile[i][j]), 1);
#else
    Operands operands[4][4];
    UNROLLED(i, 4) UNROLLED(j, 4) operands[i][j] = operands_at(inside(corner, i, j) ? element(corner, i, j) : 0, corner.channel);
    TRANSFORM(tile, to_output)
    UNROLLED(i, 4) UNROLLED(j, 4) if (inside(corner, i, j)) finish_with(operands[i][j], real4(tile[i][j]));
#endif
    [[dont_flatten]] if (IS_SPOILT(tile))
        convolve_directly(corner.image, uvec2(corner.y, corner.x), corner.channel, corner.at, uvec2(p.height, p.width), p.column, p.x_channels);
}
