#version 460
// Y = (A - a_zero) (B - b_zero), exactly, for batches of bytes. A's lines are its rows, and B's its columns. With
// WINDOWS, a row of A is the window of an image under one output of a convolution, with its channels fastest.
//
// Tiles go to shared memory as signed bytes, four to a word, so an unsigned code and its zero point are 128 less. The
// zero points come in last: the sum of (a - x)(b - y) is that of ab, less y times that of a and x times that of b - y.
#if CORE == 2
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#endif
#if DOT_PRODUCT
#extension GL_EXT_integer_dot_product : require
#endif
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    uint rows, columns, depth, y_product, y_pitch, channel_product;
    uint a_product, a_pitch, a_step, b_product, b_pitch, b_step;
    uint a_zero_product, a_zero_pitch, b_zero_product, b_zero_pitch;
#if WINDOWS
    uint height, width, a_image, a_down, out_height, out_width, top, left;
#endif
} p;
INPUT(a)
INPUT(b)
INPUT(a_zero)
INPUT(b_zero)
LOADER(a, a_bits, uvec4, uvec4, 16)
LOADER(b, b_bits, uvec4, uvec4, 16)

// An epilogue reads its sums here, since a float would round them.
ivec4 exact;
#define VALUE4_int8 ivec4
#define VALUE4_uint8 ivec4
#define VALUE4_int32 ivec4
#if Y_BYTES && Y_LANES == 4
STORER(y, y_put_word, uint, uint, 4)
void y_store4(uint i, ivec4 v) { y_put_word(i, uint(v.x & 255 | (v.y & 255) << 8 | (v.z & 255) << 16 | v.w << 24)); }
#elif IS_EXACT && Y_LANES == 4
STORER(y, y_store4, ivec4, ivec4, 16)
#endif
#include "epilogue.glsl"

const uint CHUNKS = BK / 16, PITCH = CHUNKS + 1, LINES_AT_ONCE = THREADS / CHUNKS, ACROSS = BN / 4;
const uint A_TURNS = BM / LINES_AT_ONCE, B_TURNS = BN / LINES_AT_ONCE, Y_TURNS = BM * ACROSS / THREADS;
const uint ONES = 0x01010101u;
#if CORE == 2 && FK < 16  // A fragment must start on an element.
#define BYTES 8
#define PUT(tile, at, bits) tile[2 * (at)] = bits.xy, tile[2 * (at) + 1] = bits.zw
shared uvec2 a_tile[2 * BM * PITCH], b_tile[2 * BN * PITCH];
#else
#define BYTES 16
#define PUT(tile, at, bits) tile[at] = bits
shared uvec4 a_tile[BM * PITCH], b_tile[BN * PITCH];
#endif
shared int a_totals[BM], b_totals[BN];
uint product;

int dot4(uint a, uint b) {
#if DOT_PRODUCT
    return dotPacked4x8EXT(int(a), int(b));
#else
    ivec4 products = (ivec4(a) << ivec4(24, 16, 8, 0) >> 24) * (ivec4(b) << ivec4(24, 16, 8, 0) >> 24);
    return products.x + products.y + products.z + products.w;
#endif
}

int dot16(uvec4 a, uvec4 b) { return dot4(a.x, b.x) + dot4(a.y, b.y) + dot4(a.z, b.z) + dot4(a.w, b.w); }

// Where a line's value k lies, or OUTSIDE if that is in the padding of an image.
const uint OUTSIDE = ~0u;
#define b_line(column) (column)
uint b_at(uint line, uint k) { return product * p.b_product + line * p.b_pitch + k * p.b_step; }
#if WINDOWS
#define ALine uvec3  // the image's start, and the window's first row and column
ALine a_line(uint row) {
    uint above = row / p.out_width, image = above / p.out_height;
    uvec2 place = uvec2(above - image * p.out_height, row - above * p.out_width);
    return uvec3(product * p.a_product + image * p.a_image, place * uvec2(STRIDES) - uvec2(p.top, p.left));
}
uint a_at(ALine line, uint k) {
    uint tap = k / CHANNELS;
    uvec2 place = line.yz + uvec2(tap / TAPS_ACROSS, tap % TAPS_ACROSS) * uvec2(DILATIONS);
    uint at = line.x + place.x * p.a_down + place.y * p.a_pitch + k % CHANNELS * p.a_step;
    return mix(OUTSIDE, at, all(lessThan(place, uvec2(p.height, p.width))));
}
#else
#define ALine uint
ALine a_line(uint row) { return product * p.a_product + row * p.a_pitch; }
uint a_at(ALine line, uint k) { return line + k * p.a_step; }
#endif

