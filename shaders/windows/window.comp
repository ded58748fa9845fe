#version 460
// Pooling, resizing and their gradients, for any geometry and strides. Each invocation owns LANES channels of ROWS
// elements of one column of y, and gathers from x, so that no two invocations write one address.
//
// With SPLIT, a long window is cut into chunks. One dispatch takes as many as y has parts, and later ones carry on
// from `carried` and `carried_places`.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "planes.glsl"

// The kinds of axis. A gradient walks the windows that cover an element; taps.comp writes the tables, which
// are row_spans and row_weights, and the same for columns.
#define WINDOW 0
#define COVERING 1
#define TABLE 2

// An average divides by the number of taps from `low` up to `high`.
struct Axis { int kind, sources, kernel, stride, dilation, before, low, high; };
struct Span { int first, step, count; };

int steps_to(int distance, int step) { return int(ceil_divide(uint(max(distance, 0)), uint(step))); }

ivec2 taps_within(Axis a, int window, int low, int high) {
    int start = window * a.stride - a.before;
    return min(ivec2(steps_to(low - start, a.dilation), steps_to(high - start, a.dilation)), a.kernel);
}

Span span_of(Axis a, int at) {
    if (a.kind == WINDOW) {
        ivec2 taps = taps_within(a, at, 0, a.sources);
        return Span(at * a.stride - a.before + taps.x * a.dilation, a.dilation, taps.y - taps.x);
    }
    int first = steps_to(at + a.before - (a.kernel - 1) * a.dilation, a.stride);
    return Span(first, 1, min(int(uint(at + a.before) / uint(a.stride)) + 1, a.sources) - first);
}

// Returns which tap of the window joins `at` and `source`, or -1 if dilation steps over it.
int tap_of(Axis a, int at, int source) {
    uint distance = uint(a.before + (a.kind == WINDOW ? source - at * a.stride : at - source * a.stride));
    return distance % uint(a.dilation) == 0 ? int(distance / uint(a.dilation)) : -1;
}

real share_of(Axis a, int at, int source) {
    ivec2 taps = taps_within(a, a.kind == WINDOW ? at : source, a.low, a.high);
    return a.kind == WINDOW || tap_of(a, at, source) >= 0 ? real(1) / max(taps.y - taps.x, 1) : real(0);
}

void fetch_lanes(bool wanted, uint at, out real values[LANES]) {
    UNROLLED(run, LANES / X_RUN) {
        real some[X_RUN];
        fetch(wanted, at + run * X_CHANNEL * X_RUN, some);
        UNROLLED(i, X_RUN) values[run * X_RUN + i] = some[i];
    }
}

