#version 460
// Squeeze-and-excite: the means of an image's channels, a linear layer to HIDDEN values, an activation, and a second
// linear layer. Weights are [in][out], in rows padded to fours.
//
// The first layer is linear in the pixels too. So in the first dispatch, which reads x, each workgroup takes its sums
// through it at once, and writes one of the p.shares of the hidden values. In the second, each workgroup adds those up
// and computes ACROSS fours of the result.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    Divisor blocks, parts;
    uint pixels, part_pixels, channels, x_image, x_pixel, shares, outputs;
} p;
#define SUMS 1
#include "pixel_sums.glsl"
INPUT(w)
const uint FOURS = (HIDDEN + 3) / 4;

// A layer gives `across` fours from INPUTS values, of which an invocation takes every (THREADS / across)-th.
#ifdef x_DTYPE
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

#ifdef x_DTYPE
OUTPUT(partial)

void main() {
    if (group_index() >= p.groups) return;
    begin();
    fetch_weights(block * INPUTS, p.channels, own % WIDE, FOURS);
    add_pixels(real4(0));
    if (own < ACROSS) inputs[own] = totals[0][own] / real(p.pixels);
    multiply(min(INPUTS, p.channels - block * INPUTS));
    if (own < FOURS) partial_store4(group_index() * FOURS + own, totals[0][own]);
}
#else
INPUT(partial)
#ifdef first_bias_DTYPE
INPUT(first_bias)
#else
#define first_bias_load(i) 0
#endif
#include "epilogue.glsl"

void main() {
    uint image = group_index();
    if (image >= p.groups) return;
    uint channel = (peel(image, p.blocks) * ACROSS + own % ACROSS) * 4, pitch = ceil_divide(p.outputs, 4);
    fetch_weights(0, HIDDEN, min(channel / 4, pitch - 1), pitch);
    real4 bias;
    UNROLLED(i, 4) bias[i] = real(first_bias_load(min(own * 4 + i, HIDDEN - 1)));
    bool stores = own < ACROSS && channel < p.outputs;
    Operands operands = operands_at(stores ? image * p.outputs + channel : 0, stores ? channel : 0);

    const uint APART = THREADS / FOURS;
    real4 sums[1] = real4[](real4(0));
    [[dont_unroll]] for (uint share = own / FOURS; share < p.shares; share += 4 * APART) {
        real4 some[4];
        UNROLLED(i, 4) some[i] = partial_load4((image * p.shares + min(share + i * APART, p.shares - 1)) * FOURS + own % FOURS);
        UNROLLED(i, 4) sums[0] += mix(real4(0), some[i], bvec4(share + i * APART < p.shares));
    }
    ADD_UP(sums, FOURS)
    if (own < FOURS) UNROLLED(i, 4) {
        real value = totals[0][own][i] + bias[i];
        inputs[own][i] = ACTIVATION;
    }
    multiply(HIDDEN);
    if (!stores) return;
    if (Y_LANES == 4) finish_with(operands, totals[0][own]);
    else finish(image * p.outputs + channel, channel, totals[0][own], p.outputs - channel);
}
#endif
