#version 460
// From SIDE×SIDE elements of x to a tile's 36.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd.glsl"
INPUT(x)
OUTPUT(y)

void main() {
    Corner corner;
    if (!locate(corner)) return;
    float given[SIDE][SIDE];
    UNROLLED(i, SIDE) UNROLLED(j, SIDE) given[i][j] = inside(corner, i, j) ? x_load(element(corner, i, j)) : 0.0;
    UNROLLED(i, 6) {
        float line[SIDE];
        UNROLLED(j, SIDE) {
            line[j] = 0;
            UNROLLED(k, SIDE) if (TRANSFORM[i][k] != 0) line[j] += TRANSFORM[i][k] * given[k][j];
        }
        UNROLLED(j, 6) {
            float sum = 0;
            UNROLLED(k, SIDE) if (TRANSFORM[j][k] != 0) sum += TRANSFORM[j][k] * line[k];
            y_store(transformed(i * 6 + j), sum);
        }
    }
}
