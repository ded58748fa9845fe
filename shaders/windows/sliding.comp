#version 460
// A resize, or its gradient, whose weights repeat and whose filter is wide. ROW_TILE is one period.
//
// A workgroup walks down p.periods periods, TILES tiles wide and DEPTH planes deep, where a plane is LANES channels.
// It brings BATCH periods of x at a time into shared memory, while the next ones load. An invocation filters each row
// across once, and keeps in registers what later periods need of it.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "planes.glsl"
#include "bands.glsl"

const int SPAN = (ROW_REACH + ROW_STEP - 1) / ROW_STEP;  // periods that read one row
// NEW_TAP is which tap a period's new row number r is, for the period that comes `later` periods after it.
#define NEW_TAP(r, later) (ROW_REACH - ROW_STEP + (r) - (later) * ROW_STEP)

// A tile advances by OWN runs. `staged` is [row][run of the OWN][tile and plane], so that neighbouring invocations read
// neighbouring cells.
const int OWN = COLUMN_TILE / COLUMN_PHASES * COLUMN_STEP / X_ACROSS, WIDTH = TILES + (LOADS - 1) / OWN;
const int PITCH = WIDTH * DEPTH, CELLS = BATCH * ROW_STEP * OWN * PITCH;
const int ITEMS = (CELLS / JOINED + THREADS - 1) / THREADS;  // loads for an invocation, of JOINED planes each
#define CELL_BYTES X_RUN_BYTES
#include "staging.glsl"
shared Cell staged[CELLS];

// Each step finds its weights in a table, so that the rows at an edge need no branch.
#if ROW_PHASES > ROW_STEP  // y has more rows than x, so the filtered rows of x are kept
const int KEPT = ROW_REACH, WEIGHTS = ROW_PHASES * ROW_REACH;
#define LATER(w) 0
#define OWN_TAP(w) ((w) / ROW_PHASES)
#else  // otherwise the unfinished rows of y are kept
const int KEPT = SPAN * ROW_PHASES, WEIGHTS = ROW_STEP * KEPT;
#define LATER(w) ((w) % KEPT / ROW_PHASES)
#define OWN_TAP(w) NEW_TAP((w) / KEPT, LATER(w))
#endif
#define BAND_AT(row, w) ROW_band[(row) * ROW_REACH + max(OWN_TAP(w), 0)]
#define COUNTS(w) all(bvec2(OWN_TAP(w) >= 0, BAND_AT((w) % ROW_PHASES, w) != 0))
const int FOURS = (WEIGHTS + 3) / 4, STEPS = (MAX_PERIODS + SPAN + BATCH - 2) / BATCH * BATCH;
shared vec4 table[STEPS * FOURS];

float ROW_band[] = float[](ROW_BAND), COLUMN_band[] = float[](COLUMN_BAND), COLUMN_weights[COLUMN_TILE][COLUMN_REACH];
float kept[KEPT][LINE];
uvec4 coming[ITEMS];
uint sources[ITEMS], source_rows[ITEMS], x_rows, own_cell, target;
int period, first, end, columns_left;

void fill_table(uint step) {
    vec4 fours[FOURS];
    EACH(four, FOURS) fours[four] = vec4(0);
    EACH(w, WEIGHTS) {
        int phase = w % ROW_PHASES, row = (period + int(step) + LATER(w)) * ROW_PHASES + phase;
        float weight = BAND_AT(phase, w);
        EACH(e, ROW_LEAD + ROW_TRAIL)
            weight = mix(weight, BAND_AT(ROW_PHASES + e, w), all(bvec2(EDGE_FITS(ROW, e, phase), row == EDGE_TARGET(ROW, e, Y_HEIGHT))));
        fours[w / 4][w % 4] = weight;
    }
    EACH(four, FOURS) table[step * FOURS + four] = fours[four];
}

void find_sources(uint first_plane, int left) {
    EACH(i, ITEMS) {
        uint cell = (gl_LocalInvocationID.x + i * THREADS) * JOINED, row = cell / (OWN * PITCH);
        uint tile = LANES > 1 ? cell % PITCH / DEPTH : cell % WIDTH, run = tile * OWN + cell / PITCH % OWN;
        uint plane = first_plane + (LANES > 1 ? cell % DEPTH : cell % PITCH / WIDTH), column = left + run * X_ACROSS;
        bool wanted = all(bvec4(cell < CELLS, run < (TILES - 1) * OWN + LOADS, plane < p.planes, column < uint(X_WIDTH)));
        uint channel = peel(plane, p.channels) * LANES;
        sources[i] = X_ORIGIN + plane * X_IMAGE + channel * X_CHANNEL + row * X_ROW + column * X_COLUMN;
        source_rows[i] = wanted ? row : 0x80000000u;
    }
}

void load(int from_period) {
    int top = START(ROW, from_period) + NEW_TAP(0, 0);
    EACH(i, ITEMS) {
        uint at = (sources[i] + top * X_ROW) / (X_RUN * JOINED);
        coming[i] = uvec4(0);
        if (source_rows[i] + top < x_rows) coming[i] = JOINED > 1 ? x_bits(at) : x_run(at);
    }
}

