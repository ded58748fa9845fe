#version 460
// Does to each value what masks, maxima and loss scaling do to NaN and the infinities. See engine/runtime/self_check.py.
#include "prelude.glsl"
#include "math.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push { HEADER; uint count; } p;
INPUT(x)
OUTPUT(y)

void main() {
    uint i = thread_index();
    if (i >= p.count) return;
    float x = x_load(i);
    y_store4(2 * i, vec4(isnan(x), isinf(x), op_less(x, 0.0), op_equal(x, x)));
    y_store4(2 * i + 1, vec4(op_mul(x, 0.0), op_max(x, 0.0), op_add(x, -INFINITY), op_exp(x)));
}
