#version 460
// Computes any elementwise expression over views of any strides. A run is LANES neighbouring elements. An invocation
// computes one run, or with IN_TURNS its part of the p.share runs of its workgroup. generated.glsl declares the
// operands and the push constants, and defines compute(run).
#include "prelude.glsl"
#include "math.glsl"
#include "lanes.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

void main() {
#ifdef IN_TURNS
    if (group_index() >= p.groups) return;
    uint first = group_index() * p.share, end = min(first + p.share, p.runs);
    [[dont_unroll]] for (uint run = first + gl_LocalInvocationID.x; run < end; run += THREADS) compute(run);
#else
    if (thread_index() < p.runs) compute(thread_index());
#endif
}
