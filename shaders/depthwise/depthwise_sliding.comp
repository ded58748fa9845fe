#version 460
// Depthwise convolution, plain or transposed, with the weights in registers; its weight gradient; or both at once.
//
// An invocation walks down a strip of TILE columns of y, for CHANNELS channels. Each step meets KEPT rows of y, and is
// the last to meet the first PHASES of them. For the result, it adds its rows of x to those. For the gradient, it
// multiplies them with the same rows of z, which is laid out as y is. A backward pass has both, from one reading of x:
// there x is the output's gradient, y the input's, and z the input.
//
// Runs lie along the channels if CHANNELS_FIRST, and along the row otherwise. Strides count runs.
// The geometry comes as tables, which unrolling folds away. Each step loads the rows of x at ROW_OFFSETS, and of each
// the runs at RUN_OFFSETS. CELLS is [column of y][tap across], and says which loaded column that reads. SLOTS is
// [loaded row][tap down], and says which of the KEPT rows of y that feeds. -1 means none.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "runs.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor blocks, tiles, strips;  // a block is ACROSS invocations, each with channels of its own
    uint channels, items, parts;
    int steps;  // the steps in a strip
    uint x_image, x_channel, x_row, x_column, x_width, y_image, y_channel, y_row, y_column, y_width;
    int x_height, x_top, x_left, y_height, y_top;
    uint w_tap;
} p;
INPUT(x)
RUN_INPUT(x, X_RUN_BYTES)

const int X_ACROSS = X_RUN / CHANNELS, Y_ACROSS = Y_RUN / CHANNELS;  // columns in a run
const int LINE = TILE * CHANNELS, Y_RUNS = TILE / Y_ACROSS;
const int ROWS = SOURCES / FAN_IN;  // the rows that a step loads of each input channel
const int EARLY = KEPT / PHASES - 1;  // steps before the first rows are complete
#define X_COLUMN (X_ACROSS > 1 ? 1u : p.x_column)
#define Y_COLUMN (Y_ACROSS > 1 ? 1u : p.y_column)

int row_offsets[] = int[](ROW_OFFSETS), run_offsets[] = int[](RUN_OFFSETS), cells[] = int[](CELLS), slots[] = int[](SLOTS);
uvec4 ring[AHEAD][SOURCES][LOADS];  // rows are loaded AHEAD steps before they are used
uint channel, x_corner, x_left, x_rows, y_corner, y_left;
int step, first, end;

// An index that is never used must still be in range.
#define SLOT(source, ky) max(slots[source % ROWS * KERNEL_Y + ky], 0)
#define CELL(j, kx) max(cells[j * KERNEL_X + kx], 0)
#define EACH_TAP_DOWN(source, ky) EACH(ky, KERNEL_Y) if (slots[source % ROWS * KERNEL_Y + ky] >= 0)
#define EACH_TAP_ACROSS(kx, j) EACH(kx, KERNEL_X) EACH(j, TILE) if (cells[j * KERNEL_X + kx] >= 0)

void load_x(int turn, int source, int at_step) {
    uint row = at_step * ROW_ADVANCE + p.x_top + row_offsets[source % ROWS];
    uint at = x_corner + source / ROWS * p.x_channel + row * p.x_row;
    EACH(i, LOADS) {
        ring[turn][source][i] = uvec4(0);
        if (all(bvec2(row < x_rows, x_left + run_offsets[i] < p.x_width))) ring[turn][source][i] = x_run(at + run_offsets[i] * X_COLUMN);
    }
}

#if RESULT
INPUT(w)
#include "epilogue.glsl"
RUN_OUTPUT(y, Y_RUN_BYTES)
real weights[FAN_IN * KERNEL_Y][KERNEL_X][CHANNELS], totals[KEPT][LINE];

void load_weights() {
    EACH(ky, FAN_IN * KERNEL_Y) EACH(kx, KERNEL_X) {
        uint at = (ky * KERNEL_X + kx) * p.w_tap + channel * CHANNELS;
        EACH(c, CHANNELS) weights[ky][kx][c] = real(CHANNELS < 4 ? w_load(at + c) : w_load4(at / 4 + c / 4)[c % 4]);
    }
}

void store(int phase) {
    uint row = step * PHASES + p.y_top + phase, at = y_corner + row * p.y_row;
    if (!all(bvec3(step >= first, step < end, row < uint(p.y_height)))) return;
    real line[LINE] = totals[phase];
    EACH(run, Y_RUNS) if (run == 0 || y_left + run < p.y_width) EACH(i, Y_RUN / LANES) {
        Operands operands = operands_at((at + run * Y_COLUMN) * Y_RUN + i * LANES, channel * CHANNELS + i * LANES % CHANNELS);
        EACH(at_lane, LANES) {
            real value = line[run * Y_RUN + i * LANES + at_lane];
            EPILOGUE_LANE
            line[run * Y_RUN + i * LANES + at_lane] = value;
        }
    }
    EACH(run, Y_RUNS) if (run == 0 || y_left + run < p.y_width) PUT_RUN(y, at + run * Y_COLUMN, line, run * Y_RUN, Y_RUN)
}
#endif

#if GRADIENT
INPUT(z)
RUN_INPUT(z, Y_RUN_BYTES)
#include "depthwise_sums.glsl"
uvec4 z_ring[AHEAD][PHASES][Y_RUNS];
real factors[KEPT][LINE], sums[SUMS];
uint block, part;

