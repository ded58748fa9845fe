// A product through shared memory. A workgroup owns a BM×BN tile, and its SLICES teams share out the depth of each step,
// so a small result keeps many invocations busy without a second dispatch. In a team, DOWN×ACROSS owners have TM×TN sums
// each. With FM an owner is a subgroup, which uses cooperative matrices, and otherwise it is one invocation.
//
// The operands lie in shared memory as they do in their own, in lines of chunks, and no side need be a power of two.
// The includer states the problem, defines `fetch`, calls it for the first step, and then calls `multiply`.
//
// With GATED, the two halves of the tile's columns come from two Bs, and `store` finds the second's sums in `gates`.
//
// The includer may replace the macros below. A loaded value is best left alone until a_kept or b_kept gives it to shared
// memory, since then nothing waits for the load.
#ifndef Sum4
#define Sum4 real4
#define sums_in uintBitsToFloat
#define with_term fma
#define after_last_step()
#endif
#ifndef a_kept
#define a_kept(turn) a_next[turn]
#endif
#ifndef b_kept
#define b_kept(turn, chunk) b_next[turn]
#endif
#ifndef Piece  // what an invocation fetches of B at once: PIECE_CHUNKS neighbouring chunks, in any form
#define Piece Chunk
#define NO_PIECE Chunk(0)
#define PIECE_CHUNKS 1
#endif

#ifdef FM
const bool IS_COOPERATIVE = true;
#else
const bool IS_COOPERATIVE = false;
#endif
#ifdef GATED
const uint SIDES = 2;
#else
const uint SIDES = 1;
#endif
const uint DOWN = BM / TM, ACROSS = BN / TN, OWN_DEPTH = BK / SLICES;
const uint A_LINES = int(A_ALONG_DEPTH) != 0 ? BM : BK, A_LINE = BM * BK / V / A_LINES, A_CHUNKS = A_LINES * A_LINE;
const uint B_LINES = int(B_ALONG_DEPTH) != 0 ? BN : BK, B_LINE = BN * BK / V / B_LINES, B_CHUNKS = B_LINES * B_LINE / SIDES;
const uint SIDE_COLUMNS = BN / SIDES, SIDE_LINE = int(B_ALONG_DEPTH) != 0 ? B_LINE : B_LINE / SIDES;
const uint B_PIECES = B_CHUNKS / PIECE_CHUNKS, LINE_PIECES = SIDE_LINE / PIECE_CHUNKS;
// Where neighbours read different lines, an odd pitch spreads those over the banks.
const uint A_PITCH = A_LINE | uint(IS_COOPERATIVE || int(A_ALONG_DEPTH) != 0), B_PITCH = B_LINE | uint(IS_COOPERATIVE || int(B_ALONG_DEPTH) != 0);
const uint B_START = A_LINES * A_PITCH;
// An owner's rows are in bands, which take turns with those of the other owners. The sums leave through shared memory in
// rounds, ROUND bands of each owner at a time.
#ifdef FM
const uint BAND_ROWS = FM;
#else
const uint BAND_ROWS = int(A_ALONG_DEPTH) != 0 ? 1 : 4;
#endif
const uint OWN_BANDS = TM / BAND_ROWS, ROUNDS = (OWN_BANDS + ROUND - 1) / ROUND, ROUND_ROWS = ROUND * DOWN * BAND_ROWS;
const uint SUM_PITCH = BN / 4 + 1, SIDE_FOURS = SIDE_COLUMNS / 4, ROUND_FOURS = ROUND_ROWS * SIDE_FOURS;
shared Chunk memory[max(B_START + B_LINES * B_PITCH, SLICES * ROUND_ROWS * SUM_PITCH)];

// The workgroup shares out `count` items, which are in lines of `length`.
#define turns(count) ((count + THREADS - 1) / THREADS)
#define item (turn * THREADS + gl_LocalInvocationID.x)
#define EACH_ITEM(count) UNROLLED(turn, turns(count)) if ((turn + 1) * THREADS <= count || item < count)
#define line_of(length) (THREADS % (length) == 0 ? turn * (THREADS / (length)) + gl_LocalInvocationID.x / (length) : item / (length))
#define place_of(length) (THREADS % (length) == 0 ? gl_LocalInvocationID.x % (length) : item % (length))

