#version 460
// Depthwise convolution, plain or transposed, with the weights in registers. Each step adds its rows of x to the KEPT
// unfinished rows of y, and the first PHASES of those are then complete.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "depthwise_sliding.glsl"
INPUT(w)
#include "epilogue.glsl"
RUN_OUTPUT(y, Y_RUN_BYTES)

real weights[FAN_IN * KERNEL_Y][KERNEL_X][CHANNELS], sums[KEPT][LINE];

void store(int phase) {
    uint row = step * PHASES + p.y_top + phase, at = y_corner + row * p.y_row;
    if (!all(bvec3(step >= first, step < end, row < uint(p.y_height)))) return;
    real line[LINE] = sums[phase];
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

void add(int turn, int source) {
    real loaded[LOADS * X_RUN];
    take_x(turn, source, loaded);
    EACH_TAP_DOWN(source, ky) {
        real line[LINE] = sums[SLOT(source, ky)], own[KERNEL_X][CHANNELS] = weights[source / ROWS * KERNEL_Y + ky];
        EACH_TAP_ACROSS(kx, j) EACH(c, CHANNELS) line[j * CHANNELS + c] += own[kx][c] * loaded[CELL(j, kx) * CHANNELS + c];
        sums[SLOT(source, ky)] = line;
    }
}

#define ADD(source) add(turn, source)
void advance(int turn) {
    TIMES(SOURCES, ADD)
    EACH(phase, PHASES) store(phase);
    EACH(slot, KEPT) EACH(i, LINE) sums[slot][i] = slot + PHASES < KEPT ? sums[(slot + PHASES) % KEPT][i] : real(0);
    step++;
}

void main() {
    uint n = thread_index();
    if (n >= p.threads) return;
    if (CHANNELS_FIRST != 0) channel = peel(n, p.channels);
    uint tile = peel(n, p.tiles), strip = peel(n, p.strips);
    if (CHANNELS_FIRST == 0) channel = peel(n, p.channels);
    enter(n, strip, tile);
    step = first - (KEPT / PHASES - 1);
    EACH(turn, AHEAD) EACH(source, SOURCES) load_x(turn, source, step + turn);
    EACH(ky, FAN_IN * KERNEL_Y) EACH(kx, KERNEL_X) {
        uint at = (ky * KERNEL_X + kx) * p.w_tap + channel * CHANNELS;
        EACH(c, CHANNELS) weights[ky][kx][c] = real(CHANNELS < 4 ? w_load(at + c) : w_load4(at / 4 + c / 4)[c % 4]);
    }
    EACH(slot, KEPT) EACH(i, LINE) sums[slot][i] = 0;
    [[dont_unroll]] while (step < end) TIMES(AHEAD, advance)
}