// Loads the rows of z that this step is the first to meet. Rows of other strips count as zero.
void load_z(int turn, int at_step) {
    EACH(phase, PHASES) EACH(run, Y_RUNS) {
        uint row = (at_step + EARLY) * PHASES + p.y_top + phase;
        z_ring[turn][phase][run] = uvec4(0);
        if (all(bvec3(at_step + EARLY < end, row < uint(p.y_height), y_left + run < p.y_width)))
            z_ring[turn][phase][run] = z_run(y_corner + row * p.y_row + run * Y_COLUMN);
    }
}

void put_sum(uint across, uint index, real total) {
    uint own = block * ACROSS + across, tap = index / CHANNELS;
    if (own < p.channels) put_tap(own * CHANNELS + index % CHANNELS, FLIPPED != 0 ? KERNEL_Y * KERNEL_X - 1 - tap : tap, part, total);
}
#endif

void add(int turn, int source) {
    real loaded[LOADS * X_RUN];  // [column][channel]
    EACH(i, LOADS * X_RUN) loaded[i] = ELEMENT(x, ring[turn][source][i / X_RUN], i % X_RUN);
    load_x(turn, source, step + AHEAD);
#if RESULT
    EACH_TAP_DOWN(source, ky) {
        real line[LINE] = totals[SLOT(source, ky)], own[KERNEL_X][CHANNELS] = weights[source / ROWS * KERNEL_Y + ky];
        EACH_TAP_ACROSS(kx, j) EACH(c, CHANNELS) line[j * CHANNELS + c] += own[kx][c] * loaded[CELL(j, kx) * CHANNELS + c];
        totals[SLOT(source, ky)] = line;
    }
#endif
#if GRADIENT
    EACH_TAP_DOWN(source, ky) {
        real line[LINE] = factors[SLOT(source, ky)];
        EACH_TAP_ACROSS(kx, j) EACH(c, CHANNELS)
            sums[(ky * KERNEL_X + kx) * CHANNELS + c] += line[j * CHANNELS + c] * loaded[CELL(j, kx) * CHANNELS + c];
    }
#endif
}

#define ADD(source) add(turn, source)
void advance(int turn) {
#if GRADIENT
    EACH(slot, KEPT - PHASES) factors[slot] = factors[slot + PHASES];
    EACH(phase, PHASES) EACH(i, LINE) factors[KEPT - PHASES + phase][i] = ELEMENT(z, z_ring[turn][phase][i / Y_RUN], i % Y_RUN);
    load_z(turn, step + AHEAD);
#endif
    TIMES(SOURCES, ADD)
#if RESULT
    EACH(phase, PHASES) store(phase);
    EACH(slot, KEPT) EACH(i, LINE) totals[slot][i] = slot + PHASES < KEPT ? totals[(slot + PHASES) % KEPT][i] : real(0);
#endif
    step++;
}

void enter(uint image, uint strip, uint tile) {
    x_left = tile * X_ADVANCE + p.x_left;
    y_left = tile * Y_RUNS;
    x_corner = image * p.x_image + channel / FAN_OUT * FAN_IN * p.x_channel + x_left * X_COLUMN;
    y_corner = image * p.y_image + channel * p.y_channel + y_left * Y_COLUMN;
    first = int(strip) * p.steps;
    end = first + p.steps;
    x_rows = clamp((end - 1) * ROW_ADVANCE + p.x_top + row_offsets[ROWS - 1] + 1, 0, p.x_height);
    step = first - EARLY;
    EACH(turn, AHEAD) EACH(source, SOURCES) load_x(turn, source, step + turn);
#if RESULT
    EACH(slot, KEPT) EACH(i, LINE) totals[slot][i] = 0;
#endif
#if GRADIENT
    EACH(turn, AHEAD) load_z(turn, step + turn);
    EACH(slot, KEPT) EACH(i, LINE) factors[slot][i] = 0;
#endif
}

void walk() {
    [[dont_unroll]] while (step < end) TIMES(AHEAD, advance)
}

#if GRADIENT
// The workgroups of a block of channels take turns at its strips, and each gives one of p.parts partial sums.
void main() {
    uint t = gl_LocalInvocationID.x;
    part = group_index();
    if (part >= p.groups) return;
    block = peel(part, p.blocks);
    channel = block * ACROSS + t % ACROSS;
    EACH(i, SUMS) sums[i] = 0;
    if (all(bvec2(channel < p.channels, t / ACROSS < ALONG))) {
#if RESULT
        load_weights();
#endif
        [[dont_unroll]] for (uint item = part * ALONG + t / ACROSS; item < p.items; item += p.parts * ALONG) {
            uint image = item, tile = peel(image, p.tiles), strip = peel(image, p.strips);
            enter(image, strip, tile);
            walk();
        }
    }
    add_up(sums);
}
#else
void main() {
    uint n = thread_index();
    if (n >= p.items * p.channels) return;
    if (CHANNELS_FIRST != 0) channel = peel(n, p.blocks);
    uint tile = peel(n, p.tiles), strip = peel(n, p.strips);
    if (CHANNELS_FIRST == 0) channel = peel(n, p.blocks);
    enter(n, strip, tile);
    load_weights();
    walk();
}
#endif
