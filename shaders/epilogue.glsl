// Stores results into y, through the bias and the pointwise operators that were fused into this kernel.
// Include it after the push constants. With Y_LANES 4, every index is a multiple of 4 and all four lanes count.
#include "math.glsl"
#include "lanes.glsl"
#define LANES Y_LANES
#if LANES == 4
#define FETCH_WHOLE FETCH_PACKED
#else
#define FETCH_WHOLE FETCH_EACH
#endif
#include "generated.glsl"
OUTPUT(y)

// `index` counts elements of y, which is dense, and `channel` is the channel of the first lane.
void finish_lanes(uint index, uint channel, real4 values) {
#ifdef EPILOGUE_LANE
    EPILOGUE_FETCH
    UNROLLED(at_lane, LANES) {
        real value = values[at_lane];
        EPILOGUE_LANE
        values[at_lane] = value;
    }
#endif
#if LANES == 4
    y_store4(index / 4, VALUE4(y)(values));
#else
    y_store(index, VALUE(y)(values.x));
#endif
}

// Four neighbouring channels, of which the first `count` exist.
void finish(uint index, uint channel, real4 values, uint count) {
#if LANES == 4
    finish_lanes(index, channel, values);
#else
    UNROLLED(i, 4) if (i < count) finish_lanes(index + i, channel + i, real4(values[i]));
#endif
}
