// Fetches a workgroup's next BM×BK tile of A and BK×BN tile of B into registers, while the last ones are multiplied.
// A tile is lines of chunks, and an invocation keeps its place in the line, so half of each address is found once.
// An operand's lines run along the depth or across it, whichever way its values adjoin in memory.
const uint A_LINES = int(A_ALONG_DEPTH) != 0 ? BM : BK, A_LINE = BM * BK / V / A_LINES;
const uint B_LINES = B_ALONG_DEPTH != 0 ? BN : BK, B_LINE = BN * BK / V / B_LINES;
const uint A_LOADS = (A_LINES * A_LINE + THREADS - 1) / THREADS, B_LOADS = (B_LINES * B_LINE + THREADS - 1) / THREADS;

#define a_place (gl_LocalInvocationID.x % A_LINE)
#define b_place (gl_LocalInvocationID.x % B_LINE)
#define a_line(load) (gl_LocalInvocationID.x / A_LINE + (load) * (THREADS / A_LINE))
#define b_line(load) (gl_LocalInvocationID.x / B_LINE + (load) * (THREADS / B_LINE))
#define EACH_A(load) UNROLLED(load, A_LOADS) if (A_LINES * A_LINE % THREADS == 0 || a_line(load) < A_LINES)
#define EACH_B(load) UNROLLED(load, B_LOADS) if (B_LINES * B_LINE % THREADS == 0 || b_line(load) < B_LINES)

#ifdef MATMUL
#include "chunks.glsl"
#endif
Chunk a_next[A_LOADS], b_next[B_LOADS];

#ifdef MATMUL
#else
#if WEIGHT_GRADIENT
Taps own_taps;
void prepare(Tile tile) { own_taps = taps_at(tile.row + a_place * V); }
void fetch_a(uint k) { EACH_A(load) a_next[load] = a_chunk(pixel_at(k + a_line(load)), own_taps); }
#else
Place own_pixels[A_LOADS];
void prepare(Tile tile) { UNROLLED(load, A_LOADS) own_pixels[load] = pixel_at(tile.row + a_line(load)); }
#ifdef LATE_PROLOGUE
Factors a_factors[A_LOADS];
bool a_exists[A_LOADS];
#endif

void fetch_a(uint k) {
    Taps taps = taps_at(k + a_place * V);
    EACH_A(load) a_next[load] = a_chunk(own_pixels[load], taps);
#ifdef LATE_PROLOGUE
    UNROLLED(load, PER_IMAGE != 0 ? A_LOADS : 1) a_factors[load] = factors_of(own_pixels[load], taps.each[0]);
    UNROLLED(load, A_LOADS) a_exists[load] = inside(own_pixels[load], taps.each[0]);
#endif
}
#endif

void fetch(Tile tile, uint k) {
    fetch_a(k);
    EACH_B(load) b_next[load] = b_chunk(k + b_line(load), tile.column + b_place * V);
}
#endif

// Call it before a_next is read.
void finish_fetch() {
#ifdef LATE_PROLOGUE
    EACH_A(load) a_next[load] = with_prologue(a_next[load], a_factors[PER_IMAGE * load], a_exists[load]);
#endif
}
