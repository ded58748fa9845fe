#version 460
// Joins the parts of a walk over keys, in order. Each part's result counts by its share of the softmax's sum.
// An invocation gives four columns of one row, and WIDE is the number of columns that a workgroup has room for.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "attention.glsl"

ROWS_INPUT(partial, n_own, WIDTH_V)
const uint AT_ONCE = 8;  // parts whose loads are under way together

void main() {
    if (group_index() >= p.groups) return;
    begin();
    uint own = own_first + gl_LocalInvocationID.x / (WIDE / 4), column = slice * WIDE + gl_LocalInvocationID.x % (WIDE / 4) * 4;
    if (own >= n_own) return;
    uint origin = partial_start;
    real top = LOWEST, whole = 0;
    real4 sum = real4(0);
    [[dont_unroll]] for (uint first = 0; first < n_joined; first += AT_ONCE) {
        real tops[AT_ONCE], wholes[AT_ONCE], higher = top;
        real4 results[AT_ONCE];
        UNROLLED(i, AT_ONCE) {
            uint one = min(first + i, n_joined - 1), at = 2 * (one * n_queries + number_of(own));
            partial_start = origin + one * partial_PART;
            tops[i] = partial_statistics_load(at);
            wholes[i] = partial_statistics_load(at + 1);
            results[i] = partial_four(own, column);
        }
        UNROLLED(i, AT_ONCE) higher = max(higher, tops[i]);
        real fade = power(top - higher);
        top = higher, whole *= fade, sum *= fade;
        UNROLLED(i, AT_ONCE) if (first + i < n_joined) {
            real share = wholes[i] * power(tops[i] - top);
            whole += share, sum += share * results[i];
        }
    }
    out_v_put(own, column, sum * inverse_of(whole));
    if (column == 0) put_statistics(own, top, whole);
}
