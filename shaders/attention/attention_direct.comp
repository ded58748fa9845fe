#version 460
// Attention with one row for each invocation and no barrier, for CPU drivers. All invocations read the same other row.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "attention.glsl"

const uint FOURS_QK = max((WIDTH_QK + 3) / 4, 1), FOURS_V = (WIDTH_V + 3) / 4;
#define EACH_QK MAYBE_UNROLLED(c, FOURS_QK)
#define EACH_V MAYBE_UNROLLED(c, FOURS_V)
real total(real4 four) { return (four.x + four.y) + (four.z + four.w); }

void main() {
    if (group_index() >= p.groups) return;
    begin();
    uint own = own_first + gl_LocalInvocationID.x;
    real4 mine_qk[FOURS_QK], mine_v[FOURS_V], sums_qk[FOURS_QK], sums_v[FOURS_V];
    EACH_QK { mine_qk[c] = own_qk_four(own, 4 * c); sums_qk[c] = real4(0); }
    EACH_V sums_v[c] = real4(0);
#if PASS != FORWARD
    EACH_V mine_v[c] = own_v_four(own, 4 * c);
#endif
    real top = LOWEST, whole = 0;
    // Equal terms round the same way each time, so the forward pass sums them in blocks, and then sums the blocks.
    const uint BLOCK = PASS == FORWARD ? 128 : 1u << 30;
    real4 earlier_v[FOURS_V];
    real earlier_whole = 0;
    EACH_V earlier_v[c] = real4(0);
    [[dont_unroll]] for (uint first = start; first < end; first += BLOCK) {
        real earlier_top = top;
        [[dont_unroll]] for (uint other = first; other < min(first + BLOCK, end); other++) {
            real4 theirs_qk[FOURS_QK], theirs_v[FOURS_V], products = real4(0);
            EACH_QK { theirs_qk[c] = other_qk_four(other, 4 * c); products += mine_qk[c] * theirs_qk[c]; }
            EACH_V theirs_v[c] = other_v_four(other, 4 * c);
            real score = biased(scaled(total(products)), bias(own, other)), kept = survival(own, other);
#if PASS == KEY_GRADIENT
            real weight = power(score - top_of(other)) * share_of(other);
#else
            real higher = score > top ? score : top, fade = power(top - higher), weight = power(score - higher);
            top = higher;
            whole = whole * fade + weight;
            if (PASS == FORWARD) { EACH_V sums_v[c] *= fade; }
            else { EACH_QK sums_qk[c] *= fade; }
#endif
#if PASS != FORWARD
            products = real4(0);
            EACH_V products += mine_v[c] * theirs_v[c];
            real slope = weight * (total(products) * kept - delta_of(query_of(own, other)));
            EACH_QK sums_qk[c] += slope * theirs_qk[c];
#endif
#if PASS == KEY_GRADIENT
            put_slope(own, other, slope);
#endif
            if (PASS != QUERY_GRADIENT) EACH_V sums_v[c] += weight * kept * theirs_v[c];
        }
        if (PASS == FORWARD) {
            real fade = power(earlier_top - top);
            EACH_V { earlier_v[c] = earlier_v[c] * fade + sums_v[c]; sums_v[c] = real4(0); }
            earlier_whole = earlier_whole * fade + whole, whole = 0;
        }
    }
    if (PASS == FORWARD) {
        EACH_V sums_v[c] = earlier_v[c];
        whole = earlier_whole;
    }
    real factor = PASS == KEY_GRADIENT ? real(1) : inverse_of(whole);
    put_statistics(own, top, whole);
#if PASS != FORWARD
    EACH_QK out_qk_put(own, 4 * c, sums_qk[c] * (factor * n_scale));
#endif
#if PASS != QUERY_GRADIENT
    EACH_V out_v_put(own, 4 * c, sums_v[c] * factor);
#endif
}
