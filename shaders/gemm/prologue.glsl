// Applies to x, as it is loaded, the pointwise operators that were fused in before this kernel. Besides an element of x
// they may read factors, which depend only on the image and the channel. Include it after chunks.glsl.
#include "math.glsl"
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

void apply_prologue(inout float values[V], Factors all_factors) {
    UNROLLED(i, V / 4) UNROLLED(at_lane, 4) {
        FourFactors factors = all_factors.fours[i];
        float value = values[4 * i + at_lane];
        PROLOGUE_LANE
        values[4 * i + at_lane] = value;
    }
}

// A Chunk of float16 is where the prologue's result is rounded, and so where it may overflow.
void watch_chunk(float values[V], bool exists) {
#if V == 8
    float largest = 0;
    UNROLLED(i, V) largest = max(largest, abs(values[i]));
    WATCH_HALF(mix(0.0, largest, exists))
#endif
}

// The padding stays zero.
Chunk with_prologue(Chunk chunk, Factors factors, bool exists) {
    float values[V];
#if V == 8
    UNROLLED(i, V) values[i] = unpackHalf2x16(chunk[i / 2])[i % 2];
#else
    UNROLLED(i, V) values[i] = chunk[i];
#endif
    apply_prologue(values, factors);
    watch_chunk(values, exists);
    return mix(Chunk(0), chunk_of(values), bvec4(exists));
}