void stage() {
    EACH(i, ITEMS) {
        uint cell = (gl_LocalInvocationID.x + i * THREADS) * JOINED;
        if (i < ITEMS - 1 || cell < CELLS) EACH(part, JOINED) staged[cell + part] = CELL_OF(coming[i], part);
    }
}

void filter_across(int row, out float line[LINE]) {
    float loaded[LOADS * X_RUN];
    EACH(run, LOADS) {
        uvec4 words = WORDS_OF(staged[own_cell + (row * OWN + run % OWN) * PITCH + run / OWN * (LANES > 1 ? DEPTH : 1)]);
        EACH(i, X_RUN) loaded[run * X_RUN + i] = ELEMENT(x, words, i);
    }
    EACH(i, LINE) {
        int column = i / LANES;
        line[i] = 0;
        EACH_TAP(COLUMN, column, k) line[i] += COLUMN_weights[column][k] * loaded[TAP(i, k)];
    }
}

void store(int phase, float line[LINE]) {
    int row = period * ROW_PHASES + phase;
    if (phase == 0 || row < end) EACH(i, LINE / Y_RUN) if (i == 0 || i * Y_ACROSS < columns_left)
        PUT_RUN(y, target + row * Y_ROW_RUNS + i * (Y_ACROSS * Y_COLUMN / Y_RUN), line, i * Y_RUN, Y_RUN)
}

#define WEIGHT(w) table[(period - first + SPAN - 1) * FOURS + (w) / 4][(w) % 4]
#define HAS_RESULTS all(bvec2(period >= first, period * ROW_PHASES < end))

#if ROW_PHASES > ROW_STEP
void advance(int turn) {
    EACH(k, KEPT - ROW_STEP) kept[k] = kept[k + ROW_STEP];
    EACH(r, ROW_STEP) filter_across(turn * ROW_STEP + r, kept[NEW_TAP(r, 0)]);
    if (HAS_RESULTS) {
        float totals[ROW_PHASES][LINE];
        EACH(phase, ROW_PHASES) EACH(i, LINE) totals[phase][i] = 0;
        EACH(w, WEIGHTS) if (COUNTS(w)) {
            float weight = WEIGHT(w);
            EACH(i, LINE) totals[w % ROW_PHASES][i] += weight * kept[OWN_TAP(w)][i];
        }
        EACH(phase, ROW_PHASES) store(phase, totals[phase]);
    }
    period++;
}
#else
void add(int turn, int r) {
    float line[LINE];
    filter_across(turn * ROW_STEP + r, line);
    EACH(j, KEPT) if (COUNTS(r * KEPT + j)) {
        float weight = WEIGHT(r * KEPT + j);
        EACH(i, LINE) kept[j][i] += weight * line[i];
    }
}

#define ADD(r) add(turn, r)
void advance(int turn) {
    EACH(j, KEPT - ROW_PHASES) kept[j] = kept[j + ROW_PHASES];
    EACH(phase, ROW_PHASES) EACH(i, LINE) kept[KEPT - ROW_PHASES + phase][i] = 0;
    TIMES(ROW_STEP, ADD)
    if (HAS_RESULTS) EACH(phase, ROW_PHASES) store(phase, kept[phase]);
    period++;
}
#endif

void main() {
    uint group = group_index(), t = gl_LocalInvocationID.x;
    if (group >= p.groups) return;
    int first_tile = int(peel(group, p.columns)) * TILES;
    first = int(peel(group, p.rows)) * p.periods;
    period = first - (SPAN - 1);
    int last = min((first + p.periods) * ROW_PHASES, Y_HEIGHT);
    x_rows = clamp(START(ROW, first + p.periods - 1) + ROW_REACH, 0, X_HEIGHT);
    find_sources(group * DEPTH, START(COLUMN, first_tile) - COLUMN_SKEW);
    load(period);
    for (uint step = t; step < STEPS; step += THREADS) fill_table(step);

    uint depth = LANES > 1 ? t % DEPTH : t / TILES, plane = group * DEPTH + depth;
    int tile = first_tile + int(LANES > 1 ? t / DEPTH : t % TILES);
    own_cell = LANES > 1 ? t : depth * WIDTH + t % TILES;
    columns_left = Y_WIDTH - tile * COLUMN_TILE;
    end = all(bvec2(plane < p.planes, columns_left > 0)) ? last : 0;
    uint channel = peel(plane, p.channels) * LANES;
    target = (plane * Y_IMAGE + channel * Y_CHANNEL + tile * COLUMN_TILE * Y_COLUMN) / Y_RUN;
    FIND_WEIGHTS(COLUMN, tile, Y_WIDTH)
    EACH(j, KEPT) EACH(i, LINE) kept[j][i] = 0;  // never stored, but NVIDIA's compiler is wrong about a shift of undefined values

    [[dont_unroll]] while (period * ROW_PHASES < last) {
        stage();
        load(period + BATCH);  // before the barrier, or the compiler sinks it below the arithmetic
        barrier();
        TIMES(BATCH, advance)
        barrier();
    }
}
