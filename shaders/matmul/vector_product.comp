#version 460
// One row times a weight, with the work around it in a decoding step: see ml/ops/vector_products.py.
//
// Such a product is over after a few trips to memory, so its loops are unrolled and have no branches: the driver then
// starts all the loads at once. An invocation keeps TN sums for each of SIDES. PARTS invocations share out the depth of
// the same sums, and add them up through shared memory in a fixed order. The second side is the other half of a rotary
// head, or the same columns of the weight `up`.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    real eps;
    uint columns;  // of one side
    uint pitch, up_pitch, blocks, block_shift, cosines_pitch, sines_pitch;
} p;
#define Y_LANES 1
#include "epilogue.glsl"

#define V 8
const uint SLOTS = THREADS / PARTS, BN = SLOTS * TN, RESULTS = SIDES * BN, FAN = THREADS / RESULTS;
const uint STEP = ALONG_DEPTH != 0 ? V : 1, TURNS = (DEPTH + PARTS * STEP - 1) / (PARTS * STEP);
shared real handed_in[PARTS * (RESULTS + 1)], gathered[THREADS];
bool is_up;

#define EIGHT(t, at, into) \
    if (t##_HALVES != 0) { \
        uvec4 bits = t##_bits((at) / 8); \
        UNROLLED(h, 2) into[h] = real4(unpackHalf2x16(bits[2 * h]), unpackHalf2x16(bits[2 * h + 1])); \
    } else UNROLLED(h, 2) into[h] = real4(t##_load4((at) / 4 + h));

// A tensor of the weight, or for the second side of a gate its twin.
#ifdef GATE
#define TWINS(t) INPUT(t) INPUT(up_##t)
#define EITHER(t, at) (is_up ? up_##t##_load(at) : t##_load(at))
#else
#define TWINS(t) INPUT(t)
#define EITHER(t, at) t##_load(at)
#endif

INPUT(x)
#ifdef gamma_DTYPE
INPUT(gamma)
#endif
#ifdef beta_DTYPE
INPUT(beta)
#endif
#ifdef offsets_DTYPE
TWINS(offsets)
#endif
#ifdef HALF_HEAD
INPUT(cosines)
INPUT(sines)
#endif

#ifdef BITS
TWINS(codes)
TWINS(scales)
#ifdef zeros_DTYPE
TWINS(zeros)
#endif
#define LOAD EITHER
#include "quantized.glsl"
#else
TWINS(w)
#define scale_at(line, position) real(1)
void codes_at(uint line, uint position, out real4 fours[2]) {
#ifdef GATE
    if (is_up) { EIGHT(up_w, line * p.up_pitch + position, fours) return; }
#endif
    EIGHT(w, line * p.pitch + position, fours)
}
#endif

// The column of y that a side's sum number i belongs to.
uint column_of(uint i, uint side) {
#ifdef HALF_HEAD
    return i + (i / HALF_HEAD + side) * HALF_HEAD;
#else
    return i;
#endif
}

#if NORM
const uint GROUPS = 16;
shared real terms[2 * THREADS];

// The mean of x - centre, or of its square, for every invocation.
real moment(real centre, bool is_squared) {
    uint t = gl_LocalInvocationID.x;
    real sum = 0;
    MAYBE_UNROLLED(turn, (DEPTH / 4 + THREADS - 1) / THREADS) {
        uint at = turn * THREADS + t;
        real4 gaps = real4(x_load4(min(at, DEPTH / 4 - 1))) - centre;
        sum += mix(real(0), dot(gaps, is_squared ? gaps : real4(1)), at < DEPTH / 4);
    }
    terms[t] = sum, sum = 0;
    barrier();
    UNROLLED(i, THREADS / GROUPS) sum += terms[i * GROUPS + t % GROUPS];
    terms[THREADS + t] = sum, sum = 0;
    barrier();
    UNROLLED(i, GROUPS) sum += terms[THREADS + i];
    return op_div(sum, real(DEPTH));
}
#endif

// Only a norm with a bias must know its factor before the product. Another's is applied to the sums.
real mean = 0, factor = 1;

real normalized(real value, real gamma, real beta) {
#ifdef beta_DTYPE
    return (value - mean) * factor * gamma + beta;
#else
    return (value - mean) * gamma;
#endif
}

// The STEP values of the product's left side from a position.
void row_at(uint k, out real4 values[2]) {
    real4 gammas[2] = {real4(1), real4(1)}, betas[2] = {real4(0), real4(0)};
#if ALONG_DEPTH
#define FETCH(t, into) EIGHT(t, k, into)
#else
#define FETCH(t, into) into[0].x = real(t##_load(k));
#endif
    FETCH(x, values)
#ifdef gamma_DTYPE
    FETCH(gamma, gammas)
#endif
#ifdef beta_DTYPE
    FETCH(beta, betas)
#endif
    UNROLLED(i, STEP) values[i / 4][i % 4] = normalized(values[i / 4][i % 4], gammas[i / 4][i % 4], betas[i / 4][i % 4]);
}

void main() {
    if (group_index() >= p.groups) return;
    // Neighbouring invocations read neighbouring memory. Those past the last column repeat it, and store nothing.
    uint t = gl_LocalInvocationID.x;
    uint part = ALONG_DEPTH != 0 ? t % PARTS : t / SLOTS, slot = ALONG_DEPTH != 0 ? t / PARTS : t % SLOTS;
    uint first = min(group_index() * BN + slot * TN, p.columns - TN), own = min(group_index() * BN + t % BN, p.columns - 1);

    Operands operands[SIDES];
    real offsets[SIDES], cosines[SIDES], sines[SIDES];
    UNROLLED(side, SIDES) {
        is_up = side == 1;
        operands[side] = operands_at(column_of(own, side), column_of(own, side));
        offsets[side] = 0;
#ifdef offsets_DTYPE
        offsets[side] = real(EITHER(offsets, column_of(own, side)));
#endif
#ifdef HALF_HEAD
        cosines[side] = real(cosines_load(side * p.cosines_pitch + own % HALF_HEAD));
        sines[side] = real(sines_load(side * p.sines_pitch + own % HALF_HEAD));
#endif
    }
#if NORM == 2
    mean = moment(0, false);
#endif
#ifdef beta_DTYPE
    factor = op_rsqrt(moment(mean, true) + p.eps);
#endif

    real sums[SIDES][TN];
    UNROLLED(side, SIDES) UNROLLED(j, TN) sums[side][j] = 0;
    [[dont_unroll]] for (uint start = 0; start < TURNS; start += AT_ONCE) UNROLLED(turn, AT_ONCE) {
        uint wanted = ((start + turn) * PARTS + part) * STEP, k = min(wanted, DEPTH - STEP);
        real4 row[2], weights[2];
        row_at(k, row);
        UNROLLED(side, SIDES) UNROLLED(j, TN) {
            is_up = side == 1;
            uint column = column_of(first, side) + j;
#if ALONG_DEPTH
            codes_at(column, k, weights);
            real term = (dot(row[0], weights[0]) + dot(row[1], weights[1])) * scale_at(column, k);
#else
            if (j == 0) codes_at(k, column, weights);
            real term = row[0].x * weights[j / 4][j % 4];
#endif
            sums[side][j] = mix(sums[side][j], sums[side][j] + term, wanted < DEPTH);
        }
    }
    real late_factor = 1;
#if NORM && !defined(beta_DTYPE)
    late_factor = op_rsqrt(moment(mean, true) + p.eps);
#endif

    UNROLLED(side, SIDES) UNROLLED(j, TN) handed_in[part * (RESULTS + 1) + side * BN + slot * TN + j] = sums[side][j];
    barrier();
    real sum = 0;
    UNROLLED(i, PARTS / FAN) sum += handed_in[(t / RESULTS + i * FAN) * (RESULTS + 1) + t % RESULTS];
    gathered[t] = sum;
    barrier();
    if (t >= BN || group_index() * BN + t >= p.columns) return;
    real totals[SIDES];
    UNROLLED(side, SIDES) {
        sum = 0;
        UNROLLED(i, FAN) sum += gathered[i * RESULTS + side * BN + t];
        totals[side] = sum * late_factor + offsets[side];
    }
#if defined(HALF_HEAD)
    UNROLLED(side, 2) finish_with(operands[side], real4(totals[side] * cosines[side] + totals[1 - side] * sines[side]));
#elif defined(GATE)
    finish_with(operands[0], real4(GATE(totals[0]) * totals[1]));
#else
    finish_with(operands[0], real4(totals[0]));
#endif
}
