// Sums among the invocations of a workgroup, in a fixed order: by shuffles in subgroups of SUBGROUP if that is defined,
// and otherwise through shared memory. Every invocation must make every call.
#ifdef SUBGROUP
#define invocation (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#define exchanged subgroupShuffleXor
const uint REACH = SUBGROUP;
shared real4 handed_in[2][THREADS];
#else
#define invocation gl_LocalInvocationID.x
const uint REACH = THREADS;
shared real4 handed_in[1][THREADS];

// The value of the invocation whose number differs from this one's in those bits.
real4 exchanged(real4 value, uint bits) {
    barrier();
    handed_in[0][invocation] = value;
    barrier();
    return handed_in[0][invocation ^ bits];
}
#endif

// Adds over the invocations that lie `step` apart in an aligned run of `span`. Both are powers of two, and the step is
// within REACH. Two calls with no barrier between them must take different `places`, of 0 and 1.
real4 team_sum(real4 value, const uint step, const uint span, const uint place) {
    UNROLLED(level, findMSB(min(span, REACH) / step)) value += exchanged(value, step << level);
#ifdef SUBGROUP
    if (span > REACH) {
        handed_in[place][invocation] = value;
        barrier();
        uint first = invocation / span * span + invocation % step;
        value = handed_in[place][first];
        UNROLLED(i, span / REACH - 1) value += handed_in[place][first + (i + 1) * REACH];
    }
#endif
    return value;
}
