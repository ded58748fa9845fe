#version 460
// An exact product of bytes with no shared memory and no barriers, which CPU drivers run slowly. An invocation owns TM
// rows and TN columns. A workgroup's invocations share either their rows or their columns, which are then loaded once.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "integer_problem.glsl"

// A line's four values from k, less their zero point. They are zero in an image's padding and past the depth.
#define OPERAND(t, Line) \
    ivec4 t##_terms(Line line, uint k, int zero) { \
        ivec4 terms; \
        UNROLLED(i, t##_RUN >= 4 ? 1 : 4) { \
            uint at = t##_at(line, min(k + i, p.depth - 1)); \
            bool exists = all(bvec2(WINDOWS == 0 || at != OUTSIDE, i == 0 || k + i < p.depth)); \
            at = mix(0u, at, exists); \
            uint word = t##_RUN >= 4 ? t##_four(at / 4) : uint(t##_load(at)); \
            ivec4 values = mix(ivec4(0), bytes_of(word ^ t##_FLIP * ONES) - zero, bvec4(exists)); \
            if (t##_RUN >= 4) terms = values; \
            else terms[i] = values.x; \
        } \
        return terms; \
    }
OPERAND(a, ALine)
OPERAND(b, uint)

void main() {
    if (group_index() >= p.groups) return;
    product = group_index();
    uint column = peel(product, p.across) * BN + (BN == TN ? 0 : gl_LocalInvocationID.x * TN);
    uint row = peel(product, p.down) * BM + (BM == TM ? 0 : gl_LocalInvocationID.x * TM);
    ALine a_lines[TM];
    uint b_lines[TN];
    int a_zeros[TM], b_zeros[TN];
    ivec4 sums[TM][TN / 4];
    // Lines past the edge repeat the last one, and their results are not stored.
    UNROLLED(i, TM) a_lines[i] = a_start(min(row + i, p.rows - 1)), a_zeros[i] = a_zero_at(row + i);
    UNROLLED(j, TN) b_lines[j] = b_start(min(column + j, p.columns - 1)), b_zeros[j] = b_zero_at(column + j);
    UNROLLED(i, TM) UNROLLED(j, TN / 4) sums[i][j] = ivec4(0);
    for (uint k = 0; k < p.depth; k += 4) {
        ivec4 a[TM];
        UNROLLED(i, TM) a[i] = a_terms(a_lines[i], k, a_zeros[i]);
        UNROLLED(j, TN) {
            ivec4 b = b_terms(b_lines[j], k, b_zeros[j]);
            UNROLLED(i, TM) UNROLLED(n, 4) sums[i][j / 4][j % 4] += a[i][n] * b[n];
        }
    }
    UNROLLED(i, TM) UNROLLED(j, TN / 4) if (row + i < p.rows) store_exact(aim(0, product, row + i, column + j * 4), sums[i][j]);
}
