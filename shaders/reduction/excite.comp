#version 460
// Squeeze-and-excite: the means of an image's channels, a linear layer to p.hidden values, an activation, and a second
// linear layer. Weights are [in][out], in rows padded to fours.
//
// The first layer is linear in the pixels too. So in the first dispatch, which reads x, each workgroup takes its sums
// through it at once, and writes one of the p.shares of the hidden values. In the second, each workgroup adds those up
// and computes ACROSS fours of the result. With a GATE, it then multiplies its part of x's pixels by the gate of those.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    Divisor blocks, parts, pieces;
    uint pixels, part_pixels, piece_pixels, channels, x_image, x_pixel, shares, hidden, outputs;
} p;
#define SUMS 1
#include "pixel_sums.glsl"
INPUT(w)
// HIDDEN is one of few bounds on p.hidden, so that the blocks of a network share kernels.
const uint FOURS = HIDDEN / 4;
#define hidden_fours ceil_divide(p.hidden, 4)
#define own_four min(own % FOURS, hidden_fours - 1)

// A layer gives `across` fours from INPUTS values, of which an invocation takes every (THREADS / across)-th.
#ifndef y_DTYPE
const uint INPUTS = 4 * ACROSS, WIDE = FOURS;
#else
const uint INPUTS = HIDDEN, WIDE = ACROSS;
#endif
const uint TEAMS = THREADS / WIDE, TURNS = (INPUTS + TEAMS - 1) / TEAMS;
#define input_at(turn) (own / WIDE + (turn) * TEAMS)
shared real4 inputs[(INPUTS + 3) / 4];
real4 weights[TURNS];

// The weights are asked for first, since they depend on nothing.
void fetch_weights(uint first_row, uint rows, uint four, uint pitch) {
    UNROLLED(turn, TURNS) weights[turn] = real4(w_load4(min(first_row + input_at(turn), rows - 1) * pitch + four));
}

// Leaves the layer's results in `totals`. Only the first `count` inputs exist.
void multiply(uint count) {
    barrier();
    real4 sums[1] = real4[](real4(0));
    UNROLLED(turn, TURNS) {
        uint i = min(input_at(turn), INPUTS - 1);
        sums[0] += mix(real4(0), inputs[i / 4][i % 4] * weights[turn], bvec4(input_at(turn) < count));
    }
    ADD_UP(sums, WIDE)
}

#ifndef y_DTYPE
OUTPUT(partial)

void main() {
    if (group_index() >= p.groups) return;
    begin();
    fetch_weights(block * INPUTS, p.channels, own_four, hidden_fours);
    add_pixels(real4(0));
    if (own < ACROSS) inputs[own] = totals[0][own] / real(p.pixels);
    multiply(min(INPUTS, p.channels - block * INPUTS));
    if (own < hidden_fours) partial_store4(group_index() * hidden_fours + own, totals[0][own]);
}
#else
INPUT(partial)
#ifdef first_bias_DTYPE
INPUT(first_bias)
#else
#define first_bias_load(i) 0
#endif
#ifdef second_bias_DTYPE
INPUT(second_bias)
#else
#define second_bias_load(i) 0
#endif
#ifdef GATE
#include "pixel_scaling.glsl"
#else
#include "epilogue.glsl"
#endif

// Leaves the results from `channel` on in `totals`, without their bias.
void excite(uint image, uint channel) {
    uint pitch = ceil_divide(p.outputs, 4);
    fetch_weights(0, p.hidden, min(channel / 4, pitch - 1), pitch);
    real4 bias;
    UNROLLED(i, 4) bias[i] = real(first_bias_load(min(own * 4 + i, p.hidden - 1)));
    const uint APART = THREADS / FOURS, IN_FLIGHT = 4;
    real4 sums[1] = real4[](real4(0));
    [[dont_unroll]] for (uint share = own / FOURS; share < p.shares; share += IN_FLIGHT * APART) {
        real4 shares[IN_FLIGHT];
        UNROLLED(i, IN_FLIGHT) shares[i] = partial_load4((image * p.shares + min(share + i * APART, p.shares - 1)) * hidden_fours + own_four);
        UNROLLED(i, IN_FLIGHT) sums[0] += mix(real4(0), shares[i], bvec4(share + i * APART < p.shares));
    }
    ADD_UP(sums, FOURS)
    if (own < FOURS) UNROLLED(i, 4) {
        real value = totals[0][own][i] + bias[i];
        inputs[own][i] = ACTIVATION;
    }
    multiply(p.hidden);
}

void main() {
    if (group_index() >= p.groups) return;
#ifdef GATE
    begin_scaling();
    real4 gate;
    UNROLLED(i, 4) gate[i] = real(second_bias_load(min(scaled_channel + i, p.outputs - 1)));
    excite(image, scaled_channel);
    UNROLLED(i, 4) {
        real value = totals[0][own % ACROSS][i] + gate[i];
        gate[i] = GATE;
    }
    store_scaled(real4(0), gate);
#else
    uint image = group_index(), channel = (peel(image, p.blocks) * ACROSS + own % ACROSS) * 4;
    bool stores = own < ACROSS && channel < p.outputs;
    Operands operands = operands_at(stores ? image * p.outputs + channel : 0, stores ? channel : 0);
    excite(image, channel);
    if (!stores) return;
    if (Y_LANES == 4) finish_with(operands, totals[0][own]);
    else finish(image * p.outputs + channel, channel, totals[0][own], p.outputs - channel);
#endif
}
#endif
