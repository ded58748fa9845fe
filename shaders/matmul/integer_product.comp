#version 460
// y = (a - a_zero) @ (b - b_zero), exactly, for batches of bytes. a is [rows, depth] and b is [depth, columns], with
// any strides. a_zero has a value for each row, and b_zero for each column.
//
// A workgroup computes ROWS x COLUMNS results, and an invocation 4 x 4 of them. GPUs multiply floats fastest, and a
// float holds the sum of EXACT such products exactly, so sums move to integers only that often.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    Divisor column_tiles, row_tiles;
    uint rows, columns, depth;
    uint a_product, a_row, a_step, b_product, b_column, b_step;
    uint a_zero_product, a_zero_row, b_zero_product, b_zero_column;
} p;
INPUT(a)
INPUT(b)
INPUT(a_zero)
INPUT(b_zero)
OUTPUT(y)

const uint DEPTH = 16, EXACT = 256;  // 256 * 255 * 255 < 2^24
shared float a_tile[DEPTH][ROWS + 1], b_tile[DEPTH][COLUMNS + 1];

// Neighbouring invocations read neighbouring bytes. What lies outside the matrix is zero.
#define STAGE(t, LINES, ALONG_DEPTH, first, lines, pitch, zero_pitch) \
    for (uint i = gl_LocalInvocationID.x; i < DEPTH * LINES; i += THREADS) { \
        uint k = ALONG_DEPTH != 0 ? i % DEPTH : i / LINES, line = ALONG_DEPTH != 0 ? i / DEPTH : i % LINES; \
        uint at = first + line; \
        int value = 0; \
        if (at < lines && start + k < p.depth) \
            value = t##_load(product * p.t##_product + at * pitch + (start + k) * p.t##_step) \
                - t##_zero_load(product * p.t##_zero_product + at * zero_pitch); \
        t##_tile[k][line] = float(value); \
    }

void main() {
    uint product = group_index();
    if (product >= p.groups) return;
    uint first_column = peel(product, p.column_tiles) * COLUMNS, first_row = peel(product, p.row_tiles) * ROWS;
    const uint ACROSS = COLUMNS / 4, DOWN = ROWS / 4;
    uint column = gl_LocalInvocationID.x % ACROSS, row = gl_LocalInvocationID.x / ACROSS;
    vec4 recent[4];
    ivec4 sums[4];
    UNROLLED(r, 4) { recent[r] = vec4(0); sums[r] = ivec4(0); }
    for (uint start = 0; start < p.depth; start += DEPTH) {
        STAGE(a, ROWS, A_ALONG_DEPTH, first_row, p.rows, p.a_row, p.a_zero_row)
        STAGE(b, COLUMNS, B_ALONG_DEPTH, first_column, p.columns, p.b_column, p.b_zero_column)
        barrier();
        for (uint k = 0; k < DEPTH; k++) {
            vec4 right;
            UNROLLED(c, 4) right[c] = b_tile[k][column + c * ACROSS];
            UNROLLED(r, 4) recent[r] += a_tile[k][row + r * DOWN] * right;
        }
        barrier();
        if ((start + DEPTH) % EXACT == 0) UNROLLED(r, 4) { sums[r] += ivec4(recent[r]); recent[r] = vec4(0); }
    }
    UNROLLED(r, 4) UNROLLED(c, 4) {
        uint i = first_row + row + r * DOWN, j = first_column + column + c * ACROSS;
        if (i < p.rows && j < p.columns) y_store((product * p.rows + i) * p.columns + j, sums[r][c] + int(recent[r][c]));
    }
}
