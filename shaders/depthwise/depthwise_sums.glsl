// Adds up a depthwise weight gradient across a workgroup. The workgroup is ACROSS invocations wide, each with channels
// of its own, and ALONG deep. The SUMS sums of each column are added in a fixed order, ROUND of them at a time, and
// handed to the kernel's put_sum.
#define ALONG (THREADS / ACROSS)
OUTPUT(partial)

void put_sum(uint across, uint index, real total);

// Stores a partial sum at [channel][tap][part]. With one part, that is the weight's own layout.
void put_tap(uint channel, uint tap, uint part, real total) {
    partial_store((channel * (KERNEL_Y * KERNEL_X) + tap) * p.parts + part, VALUE(partial)(total));
}

#if ALONG == 1
void add_up(real own[SUMS]) {
    UNROLLED(i, SUMS) put_sum(gl_LocalInvocationID.x, i, own[i]);
}
#else
shared real pooled[ROUND][THREADS + 1];

void add_up(real own[SUMS]) {
    const uint DEEP = 16;  // terms that the first of two levels adds
    uint t = gl_LocalInvocationID.x, width = ceil_divide(ALONG, DEEP) * ACROSS;
    UNROLLED(turn, (SUMS + ROUND - 1) / ROUND) {
        uint count = min(ROUND, SUMS - turn * ROUND);
        if (turn > 0) barrier();
        UNROLLED(i, ROUND) if (i < count) pooled[i][t] = own[i];
        // Mesa leaves the outer loop rolled, so an index that depended on the turn would put the sums in memory.
        UNROLLED(i, SUMS - ROUND) own[i] = own[(i + ROUND) % SUMS];
        barrier();
        for (uint job = t; job < count * width; job += THREADS) {
            uint i = job / width, first = job % width;
            real total = 0;
            UNROLLED(k, DEEP) if (first + k * width < ALONG * ACROSS) total += pooled[i][first + k * width];
            pooled[i][first] = total;
        }
        barrier();
        for (uint job = t; job < count * ACROSS; job += THREADS) {
            uint i = job % count, across = job / count;
            real total = 0;
            UNROLLED(k, THREADS / DEEP) if (k * ACROSS < width) total += pooled[i][across + k * ACROSS];
            put_sum(across, turn * ROUND + i, total);
        }
    }
}
#endif
