#version 460
// Random numbers from Philox 4x32-10 (Salmon and others, 2011), whose key is the seed and whose counter is the
// number of the draw and the place in it. Each invocation fills four neighbouring elements.
#include "prelude.glsl"
#include "math.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; uint size, threshold; } p;
INPUT(state)
OUTPUT(y)

uvec4 philox(uvec4 counter, uvec2 key) {
    UNROLLED(turn, 10) {
        uvec2 high, low;
        umulExtended(uvec2(0xD2511F53u, 0xCD9E8D57u), counter.xz, high, low);
        counter = uvec4(high.y ^ counter.y ^ key.x, low.y, high.x ^ counter.w ^ key.y, low.x);
        key += uvec2(0x9E3779B9u, 0xBB67AE85u);
    }
    return counter;
}

void main() {
    uint run = thread_index();
    if (run >= ceil_divide(p.size, 4)) return;
    uvec2 seed = state_load(0), draw = state_load(1);
    uvec4 bits = philox(uvec4(run, 0, draw), seed);

#if defined(MASK)
    ivec4 values = ivec4(greaterThanEqual(bits >> 8, uvec4(p.threshold)));
#else
    // Only as many bits are used as the dtype holds, so that nothing rounds up to 1.
    real4 values = real4(bits >> (32 - min(BITS, 24))) / real(1u << min(BITS, 24));
#if BITS > 24
    values += real4(philox(uvec4(run, 1, draw), seed) >> 3) / 9007199254740992.0lf;
#endif
#endif

#if defined(NORMAL)
    UNROLLED(pair, 2) {  // the Box-Muller transform
        real radius = op_sqrt(-2 * op_log(1 - values[2 * pair])), angle = real(6.283185307179586lf) * values[2 * pair + 1];
        values[2 * pair] = radius * op_cos(angle);
        values[2 * pair + 1] = radius * op_sin(angle);
    }
#endif
    UNROLLED(lane, 4) if (4 * run + lane < p.size) y_store(4 * run + lane, values[lane]);
}
