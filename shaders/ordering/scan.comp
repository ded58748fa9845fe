#version 460
// Running sums along lines. SLOTS invocations share a line, and in each turn each takes four neighbouring elements.
//
// A line is cut into p.parts of p.span elements. With TOTALS only the sum of each part is stored. A later dispatch is
// given `before`, the sum of all earlier parts. generated.glsl declares the tensors, and defines Sum, to_sum(value) and
// locate(line), which gives the line's first element in x and in y.
#include "prelude.glsl"
#include "math.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

const uint LINES = THREADS / SLOTS, NEXT = ADJOIN != 0 ? 1 : LINES;
#if SLOTS > 1
shared Sum sums[THREADS];
#endif

void main() {
    uint t = gl_LocalInvocationID.x, part = group_index();
    if (part >= p.groups) return;
    uint slot = t / NEXT % SLOTS, line = peel(part, p.tiles) * LINES + (ADJOIN != 0 ? t / SLOTS : t % LINES);
    uint end = min((part + 1) * p.span, p.count), own_end = line < p.lines ? end : 0;
    uvec2 at = locate(line);
    Sum carry = Sum(0);
#ifdef before_DTYPE
    if (line < p.lines) carry = before_load(line * p.parts + part);
#endif
    for (uint start = part * p.span; start < end; start += 4 * SLOTS) {
        uint first = start + 4 * slot;
        Sum own[5];  // the sums of this invocation's first 0 to 4 elements
        UNROLLED(i, 5) own[i] = Sum(0);
#if PACKED
        VALUE4(x) four = first < own_end ? x_load4((at.x + first) / 4) : VALUE4(x)(0);
        UNROLLED(i, 4) own[i + 1] = own[i] + four[i];
#else
        UNROLLED(i, 4) own[i + 1] = op_add(own[i], first + i < own_end ? to_sum(x_load(at.x + (first + i) * p.x_step)) : Sum(0));
#endif
        Sum base = carry, total = own[4];
#if SLOTS > 1
        [[unroll]] for (uint level = 0; level <= findMSB(SLOTS); level++) {
            uint reach = 1u << level;
            barrier();
            sums[t] = total;
            barrier();
            if (slot >= reach) total = op_add(sums[t - reach * NEXT], total);
        }
        if (slot > 0) base = op_add(base, sums[t - NEXT]);
        total = sums[t + (SLOTS - 1 - slot) * NEXT];
#endif
        carry = op_add(carry, total);
#if !TOTALS && PACKED
        if (first < own_end) y_store4((at.y + first) / 4, base + VALUE4(y)(own[OWN], own[OWN + 1], own[OWN + 2], own[OWN + 3]));
#elif !TOTALS
        UNROLLED(i, 4) if (first + i < own_end) y_store(at.y + (first + i) * p.y_step, op_add(base, own[OWN + i]));
#endif
    }
#if TOTALS
    if (slot == 0 && line < p.lines) y_store(line * p.parts + part, carry);
#endif
}
