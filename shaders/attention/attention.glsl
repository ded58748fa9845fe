// What the attention kernels share. A workgroup owns BM rows of one head, and walks over the other rows BN at a time.
//
//     PASS              own_qk  other_qk  own_v  other_v  results
//     FORWARD           q       k                v        out_v = weights × v
//     QUERY_GRADIENT    q       k         grad   v        out_qk = slopes × k, and each query's statistics
//     KEY_GRADIENT      k       q         v      grad     out_qk = slopes × q, out_v = weights × grad
//
// Scores are own_qk · other_qk, and weights are their softmax. A weight's gradient, its pull, is own_v · other_v. A
// score's gradient, its slope, is weight × (pull - delta), where delta is the query's grad · result.
//
// The passes that own queries keep `top`, a running maximum of the scores, and `whole`, the sum of power(score - top).
// These are a query's statistics. The walk may be cut into n_parts, and wide results into SLICES of WIDE columns.
//
// generated.glsl defines the numbers n_*, each tensor's strides, and locate(head), which sets each tensor's start.
// `query` is no tensor: it numbers the queries of all heads.
#include "math.glsl"
#include "generated.glsl"

#define FORWARD 0
#define QUERY_GRADIENT 1
#define KEY_GRADIENT 2
#define EACH_LANE UNROLLED(lane, 4)

#include "softmax_units.glsl"

uint own_first, start, end, part, slice;

void begin() {
    // Causal walks differ in length. So that the longest start first, each tile is taken for a band of heads together.
    const uint BAND = CAUSAL != 0 ? 16 : 1;
    uint group = group_index() / SLICES, tiles = ceil_divide(n_own, BM), band = group / (tiles * BAND);
    uint in_band = group - band * tiles * BAND, walks = BAND == 1 ? 1 : min(BAND, p.groups / SLICES / tiles - band * BAND);
    uint tile = in_band / walks, walk = band * BAND + in_band % walks;
    slice = group_index() % SLICES;
    part = walk % n_parts;
    locate(walk / n_parts);
    own_first = (CAUSAL != 0 && PASS != KEY_GRADIENT ? tiles - 1 - tile : tile) * BM;
    uint first = CAUSAL != 0 && PASS == KEY_GRADIENT ? min(own_first, n_other) : 0;
    uint last = CAUSAL != 0 && PASS != KEY_GRADIENT ? min(own_first + BM, n_other) : n_other;
    uint share = ceil_divide(last - first, n_parts * BN) * BN;
    start = first + part * share;
    end = min(start + share, last);
}

// t_four(row, column) and t_eight(row, column), which gives float16 bits. A row past the last reads the last, and
// columns past the last read zeros.
#define ROWS_INPUT(t, rows, width) \
    real4 t##_four(uint row, uint column) { \
        row = min(row, rows - 1); \
        uint at = t##_start + row * t##_ROW; \
        real4 four = real4(0); \
        if (t##_VECTOR < 4) { EACH_LANE if (column + lane < width) four[lane] = t##_load(at + (column + lane) * t##_COLUMN); } \
        else if (RAGGED == 0 || column < width) four = t##_load4(t##_start / 4 + column / 4 + row * uint(int(t##_ROW) >> 2)); \
        return four; \
    } \
    uvec4 t##_eight(uint row, uint column) { \
        if (t##_VECTOR == 8) \
            return RAGGED == 0 || column < width ? t##_bits(t##_start / 8 + column / 8 + min(row, rows - 1) * uint(int(t##_ROW) >> 3)) : uvec4(0); \
        return halves(vec4(t##_four(row, column)), vec4(t##_four(row, column + 4))); \
    }
#define ROWS_OUTPUT(t, width) \
    void t##_put(uint row, uint column, real4 four) { \
        uint at = t##_start + part * t##_PART + row * t##_ROW; \
        if (row >= n_own || column >= width) return; \
        if (t##_VECTOR >= 4) t##_store4((at + column) / 4, VALUE4(t)(four)); \
        else EACH_LANE if (column + lane < width) t##_store(at + (column + lane) * t##_COLUMN, VALUE(t)(four[lane])); \
    }

uvec4 halves(vec4 a, vec4 b) { return uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw)); }

