// Weights that repeat along an axis A, which is ROW or COLUMN. Targets are elements of y, and sources those of x.
//
// One period has PHASES targets, and advances by STEP sources. Each target reads REACH sources, from FIRST on. BAND has
// REACH numbers for each phase, then for the LEAD first targets and the TRAIL last ones, which differ because of the
// edges. For SUM the numbers are weights, and otherwise the window's tap plus one. Zero means unused. Every loop
// unrolls, so the band ends up in the instructions and unused taps cost nothing.
#define PATCH(A) ((A##_TILE / A##_PHASES - 1) * A##_STEP + A##_REACH)
#define START(A, tile) ((tile) * (A##_TILE / A##_PHASES * A##_STEP) + (A##_FIRST))
#define SOURCE(A, j, k) ((j) / A##_PHASES * A##_STEP + (k))
#define EACH_TAP(A, j, k) EACH(k, A##_REACH) if (A##_band[j % A##_PHASES * A##_REACH + k] != 0)

// EDGE_FITS says whether edge target number e can be target j of a tile, and EDGE_TARGET where it is on the axis.
#define FROM_END(A, e) (A##_LEAD + A##_TRAIL - e)
#define EDGE_FITS(A, e, j) (e < A##_LEAD ? e % A##_TILE == j : (j + FROM_END(A, e)) % A##_PHASES == A##_LAST_PHASE)
#define EDGE_TARGET(A, e, size) (e < A##_LEAD ? e : size - FROM_END(A, e))

#define FIND_WEIGHTS(A, tile, size) \
    EACH(j, A##_TILE) { \
        EACH(k, A##_REACH) A##_weights[j][k] = A##_band[j % A##_PHASES * A##_REACH + k]; \
        EACH(e, A##_LEAD + A##_TRAIL) if (EDGE_FITS(A, e, j)) { \
            bool here = tile * A##_TILE + j == EDGE_TARGET(A, e, size); \
            EACH(k, A##_REACH) A##_weights[j][k] = mix(A##_weights[j][k], A##_band[(A##_PHASES + e) * A##_REACH + k], here); \
        } \
    }

// A row of a tile is a LINE of elements, and comes from LOADS runs of x that start COLUMN_SKEW columns early.
const int X_ACROSS = X_RUN / LANES, Y_ACROSS = Y_RUN / LANES;  // columns in a run
const int LOADS = (COLUMN_SKEW + PATCH(COLUMN) + X_ACROSS - 1) / X_ACROSS, LINE = COLUMN_TILE * LANES;
#define TAP(i, k) ((COLUMN_SKEW + SOURCE(COLUMN, i / LANES, k)) * LANES + i % LANES)
