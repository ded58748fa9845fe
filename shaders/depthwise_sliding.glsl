// What the sliding depthwise kernels share. An invocation walks down a strip of TILE columns of y, for CHANNELS
// channels. Runs lie along the channels if CHANNELS_FIRST, and along the row otherwise. Strides count runs.
//
// The geometry comes as tables, which unrolling folds away. Each step loads the rows of x at ROW_OFFSETS, and of each
// the runs at RUN_OFFSETS. CELLS is [column of y][tap across], and says which loaded column that reads. SLOTS is
// [loaded row][tap down], and says which of the KEPT rows of y that feeds. -1 means none.
#include "runs.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor channels, tiles, strips, parts;
    uint threads, items;
    int steps;  // in a strip
    uint x_image, x_channel, x_row, x_column, x_width, y_image, y_channel, y_row, y_column, y_width;
    int x_height, x_top, x_left, y_height, y_top;
    uint w_tap;
} p;
INPUT(x)
RUN_INPUT(x, X_RUN_BYTES)

const int X_ACROSS = X_RUN / CHANNELS, Y_ACROSS = Y_RUN / CHANNELS;  // columns in a run
const int LINE = TILE * CHANNELS, Y_RUNS = TILE / Y_ACROSS;
#define X_COLUMN (X_ACROSS > 1 ? 1u : p.x_column)
#define Y_COLUMN (Y_ACROSS > 1 ? 1u : p.y_column)

const int ROWS = SOURCES / FAN_IN;  // of each input channel
int row_offsets[] = int[](ROW_OFFSETS), run_offsets[] = int[](RUN_OFFSETS), cells[] = int[](CELLS), slots[] = int[](SLOTS);
uvec4 ring[AHEAD][SOURCES][LOADS];  // rows are loaded AHEAD steps before they are used
uint channel, x_corner, x_left, x_rows, y_corner, y_left;
int step, first, end;

void enter(uint image, uint strip, uint tile) {
    x_left = tile * X_ADVANCE + p.x_left;
    y_left = tile * Y_RUNS;
    x_corner = image * p.x_image + channel / FAN_OUT * FAN_IN * p.x_channel + x_left * X_COLUMN;
    y_corner = image * p.y_image + channel * p.y_channel + y_left * Y_COLUMN;
    first = int(strip) * p.steps;
    end = first + p.steps;
    x_rows = clamp((end - 1) * ROW_ADVANCE + p.x_top + row_offsets[ROWS - 1] + 1, 0, p.x_height);
}

void load_x(int turn, int source, int at_step) {
    uint row = at_step * ROW_ADVANCE + p.x_top + row_offsets[source % ROWS];
    uint at = x_corner + source / ROWS * p.x_channel + row * p.x_row;
    EACH(i, LOADS) {
        ring[turn][source][i] = uvec4(0);
        if (all(bvec2(row < x_rows, x_left + run_offsets[i] < p.x_width))) ring[turn][source][i] = x_run(at + run_offsets[i] * X_COLUMN);
    }
}

// A row as [column][channel]. Its place in the ring is loaded again.
void take_x(int turn, int source, out real loaded[LOADS * X_RUN]) {
    EACH(i, LOADS * X_RUN) loaded[i] = ELEMENT(x, ring[turn][source][i / X_RUN], i % X_RUN);
    load_x(turn, source, step + AHEAD);
}

// An index that is never used must still be in range.
#define SLOT(source, ky) max(slots[source % ROWS * KERNEL_Y + ky], 0)
#define CELL(j, kx) max(cells[j * KERNEL_X + kx], 0)
#define EACH_TAP_DOWN(source, ky) EACH(ky, KERNEL_Y) if (slots[source % ROWS * KERNEL_Y + ky] >= 0)
#define EACH_TAP_ACROSS(kx, j) EACH(kx, KERNEL_X) EACH(j, TILE) if (cells[j * KERNEL_X + kx] >= 0)
