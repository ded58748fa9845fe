// Stores results into y, through the bias and the pointwise operators that were fused into this kernel.
// Include it after the push constants. With Y_LANES 4, every index is a multiple of 4 and all four lanes count.
//
// `index` counts elements from the start of y, and `channel` is the channel of the first lane. A compiler may not
// move a load above a store, so a kernel with many results fetches the Operands of several before it stores any.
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

#ifndef EPILOGUE_LANE
#define EPILOGUE_FIELDS
#define EPILOGUE_FETCH
#define EPILOGUE_LANE
#endif

struct Operands { uint index; EPILOGUE_FIELDS };

Operands operands_at(uint index, uint channel) {
    Operands operands;
    operands.index = index;
    EPILOGUE_FETCH
    return operands;
}

real4 finished(Operands operands, real4 values) {
    UNROLLED(at_lane, LANES) {
        real value = values[at_lane];
        EPILOGUE_LANE
        values[at_lane] = value;
    }
    return values;
}

void finish_with(Operands operands, real4 values) {
    values = finished(operands, values);
#if LANES == 4
    y_store4(operands.index / 4, VALUE4(y)(values));
#else
    y_store(operands.index, VALUE(y)(values.x));
#endif
}

#if defined(Y_EIGHTS) && Y_EIGHTS
// Eight neighbouring channels of float16, in one access.
void finish_eight(Operands first, Operands second, vec4 low, vec4 high) {
    low = finished(first, low), high = finished(second, high);
    WATCH_HALF(low) WATCH_HALF(high)
    y_put_bits(first.index / 8, uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw)));
}
#endif

// Four neighbouring channels, of which the first `count` exist.
void finish(uint index, uint channel, real4 values, uint count) {
    UNROLLED(i, 4 / LANES) if (LANES == 4 || i < count)
        finish_with(operands_at(index + i, channel + i), LANES == 4 ? values : real4(values[i]));
}