// Fills a_next and b_next with the items of the step that starts at k.
void fetch(Tile tile, uint k);
Chunk a_next[turns(A_CHUNKS)];
Piece b_next[SIDES * turns(B_PIECES)];
uint slice, down, across;

#ifdef FM
Sums sums[TM / FM][TN / FN];
#define b_line(line) (line)

void begin_sums() {
    slice = SLICES == 1 ? 0 : gl_SubgroupID / (DOWN * ACROSS), down = gl_SubgroupID / ACROSS % DOWN, across = gl_SubgroupID % ACROSS;
    UNROLLED(i, TM / FM) UNROLLED(j, TN / FN) sums[i][j] = Sums(0);
}

#define cell_at(pitch, along_depth, side, k) (int(along_depth) != 0 ? (side) * pitch + (k) / V : (k) * pitch + (side) / V)
#define a_cell(row, k) cell_at(A_PITCH, A_ALONG_DEPTH, row, k)
#define b_cell(column, k) cell_at(B_PITCH, B_ALONG_DEPTH, column, k)
const int A_LAYOUT = int(A_ALONG_DEPTH) != 0 ? BY_ROWS : BY_COLUMNS, B_LAYOUT = int(B_ALONG_DEPTH) != 0 ? BY_COLUMNS : BY_ROWS;

void add_terms() {
    uint a_first = a_cell(down * FM, slice * OWN_DEPTH), b_first = B_START + b_cell(across * TN, slice * OWN_DEPTH);
    UNROLLED(step, OWN_DEPTH / FK) {
        FragmentB b[TN / FN];
        UNROLLED(j, TN / FN) coopMatLoad(b[j], memory, b_first + b_cell(j * FN, step * FK), B_PITCH, B_LAYOUT);
        UNROLLED(i, TM / FM) {
            FragmentA a;
            coopMatLoad(a, memory, a_first + a_cell(i * DOWN * FM, step * FK), A_PITCH, A_LAYOUT);
            UNROLLED(j, TN / FN) sums[i][j] = coopMatMulAdd(a, b[j], sums[i][j]);
        }
    }
}

void hand_in(uint band, uint at) {
    UNROLLED(j, TN / FN) coopMatStore(sums[band][j], memory, at + across * (TN / 4) + j * (FN / 4), SUM_PITCH, BY_ROWS);
}
#define handed_in(at) sums_in(memory[at])
#else
Sum4 sums[TM][TN / 4];
// Columns are dealt out to the lines, so that an invocation gets four neighbours and still meets no bank twice.
#define b_line(line) (int(B_ALONG_DEPTH) != 0 ? (line) % 4 * (BN / 4) + (line) / 4 : (line))

void begin_sums() {
    uint t = gl_LocalInvocationID.x % (DOWN * ACROSS);
    slice = SLICES == 1 ? 0 : gl_LocalInvocationID.x / (DOWN * ACROSS);
    // Four neighbours form a square. NVIDIA serves their load sooner if they ask for only two addresses.
    down = t / (2 * ACROSS) * 2 + t / 2 % 2, across = t / 4 % (ACROSS / 2) * 2 + t % 2;
    UNROLLED(i, TM) UNROLLED(j, TN / 4) sums[i][j] = Sum4(0);
}

// Term k of the ith row or column, among chunks that hold four terms of each.
#define term(chunks, along_depth, i, k) (int(along_depth) != 0 ? chunks[i][k] : chunks[(i) / 4 * 4 + (k)][(i) % 4])

void add_terms() {
    MAYBE_UNROLLED(step, OWN_DEPTH / V) {
        uint four = slice * (OWN_DEPTH / V) + step;
        Chunk a[TM], b[TN];
        UNROLLED(i, TM)
            a[i] = memory[int(A_ALONG_DEPTH) != 0 ? (i * DOWN + down) * A_PITCH + four : (four * 4 + i % 4) * A_PITCH + i / 4 * DOWN + down];
        UNROLLED(j, TN) {
            uint own = j / 4 * ACROSS + across;
            b[j] = memory[B_START + (int(B_ALONG_DEPTH) != 0 ? (j % 4 * (BN / 4) + own) * B_PITCH + four : (four * 4 + j % 4) * B_PITCH + own)];
        }
#if B_ALONG_DEPTH
        UNROLLED(j, TN) UNROLLED(k, 4) UNROLLED(i, TM)
#else
        UNROLLED(k, 4) UNROLLED(i, TM) UNROLLED(j, TN)
#endif
            sums[i][j / 4][j % 4] = with_term(term(a, A_ALONG_DEPTH, i, k), term(b, B_ALONG_DEPTH, j, k), sums[i][j / 4][j % 4]);
    }
}

