// Applies to the x of a 1×1 convolution, as it is loaded, the pointwise operators that were fused in before it. Besides an
// element of x they may read factors, which depend only on the image and the channel. Include it after gemm_problem.glsl.
#ifndef y_DTYPE
#include "math.glsl"
#endif
PROLOGUE_INPUTS

struct FourFactors { uint unused; PROLOGUE_FIELDS };
struct Factors { FourFactors fours[V / 4]; };

// For the V channels from `first` on.
Factors factors_at(uint image, uint first) {
    Factors all_factors;
    UNROLLED(i, V / 4) {
        FourFactors factors;
        uint channel = first + 4 * i;
        PROLOGUE_FETCH
        all_factors.fours[i] = factors;
    }
    return all_factors;
}

// What lies outside x stays zero.
Chunk with_prologue(Chunk chunk, Factors all_factors, bool exists) {
    float values[V], largest = 0;
    UNROLLED(i, V) {
        FourFactors factors = all_factors.fours[i / 4];
        uint at_lane = i % 4;
#if V == 8
        float value = unpackHalf2x16(chunk[i / 2])[i % 2];
#else
        float value = chunk[i];
#endif
        PROLOGUE_LANE
        values[i] = value, largest = max(largest, abs(value));
    }
    // A Chunk of float16 is where the prologue's result is rounded, and so where it may overflow.
    if (V == 8) { WATCH_HALF(mix(0.0, largest, exists)) }
    return mix(Chunk(0), chunk_of(values), bvec4(exists));
}
