#version 460
// The rotary embedding of one or two tensors, whose rows have WIDTH columns. The first TURNED columns are pairs: with
// INTERLEAVED neighbours, and otherwise a column in each half. The other columns, and the rows that are skipped, are copied.
//
// An invocation computes a run of LANES columns. generated.glsl defines compute(run), which finds the run's tensor and
// row, and calls TURN with the row's offset in each of the four operands.
#include "prelude.glsl"
#include "lanes.glsl"
layout(local_size_x = THREADS) in;

const uint HALF = TURNED / 2, RUNS = WIDTH / LANES;
#define side_of(column) (INTERLEAVED != 0 ? (column) % 2 : (column) / HALF)
#define pair_of(column) (INTERLEAVED != 0 ? (column) / 2 : (column) % HALF)

// Element `column` of a row is in one access with its neighbours if t_PACKED, and otherwise where `offset` says.
#define FETCH(t, into, row, column, offset) \
    if (t##_PACKED != 0) FETCH_PACKED(t, into, row + offset(t, (column)), 1) \
    else UNROLLED(lane, LANES) into[lane] = t##_load(row + offset(t, (column) + lane));
#define in_row(t, column) ((column) * t##_STEP)
#define in_table(t, column) (side_of(column) * t##_SIDE + pair_of(column) * t##_PAIR)

#define TURN(x, cos, sin, y, run, is_skipped, x_row, cos_row, sin_row, y_row) { \
    uint column = run % RUNS * LANES, turned = min(column, TURNED - LANES); \
    real own[4], other[4], cosines[4], sines[4]; \
    FETCH(x, own, x_row, column, in_row) \
    if (INTERLEAVED != 0 && LANES == 4) UNROLLED(lane, 4) other[lane] = own[lane ^ 1]; \
    else FETCH(x, other, x_row, INTERLEAVED != 0 ? turned ^ 1 : (turned + HALF) % TURNED, in_row) \
    FETCH(cos, cosines, cos_row, turned, in_table) \
    FETCH(sin, sines, sin_row, turned, in_table) \
    UNROLLED(lane, LANES) { \
        real sine = side_of(turned + lane) == 0 ? -sines[lane] : sines[lane]; \
        own[lane] = any(bvec2(is_skipped, column >= TURNED)) ? own[lane] : own[lane] * cosines[lane] + other[lane] * sine; \
    } \
    if (y##_PACKED != 0) PUT_PACKED(y, own, y_row + column, 1) \
    else PUT_EACH(y, own, y_row + in_row(y, column), y##_STEP) \
}

#include "generated.glsl"

void main() {
    if (thread_index() < p.runs) compute(thread_index());
}