void hand_in(uint band, uint at) {
    UNROLLED(i, BAND_ROWS) UNROLLED(j, TN / 4) memory[at + i * SUM_PITCH + j * ACROSS + across] = Chunk(sums[band * BAND_ROWS + i][j]);
}
#define handed_in(at) Sum4(memory[at])
#endif

void keep() {
    EACH_ITEM(A_CHUNKS) memory[line_of(A_LINE) * A_PITCH + place_of(A_LINE)] = a_kept(turn);
    UNROLLED(side, SIDES) EACH_ITEM(B_PIECES) UNROLLED(chunk, PIECE_CHUNKS) {
        uint line = line_of(LINE_PIECES) + (int(B_ALONG_DEPTH) != 0 ? side * SIDE_COLUMNS : 0);
        uint place = place_of(LINE_PIECES) * PIECE_CHUNKS + chunk + side * (B_LINE - SIDE_LINE);
        memory[B_START + b_line(line) * B_PITCH + place] = b_kept(side * turns(B_PIECES) + turn, chunk);
    }
}

Sum4 sum_of_slices(uint at) {
    Sum4 sum = handed_in(at);
    UNROLLED(other, SLICES - 1) sum += handed_in(at + (other + 1) * ROUND_ROWS * SUM_PITCH);
    return sum;
}

Target targets[turns(ROUND_FOURS)];
// Where registers allow, the epilogue's operands are on their way from the start.
const bool AIMS_EARLY = ROUNDS == 1 && turns(ROUND_FOURS) <= 4;

void aim_round(Tile tile, uint round) {
    UNROLLED(turn, turns(ROUND_FOURS)) {
        uint row = round * ROUND_ROWS + line_of(SIDE_FOURS);
        bool is_own = all(bvec2(line_of(SIDE_FOURS) < ROUND_ROWS, row < BM));
        targets[turn] = aim(tile.split, tile.product, is_own ? tile.row + row : all_rows, tile.column + place_of(SIDE_FOURS) * 4);
    }
}

void multiply(Tile tile) {
    if (AIMS_EARLY) aim_round(tile, 0);
    begin_sums();
    keep();
    // A phase of a transposed convolution may have no taps, and then takes one step over zeros.
    // With one test in place of these two, NVIDIA compiles the last step apart, and fetching that code takes longer.
    [[dont_unroll]] for (uint k = tile.start + BK, steps = ceil_divide(max(tile.end, tile.start + 1) - tile.start, BK);; k += BK) {
        barrier();
        if (k < tile.end) fetch(tile, k);
        else {  // If the chunks kept their last values, every step would copy them.
            UNROLLED(turn, turns(A_CHUNKS)) a_next[turn] = Chunk(0);
            UNROLLED(turn, SIDES * turns(B_PIECES)) b_next[turn] = NO_PIECE;
        }
        add_terms();
        barrier();
        if (--steps == 0) break;
        keep();
    }
    after_last_step();
    // Unrolled, the epilogue would be fetched more slowly than it runs.
    [[dont_unroll]] for (uint round = 0; round < ROUNDS; round++) {
        if (!AIMS_EARLY || round > 0) aim_round(tile, round);
        if (round > 0) barrier();
        UNROLLED(band, OWN_BANDS) if (ROUNDS == 1 || band / ROUND == round)
            hand_in(band, (slice * ROUND_ROWS + (band % ROUND * DOWN + down) * BAND_ROWS) * SUM_PITCH);
        barrier();
        EACH_ITEM(ROUND_FOURS) {
            uint at = line_of(SIDE_FOURS) * SUM_PITCH + place_of(SIDE_FOURS);
#ifdef GATED
            gates = sum_of_slices(at + SIDE_FOURS);
#endif
            store(targets[turn], sum_of_slices(at));
        }
    }
}
