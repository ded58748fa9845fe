#version 460
// Any elementwise expression over views of any strides. Each invocation computes LANES neighbouring elements.
// generated.glsl declares the operands and the push constants, and defines compute(first element).
#include "prelude.glsl"
#include "math.glsl"
#include "lanes.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

void main() {
    uint run = thread_index();
    if (run < p.runs) compute(run);
}
