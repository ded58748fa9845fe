#version 460
// A whole LSTM in one dispatch, with a workgroup for each entry of the batch. `weights` is [UNITS in, UNITS out, 4], so
// that one load brings all four gates of a unit. PARTS invocations share out the sums of each unit.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; uint steps, batch; } p;
#include "math.glsl"
INPUT(xs)
INPUT(weights)
INPUT(first_h)
INPUT(first_c)
OUTPUT(ys)
OUTPUT(last_h)
OUTPUT(last_c)

const uint RUN = 8, DEPTH = UNITS / PARTS;
const uvec4 PLACES = uvec4(GATES) * UNITS;  // of the gates i, f, g and o in a row of xs
shared real h[UNITS], c[UNITS];
shared real4 parts[PARTS * UNITS];

void main() {
    uint entry = group_index(), t = gl_LocalInvocationID.x;
    if (entry >= p.groups) return;
    for (uint unit = t; unit < UNITS; unit += THREADS)
        h[unit] = first_h_load(entry * UNITS + unit), c[unit] = first_c_load(entry * UNITS + unit);
    [[dont_unroll]] for (uint turn = 0; turn < p.steps; turn++) {
        uint row = (REVERSE != 0 ? p.steps - 1 - turn : turn) * p.batch + entry;
        barrier();
        UNROLLED(round, (PARTS * UNITS + THREADS - 1) / THREADS) if (round * THREADS + t < PARTS * UNITS) {
            uint own = round * THREADS + t, unit = own % UNITS, first = own / UNITS * DEPTH;
            real4 sums = real4(0);
            if (first == 0) UNROLLED(gate, 4) sums[gate] = xs_load(4 * row * UNITS + PLACES[gate] + unit);
            [[dont_unroll]] for (uint k = first; k < first + DEPTH; k += RUN)
                UNROLLED(i, RUN) sums += h[k + i] * real4(weights_load4((k + i) * UNITS + unit));
            parts[own] = sums;
        }
        barrier();
        UNROLLED(round, (UNITS + THREADS - 1) / THREADS) if (round * THREADS + t < UNITS) {
            uint unit = round * THREADS + t;
            real4 sums = real4(0);
            UNROLLED(part, PARTS) sums += parts[part * UNITS + unit];
            c[unit] = op_sigmoid(sums.y) * c[unit] + op_sigmoid(sums.x) * op_tanh(sums.z);
            ys_store(row * UNITS + unit, VALUE(ys)(h[unit] = op_sigmoid(sums.w) * op_tanh(c[unit])));
        }
    }
    for (uint unit = t; unit < UNITS; unit += THREADS)
        last_h_store(entry * UNITS + unit, VALUE(last_h)(h[unit])), last_c_store(entry * UNITS + unit, VALUE(last_c)(c[unit]));
}
