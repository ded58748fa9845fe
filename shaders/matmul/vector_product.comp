#version 460
// One row times the weights of up to three PRODUCTS, with the work around them in a decoding step: see
// ml/ops/vector_products.py.
//
// Such a product is over after a few trips to memory, so its loops are unrolled and have no branches: the driver then
// starts all the loads at once. An invocation keeps TN sums for each of SIDES, and PARTS invocations share out the depth
// of the same sums. The second side is the other half of a rotary head, or the same columns of a gate's second weight.
#include "prelude.glsl"
#ifdef SUBGROUP
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    real eps;
    uint columns[3];  // of one side of each product
    uint pitches[3];  // of each weight
    uint blocks, block_shift, cosines_pitch, sines_pitch;
    uint joined;      // the number of attention's parts
} p;
#define Y_LANES 1
#include "epilogue.glsl"
#include "team_sums.glsl"

#define V 8
#define EIGHT(t, at, into) \
    if (t##_HALVES != 0) { \
        uvec4 bits = t##_bits((at) / 8); \
        UNROLLED(h, 2) into[h] = real4(unpackHalf2x16(bits[2 * h]), unpackHalf2x16(bits[2 * h + 1])); \
    } else UNROLLED(h, 2) into[h] = real4(t##_load4((at) / 4 + h));
#include "vector_row.glsl"

// Neighbouring invocations read neighbouring memory: further along the depth, or else SPREAD runs of columns.
const uint SPREAD = ALONG_DEPTH != 0 ? 1 : THREADS / PARTS, BN = THREADS / PARTS * TN;
const uint STEP = ALONG_DEPTH != 0 ? V : 1, LINES = ALONG_DEPTH != 0 ? TN : 1;  // of a turn: its depth, and its loads

// The weight that is being read. It is a constant wherever it is used, so choosing by it costs nothing.
uint weight;
#if WEIGHTS == 1
#define DECLARE(t) INPUT(t##0)
#define LOAD(t, at) t##0_load(at)
#elif WEIGHTS == 2
#define DECLARE(t) INPUT(t##0) INPUT(t##1)
#define LOAD(t, at) (weight == 0 ? t##0_load(at) : t##1_load(at))
#else
#define DECLARE(t) INPUT(t##0) INPUT(t##1) INPUT(t##2)
#define LOAD(t, at) (weight == 0 ? t##0_load(at) : weight == 1 ? t##1_load(at) : t##2_load(at))
#endif

#ifdef BITS
DECLARE(codes)
DECLARE(scales)
#ifdef zeros0_DTYPE
#define zeros_DTYPE
DECLARE(zeros)
#endif
#include "quantized.glsl"
#else
DECLARE(w)
#define scale_at(line, position) real(1)
void codes_at(uint line, uint position, out real4 fours[2]) {
    uint at = line * p.pitches[weight] + position;
    if (weight == 0) { EIGHT(w0, at, fours) }
#if WEIGHTS > 1
    if (weight == 1) { EIGHT(w1, at, fours) }
#endif
#if WEIGHTS > 2
    if (weight == 2) { EIGHT(w2, at, fours) }
#endif
}
#endif

#ifdef offsets0_DTYPE
INPUT(offsets0)
#else
#define offsets0_load(at) 0
#endif
#ifdef offsets1_DTYPE
INPUT(offsets1)
#else
#define offsets1_load(at) 0
#endif
#ifdef offsets2_DTYPE
INPUT(offsets2)
#else
#define offsets2_load(at) 0
#endif
real offset_at(uint at) {
    return weight == 0 ? real(offsets0_load(at)) : weight == 1 ? real(offsets1_load(at)) : real(offsets2_load(at));
}

#if PRODUCTS > 1
OUTPUT(y1)
#endif
#if PRODUCTS > 2
OUTPUT(y2)
#endif
void put(uint product, Operands operands, real value) {
    if (product == 0) finish_with(operands, real4(value));
#if PRODUCTS > 1
    if (product == 1) y1_store(operands.index, VALUE(y1)(value));
#endif
#if PRODUCTS > 2
    if (product == 2) y2_store(operands.index, VALUE(y2)(value));
#endif
}

// The column of y that a side's sum number i belongs to.
#ifdef HALF_HEAD
INPUT(cosines)
INPUT(sines)
uint column_of(uint i, uint side) { return i + (i / HALF_HEAD + side) * HALF_HEAD; }
#else
uint column_of(uint i, uint side) { return i; }
#endif

#ifdef GATE
#define WEIGHT_OF(side) side
#else
#define WEIGHT_OF(side) product
#endif

// The invocations past the last column repeat it, and store nothing.
void multiply(const uint product, uint group) {
    uint part = invocation / SPREAD % PARTS, slot = ALONG_DEPTH != 0 ? invocation / PARTS : invocation % SPREAD;
    uint columns = p.columns[product], first = group * BN + slot * TN, own = min(first + part % TN, columns - 1);

    Operands operands[SIDES];
    real offsets[SIDES], cosines[SIDES], sines[SIDES];
    UNROLLED(side, SIDES) {
        weight = WEIGHT_OF(side);
        operands[side] = operands_at(column_of(own, side), column_of(own, side));
        offsets[side] = offset_at(column_of(own, side));
#ifdef HALF_HEAD
        cosines[side] = real(cosines_load(side * p.cosines_pitch + own % HALF_HEAD));
        sines[side] = real(sines_load(side * p.sines_pitch + own % HALF_HEAD));
#endif
    }
    load_row();
    if (EARLY == 0) prepare_row();

    real4 sums[TN];  // with a lane for each side
    UNROLLED(j, TN) sums[j] = real4(0);
#if ROUNDS == 1
    const uint round = 0;
#else
    [[dont_unroll]] for (uint round = 0; round < ROUNDS; round++)
#endif
    {
#define WANTED(turn) (((round * AT_ONCE + turn) * PARTS + part) * STEP)
        real4 weights[AT_ONCE][SIDES][LINES][2];
        real scales[AT_ONCE][SIDES][LINES];
        UNROLLED(turn, AT_ONCE) UNROLLED(side, SIDES) UNROLLED(j, LINES) {
            weight = WEIGHT_OF(side);
            uint k = min(WANTED(turn), DEPTH - STEP), column = column_of(min(first + j, columns - TN / LINES), side);
            codes_at(ALONG_DEPTH != 0 ? column : k, ALONG_DEPTH != 0 ? k : column, weights[turn][side][j]);
            scales[turn][side][j] = scale_at(column, k);
        }
        if (EARLY != 0) prepare_row();  // while the weights are on their way
        UNROLLED(turn, AT_ONCE) {
            real4 row[2];
            row_at(min(WANTED(turn), DEPTH - STEP), row);
            UNROLLED(side, SIDES) UNROLLED(j, TN) {
#if ALONG_DEPTH
                real term = 0;
                UNROLLED(i, V) term += row[i / 4][i % 4] * weights[turn][side][j][i / 4][i % 4];
                term *= scales[turn][side][j];
#else
                real term = row[0].x * weights[turn][side][0][j / 4][j % 4];
#endif
                sums[j][side] = mix(sums[j][side], sums[j][side] + term, WANTED(turn) < DEPTH);
            }
        }
    }

    // Each step leaves an invocation half of its columns, and gives it its partner's sums for those.
#define KEEP(n) UNROLLED(j, n) { \
        bvec4 is_upper = bvec4((part & n) != 0); \
        sums[j] = mix(sums[j], sums[j + n], is_upper) + exchanged(mix(sums[j + n], sums[j], is_upper), n * SPREAD); \
    }
#if TN > 4
    KEEP(4)
#endif
#if TN > 2
    KEEP(2)
#endif
#if TN > 1
    KEEP(1)
#endif
    real4 totals = team_sum(sums[0], TN * SPREAD, PARTS * SPREAD, 0);
    if (part >= TN || first + part >= columns) return;
    UNROLLED(side, SIDES) totals[side] += offsets[side];
#if defined(HALF_HEAD)
    UNROLLED(side, 2) {
        real turned = totals[side] * cosines[side] + totals[1 - side] * sines[side];
        put(product, operands[side], (ROTARY >> product & 1) != 0 ? turned : totals[side]);
    }
#elif defined(GATE)
    put(product, operands[0], GATE(totals.x) * totals.y);
#else
    put(product, operands[0], totals.x);
#endif
}

void main() {
    uint group = group_index(), second = ceil_divide(p.columns[0], BN), third = second + ceil_divide(p.columns[1], BN);
    if (group >= p.groups) return;
    if (PRODUCTS == 1 || group < second) multiply(0, group);
#if PRODUCTS > 1
    else if (PRODUCTS == 2 || group < third) multiply(1, group - second);
#endif
#if PRODUCTS > 2
    else multiply(2, group - third);
#endif
}
