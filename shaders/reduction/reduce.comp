#version 460
// Sums, maxima and the like of elementwise expressions, in a fixed order.
//
// A workgroup is ACROSS results wide and ALONG terms deep, and whichever of the two moves fastest through memory
// moves fastest through its invocations. Long sums are cut into p.parts, which a second dispatch combines.
// generated.glsl defines Total, nothing(), combine(a, b), terms(result, term) and finish(result, part, total).
#include "prelude.glsl"
#include "math.glsl"
#include "lanes.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

const uint ACROSS = THREADS / ALONG;
#if ALONG > 1
shared Total totals[THREADS];
#endif

void main() {
    uint t = gl_LocalInvocationID.x, group = group_index();
    if (group >= p.groups) return;
    uint along = TERMS_ADJOIN != 0 ? t % ALONG : t / ACROSS, across = TERMS_ADJOIN != 0 ? t / ALONG : t % ACROSS;
#if ALONG > 1
    uint result = peel(group, p.tiles) * ACROSS + across, part = group;
#else
    // Invocations do not cooperate here, so the next part starts right after the last result, with none left idle.
    uint part = thread_index(), result = peel(part, p.tiles);
    if (part >= p.parts) return;
#endif
    uint term = part * p.part_terms + along, end = result < p.results ? min(p.terms, (part + 1) * p.part_terms) : 0;

    Total total = nothing();
#if ALONG > 1
    for (; term + 3 * ALONG < end; term += 4 * ALONG) {
        Total some[4];
        UNROLLED(i, 4) some[i] = terms(result, term + i * ALONG);
        total = combine(total, combine(combine(some[0], some[1]), combine(some[2], some[3])));
    }
#endif
    for (; term < end; term += ALONG) total = combine(total, terms(result, term));

#if ALONG > 1
    const uint NEXT = TERMS_ADJOIN != 0 ? 1 : ACROSS;
    totals[t] = total;
    [[unroll]] for (uint level = findMSB(ALONG); level > 0; level--) {
        uint reach = 1u << (level - 1);
        barrier();
        if (along < reach) totals[t] = total = combine(total, totals[t + reach * NEXT]);
    }
#endif
    if (along == 0 && result < p.results) finish(result, part, total);
}
