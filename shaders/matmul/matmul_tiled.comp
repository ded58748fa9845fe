#version 460
// A matrix product in the tiles of tiled.glsl. WHOLE_STEPS says that BK divides the depth.
#ifdef FM
#include "cooperative.glsl"
#define V 8
#else
#define V 4
#endif
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "matmul_problem.glsl"
#include "chunks.glsl"
#ifdef BITS
// A piece is PIECE codes of one block, as they are stored.
#ifdef FM
#define Scale float16_t
#else
#define Scale real
#endif
struct Codes { uvec4 words; Scale scale; StoredZero zero; uint position; };
const uint PAST_THE_END = ~0u;  // as a position
#define Piece Codes
#define NO_PIECE Codes(uvec4(0), Scale(0), 0, 0)
#define PIECE_CHUNKS (PIECE / V)
#define b_kept(turn, chunk) unpacked(b_next[turn], chunk)
Chunk unpacked(Codes codes, uint chunk);
#endif
#include "tiled.glsl"

Chunk chunk_of(Run run) {
    real values[V];
    UNROLLED(i, V) values[i] = run.fours[i / 4][i % 4];
    return chunk_of(values);
}

// `at` is a line and a position in it, and `size` is how many there are of each. Past the depth a Chunk holds zeros.
// Past the other side it may hold anything, since those sums are never stored.
#define CHUNK_READER(t, along_depth) \
    Chunk t##_aligned(uint line, uint position) { \
        return LOAD_CHUNK(t, (t##_start / V + position / V + line * (t##_pitch / V)) * V); \
    } \
    Chunk t##_chunk(uvec2 at, uvec2 size) { \
        bool is_plain = t##_CHUNKED != 0 && t##_RAGGED == 0, exists = all(lessThan(at, size)); \
        if (is_plain && WHOLE_STEPS != 0) \
            return along_depth != 0 ? t##_aligned(min(at.x, size.x - 1), at.y) : t##_aligned(at.x, min(at.y, size.y - 1)); \
        if (is_plain) return exists ? t##_aligned(at.x, at.y) : Chunk(0); \
        uint count = exists ? size.y - at.y : 0; \
        if (t##_CHUNKED != 0 && count >= V) return t##_aligned(at.x, at.y); \
        return chunk_of(t##_run(at.x, at.y, count)); \
    }
CHUNK_READER(a, A_ALONG_DEPTH)

#ifdef BITS
Codes b_chunk(uvec2 at, uvec2 size) {
    bool exists = all(lessThan(at, size));
    at = mix(uvec2(0), at, bvec2(exists));
    uvec4 words = uvec4(0);
#if PIECE * BITS == 128
    words = codes_bits(word_at(at.x, at.y) / 4);
#else
    UNROLLED(i, PIECE / PER_WORD) words[i] = uint(codes_load(word_at(at.x, at.y) + i));
#endif
    return Codes(words, Scale(scale_at(at.x, at.y)), stored_zero_at(at.x, at.y), mix(PAST_THE_END, at.y, exists));
}

Chunk unpacked(Codes codes, uint chunk) {
    real scale = mix(real(codes.scale), real(0), codes.position == PAST_THE_END), values[V];
    real zero = zero_point(codes.zero, codes.position);
    UNROLLED(i, V) values[i] = code_of(codes.words[(chunk * V + i) / PER_WORD], (chunk * V + i) % PER_WORD, zero) * scale;
    return chunk_of(values);
}
#else
CHUNK_READER(b, B_ALONG_DEPTH)
#endif

#define by_lines(along_depth, side, k) (along_depth != 0 ? uvec2(side, k) : uvec2(k, side))

#ifdef GATED
#define FOR_EACH_SIDE(call) UNROLLED(side, SIDES) { sibling = side; call; }
#else
#define FOR_EACH_SIDE(call) { const uint side = 0; FOR_OWN_SIBLING(call) }
#endif

void fetch_b(uint side, uvec2 first, uvec2 size) {
    EACH_ITEM(B_PIECES)
        b_next[side * turns(B_PIECES) + turn] = b_chunk(first + uvec2(line_of(LINE_PIECES), place_of(LINE_PIECES) * PIECE_CHUNKS * V), size);
}

void fetch(Tile tile, uint k) {
    FOR_EACH_SIDE(fetch_b(side, by_lines(B_ALONG_DEPTH, tile.column, k), by_lines(B_ALONG_DEPTH, columns, p.depth)))
    uvec2 first = by_lines(A_ALONG_DEPTH, tile.row, k), size = by_lines(A_ALONG_DEPTH, p.rows, p.depth);
    EACH_ITEM(A_CHUNKS) a_next[turn] = a_chunk(first + uvec2(line_of(A_LINE), place_of(A_LINE) * V), size);
}

#if WARMS
// A network's weights come from main memory, and each step would wait for them. So at the start the workgroups share
// out a dense B, and read one value in each 64 bytes of it, which brings it into the device's cache.
const uint TOUCHES = 4, TOUCH_STEP = 32;
float touched[TOUCHES];

void warm(uint side, Tile tile) {
    uint across = ceil_divide(columns, SIDE_COLUMNS), groups = p.down.value * across * p.splits;
    uint own = (tile.split * across + tile.column / SIDE_COLUMNS) * p.down.value + tile.row / BM;
    UNROLLED(i, TOUCHES / SIDES) {
        uint at = ((i * groups + own) * THREADS + gl_LocalInvocationID.x) * TOUCH_STEP;
        touched[i * SIDES + side] = at < columns * p.depth ? b_load(at) : 0;
    }
}
#endif

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    if (tile.column >= columns) return;
    fetch(tile, tile.start);
#if WARMS
    FOR_EACH_SIDE(warm(side, tile))
#endif
    multiply(tile);
#if WARMS
    // There is always a split, so this never stores. It keeps the compiler from dropping the reads.
    uint bits = 0;
    UNROLLED(i, TOUCHES) bits |= floatBitsToUint(touched[i]);
    if ((bits & p.splits >> 31) != 0) store(targets[0], real4(0));
#endif
}
