#version 460
// Y = (A - a_zero) (B - b_zero), exactly, for batches of bytes. A's lines are its rows, and B's its columns. With
// WINDOWS, a row of A is the window of an image under one output of a convolution, with its channels fastest.
//
// The tiles of tiled.glsl hold signed bytes, so an unsigned code and its zero point are 128 less.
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
layout(push_constant) uniform Push {
    HEADER;
    Divisor down, across;  // tiles in one product
    uint rows, columns, depth, y_pitch;
    uint a_product, a_pitch, a_step, b_product, b_pitch, b_step;
    uint a_zero_product, a_zero_pitch, b_zero_product, b_zero_pitch;
#if WINDOWS
    Divisor out_height, out_width;
    uint height, width, a_image, a_down, top, left;
#endif
} p;
INPUT(a)
INPUT(b)
INPUT(a_zero)
INPUT(b_zero)
// A chunk holds V bytes. That is 16, or 8 where fragments are only so deep, since each must start on a chunk. With
// neither fragments nor dot products it is 4, and shared memory has a word for each, so that they are unpacked only once.
#if V == 16
#define CHUNK_LOADER(t) LOADER(t, t##_bits, uvec4, uvec4, 16)
#elif V == 8
#define CHUNK_LOADER(t) LOADER(t, t##_pair, uvec2, uvec2, 8) uvec4 t##_bits(uint i) { return t##_pair(i).xyxy; }
#else
#define CHUNK_LOADER(t) uvec4 t##_bits(uint i) { return uvec4(t##_four(i)); }
#endif
LOADER(a, a_four, uint, uint, 4) CHUNK_LOADER(a)
LOADER(b, b_four, uint, uint, 4) CHUNK_LOADER(b)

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

ivec4 bytes_of(uint word) { return ivec4(word) << ivec4(24, 16, 8, 0) >> 24; }

int dot4(uint a, uint b) {
#if DOT_PRODUCT
    return dotPacked4x8EXT(int(a), int(b));
#else
    ivec4 products = bytes_of(a) * bytes_of(b);
    return products.x + products.y + products.z + products.w;
#endif
}

struct Tile { uint product, split, row, column, start, end; };
uint product;
shared int a_totals[BM], b_totals[BN];

struct Target { uint row, column, at; int a_zero; ivec4 b_zeros; Operands operands; };
#define all_rows p.rows
// The products of a convolution are its groups, whose channels lie side by side.
#define channel_of(column) (WINDOWS != 0 ? product * p.columns + (column) : (column))

Target aim(uint split, uint product, uint row, uint column) {
    Target target;
    target.row = row, target.column = column;
    row = min(row, p.rows - 1), column = column < p.columns ? column : 0;
    target.at = (WINDOWS != 0 ? row : product * p.rows + row) * p.y_pitch + channel_of(column);
    target.a_zero = a_zero_load(product * p.a_zero_product + row * p.a_zero_pitch) - int(a_FLIP);
    UNROLLED(j, 4) target.b_zeros[j] = b_zero_load(product * p.b_zero_product + min(column + j, p.columns - 1) * p.b_zero_pitch) - int(b_FLIP);
    if (Y_LANES == 4) target.operands = operands_at(target.at, channel_of(column));
    return target;
}

void store(Target target, ivec4 sums) {
    if (target.row >= p.rows) return;
    UNROLLED(j, 4) {
        int b_rest = b_totals[target.column % BN + j] - int(p.depth) * target.b_zeros[j];
        sums[j] -= target.b_zeros[j] * a_totals[target.row % BM] + target.a_zero * b_rest;
    }
    UNROLLED(j, 4 / Y_LANES) if (target.column + j < p.columns) {
        exact = Y_LANES == 4 ? sums : ivec4(sums[j]);
#if !IS_EXACT
        finish_with(Y_LANES == 4 ? target.operands : operands_at(target.at + j, channel_of(target.column + j)), real4(0));
#elif Y_LANES == 4
        y_store4(target.at / 4, exact);
#else
        y_store(target.at + j, exact.x);
#endif
    }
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

// Where a line's value k lies, or OUTSIDE if that is in the padding of an image.
const uint OUTSIDE = ~0u;
uint b_start(uint column) { return product * p.b_product + column * p.b_pitch; }
uint b_at(uint line, uint k) { return line + k * p.b_step; }
#if WINDOWS
#define ALine uvec3  // the image's start, and the window's first row and column
ALine a_start(uint row) {
    uint across = peel(row, p.out_width), down = peel(row, p.out_height);
    return uvec3(product * p.a_product + row * p.a_image, uvec2(down, across) * uvec2(STRIDES) - uvec2(p.top, p.left));
}
uint a_at(ALine line, uint k) {
    uint tap = k / CHANNELS;
    uvec2 place = line.yz + uvec2(tap / TAPS_ACROSS, tap % TAPS_ACROSS) * uvec2(DILATIONS);
    uint at = line.x + place.x * p.a_down + place.y * p.a_pitch + k % CHANNELS * p.a_step;
    return mix(OUTSIDE, at, all(lessThan(place, uvec2(p.height, p.width))));
}
#else
#define ALine uint
ALine a_start(uint row) { return product * p.a_product + row * p.a_pitch; }
uint a_at(ALine line, uint k) { return line + k * p.a_step; }
#endif

// An operand's lines are read in aligned runs of a_RUN or b_RUN bytes: 16, 4 or 1.
// A_LINE divides THREADS, so all of an invocation's chunks start at one depth. Past the depth, signed bytes are zero.
// In an image's padding, codes are its zero point.
const uint ONES = 0x01010101u;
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
