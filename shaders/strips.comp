#version 460
// A resize, or its gradient, with taps from tables and one axis at a time, so that the work for an element is the
// sum of the two filters' lengths and not their product.
//
// A strip is four rows of one plane of y. A workgroup takes p.strips of them, p.span columns wide. It
// first filters down the rows, where whole runs of x share their weights, into shared memory; then across from there.
// Runs lie along the row. p.threads counts the strips.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#define WHOLE_ROWS
#include "planes.glsl"
INPUT(row_spans)
INPUT(row_weights)
INPUT(column_spans)
INPUT(column_weights)

const int DEPTH = 4;  // rows whose loads are in flight together

// [element of the run][strip][run], with the four rows in a vector. The padding spreads a run over the banks.
const uint PITCH = CAPACITY / X_RUN + 8 / X_RUN;
shared vec4 filtered[X_RUN * PITCH];
shared uvec2 targets[MAX_STRIPS];  // a strip's address in y, and how many rows y has from there on

void filter_down(uint item, uint first_strip, uint left, uint right) {
    uint strip = item, run = peel(strip, p.strip_runs), column = left + run * X_RUN;
    Place at = locate(first_strip + strip);
    if (run == 0) targets[strip] = uvec2(at.y_base + 4 * at.row * Y_ROW, Y_HEIGHT - 4 * at.row);
    if (column >= right) return;
    int top = row_spans_load(2 * at.row), count = row_spans_load(2 * at.row + 1);
    uint source = at.x_base + top * X_ROW + column * X_COLUMN;
    float totals[4][X_RUN];
    UNROLLED(j, 4) UNROLLED(i, X_RUN) totals[j][i] = 0;
    for (int step = 0; step < count; step += DEPTH) {
        float values[DEPTH][X_RUN];
        vec4 weights[DEPTH];
        UNROLLED(deep, DEPTH) {
            int r = min(step + int(deep), count - 1);
            fetch(true, source + r * X_ROW, values[deep]);
            weights[deep] = row_weights_load4(r * p.rows.value + at.row);
        }
        // A tap with no weight is left out, or an infinity there would become a NaN here.
        UNROLLED(deep, DEPTH) if (step + deep < count) UNROLLED(j, 4) if (weights[deep][j] != 0)
            UNROLLED(i, X_RUN) totals[j][i] += weights[deep][j] * values[deep][i];
    }
    UNROLLED(i, X_RUN) filtered[i * PITCH + item] = vec4(totals[0][i], totals[1][i], totals[2][i], totals[3][i]);
}

void filter_across(uint column, uint left, uint strip, uint strip_step, uint strips) {
    float weights[Y_RUN][TAPS];
    uint sources[Y_RUN][TAPS];
    UNROLLED(c, Y_RUN) {
        uint first = column_spans_load(2 * (column + c)) - left;
        UNROLLED(k, TAPS) {
            weights[c][k] = k < p.taps ? column_weights_load(k * Y_WIDTH + column + c) : 0;
            sources[c][k] = (first + k) % X_RUN * PITCH + (first + k) / X_RUN;
        }
    }
    for (; strip < strips; strip += strip_step) {
        vec4 totals[Y_RUN];
        UNROLLED(i, Y_RUN) totals[i] = vec4(0);
        UNROLLED(c, Y_RUN) UNROLLED(k, TAPS) if (weights[c][k] != 0)
            totals[c] += weights[c][k] * filtered[strip * p.strip_runs.value + sources[c][k]];
        uvec2 target = targets[strip];
        UNROLLED(j, 4) if (j < target.y) {
            float some[Y_RUN];
            UNROLLED(i, Y_RUN) some[i] = totals[i][j];
            put(target.x + j * Y_ROW + column * Y_COLUMN, some);
        }
    }
}

void main() {
    uint group = group_index(), t = gl_LocalInvocationID.x;
    if (group >= p.groups) return;
    uint first_column = peel(group, p.columns) * p.span, end_column = min(first_column + p.span, Y_WIDTH);
    uint first_strip = group * p.strips, strips = min(p.strips, p.threads - first_strip);
    uint left = uint(column_spans_load(2 * first_column)) / X_RUN * X_RUN;
    uint right = column_spans_load(2 * end_column - 2) + column_spans_load(2 * end_column - 1);

    for (uint item = t; item < strips * p.strip_runs.value; item += THREADS) filter_down(item, first_strip, left, right);
    barrier();

    // An invocation keeps one column's weights for several strips.
    uint strip_step = max(divide(THREADS, p.slots), 1);
    for (uint item = t; item < p.slots.value * strip_step; item += THREADS) {
        uint strip = item, slot = peel(strip, p.slots), column = first_column + slot * Y_RUN;
        if (column < end_column) filter_across(column, left, strip, strip_step, strips);
    }
}