// Signed bytes of a line. Past the depth they are zero, and in an image's padding they are its zero point.
uint padding;
#define READERS(t, Line) \
    uvec4 t##_chunk(Line line, uint k) { \
        uint at = t##_at(line, min(k, p.depth - 16)); \
        uvec4 bits = mix(t##_bits(mix(at, 0u, at == OUTSIDE) / 16), uvec4(padding * ONES), bvec4(at == OUTSIDE)); \
        return mix(uvec4(0), bits ^ t##_FLIP * ONES, bvec4(k < p.depth)); \
    } \
    uint t##_byte(Line line, uint k) { \
        uint at = t##_at(line, min(k, p.depth - 1)); \
        uint code = mix(uint(t##_load(mix(at, 0u, at == OUTSIDE))) & 255u, padding, at == OUTSIDE); \
        return mix(0u, code ^ t##_FLIP, k < p.depth); \
    }
READERS(a, ALine)
READERS(b, uint)

// Lines past the edge repeat the last one, and their results are not stored. Aligned chunks are fetched a step ahead.
#define FETCH(t, TURNS, start) if (t##_CHUNKED != 0) UNROLLED(i, TURNS) t##_next[i] = t##_chunk(t##_lines[i], start + 16 * chunk);
#define STAGE(t, TURNS, first, count) \
    if (t##_CHUNKED != 0) UNROLLED(i, TURNS) { \
        PUT(t##_tile, (line + i * LINES_AT_ONCE) * PITCH + chunk, t##_next[i]); \
        t##_sums[i] += dot16(t##_next[i], uvec4(ONES)); \
    } else [[dont_unroll]] for (uint i = gl_LocalInvocationID.x; i < TURNS * LINES_AT_ONCE * BK / 4; i += THREADS) { \
        uint own = i / (BK / 4), word = i % (BK / 4), four = 0, at = own * PITCH * 4 + word; \
        UNROLLED(j, 4) four |= t##_byte(t##_line(min(first + own, count - 1)), start + 4 * word + j) << 8 * j; \
        t##_tile[at / (BYTES / 4)][at % (BYTES / 4)] = four; \
        atomicAdd(t##_totals[own], dot4(four, ONES)); \
    }

#if CORE == 2
// Four subgroups share the tile, and their sums leave through shared memory.
const uint DOWN = BM / 2 / FM, ALONG = BN / 2 / FN, STRIDE = PITCH * 16 / BYTES;
shared ivec4 results[BM * (ACROSS + 1)];
#define Sums coopmat<int, gl_ScopeSubgroup, FM, FN, gl_MatrixUseAccumulator>
#endif

void main() {
    if (group_index() >= p.groups) return;
    uint t = gl_LocalInvocationID.x, across = ceil_divide(p.columns, BN), down = ceil_divide(p.rows, BM);
    uint first_column = group_index() % across * BN, first_row = group_index() / across % down * BM;
    product = group_index() / across / down;

    uint line = t / CHUNKS, chunk = t % CHUNKS, b_lines[B_TURNS];
    padding = WINDOWS != 0 ? uint(a_zero_load(0)) & 255u : 0;
    ALine a_lines[A_TURNS];
    uvec4 a_next[A_TURNS], b_next[B_TURNS];
    int a_sums[A_TURNS], b_sums[B_TURNS];
    UNROLLED(i, A_TURNS) a_lines[i] = a_line(min(first_row + line + i * LINES_AT_ONCE, p.rows - 1)), a_sums[i] = 0;
    UNROLLED(i, B_TURNS) b_lines[i] = min(first_column + line + i * LINES_AT_ONCE, p.columns - 1), b_sums[i] = 0;
    FETCH(a, A_TURNS, 0)
    FETCH(b, B_TURNS, 0)
    for (uint i = t; i < BM; i += THREADS) a_totals[i] = 0;
    for (uint i = t; i < BN; i += THREADS) b_totals[i] = 0;

    // An invocation finishes four neighbouring columns, in every few rows.
    uint own_column = t % ACROSS * 4, own_row = t / ACROSS;
    const uint ROW_STEP = THREADS / ACROSS;
    ivec4 own[Y_TURNS];
#if CORE == 2
    uint top = gl_SubgroupID / 2 * (BM / 2), left = gl_SubgroupID % 2 * (BN / 2);
    Sums sums[DOWN][ALONG];
    UNROLLED(i, DOWN) UNROLLED(j, ALONG) sums[i][j] = Sums(0);
#else
    UNROLLED(i, Y_TURNS) own[i] = ivec4(0);
#endif
    [[dont_unroll]] for (uint start = 0; start < p.depth; start += BK) {
        barrier();
        STAGE(a, A_TURNS, first_row, p.rows)
        STAGE(b, B_TURNS, first_column, p.columns)
        barrier();
        FETCH(a, A_TURNS, start + BK)
        FETCH(b, B_TURNS, start + BK)
#if CORE == 2
        UNROLLED(k, BK / FK) {
            coopmat<int8_t, gl_ScopeSubgroup, FM, FK, gl_MatrixUseA> lefts[DOWN];
            coopmat<int8_t, gl_ScopeSubgroup, FK, FN, gl_MatrixUseB> right;
            UNROLLED(i, DOWN) coopMatLoad(lefts[i], a_tile, (top + i * FM) * STRIDE + k * FK / BYTES, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
            UNROLLED(j, ALONG) {
                coopMatLoad(right, b_tile, (left + j * FN) * STRIDE + k * FK / BYTES, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
                UNROLLED(i, DOWN) sums[i][j] = coopMatMulAdd(lefts[i], right, sums[i][j]);
            }
        }
#elif CORE == 0
        [[dont_unroll]] for (uint k = 0; k < BK / 4; k++) UNROLLED(j, 4) UNROLLED(i, Y_TURNS)
            own[i][j] += dot4(a_tile[(own_row + i * ROW_STEP) * PITCH + k / 4][k % 4], b_tile[(own_column + j) * PITCH + k / 4][k % 4]);
#else
        UNROLLED(k, CHUNKS) UNROLLED(j, 4) {
            uvec4 right = b_tile[(own_column + j) * PITCH + k];
            UNROLLED(i, Y_TURNS) own[i][j] += dot16(a_tile[(own_row + i * ROW_STEP) * PITCH + k], right);
        }
#endif
    }
    UNROLLED(i, A_TURNS) atomicAdd(a_totals[line + i * LINES_AT_ONCE], a_sums[i]);
    UNROLLED(i, B_TURNS) atomicAdd(b_totals[line + i * LINES_AT_ONCE], b_sums[i]);
#if CORE == 2
    UNROLLED(i, DOWN) UNROLLED(j, ALONG)
        coopMatStore(sums[i][j], results, (top + i * FM) * (ACROSS + 1) + (left + j * FN) / 4, ACROSS + 1, gl_CooperativeMatrixLayoutRowMajor);
#endif
    barrier();

    uint column = first_column + own_column;
    if (column >= p.columns) return;
    ivec4 b_zeros, b_rest;
    UNROLLED(j, 4) {
        b_zeros[j] = b_zero_load(product * p.b_zero_product + min(column + j, p.columns - 1) * p.b_zero_pitch) - int(b_FLIP);
        b_rest[j] = b_totals[own_column + j] - int(p.depth) * b_zeros[j];
    }
    // A compiler may not move a load above a store, so all the loads come first.
    uint channel = product * p.channel_product + column;
    Operands operands[Y_TURNS];
#define ROW(i) (first_row + own_row + (i) * ROW_STEP)
#define INDEX(i) (product * p.y_product + min(ROW(i), p.rows - 1) * p.y_pitch + column)
    UNROLLED(i, Y_TURNS) {
#if CORE == 2
        own[i] = results[(own_row + i * ROW_STEP) * (ACROSS + 1) + own_column / 4];
#endif
        int a_zero = a_zero_load(product * p.a_zero_product + min(ROW(i), p.rows - 1) * p.a_zero_pitch) - int(a_FLIP);
        own[i] -= b_zeros * a_totals[own_row + i * ROW_STEP] + a_zero * b_rest;
        if (Y_LANES == 4) operands[i] = operands_at(INDEX(i), channel);
    }
    UNROLLED(i, Y_TURNS) if (ROW(i) < p.rows) UNROLLED(j, 4 / Y_LANES) if (column + j < p.columns) {
        exact = Y_LANES == 4 ? own[i] : ivec4(own[i][j]);
#if !IS_EXACT
        finish_with(Y_LANES == 4 ? operands[i] : operands_at(INDEX(i) + j, channel + j), real4(0));
#elif Y_LANES == 4
        y_store4(INDEX(i) / 4, exact);
#else
        y_store(INDEX(i) + j, exact.x);
#endif
    }
}