void main() {
    uint n = thread_index();
    if (n >= p.threads) return;
#if SPLIT
    uint part = n;
    n = peel(part, p.part_threads);
#endif
    Place at = locate(n);
    Axis down = Axis(ROW_KIND, X_HEIGHT, ROW_WINDOW), across = Axis(COLUMN_KIND, X_WIDTH, COLUMN_WINDOW);
#if ROW_KIND == TABLE
    Span rows = Span(row_spans_load(2 * at.row), 1, row_spans_load(2 * at.row + 1));
#else
    Span rows = span_of(down, at.row);
#endif
#if COLUMN_KIND == TABLE
    Span columns = Span(column_spans_load(2 * at.column), 1, column_spans_load(2 * at.column + 1));
#define COLUMN_WEIGHT(k) column_weights_load((k) * p.columns.value + at.column)
#else
    Span columns = span_of(across, at.column);
#define COLUMN_WEIGHT(k) share_of(across, at.column, columns.first + (k) * columns.step)
#endif
    uint target = at.y_base + at.row * ROWS * Y_ROW + at.column * Y_COLUMN;
    ivec2 from = ivec2(0), to = ivec2(rows.count, columns.count);

    real totals[ROWS][LANES];
    int found[LANES];
    UNROLLED(lane, LANES) {
        UNROLLED(j, ROWS) totals[j][lane] = NOTHING;
        found[lane] = -1;
    }
#if SPLIT
    uint chunk = p.first_chunk + part;
    from = ivec2(chunk / p.column_chunks * p.chunk_rows, chunk % p.column_chunks * p.chunk_columns);
    to = min(to, from + ivec2(p.chunk_rows, p.chunk_columns));
    target += part * p.part_threads.value * LANES;
    if (p.first_chunk > 0) UNROLLED(lane, LANES) {
        totals[0][lane] = carried_load(target + lane * Y_CHANNEL);
#if defined(PLACES_BYTES) && OPERATION != ROUTE
        found[lane] = carried_places_load(target + lane * Y_CHANNEL);
#endif
    }
#endif

#if TAPS
#define EACH_COLUMN(k) [[unroll]] for (int k = 0; k < TAPS; k++)
#else
#define EACH_COLUMN(k) for (int k = from.y; k < to.y; k++)
#endif
#if TAPS && OPERATION == SUM
    real kept[TAPS];
    EACH_COLUMN(k) kept[k] = k < to.y ? COLUMN_WEIGHT(k) : real(0);
#endif

    for (int r = from.x; r < to.x; r++) {
        int row = rows.first + r * rows.step;
        real line[LANES];
        UNROLLED(lane, LANES) line[lane] = 0;
        EACH_COLUMN(k) {
            int column = columns.first + k * columns.step;
            uint source = at.x_base + row * X_ROW + column * X_COLUMN;
            real values[LANES];
#if OPERATION == SUM
#if TAPS
            real weight = kept[k];
#else
            real weight = COLUMN_WEIGHT(k);
#endif
            // A tap with no weight is not read, or an infinity there would become a NaN here.
            fetch_lanes(weight != 0, source, values);
            UNROLLED(lane, LANES) line[lane] += weight * values[lane];
#else
            int row_tap = tap_of(down, at.row, row), column_tap = tap_of(across, at.column, column);
            int place = row_tap * across.kernel + column_tap;
            bool counts = k < to.y && row_tap >= 0 && column_tap >= 0;
            fetch_lanes(counts, source, values);
#if OPERATION == ROUTE
            UNROLLED(run, LANES / X_RUN) {
                int winners[X_RUN];
                fetch_places(counts, source + run * X_CHANNEL * X_RUN, winners);
                UNROLLED(i, X_RUN) if (winners[i] == place) totals[0][run * X_RUN + i] += values[run * X_RUN + i];
            }
#else
            UNROLLED(lane, LANES) {
                bool wins = BEATS(values[lane], totals[0][lane]);
                totals[0][lane] = mix(totals[0][lane], values[lane], wins);
                found[lane] = mix(found[lane], place, any(bvec2(wins, counts && found[lane] < 0)));
            }
#endif
#endif
        }
#if OPERATION == SUM
        real weights[ROWS];
#if ROW_KIND != TABLE
        weights[0] = share_of(down, at.row, row);
#elif ROWS > 1
        UNROLLED(four, ROWS / 4) {
            real4 some = row_weights_load4((r * p.rows.value + at.row) * (ROWS / 4) + four);
            UNROLLED(i, 4) weights[4 * four + i] = some[i];
        }
#else
        weights[0] = row_weights_load(r * p.rows.value + at.row);
#endif
        UNROLLED(j, ROWS) if (weights[j] != 0) UNROLLED(lane, LANES) totals[j][lane] += weights[j] * line[lane];
#endif
    }

    UNROLLED(j, ROWS) if (j == 0 || at.row * ROWS + j < Y_HEIGHT) UNROLLED(run, LANES / Y_RUN) {
        uint to_run = target + j * Y_ROW + run * Y_CHANNEL * Y_RUN;
        real some[Y_RUN];
        UNROLLED(i, Y_RUN) some[i] = totals[j][run * Y_RUN + i];
        put(to_run, some);
#if defined(PLACES_BYTES) && OPERATION != ROUTE
        int winners[Y_RUN];
        UNROLLED(i, Y_RUN) winners[i] = found[run * Y_RUN + i];
        put_places(to_run, winners);
#endif
    }
}
