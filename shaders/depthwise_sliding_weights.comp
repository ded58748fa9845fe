#version 460
// The weight gradient of a depthwise convolution, in p.parts partial sums that a reduction adds in a fixed order.
// An invocation keeps the sums of all taps and the last KEPT rows of the gradient y, and takes every p.parts-th strip.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "depthwise_sliding.glsl"
INPUT(y)
RUN_INPUT(y, Y_RUN_BYTES)
OUTPUT(partial)

uvec4 y_ring[AHEAD][Y_RUNS];
real grads[KEPT][LINE], sums[KERNEL_Y][KERNEL_X][CHANNELS];

void load_y(int turn, int row) {
    EACH(run, Y_RUNS) {
        y_ring[turn][run] = uvec4(0);
        if (all(bvec2(uint(row) < uint(min(end, p.y_height)), y_left + run < p.y_width)))
            y_ring[turn][run] = y_run(y_corner + row * p.y_row + run * Y_COLUMN);
    }
}

void take_y(int turn, int slot) {
    EACH(i, LINE) grads[slot][i] = ELEMENT(y, y_ring[turn][i / Y_RUN], i % Y_RUN);
}

void add(int turn, int source) {
    real loaded[LOADS * X_RUN];
    take_x(turn, source, loaded);
    EACH_TAP_DOWN(source, ky) {
        real line[LINE] = grads[SLOT(source, ky)];
        EACH_TAP_ACROSS(kx, j) EACH(c, CHANNELS) sums[ky][kx][c] += line[j * CHANNELS + c] * loaded[CELL(j, kx) * CHANNELS + c];
    }
}

#define ADD(source) add(turn, source)
// A step is numbered by the newest row of y that it reads.
void advance(int turn) {
    EACH(slot, KEPT - 1) grads[slot] = grads[slot + 1];
    take_y(turn, KEPT - 1);
    load_y(turn, step + AHEAD);
    TIMES(SOURCES, ADD)
    step++;
}

void main() {
    uint n = thread_index(), part = n;
    if (n >= p.threads) return;
    channel = CHANNELS_FIRST != 0 ? peel(part, p.channels) : divide(n, p.parts);
    if (CHANNELS_FIRST == 0) part -= channel * p.parts.value;
    EACH(ky, KERNEL_Y) EACH(kx, KERNEL_X) EACH(c, CHANNELS) sums[ky][kx][c] = 0;
    [[dont_unroll]] for (uint item = part; item < p.items; item += p.parts.value) {
        uint image = item, tile = peel(image, p.tiles), strip = peel(image, p.strips);
        enter(image, strip, tile);
        step = first;
        EACH(slot, KEPT - 1) {
            load_y(0, first - (KEPT - 1) + slot);
            take_y(0, slot + 1);
        }
        EACH(turn, AHEAD) {
            load_y(turn, first + turn);
            EACH(source, SOURCES) load_x(turn, source, first + turn);
        }
        [[dont_unroll]] while (step < end) TIMES(AHEAD, advance)
    }
    EACH(ky, KERNEL_Y) EACH(kx, KERNEL_X) EACH(c, CHANNELS)
        partial_store(((ky * KERNEL_X + kx) * p.threads + n) * CHANNELS + c, sums[ky][kx][c]);
}
