#version 460
// Turns x into bytes whose range is that of x and zero. The first pass finds the range of each of p.parts parts. In the
// second, every workgroup joins those, which saves a dispatch between the two. Where x is small there is no first
// pass, and every workgroup finds the whole range. All read runs of LANES values.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; uint runs, parts; } p;
#include "math.glsl"
INPUT(x)
#ifdef codes_DTYPE
#ifdef ranges_DTYPE
INPUT(ranges)
#endif
OUTPUT(codes) STORER(codes, codes_put_word, uint, uint, 4)
OUTPUT(scale)
OUTPUT(zero)
#else
OUTPUT(ranges)
#endif

// A run of one value has it in every lane.
vec4 run_at(uint i) {
    i = min(i, p.runs - 1);
    return LANES == 4 ? x_load4(i) : vec4(x_load(i));
}

// A range is the negative of the lowest value, and the highest.
vec2 range_from(uint first, uint stride) {
    vec2 range = vec2(0);
    for (; first < p.runs; first += stride) UNROLLED(i, LOADS) {
        vec4 values = run_at(first + i * THREADS);
        UNROLLED(lane, LANES) range = max(range, vec2(-1, 1) * values[lane]);
    }
    return range;
}

const uint GROUPS = 16;
shared vec2 handed_in[THREADS + GROUPS];

vec2 joined(vec2 range) {
    uint t = gl_LocalInvocationID.x;
    handed_in[t] = range;
    barrier();
    if (t < GROUPS) {
        UNROLLED(i, THREADS / GROUPS) range = max(range, handed_in[i * GROUPS + t]);
        handed_in[THREADS + t] = range;
    }
    barrier();
    UNROLLED(i, GROUPS) range = max(range, handed_in[THREADS + i]);
    return range;
}

void main() {
    if (group_index() >= p.groups) return;
    uint t = gl_LocalInvocationID.x, first = group_index() * THREADS * TURNS + t;
#ifdef codes_DTYPE
    vec4 values[TURNS];
    UNROLLED(i, TURNS) values[i] = run_at(first + i * THREADS);
#ifdef ranges_DTYPE
    vec2 range = vec2(0);
    for (uint i = t; i < p.parts; i += THREADS) range = max(range, vec2(ranges_load(2 * i), ranges_load(2 * i + 1)));
#else
    vec2 range = range_from(t, THREADS * LOADS);
#endif
    range = joined(range);
    float scale = range.x + range.y == 0 ? 1 : op_div(range.x + range.y, 255.0);
    float zero = clamp(roundEven(op_div(range.x, scale)), 0, 255);
    UNROLLED(i, TURNS) if (first + i * THREADS < p.runs) {
        uint word = 0;
        UNROLLED(lane, LANES) word |= (uint(clamp(roundEven(op_div(values[i][lane], scale)) + zero, 0, 255)) & 255) << 8 * lane;
        if (LANES == 4) codes_put_word(first + i * THREADS, word);
        else codes_store(first + i * THREADS, int(word));
    }
    if (first == 0) scale_store(0, scale), zero_store(0, int(zero));
#else
    vec2 range = joined(range_from(first, p.groups * THREADS * TURNS));
    if (t < 2) ranges_store(2 * group_index() + t, range[t]);
#endif
}
