#version 460
// Pooling, resizing and their gradients where the weights repeat: whole factors, small ratios and small windows.
// Each invocation loads a patch of x once, and computes a tile of ROW_TILE × COLUMN_TILE elements of y from it, for
// LANES channels. Runs lie along the channels if LANES > 1, and along the row otherwise.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "planes.glsl"
#include "bands.glsl"

// It would be simpler to loop over the taps and skip all but one, but drivers give up unrolling a body that large.
#define TAP_OF(j) clamp(r - SOURCE(ROW, j, 0), 0, ROW_REACH - 1)
#define EACH_READER(j) \
    EACH(j, ROW_TILE) if (all(bvec2(SOURCE(ROW, j, TAP_OF(j)) == r, ROW_band[j % ROW_PHASES * ROW_REACH + TAP_OF(j)] != 0)))

void main() {
    if (thread_index() >= p.threads) return;
    Place at = locate(thread_index());
    int top = START(ROW, at.row), left = START(COLUMN, at.column);
    uint corner = at.x_base + top * X_ROW + (left - COLUMN_SKEW) * X_COLUMN;
    real ROW_band[] = real[](ROW_BAND), ROW_weights[ROW_TILE][ROW_REACH];
    real COLUMN_band[] = real[](COLUMN_BAND), COLUMN_weights[COLUMN_TILE][COLUMN_REACH];
    FIND_WEIGHTS(ROW, at.row, Y_HEIGHT)
    FIND_WEIGHTS(COLUMN, at.column, Y_WIDTH)

    real totals[ROW_TILE][LINE], sizes[ROW_TILE][LINE];
    int found[ROW_TILE][LINE];
    EACH(j, ROW_TILE) EACH(i, LINE) totals[j][i] = 0;

    EACH(r, PATCH(ROW)) {
        real loaded[LOADS * X_RUN];
        int winners[LOADS * X_RUN];
        EACH(load, LOADS) {
            bool inside = all(lessThan(uvec2(top + r, left - COLUMN_SKEW + load * X_ACROSS), uvec2(X_HEIGHT, X_WIDTH)));
            uint source = corner + r * X_ROW + load * X_ACROSS * X_COLUMN;
            real some[X_RUN];
            fetch(inside, source, some);
            EACH(i, X_RUN) loaded[load * X_RUN + i] = some[i];
#if OPERATION == ROUTE
            int theirs[X_RUN];
            fetch_places(inside, source, theirs);
            EACH(i, X_RUN) winners[load * X_RUN + i] = theirs[i];
#endif
        }

#if OPERATION == SUM
        real line[LINE];
        EACH(i, LINE) {
            int column = i / LANES;
            line[i] = 0;
            EACH_TAP(COLUMN, column, k) line[i] += COLUMN_weights[column][k] * loaded[TAP(i, k)];
        }
        EACH_READER(j) {
            real weight = ROW_weights[j][TAP_OF(j)];
            EACH(i, LINE) totals[j][i] += weight * line[i];
        }
#elif OPERATION == ROUTE
        EACH_READER(j) EACH(i, LINE) {
            int column = i / LANES;
            EACH_TAP(COLUMN, column, k) {
                int place = int(ROW_weights[j][TAP_OF(j)] - 1) * WINDOW_WIDTH + int(COLUMN_weights[column][k] - 1);
                totals[j][i] = mix(totals[j][i], totals[j][i] + loaded[TAP(i, k)], winners[TAP(i, k)] == place);
            }
        }
#elif !defined(PLACES_BYTES)
        // max() may drop a NaN, but a sum of magnitudes keeps it, and is cheaper than a test of each element.
        real line[LINE], line_sizes[LINE];
        EACH(i, LINE) EACH(k, COLUMN_REACH) {
            line[i] = k == 0 ? loaded[TAP(i, k)] : BEST(line[i], loaded[TAP(i, k)]);
            line_sizes[i] = k == 0 ? abs(loaded[TAP(i, k)]) : line_sizes[i] + abs(loaded[TAP(i, k)]);
        }
        EACH_READER(j) EACH(i, LINE) {
            int k = TAP_OF(j);
            totals[j][i] = k == 0 ? line[i] : BEST(totals[j][i], line[i]);
            sizes[j][i] = k == 0 ? line_sizes[i] : sizes[j][i] + line_sizes[i];
            if (k == ROW_REACH - 1) totals[j][i] = mix(totals[j][i], sizes[j][i], isnan(sizes[j][i]));
        }
#else
        real line[LINE];
        int taps[LINE];
        EACH(i, LINE) EACH(k, COLUMN_REACH) {
            bool wins = k == 0 || BEATS(loaded[TAP(i, k)], line[i]);
            line[i] = mix(line[i], loaded[TAP(i, k)], wins);
            taps[i] = mix(taps[i], k, wins);
        }
        EACH_READER(j) EACH(i, LINE) {
            int k = TAP_OF(j);
            bool wins = k == 0 || BEATS(line[i], totals[j][i]);
            totals[j][i] = mix(totals[j][i], line[i], wins);
            found[j][i] = mix(found[j][i], k * WINDOW_WIDTH + taps[i], wins);
        }
#endif

        // A row is stored as soon as it is complete, which frees its registers.
        int past = r - (ROW_REACH - 1);
        if (past >= 0 && past % ROW_STEP == 0) EACH(phase, ROW_PHASES) EACH(store, COLUMN_TILE / Y_ACROSS) {
            int j = max(past, 0) / ROW_STEP * ROW_PHASES + phase;
            int row = at.row * ROW_TILE + j, column = at.column * COLUMN_TILE + store * Y_ACROSS;
            if ((j == 0 || row < Y_HEIGHT) && (store == 0 || column < Y_WIDTH)) {
                uint target = at.y_base + row * Y_ROW + column * Y_COLUMN;
                real some[Y_RUN];
                EACH(i, Y_RUN) some[i] = totals[j][store * Y_RUN + i];
                put(target, some);
#if defined(PLACES_BYTES) && OPERATION != ROUTE
                int winners[Y_RUN];
                EACH(i, Y_RUN) {
                    // Where nothing beat the padding, the first element that is not padding wins.
                    int own = store * Y_RUN + i, first_row = max(-top - j * ROW_STEP, 0);
                    int first = first_row * WINDOW_WIDTH + max(-left - own / LANES * COLUMN_STEP, 0);
                    winners[i] = mix(found[j][own], first, some[i] == NOTHING);
                }
                put_places(target, winners);
#endif
            }
        }
    }
}
