#version 460
// A resize, or its gradient, with taps from tables and one axis at a time, so that the work for an element is the
// sum of the two filters' lengths and not their product.
//
// A workgroup walks down a strip, p.tiles tiles wide and PLANES × DEPTH planes deep, where a plane is LANES channels.
// It takes BATCH rows of x at a time, while the next ones load. Rows are filtered across from shared memory, where an
// invocation has COLUMNS columns of PLANES planes; and down in registers, which keep TAPS rows.
//
//     GROWS         across, then down from the kept rows of x
//     DOWN_FIRST    down into the kept rows of y, then across; for a plain image that shrinks
//     neither       across, then down into the kept rows of y
//
// The tables are row_spans and row_weights, and the same for columns. Those of the rows have an entry, a step, for each
// row of the taller side.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "planes.glsl"

// Runs are staged whole, and read in smaller cells, since a tile's WINDOW may start anywhere.
const int X_ACROSS = X_RUN / LANES, Y_ACROSS = Y_RUN / LANES, CELL_ACROSS = CELL / LANES;  // columns in each
const int CELLS = X_RUN / CELL, SLOTS = ITEMS * THREADS, SHARE = SLOTS / PLANES;
const int OWN = COLUMNS * LANES, LINE = PLANES * OWN, FOURS = (TAPS + 3) / 4;
#if DOWN_FIRST
#define CELL_BYTES (4 * CELL)
#define staged_DTYPE float32
const int KEPT_LINE = ITEMS * X_RUN;
#else
#define CELL_BYTES (X_RUN_BYTES / X_RUN * CELL)
#define staged_DTYPE x_DTYPE
const int KEPT_LINE = LINE;
#endif
#include "staging.glsl"
shared Cell staged[STAGED_ROWS * SLOTS * CELLS];  // [row][plane of an invocation], then as x is in memory
shared vec4 table[MAX_STEPS * FOURS];
shared int firsts[MAX_STEPS];  // for each step, the first row of the other side that it meets
#define WEIGHT(step, k) table[(step) * FOURS + (k) / 4][(k) % 4]
#define OWN_CELL(turn, item, part) staged[(turn * SLOTS + item * THREADS + gl_LocalInvocationID.x) * CELLS + part]

float weights[COLUMNS][WINDOW], kept[TAPS][KEPT_LINE], alarm = 0;
uvec4 coming[BATCH][ITEMS];
uint sources[ITEMS], targets[PLANES], first_cell, own_plane, tile;
int start, source, end, top, row, bottom;  // the strip's first, next and end row of x, then the same of y
bool has_tile;
const uint UNWANTED = ~0u;

// An unfinished row of y stays in `kept` at its number modulo TAPS, so the weights are rotated to match.
void fill_table(int from, int to, int beyond) {
    for (int step = int(gl_LocalInvocationID.x); step < to - from + BATCH; step += THREADS) {
        int at = from + step, first = beyond, count = 0;
        if (at < to) first = row_spans_load(2 * at), count = row_spans_load(2 * at + 1);
        vec4 fours[FOURS];
        EACH(k, 4 * FOURS) {
            int tap = GROWS != 0 || k >= TAPS ? k : (k + TAPS - first % TAPS) % TAPS;
            fours[k / 4][k % 4] = tap < count ? row_weights_load(tap * (GROWS != 0 ? Y_HEIGHT : X_HEIGHT) + at) : 0;
        }
        EACH(four, FOURS) table[step * FOURS + four] = fours[four];
        firsts[step] = first;
    }
}

uint x_plane(uint plane) {
    uint channel = peel(plane, p.channels) * LANES;
    return X_ORIGIN + plane * X_IMAGE + channel * X_CHANNEL;
}

void find_sources(uint first_plane, uint left, uint right) {
    EACH(i, ITEMS) {
        uint slot = gl_LocalInvocationID.x + i * THREADS, run = slot % SHARE, depth = run;
        if (LANES > 1) depth = run % DEPTH, run /= DEPTH;
        else run = peel(depth, p.runs);
        uint plane = first_plane + slot / SHARE * DEPTH + depth, column = left + run * X_ACROSS;
        bool wanted = all(bvec4(slot < PLANES * SHARE, depth < DEPTH, plane < p.planes, column < right));
        sources[i] = wanted ? (x_plane(plane) + column * X_COLUMN) / X_RUN : UNWANTED;
    }
}

void load(int from) {
    EACH(turn, BATCH) EACH(i, ITEMS) {
        coming[turn][i] = uvec4(0);
        if (all(bvec2(sources[i] != UNWANTED, from + turn < min(end, X_HEIGHT))))
            coming[turn][i] = x_run(sources[i] + (from + turn) * X_ROW_RUNS);
    }
}

