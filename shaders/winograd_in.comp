#version 460
// From SIDE×SIDE elements of x to a tile's 36.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd.glsl"
INPUT(x)
#include "pieces.glsl"
OUTPUT(y)

void main() {
    Corner corner;
    if (!locate(corner)) return;
    float given[SIDE][SIDE];
#define READ(t, unit, start) \
    UNROLLED(i, SIDE) UNROLLED(j, SIDE) given[i][j] = inside(corner, i, j) ? t##_load(element(corner, i, j) * unit + (unit > 1 ? corner.channel - start : 0)) : 0.0;
    IN_PIECE(corner.channel, READ)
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
