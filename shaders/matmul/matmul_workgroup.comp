#version 460
// A float16 product on GL_NV_cooperative_matrix2, whose matrices belong to a whole workgroup. The driver moves the
// tiles through shared memory itself, and overlaps the loads of the STEPS steps that are unrolled.
// Every line of A and B starts on a multiple of 8 values, and is filled with zeros to a multiple of 8.
// The rows of Y are aligned as well, and the number of columns is a multiple of 8.
#extension GL_KHR_cooperative_matrix : require
#extension GL_NV_cooperative_matrix2 : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "matmul_problem.glsl"

#define STORED_float16 float16_t
#define STORED_float32 float
#ifdef y_DTYPE
#define Result JOIN(STORED_, y_DTYPE)
layout(binding = y_BINDING) writeonly buffer Results { Result results[]; };
#else
#define Result float
layout(binding = partial_BINDING) writeonly buffer Results { Result results[]; };
#endif
layout(binding = a_BINDING) readonly buffer Left { float16_t left[]; };
layout(binding = b_BINDING) readonly buffer Right { float16_t right[]; };

#define MATRIX(type, rows, columns, use) coopmat<type, gl_ScopeWorkgroup, rows, columns, use>
#define Sums(type) MATRIX(type, BM, BN, gl_MatrixUseAccumulator)
// A load gives zeros past the end of a CHECKED plane, and a store skips them. An UNCHECKED one is faster.
#define CHECKED gl_CooperativeMatrixClampModeConstantNV
#define UNCHECKED gl_CooperativeMatrixClampModeUndefinedNV
#define PLANE(mode, lines, length, pitch) \
    setTensorLayoutStrideNV(setTensorLayoutDimensionNV(createTensorLayoutNV(2, mode), lines, length), pitch, 1)
// The driver moves 16 bytes at a time only where it can see that addresses are aligned.
#define ALIGNED(n) ((n) & ~7u)
#define PADDED(n) ALIGNED((n) + 7)
#define LOAD_STRAIGHT(mode, into, t, memory, rows, columns, row, height, column, width) \
    coopMatLoadTensorNV(into, memory, ALIGNED(t##_start + SHIFT(t) / 2), sliceTensorLayoutNV( \
        PLANE(mode, rows, PADDED(columns), ALIGNED(p.t##_pitch)), row, height, ALIGNED(column), width))
#define LOAD_TRANSPOSED(mode, into, t, memory, rows, columns, row, height, column, width) \
    coopMatLoadTensorNV(into, memory, ALIGNED(t##_start + SHIFT(t) / 2), sliceTensorLayoutNV( \
        PLANE(mode, columns, PADDED(rows), ALIGNED(p.t##_pitch)), column, width, ALIGNED(row), height), \
        createTensorViewNV(2, false, 1, 0))
#if A_ALONG_DEPTH
#define LOAD_A LOAD_STRAIGHT
#else
#define LOAD_A LOAD_TRANSPOSED
#endif
#if B_ALONG_DEPTH
#define LOAD_B LOAD_TRANSPOSED
#else
#define LOAD_B LOAD_STRAIGHT
#endif
#define STEP(mode) { \
    MATRIX(float16_t, BM, BK, gl_MatrixUseA) a; \
    MATRIX(float16_t, BK, BN, gl_MatrixUseB) b; \
    LOAD_A(mode, a, a, left, p.rows, p.depth, tile.row, BM, k, BK); \
    LOAD_B(mode, b, b, right, p.depth, p.columns, k, BK, tile.column, BN); \
    sums = coopMatMulAdd(a, b, sums); \
    k += BK; \
}

#ifdef y_DTYPE
float finish_one(const in uint i, const in uint j, const in float sum, const in uint start, const in uint top, const in uint first) {
    uint row = min(top + i, p.rows - 1), column = min(first + j, p.columns - 1);
    float value = finished(operands_at(start + row * p.y_pitch + column, column), vec4(sum)).x;
    WATCH_HALF(value)
    return value;
}
#endif

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    Sums(float) sums = Sums(float)(0);
    uint k = tile.start;
    uint height = A_ALONG_DEPTH != 0 ? p.rows : PADDED(p.rows);
    if (height >= BM && p.columns >= BN) {
        // The last tiles move back until they need no checks. Where two overlap, they store the same values.
        tile.row = min(tile.row, height - BM), tile.column = min(tile.column, p.columns - BN);
        [[dont_unroll]] while (k + STEPS * BK <= tile.end) UNROLLED(step, STEPS) STEP(UNCHECKED)
        if (STEPS > 1) [[dont_unroll]] while (k + BK <= tile.end) STEP(UNCHECKED)
    }
    [[dont_unroll]] while (k < tile.end) STEP(CHECKED)

#ifdef y_DTYPE
    uint start = tile.product * p.y_product, pitch = p.y_pitch;
    coopMatPerElementNV(sums, sums, finish_one, start, tile.row, tile.column);
    start += SHIFT(y) / RESULT_BYTES;
#else
    uint start = partial_at(tile.split, tile.product, 0, 0) * 4, pitch = p.columns;
#endif
#define STORE(mode) \
    coopMatStoreTensorNV(Sums(Result)(sums), results, ALIGNED(start), sliceTensorLayoutNV( \
        PLANE(mode, p.rows, ALIGNED(p.columns), ALIGNED(pitch)), \
        tile.row, BM, ALIGNED(tile.column), BN))
    if (tile.row + BM <= p.rows && tile.column + BN <= p.columns) STORE(UNCHECKED);
    else STORE(CHECKED);
}
