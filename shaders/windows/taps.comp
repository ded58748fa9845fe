#version 460
// The taps of a resize along one axis, or of its gradient (TRANSPOSED), as window.comp reads them. For each tile of
// p.tile targets, `spans` has the first source and their number, and `weights` is [tap][tile][target in the tile].
//
// A wide filter's sums are too long for one invocation. The PARTIAL_SUMS stage then computes them in parts, for
// the last stage to read as `sums`.
#include "prelude.glsl"
#include "math.glsl"
layout(local_size_x = THREADS) in;

// The values of FILTER.
#define BOX 0
#define NEAREST_FLOAT32 1
#define LINEAR 2
#define CUBIC 3
#define LANCZOS3 4

// Coordinates are fixed-point numbers, lowest word first, with 64 bits of fraction: float32 would be off by
// a hundredth of a pixel on a long axis.
layout(push_constant) uniform Push {
    HEADER;
    real narrowing, cubic;
    uint scale[3], offset[3], last_offset[3];
    float scale32, offset32;
    int inputs, outputs, radius;
    uint threads, tile, clamps;
    Divisor targets;
} p;

uvec3 coordinate(int o, uint offset[3]) {
    uint high0, high1, carry0, carry1, carry2;
    uvec3 c;
    umulExtended(uint(o), p.scale[0], high0, c.x);
    umulExtended(uint(o), p.scale[1], high1, c.y);
    c.x = uaddCarry(c.x, offset[0], carry0);
    c.y = uaddCarry(uaddCarry(c.y, high0 + carry0, carry1), offset[1], carry2);
    c.z = uint(o) * p.scale[2] + high1 + offset[2] + carry1 + carry2;
    return c;
}

// Returns the first and last input that an output reads. Neither falls as the output rises.
ivec2 reach(int o) {
#if FILTER == NEAREST_FLOAT32
    precise float source = (float(o) + p.offset32) * p.scale32;
    ivec2 ends = ivec2(min(source, 2147483520.0));
#elif FILTER == BOX
    ivec2 ends = ivec2(coordinate(o, p.offset).z, coordinate(o, p.last_offset).z);
#else
    ivec2 ends = int(coordinate(o, p.offset).z) + ivec2(1 - p.radius, p.radius);
#endif
    return clamp(ends, 0, p.inputs - 1);
}

#if FILTER >= LINEAR
const real PI = real(3.14159265358979323846lf);

real sinc(real t) { return t < 1e-9 ? real(1) : t == floor(t) ? real(0) : op_sin(PI * t) / (PI * t); }

// Returns the filter's value at `tap` inputs past the whole part of the coordinate.
real raw_weight(uvec3 c, int tap) {
    const real WORD = real(1.0 / 4294967296.0);
    real t = abs(tap - (real(c.y) + real(c.x) * WORD) * WORD) * p.narrowing;
#if FILTER == LINEAR
    return max(1 - t, 0);
#elif FILTER == CUBIC
    return t < 1 ? ((p.cubic + 2) * t * t - t - 1) * (t - 1) : t < 2 ? p.cubic * (t - 1) * (t - 2) * (t - 2) : real(0);
#else
    return t < 3 ? sinc(t) * sinc(t / 3) : real(0);
#endif
}

// Returns three sums of weights: of the taps that fall before the image, in it, and after it.
real4 sums_between(uvec3 c, int from, int to) {
    real4 sums = real4(0);
    for (int tap = from; tap < to; tap++) {
        int i = int(c.z) + tap;
        sums += raw_weight(c, tap) * real4(i < 0, i >= 0 && i < p.inputs, i >= p.inputs, 0);
    }
    return sums;
}
#endif

#ifdef PARTIAL_SUMS
OUTPUT(sums)

void main() {
    uint n = thread_index(), part = n;
    if (n >= p.threads) return;
    int o = int(peel(part, p.targets)), from = 1 - p.radius + int(part) * PARTIAL_SUMS;
    sums_store4(n, sums_between(coordinate(o, p.offset), from, min(from + PARTIAL_SUMS, p.radius + 1)));
}
#else
OUTPUT(spans)
OUTPUT(weights)
#ifdef sums_BINDING
INPUT(sums)
#endif

real weight(int o, int i) {
    ivec2 ends = reach(o);
    if (i < ends.x || i > ends.y) return real(0);
#if FILTER < LINEAR
    return ends.x == ends.y ? real(1) : real(1) / (ends.y - ends.x + 1);
#else
    uvec3 c = coordinate(o, p.offset);
#ifdef sums_BINDING
    real4 sums = sums_load4(o);
#else
    real4 sums = sums_between(c, 1 - p.radius, p.radius + 1);
#endif
    if (p.clamps == 0) sums.xz = real4(0).xz;
    real own = raw_weight(c, i - int(c.z)) + (i == 0 ? sums.x : real(0)) + (i == p.inputs - 1 ? sums.z : real(0));
    real total = sums.x + sums.y + sums.z;
    return total == 0 ? real(0) : own / total;
#endif
}

// Finds the first output whose first (end 0) or last (end 1) input is at least `least`.
int search(int end, int least) {
    int low = 0, high = p.outputs;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (reach(middle)[end] >= least) high = middle;
        else low = middle + 1;
    }
    return low;
}

void main() {
    uint n = thread_index(), tap = n;
    if (n >= p.threads) return;
    uint target = peel(tap, p.targets), tile = target / p.tile;
    int size = TRANSPOSED != 0 ? p.inputs : p.outputs, low = int(tile * p.tile), high = min(low + int(p.tile), size);
#if TRANSPOSED
    int first = search(1, low), end = search(0, high), o = first + int(tap), i = int(target);
#else
    int first = reach(low).x, end = reach(high - 1).y + 1, o = int(target), i = first + int(tap);
#endif
    weights_store(n, int(target) < size && first + int(tap) < end ? weight(o, i) : real(0));
    if (n == low) {
        spans_store(2 * tile, first);
        spans_store(2 * tile + 1, end - first);
    }
}
#endif
