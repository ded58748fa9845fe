// Fetches a workgroup's next BM×BK tile of A and BK×BN tile of B into registers, while the last ones are multiplied.
// A tile is lines of chunks, and an invocation keeps its place in the line, so half of each address is found once.
// A's lines run along the depth or across it, whichever way its values adjoin in memory.
const uint A_LINES = int(A_ALONG_DEPTH) != 0 ? BM : BK, A_LINE = BM * BK / V / A_LINES;
const uint B_LINES = BK, B_LINE = BN / V;
const uint A_LOADS = (A_LINES * A_LINE + THREADS - 1) / THREADS, B_LOADS = (B_LINES * B_LINE + THREADS - 1) / THREADS;

#define a_place (gl_LocalInvocationID.x % A_LINE)
#define b_place (gl_LocalInvocationID.x % B_LINE)
#define a_line(load) (gl_LocalInvocationID.x / A_LINE + (load) * (THREADS / A_LINE))
#define b_line(load) (gl_LocalInvocationID.x / B_LINE + (load) * (THREADS / B_LINE))
#define EACH_A(load) UNROLLED(load, A_LOADS) if (A_LINES * A_LINE % THREADS == 0 || a_line(load) < A_LINES)
#define EACH_B(load) UNROLLED(load, B_LOADS) if (B_LINES * B_LINE % THREADS == 0 || b_line(load) < B_LINES)

Chunk a_next[A_LOADS], b_next[B_LOADS];

#if WEIGHT_GRADIENT
Taps own_taps;
void prepare(Tile tile) { own_taps = taps_at(tile.row + a_place * V); }
void fetch_a(uint k) { EACH_A(load) a_next[load] = a_chunk(pixel_at(k + a_line(load)), own_taps); }
#else
Place own_pixels[A_LOADS];
void prepare(Tile tile) { UNROLLED(load, A_LOADS) own_pixels[load] = pixel_at(tile.row + a_line(load)); }
void fetch_a(uint k) {
    Taps taps = taps_at(k + a_place * V);
    EACH_A(load) a_next[load] = a_chunk(own_pixels[load], taps);
}
#endif

void fetch(Tile tile, uint k) {
    fetch_a(k);
    EACH_B(load) b_next[load] = b_chunk(k + b_line(load), tile.column + b_place * V);
}
