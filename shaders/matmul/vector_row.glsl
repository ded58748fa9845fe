// The left side of vector_product.comp. It is x itself, or else each workgroup computes it into shared memory: x's NORM,
// or attention's result from the parts in x, as attention_join.comp does.
INPUT(x)

#if !NORM && !defined(statistics_DTYPE)
void load_row() {}
void prepare_row() {}

// The V values from a position, or just one if the weight does not lie along the depth.
void row_at(uint k, out real4 values[2]) {
    if (ALONG_DEPTH == 0) values[0].x = real(x_load(k));
    else { EIGHT(x, k, values) }
}
#else
const uint FOURS = DEPTH / 4, HELD = (FOURS + THREADS - 1) / THREADS;
shared real4 row_fours[2][HELD * THREADS / 2];  // the even ones and the odd ones, so that neighbours read other banks

void row_at(uint k, out real4 values[2]) {
    if (ALONG_DEPTH == 0) values[0].x = row_fours[k / 4 % 2][k / 8][k % 4];
    else UNROLLED(h, 2) values[h] = row_fours[h][k / 8];
}

#ifdef statistics_DTYPE
INPUT(statistics)
#include "softmax_units.glsl"

real4 given(uint four) {
    real tops[MOST_JOINED], wholes[MOST_JOINED], top = LOWEST, whole = 0;
    real4 results[MOST_JOINED], sum = real4(0);
    UNROLLED(i, MOST_JOINED) {
        uint at = min(i, p.joined - 1) * FOURS + four, query = at / (HEAD / 4);
        tops[i] = real(statistics_load(2 * query)), wholes[i] = real(statistics_load(2 * query + 1));
        results[i] = real4(x_load4(at));
    }
    UNROLLED(i, MOST_JOINED) top = max(top, tops[i]);
    UNROLLED(i, MOST_JOINED) {
        real share = wholes[i] * power(tops[i] - top);
        whole = mix(whole, whole + share, i < p.joined), sum = mix(sum, sum + share * results[i], bvec4(i < p.joined));
    }
    return sum * inverse_of(whole);
}
#else
real4 given(uint four) { return real4(x_load4(four)); }
#endif
#ifdef gamma_DTYPE
INPUT(gamma)
#else
#define gamma_load4(four) 1
#endif
#ifdef beta_DTYPE
INPUT(beta)
#else
#define beta_load4(four) 0
#endif

// Of the values, or of their squares.
real mean_of(real4 values[HELD], const bool is_squared) {
    real sum = 0;
    UNROLLED(i, HELD)
        sum += mix(real(0), dot(values[i], is_squared ? values[i] : real4(1)), i * THREADS + invocation < FOURS);
    return op_div(team_sum(real4(sum, 0, 0, 0), 1, THREADS, uint(is_squared)).x, real(DEPTH));
}

real4 values[HELD], gammas[HELD], betas[HELD];
void load_row() {
    UNROLLED(i, HELD) {
        uint four = min(i * THREADS + invocation, FOURS - 1);
        values[i] = given(four), gammas[i] = real4(gamma_load4(four)), betas[i] = real4(beta_load4(four));
    }
}

void prepare_row() {
    real mean = NORM == 2 ? mean_of(values, false) : 0;
    UNROLLED(i, HELD) values[i] -= mean;
    real factor = NORM != 0 ? op_rsqrt(mean_of(values, true) + p.eps) : 1;
    UNROLLED(i, HELD) row_fours[invocation % 2][(i * THREADS + invocation) / 2] = values[i] * factor * gammas[i] + betas[i];
    barrier();
}
#endif