float column_weight(int c, uint tap) {
    return column_weights_load((tap * ceil_divide(Y_WIDTH, COLUMNS) + tile) * COLUMNS + c);
}

// A plane past the end is replaced by the invocation's first, whose right values are stored last. That is quicker than
// a test at each store.
uint plane_of(int i) {
    return own_plane + i * DEPTH < p.planes ? own_plane + i * DEPTH : own_plane;
}

void find_tile(uint first_plane, uint first_tile, uint last_tile, uint left) {
    uint depth = gl_LocalInvocationID.x;
    if (LANES > 1) tile = depth / DEPTH, depth %= DEPTH;
    else tile = peel(depth, p.tiles);
    own_plane = first_plane + depth;
    has_tile = all(bvec3(depth < DEPTH, own_plane < p.planes, first_tile + tile <= last_tile));
    tile = min(first_tile + tile, last_tile);
    uint offset = column_spans_load(2 * tile) - left, count = column_spans_load(2 * tile + 1);
    uint window = min(offset / CELL_ACROSS * CELL_ACROSS, p.runs.value * X_ACROSS - WINDOW), skew = offset - window;
    first_cell = LANES > 1 ? window * DEPTH + depth : depth * p.runs.value * CELLS + window / CELL_ACROSS;
    EACH(c, COLUMNS) EACH(k, WINDOW) weights[c][k] = k - skew < count ? column_weight(c, k - skew) : 0;
    EACH(i, PLANES) {
        uint plane = plane_of(i), channel = peel(plane, p.channels) * LANES;
        targets[i] = (plane * Y_IMAGE + channel * Y_CHANNEL + tile * COLUMNS * Y_COLUMN) / Y_RUN;
    }
}

void filter_across(int turn, out float line[LINE]) {
    EACH(i, LINE) line[i] = 0;
    EACH(plane, PLANES) EACH(k, WINDOW / CELL_ACROSS) {
        uvec4 words = WORDS_OF(staged[first_cell + (turn * SLOTS + plane * SHARE) * CELLS + k * (LANES > 1 ? DEPTH : 1)]);
        EACH(i, CELL) EACH(c, COLUMNS)
            line[plane * OWN + c * LANES + i % LANES] += weights[c][k * CELL_ACROSS + i / LANES] * ELEMENT(staged, words, i);
    }
}

void store(int to_row, float line[LINE]) {
    [[unroll]] for (int plane = PLANES - 1; plane >= 0; plane--) EACH(i, OWN / Y_RUN)
        if (i == 0 || tile * COLUMNS + i * Y_ACROSS < Y_WIDTH)
            PUT_RUN(y, targets[plane] + to_row * Y_ROW_RUNS + i * (Y_ACROSS * Y_COLUMN / Y_RUN), line, plane * OWN + i * Y_RUN, Y_RUN)
}

// Taps with no weight are multiplied like the rest, since testing each would halve the speed. An infinity or a NaN may
// then spread too far, so an invocation that has met one computes its results again, skipping those taps.
void watch(float line[LINE]) {
    EACH(plane, PLANES) EACH(lane, LANES) alarm += line[plane * OWN + lane];  // each column has met the whole window
}

void add_with_care(inout float line[LINE], int from_row, float row_weight) {
    int left = column_spans_load(2 * tile), count = row_weight != 0 ? column_spans_load(2 * tile + 1) : 0;
    [[dont_unroll]] for (int tap = 0; tap < count; tap++) EACH(c, COLUMNS) {
        float weight = row_weight * column_weight(c, tap);
        uint at = from_row * X_ROW + (left + tap) * X_COLUMN;
        if (weight != 0) EACH(plane, PLANES) EACH(lane, LANES)
            line[plane * OWN + c * LANES + lane] += weight * x_load(x_plane(plane_of(plane)) + at + lane);
    }
}

void repeat_with_care() {
    int first_step = 0;
    [[dont_unroll]] for (row = top; row < bottom; row++) {
        float line[LINE];
        EACH(i, LINE) line[i] = 0;
#if GROWS
        [[dont_unroll]] for (int k = 0; k < TAPS; k++) add_with_care(line, firsts[row - top] + k, WEIGHT(row - top, k));
#else
        while (firsts[first_step] + TAPS <= row) first_step++;
        [[dont_unroll]] for (int step = first_step; firsts[step] <= row; step++)
            add_with_care(line, start + step, WEIGHT(step, row % TAPS));
#endif
        store(row, line);
    }
}

#if GROWS
int next_first;

