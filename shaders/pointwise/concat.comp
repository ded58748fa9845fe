#version 460
// Joins up to six dense tensors, 16 bytes for each invocation. A line of y is a line of each input, side by side.
#include "prelude.glsl"
#include "runs.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; Divisor line; uint lines, pitch, first, starts[7]; } p;
OUTPUT(y)
#define DECLARE(i) INPUT(x##i)
JOIN(TIMES_, COUNT)(DECLARE)

#define TAKE(i) if (at >= p.starts[i] && at < p.starts[i + 1]) bits = x##i##_bits(line * (p.starts[i + 1] - p.starts[i]) + at - p.starts[i])

void main() {
    uint line = thread_index(), at = peel(line, p.line);
    if (line >= p.lines) return;
    uvec4 bits = uvec4(0);
    TIMES(COUNT, TAKE)
    y_put_bits(line * p.pitch + p.first + at, bits);
}