#ifdef own_qk_DTYPE
ROWS_INPUT(own_qk, n_own, WIDTH_QK)
ROWS_INPUT(other_qk, n_other, WIDTH_QK)
ROWS_INPUT(other_v, n_other, WIDTH_V)
#endif
#ifdef own_v_DTYPE
ROWS_INPUT(own_v, n_own, WIDTH_V)
#endif
#ifdef out_qk_DTYPE
ROWS_OUTPUT(out_qk, WIDTH_QK)
#endif
#ifdef out_v_DTYPE
ROWS_OUTPUT(out_v, WIDTH_V)
#endif

#define query_of(own, other) (PASS == KEY_GRADIENT ? (other) : (own))
#define key_of(own, other) (PASS == KEY_GRADIENT ? (own) : (other))
uint number_of(uint query) { return query_start + min(query, query_of(n_own, n_other) - 1) * query_ROW; }

// What is added to a score: minus infinity hides the key.
real bias(uint own, uint other) {
    real added = 0;
#ifdef mask_DTYPE
    VALUE(mask) given = mask_load(mask_start + min(own, n_own - 1) * mask_ROW + min(other, n_other - 1) * mask_COLUMN);
    added = FLOAT_MASK != 0 ? real(given) : given != 0 ? real(0) : real(-INFINITY);
#endif
    return other >= end || CAUSAL != 0 && key_of(own, other) > query_of(own, other) ? real(-INFINITY) : added;
}

real4 biases(uint own, uint other) {
    real4 four;
#if defined(mask_DTYPE) && FLOAT_MASK && !CAUSAL && PASS != KEY_GRADIENT
    if (mask_VECTOR >= 4) {
        four = mask_load4((mask_start + min(own, n_own - 1) * mask_ROW + min(other, n_other - 4)) / 4);
        return other < end ? four : real4(-INFINITY);
    }
#endif
    EACH_LANE four[lane] = bias(own, other + lane);
    return four;
}

// Whether any of the workgroup's scores in the step that starts at `first` may have a bias.
bool has_bias(uint first) {
#ifdef mask_DTYPE
    return true;
#else
    return first + BN > end || CAUSAL != 0 && (PASS == KEY_GRADIENT ? own_first + BM > first + 1 : first + BN > own_first + 1);
#endif
}

real scaled(real product) { precise real score = product * (n_scale * UNIT); return score; }
// Minus infinity and FILL, which is ml/ops/attention.py's, take the place of a score, even of a NaN.
const real FILL = -1267650600228229401496703205376.0;
real biased(real score, real added) {
    precise real sum = score + added;
    return any(bvec2(added < LOWEST, FLOAT_MASK != 0 && added == FILL)) ? added : sum;
}

// What dropout multiplies a weight by. It is a hash of the place, so every pass finds the same.
#ifdef seed_DTYPE
uint scramble(uint h) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
}

real survival(uint own, uint other) {
    uint by_query = scramble(scramble(number_of(query_of(own, other))) + uint(seed_load(0) * 16777216.0));
    uint by_key = scramble(scramble(~key_of(own, other)) + uint(seed_load(1) * 16777216.0));
    return scramble(by_query ^ by_key) >> 8 >= n_threshold ? n_boost : real(0);
}
#else
real survival(uint own, uint other) { return 1; }
#endif

void put_statistics(uint own, real top, real whole) {
#if defined(statistics_DTYPE) && PASS != KEY_GRADIENT
    if (own >= n_own || slice != 0) return;
    uint at = 2 * (part * n_queries + number_of(own));
    statistics_store(at, top);
    statistics_store(at + 1, whole);
#endif
}

#ifdef delta_DTYPE
real delta_of(uint query) { return delta_load(number_of(query)); }
#endif
#if PASS == KEY_GRADIENT
real top_of(uint query) { return statistics_load(2 * number_of(query)); }
real share_of(uint query) { return inverse_of(statistics_load(2 * number_of(query) + 1)); }

// A mask's gradient is the slopes themselves.
void put_slope(uint own, uint other, real slope) {
#ifdef slopes_DTYPE
    if (own < n_own && other < end && slice == 0) slopes_store(number_of(other) * n_own + own, slope);
#endif
}
#endif