void advance(int turn) {
    EACH(k, TAPS - 1) kept[k] = kept[k + 1];
    filter_across(turn, kept[TAPS - 1]);
    watch(kept[TAPS - 1]);
    source++;
    [[dont_unroll]] for (; next_first == source - TAPS; row++) {
        float line[LINE];
        next_first = firsts[row - top + 1];
        EACH(i, LINE) line[i] = 0;
        EACH(k, TAPS) EACH(i, LINE) line[i] += WEIGHT(row - top, k) * kept[k][i];
        store(row, line);
    }
}
#else
int oldest;  // row % TAPS

#if DOWN_FIRST
uvec4 present[BATCH][ITEMS];
int waiting = 0;  // rows in shared memory

void flush() {
    barrier();
    if (has_tile) [[dont_unroll]] for (int turn = 0; turn < waiting; turn++) {
        float line[LINE];
        filter_across(turn, line);
        watch(line);
        store(row - waiting + turn, line);
    }
    barrier();
    waiting = 0;
}

void deliver(float line[KEPT_LINE]) {
    EACH(item, ITEMS) EACH(part, CELLS) {
        uvec4 words = uvec4(0);
        EACH(i, CELL) words[i] = floatBitsToUint(line[item * X_RUN + part * CELL + i]);
        OWN_CELL(waiting, item, part) = CELL_OF(words, 0);
    }
    waiting++;
}
#else
void deliver(float line[LINE]) {
    watch(line);
    store(row, line);
}
#endif

void finish_rows(int until) {
    [[dont_unroll]] while (row < until) {
        EACH(k, TAPS) if (k == oldest) {
            if (row >= top) deliver(kept[k]);
            EACH(i, KEPT_LINE) kept[k][i] = 0;
        }
        oldest = oldest == TAPS - 1 ? 0 : oldest + 1;
        row++;
#if DOWN_FIRST
        if (any(bvec2(waiting == STAGED_ROWS, row == bottom))) flush();
#endif
    }
}

void advance(int turn) {
    float line[KEPT_LINE];
    finish_rows(firsts[source - start]);
#if DOWN_FIRST
    EACH(i, KEPT_LINE) line[i] = ELEMENT(x, present[turn][i / X_RUN], i % X_RUN);
#else
    filter_across(turn, line);
#endif
    EACH(k, TAPS) EACH(i, KEPT_LINE) kept[k][i] += WEIGHT(source - start, k) * line[i];
    source++;
}
#endif

void main() {
    uint group = group_index();
    if (group >= p.groups) return;
    uint first_tile = peel(group, p.columns) * p.tiles.value;
    uint last_tile = min(first_tile + p.tiles.value, ceil_divide(Y_WIDTH, COLUMNS)) - 1;
    uint left = uint(column_spans_load(2 * first_tile)) / X_ACROSS * X_ACROSS;
    uint right = column_spans_load(2 * last_tile) + column_spans_load(2 * last_tile + 1);
    int first_step = int(peel(group, p.rows)) * p.steps;
#if GROWS
    row = top = first_step;
    bottom = min(top + p.steps, Y_HEIGHT);
    source = start = next_first = row_spans_load(2 * top);
    end = row_spans_load(2 * bottom - 2) + TAPS;
#else
    // A strip owns the rows of y from the first that its first step meets, and those also read some earlier rows of x.
    source = start = max(first_step - p.overlap, 0);
    end = min(first_step + p.steps, X_HEIGHT);
    top = first_step > 0 ? row_spans_load(2 * first_step) : 0;
    row = first_step > 0 ? row_spans_load(2 * start) : 0;
    bottom = end < X_HEIGHT ? row_spans_load(2 * end) : Y_HEIGHT;
    oldest = row % TAPS;
#endif
    find_sources(group * PLANES * DEPTH, left, right);
    load(start);
    if (GROWS != 0) fill_table(top, bottom, 0x7fffffff);
    else fill_table(start, end, bottom);
    find_tile(group * PLANES * DEPTH, first_tile, last_tile, left);
    EACH(k, TAPS) EACH(i, KEPT_LINE) kept[k][i] = 0;

#if DOWN_FIRST
    barrier();
    [[dont_unroll]] while (source < end) {
        present = coming;
        load(source + BATCH);
        TIMES(BATCH, advance)
    }
#else
    [[dont_unroll]] for (int batch = start; batch < end; batch += BATCH) {
        EACH(turn, BATCH) EACH(i, ITEMS) EACH(part, CELLS) OWN_CELL(turn, i, part) = CELL_OF(coming[turn][i], part);
        load(batch + BATCH);  // before the barrier, or the compiler sinks it below the arithmetic
        barrier();
        if (has_tile) TIMES(BATCH, advance)
        barrier();
    }
    if (!has_tile) return;
#endif
#if !GROWS
    finish_rows(bottom);
#endif
    if (has_tile && any(bvec2(isinf(alarm), isnan(alarm)))) repeat_with_care();
}
