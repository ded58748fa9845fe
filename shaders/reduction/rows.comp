#version 460
// Reduces each row in one or more stages, then maps its elements with the results: softmax and the norms.
//
// ALONG invocations share a row, and each keeps its first KEPT runs of it in registers, so a row that fits is read once.
// The rest of a longer row is read again in each stage. With ALONG 1 there is no barrier.
// generated.glsl defines Run, fetch, total_count, nothing, combine, add_terms, conclude, finish and finish_row.
#include "prelude.glsl"
#ifdef SUBGROUP
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
#include "math.glsl"
#include "lanes.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

const uint ACROSS = THREADS / ALONG;
#define EACH_TOTAL(k) UNROLLED(k, TOTALS) if (k < total_count(stage))

#ifdef SUBGROUP
#define invocation (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#if ALONG > SUBGROUP
shared real partial[STAGES][TOTALS][THREADS / SUBGROUP];
#endif

// Gives every invocation of a row the same totals.
void share(uint stage, uint along, inout real totals[TOTALS]) {
    UNROLLED(level, findMSB(min(ALONG, SUBGROUP)))
        EACH_TOTAL(k) totals[k] = combine(stage, totals[k], subgroupShuffleXor(totals[k], 1u << level));
#if ALONG > SUBGROUP
    const uint PARTS = ALONG / SUBGROUP;
    if (gl_SubgroupInvocationID == 0) EACH_TOTAL(k) partial[stage][k][gl_SubgroupID] = totals[k];
    barrier();
    EACH_TOTAL(k) totals[k] = partial[stage][k][gl_SubgroupID / PARTS * PARTS + gl_SubgroupInvocationID % PARTS];
    UNROLLED(level, findMSB(PARTS))
        EACH_TOTAL(k) totals[k] = combine(stage, totals[k], subgroupShuffleXor(totals[k], 1u << level));
#endif
}
#else
#define invocation gl_LocalInvocationID.x
#if ALONG > 1
shared real partial[TOTALS][THREADS];
#endif

void share(uint stage, uint along, inout real totals[TOTALS]) {
#if ALONG > 1
    const uint NEXT = TERMS_ADJOIN != 0 ? 1 : ACROSS;
    if (stage > 0) barrier();
    EACH_TOTAL(k) partial[k][invocation] = totals[k];
    [[unroll]] for (uint level = findMSB(ALONG); level > 0; level--) {
        uint reach = 1u << (level - 1);
        barrier();
        if (along < reach)
            EACH_TOTAL(k) partial[k][invocation] = totals[k] = combine(stage, totals[k], partial[k][invocation + reach * NEXT]);
    }
    barrier();
    EACH_TOTAL(k) totals[k] = partial[k][invocation - along * NEXT];
#endif
}
#endif

#if KEPT > 0
Run kept[KEPT];
#define EACH_KEPT(i) UNROLLED(i, KEPT) if (along + i * ALONG < p.terms)
#endif
#define EACH_OTHER(term) [[dont_unroll]] for (uint term = along + KEPT * ALONG; term < p.terms; term += ALONG)

void reduce(uint stage, uint row, uint along) {
    real totals[TOTALS];
    UNROLLED(k, TOTALS) totals[k] = nothing(stage);
#if KEPT > 0
    EACH_KEPT(i) add_terms(stage, kept[i], totals);
#endif
    EACH_OTHER(term) add_terms(stage, fetch(row, term), totals);
    share(stage, along, totals);
    conclude(stage, totals);
}

void main() {
    if (group_index() >= p.groups) return;
    uint along = TERMS_ADJOIN != 0 ? invocation % ALONG : invocation / ACROSS;
    uint own = group_index() * ACROSS + (TERMS_ADJOIN != 0 ? invocation / ALONG : invocation % ACROSS);
#if ALONG == 1
    if (own >= p.rows) return;
#endif
    uint row = min(own, p.rows - 1);  // invocations past the last row must still reach the barriers
#if KEPT > 0
    UNROLLED(i, KEPT) kept[i] = fetch(row, min(along + i * ALONG, p.terms - 1));
#endif
    reduce(0, row, along);
#if STAGES > 1
    reduce(1, row, along);
#endif
    if (own >= p.rows) return;
#if KEPT > 0
    EACH_KEPT(i) finish(row, along + i * ALONG, kept[i]);
#endif
    EACH_OTHER(term) finish(row, term, fetch(row, term));
    if (along == 0) finish_row(row);
}
