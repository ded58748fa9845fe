#version 460
// A product with few rows, whose time goes into reading B. Each value of B goes straight to the registers of one
// invocation, which keeps the sums of BM rows and TN columns. PARTS invocations share out the depth of the same sums,
// and add them up through shared memory in a fixed order. With one part there is no barrier, which suits CPU drivers.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "matmul_problem.glsl"

const uint SLOTS = THREADS / PARTS, FOURS = TN / 4;
real4 sums[BM][FOURS];

#if SKEW
// Each line of B starts SKEW values further from an aligned run than the line before it, as with an odd number of
// columns. So the nth line of a step is cut out of two aligned runs, of which the second may reach into the next line.
Run skewed_run(uint n, uint line, uint position) {
    uint skew = n * SKEW % V, at = b_start + line * b_pitch + position - skew;
    Run both[2] = {b_whole_run(at), b_whole_run(at + V)}, run;
    UNROLLED(i, V) run.fours[i / 4][i % 4] = both[(i + skew) / V].fours[(i + skew) % V / 4][(i + skew) % 4];
    return run;
}
#else
#define skewed_run(n, line, position) b_run(line, position, V)
#endif

// Adds V terms to each sum, of which `terms` exist. So do `width` of the columns.
void add_terms(uint row, uint column, uint k, uint terms, uint width, bool is_at_edge) {
    Run a[BM];
    UNROLLED(i, BM) a[i] = a_run(min(row + i, p.rows - 1), k, terms);
#if B_ALONG_DEPTH
    UNROLLED(j, TN) {
        uint line = min(column + j, columns - 1);
        Run b = b_run(line, k, terms);
        real scale = b_scale(line, k);
        UNROLLED(i, BM) {
            real sum = a[i].fours[0].x * b.fours[0].x;
            UNROLLED(n, V - 1) sum += a[i].fours[(n + 1) / 4][(n + 1) % 4] * b.fours[(n + 1) / 4][(n + 1) % 4];
            sums[i][j / 4][j % 4] += sum * scale;
        }
    }
#else
    UNROLLED(n, V) UNROLLED(j, TN / V) {
        bool exists = n < terms && j * V < width;
        uint line = exists ? k + n : k, position = exists ? column + j * V : column;
        Run b = is_at_edge ? b_run(line, position, exists ? width - j * V : 0) : skewed_run(n, line, position);
        real scale = b_scale(line, position);
        UNROLLED(i, BM) UNROLLED(four, V / 4) sums[i][j * V / 4 + four] += a[i].fours[n / 4][n % 4] * scale * b.fours[four];
    }
#endif
}

void add_part(Tile tile, uint column, uint part) {
    uint k = tile.start + part * V;
    uint end = SKEW != 0 && column + 2 * TN > columns ? min(tile.end, p.depth - 1) : tile.end;  // The last line has no next.
    if (B_ALONG_DEPTH != 0 || SKEW != 0 ? column < columns : column + TN <= columns)
        for (; k + V <= end; k += PARTS * V) add_terms(tile.row, column, k, V, TN, false);
#if RAGGED || SKEW
    if (column < columns)
        [[dont_unroll]] for (; k < tile.end; k += PARTS * V) add_terms(tile.row, column, k, tile.end - k, columns - column, true);
#endif
}

#if PARTS > 1
// Each invocation hands in AT_ONCE of its fours at a time. A line holds those of one part, and is padded for the banks.
const uint RESULTS = AT_ONCE * SLOTS, PITCH = RESULTS + 1, ROUNDS = BM * FOURS / AT_ONCE;
const uint FIRST_FAN = PARTS <= 16 ? PARTS : PARTS <= 64 ? 8 : 16, SECOND_FAN = PARTS / FIRST_FAN;
shared real4 handed_in[PARTS * PITCH];
#endif

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    if (tile.column >= columns) return;
    // Neighbouring invocations read neighbouring memory.
    uint t = gl_LocalInvocationID.x;
    uint part = B_ALONG_DEPTH != 0 ? t % PARTS : t / SLOTS, slot = B_ALONG_DEPTH != 0 ? t / PARTS : t % SLOTS;
    uint column = tile.column + slot * TN;
#if PARTS > 1
    Target targets[ROUNDS];
    UNROLLED(round, ROUNDS) {
        uint four = round * AT_ONCE + t / SLOTS, row = t < RESULTS ? tile.row + four / FOURS : p.rows;
        targets[round] = aim(tile.split, tile.product, row, tile.column + t % SLOTS * TN + four % FOURS * 4);
    }
#endif

    UNROLLED(i, BM) UNROLLED(j, FOURS) sums[i][j] = real4(0);
    FOR_OWN_SIBLING(add_part(tile, column, part))

#if PARTS == 1
    UNROLLED(i, BM) UNROLLED(j, FOURS) store(aim(tile.split, tile.product, tile.row + i, column + j * 4), sums[i][j]);
#else
    UNROLLED(round, ROUNDS) {
        if (round > 0) barrier();
        UNROLLED(i, AT_ONCE) {
            uint four = round * AT_ONCE + i;
            handed_in[part * PITCH + i * SLOTS + slot] = sums[four / FOURS][four % FOURS];
        }
        barrier();
        real4 sum = real4(0);
        if (t < RESULTS * SECOND_FAN) {
            uint at = t / RESULTS * PITCH + t % RESULTS;
            UNROLLED(i, FIRST_FAN) sum += handed_in[at + i * SECOND_FAN * PITCH];
            if (SECOND_FAN > 1) handed_in[at] = sum;
        }
        if (SECOND_FAN > 1) barrier();
        if (t < RESULTS) {
            UNROLLED(i, SECOND_FAN - 1) sum += handed_in[(i + 1) * PITCH + t];
            store(targets[round], sum);
        }
    }
#endif
}
