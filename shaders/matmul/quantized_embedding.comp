#version 460
// Gives the lines of quantized weights that `index` names, four values to an invocation.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; Divisor fours; uint picks, lines, width, blocks, block_shift; } p;
#define V 4
#include "quantized.glsl"
#include "math.glsl"
INPUT(index)
OUTPUT(y)

void main() {
    uint pick = thread_index(), position = peel(pick, p.fours) * 4;
    if (pick >= p.picks) return;
    uvec2 wide = to_int64(index_load(pick));
    uint line = int(wide.x) < 0 ? wide.x + p.lines : wide.x;
    real4 values[1] = { real4(0) };
    if (wide == to_int64(int(wide.x)) && line < p.lines) {
        codes_at(line, position, values);
        values[0] *= scale_at(line, position);
    }
    UNROLLED(i, 4) if (position + i < p.width) y_store(pick * p.width + position + i, VALUE(y)(values[0][i]));
}
