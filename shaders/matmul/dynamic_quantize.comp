#version 460
// Turns x into bytes whose range is that of x and zero. The first pass finds the range of each of p.parts parts. In the
// second, every workgroup joins those, which saves a dispatch between the two.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; uint size, parts; } p;
#include "math.glsl"
INPUT(x)
#ifdef codes_DTYPE
INPUT(ranges)
OUTPUT(codes)
OUTPUT(scale)
OUTPUT(zero)
#else
OUTPUT(ranges)
#endif

// A range is the negative of the lowest value, and the highest.
const uint GROUPS = 16;
shared vec2 handed_in[2 * THREADS];

vec2 joined(vec2 range) {
    uint t = gl_LocalInvocationID.x;
    handed_in[t] = range;
    barrier();
    UNROLLED(i, THREADS / GROUPS) range = max(range, handed_in[i * GROUPS + t % GROUPS]);
    handed_in[THREADS + t] = range;
    barrier();
    UNROLLED(i, GROUPS) range = max(range, handed_in[THREADS + i]);
    return range;
}

void main() {
    if (group_index() >= p.groups) return;
    uint t = gl_LocalInvocationID.x, first = group_index() * THREADS * TURNS + t;
    vec2 range = vec2(0);
#ifdef codes_DTYPE
    float values[TURNS];
    UNROLLED(i, TURNS) values[i] = x_load(min(first + i * THREADS, p.size - 1));
    for (uint i = t; i < p.parts; i += THREADS) range = max(range, vec2(ranges_load(2 * i), ranges_load(2 * i + 1)));
    range = joined(range);
    float scale = range.x + range.y == 0 ? 1 : op_div(range.x + range.y, 255.0);
    float zero = clamp(roundEven(op_div(range.x, scale)), 0, 255);
    UNROLLED(i, TURNS) if (first + i * THREADS < p.size)
        codes_store(first + i * THREADS, int(clamp(roundEven(op_div(values[i], scale)) + zero, 0, 255)));
    if (first == 0) scale_store(0, scale), zero_store(0, int(zero));
#else
    for (; first < p.size; first += p.groups * THREADS * TURNS)
        UNROLLED(i, TURNS) range = max(range, vec2(-1, 1) * x_load(min(first + i * THREADS, p.size - 1)));
    range = joined(range);
    if (t < 2) ranges_store(2 * group_index() + t, range[t]);
#endif
}
