#version 460
// Joins up to six dense tensors, 16 bytes for each invocation. A line of y is a line of each input, side by side.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; Divisor line; uint lines, pitch, first, starts[7]; } p;
OUTPUT(y)
#define TAKE(t, i) if (at >= p.starts[i] && at < p.starts[i + 1]) bits = t##_bits(line * (p.starts[i + 1] - p.starts[i]) + at - p.starts[i]);

INPUT(x0)
#if COUNT > 1
INPUT(x1)
#endif
#if COUNT > 2
INPUT(x2)
#endif
#if COUNT > 3
INPUT(x3)
#endif
#if COUNT > 4
INPUT(x4)
#endif
#if COUNT > 5
INPUT(x5)
#endif

void main() {
    uint line = thread_index(), at = peel(line, p.line);
    if (line >= p.lines) return;
    uvec4 bits = uvec4(0);
    TAKE(x0, 0)
#if COUNT > 1
    TAKE(x1, 1)
#endif
#if COUNT > 2
    TAKE(x2, 2)
#endif
#if COUNT > 3
    TAKE(x3, 3)
#endif
#if COUNT > 4
    TAKE(x4, 4)
#endif
#if COUNT > 5
    TAKE(x5, 5)
#endif
    y_put_bits(line * p.pitch + p.first + at, bits);
}
