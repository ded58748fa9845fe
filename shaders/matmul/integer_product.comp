#version 460
// An exact product of bytes, in the tiles of tiled.glsl.
// The zero points come in last: the sum of (a - x)(b - y) is that of ab, less y times that of a and x times that of b - y.
#ifdef FM
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define FragmentA coopmat<int8_t, gl_ScopeSubgroup, FM, FK, gl_MatrixUseA>
#define FragmentB coopmat<int8_t, gl_ScopeSubgroup, FK, FN, gl_MatrixUseB>
#define Sums coopmat<int, gl_ScopeSubgroup, FM, FN, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
#endif
#if DOT_PRODUCT
#extension GL_EXT_integer_dot_product : require
#endif
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "integer_problem.glsl"
// A chunk holds V bytes. That is 16, or 8 where fragments are only so deep, since each must start on a chunk. With
// neither fragments nor dot products it is 4, and shared memory has a word for each, so that they are unpacked only once.
#if V == 16
#define CHUNK_LOADER(t) LOADER(t, t##_bits, uvec4, uvec4, 16)
#elif V == 8
#define CHUNK_LOADER(t) LOADER(t, t##_pair, uvec2, uvec2, 8) uvec4 t##_bits(uint i) { return t##_pair(i).xyxy; }
#else
#define CHUNK_LOADER(t) uvec4 t##_bits(uint i) { return uvec4(t##_four(i)); }
#endif
CHUNK_LOADER(a)
CHUNK_LOADER(b)

int dot4(uint a, uint b) {
#if DOT_PRODUCT
    return dotPacked4x8EXT(int(a), int(b));
#else
    ivec4 products = bytes_of(a) * bytes_of(b);
    return products.x + products.y + products.z + products.w;
#endif
}

struct Tile { uint product, split, row, column, start, end; };
shared int a_totals[BM], b_totals[BN];

void store(Target target, ivec4 sums) {
    if (target.row >= p.rows) return;
    UNROLLED(j, 4) {
        int b_rest = b_totals[target.column % BN + j] - int(p.depth) * target.b_zeros[j];
        sums[j] -= target.b_zeros[j] * a_totals[target.row % BM] + target.a_zero * b_rest;
    }
    store_exact(target, sums);
}

#define A_ALONG_DEPTH 1
#define B_ALONG_DEPTH 1
#define Chunk uvec4
#define Sum4 ivec4
#define sums_in ivec4
#define with_term(a, b, sum) ((V == 4 ? int(a * b) : dot4(a, b)) + sum)
#define a_kept a_signed
#define b_kept(turn, chunk) b_signed(turn)
#define after_last_step add_totals
Chunk a_signed(uint turn);
Chunk b_signed(uint turn);
void add_totals();
#include "tiled.glsl"

// An operand's lines are read in aligned runs of a_RUN or b_RUN bytes: 16, 4 or 1.
// A_LINE divides THREADS, so all of an invocation's chunks start at one depth. Past the depth, signed bytes are zero.
// In an image's padding, codes are its zero point.
uint own_depth, padding;
#define OPERAND(t, Line, CHUNKS) \
    Line t##_lines[turns(CHUNKS)]; \
    bool t##_is_padding[turns(CHUNKS)]; \
    int t##_sums[turns(CHUNKS)]; \
    Chunk t##_chunk(uint turn) { \
        if (t##_RUN >= V) { \
            uint at = t##_at(t##_lines[turn], min(own_depth, p.depth - V)); \
            t##_is_padding[turn] = WINDOWS != 0 && at == OUTSIDE; \
            return t##_bits(mix(at, 0u, t##_is_padding[turn]) / V); \
        } \
        Chunk codes = Chunk(0); \
        UNROLLED(i, V / t##_RUN) { \
            uint k = own_depth + i * t##_RUN, at = t##_at(t##_lines[turn], min(k, p.depth - t##_RUN)), inside = mix(at, 0u, at == OUTSIDE); \
            uint run = mix(t##_RUN == 4 ? t##_four(inside / 4) : uint(t##_load(inside)), padding * ONES, at == OUTSIDE); \
            run = mix(t##_FLIP * ONES, run, k < p.depth); \
            codes[i * t##_RUN / 4] |= t##_RUN == 4 ? run : (run & 255u) << i % 4 * 8; \
        } \
        return codes; \
    } \
    Chunk t##_signed(uint turn) { \
        Chunk codes = t##_RUN >= V && t##_is_padding[turn] ? Chunk(padding * ONES) : t##_next[turn]; \
        codes = mix(Chunk(0), codes ^ t##_FLIP * ONES, bvec4(own_depth < p.depth)); \
        UNROLLED(i, V / 4) t##_sums[turn] += dot4(codes[i], ONES); \
        return V == 4 ? Chunk(bytes_of(codes.x)) : codes; \
    }
OPERAND(a, ALine, A_CHUNKS)
OPERAND(b, uint, B_CHUNKS)

void fetch(Tile tile, uint k) {
    own_depth = k + gl_LocalInvocationID.x % A_LINE * V;
    EACH_ITEM(B_CHUNKS) b_next[turn] = b_chunk(turn);
    EACH_ITEM(A_CHUNKS) a_next[turn] = a_chunk(turn);
}

void add_totals() {
    EACH_ITEM(A_CHUNKS) atomicAdd(a_totals[line_of(A_LINE)], a_sums[turn]);
    EACH_ITEM(B_CHUNKS) atomicAdd(b_totals[line_of(B_LINE)], b_sums[turn]);
}

void main() {
    if (group_index() >= p.groups) return;
    product = group_index();
    uint column = peel(product, p.across) * BN, row = peel(product, p.down) * BM;
    Tile tile = Tile(product, 0, row, column, 0, p.depth);
    padding = WINDOWS != 0 ? uint(a_zero_load(0)) & 255u : 0;
    // Lines past the edge repeat the last one, and their results are not stored.
    UNROLLED(turn, turns(A_CHUNKS)) a_lines[turn] = a_start(min(row + line_of(A_LINE), p.rows - 1)), a_sums[turn] = 0;
    UNROLLED(turn, turns(B_CHUNKS)) b_lines[turn] = b_start(min(column + line_of(B_LINE), p.columns - 1)), b_sums[turn] = 0;
    fetch(tile, 0);
    EACH_ITEM(BM) a_totals[item] = 0;
    EACH_ITEM(BN) b_totals[item] = 0;
    multiply(tile);
}
