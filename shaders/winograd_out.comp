#version 460
// From a tile's 36 products to SIDE×SIDE elements of y. A weight gradient comes in p.parts, which are added first.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd.glsl"
INPUT(x)
#define Y_LANES 1
#include "epilogue.glsl"

void main() {
    Corner corner;
    if (!locate(corner)) return;
    float given[36];
    UNROLLED(i, 36) given[i] = x_load(transformed(i));
#if SIDE == 3
    for (uint part = 1; part < p.parts; part++) UNROLLED(i, 36) given[i] += x_load(transformed(part * 36 + i));
#endif
    Operands operands[SIDE][SIDE];
    UNROLLED(i, SIDE) UNROLLED(j, SIDE)
        operands[i][j] = operands_at(inside(corner, i, j) ? element(corner, i, j) : 0, corner.channel);
    UNROLLED(i, SIDE) {
        float line[6];
        UNROLLED(j, 6) {
            line[j] = 0;
            UNROLLED(k, 6) if (TRANSFORM[k][i] != 0) line[j] += TRANSFORM[k][i] * given[k * 6 + j];
        }
        UNROLLED(j, SIDE) {
            float sum = 0;
            UNROLLED(k, 6) if (TRANSFORM[k][j] != 0) sum += TRANSFORM[k][j] * line[k];
            if (inside(corner, i, j)) finish_with(operands[i][j], real4(sum));
        }
    }
}
