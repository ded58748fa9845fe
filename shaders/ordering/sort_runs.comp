#version 460
// Sorts each run of RUN elements of a row by a bitonic network in shared memory, and stores the first p.kept of it.
//
// An element is compared by its rank, an unsigned number in the wanted order, and then by its place, so equal ones keep
// their order. Only the first KEEP elements of each sorted block take part in the next merge. An index is the element's
// place in its row, or with `payload`, which is laid out as x is, what that holds there.
// generated.glsl declares the tensors, and defines locate(row), which gives the row's first element in x, key and index.
#include "prelude.glsl"
#include "math.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

// NaN is the largest, and the two zeros are equal.
uint rank_of(int v) { return uint(v) ^ 0x80000000u; }
ivec2 rank_of(ivec2 v) { return v; }
ivec2 rank_of(uvec2 v) { return ivec2(v.x, v.y ^ 0x80000000u); }
uint rank_of(float v) {
    uint bits = floatBitsToUint(v);
    return is_nan(bits) ? ~0u : bits << 1 == 0 ? 0x80000000u : bits ^ (uint(int(bits) >> 31) | 0x80000000u);
}
#ifdef FLOAT64
ivec2 rank_of(double v) {
    uvec2 bits = unpackDouble2x32(v == 0 ? 0.0lf : v);
    return isnan(v) ? ivec2(-1) : ivec2(bits ^ uvec2(int(bits.y) >> 31) | uvec2(0, ~bits.y & 0x80000000u));
}
#endif
bool op_less(uint a, uint b) { return a < b; }

const uint NOWHERE = ~0u;
shared RANK ranks[TILE];
shared uint places[TILE];

// For an element of the tile: its row, and the number of its run in that row.
uvec2 run_of(uint element) {
    uint row = group_index() * (TILE / RUN) + element / RUN, run = peel(row, p.runs);
    return uvec2(row, run);
}

void main() {
    if (group_index() >= p.groups) return;
    for (uint i = gl_LocalInvocationID.x; i < TILE; i += THREADS) {
        uvec2 run = run_of(i);
        uint place = run.y * RUN + i % RUN;
        ranks[i] = ~RANK(0);
        places[i] = NOWHERE;
        if (run.x < p.rows && place < p.count) {
            ranks[i] = rank_of(x_load(locate(run.x).x + place * p.x_step)) ^ (DESCENDING != 0 ? ~RANK(0) : RANK(0));
            places[i] = place;
        }
    }
#if RUN > 1
    for (uint size = 2; size <= RUN; size *= 2) for (uint gap = min(size / 2, KEEP); gap > 0; gap /= 2) {
        // The first step meets one half of a block with the other's mirror image. The others stay within what is kept.
        bool mirrors = gap == min(size / 2, KEEP);
        uint pairs = mirrors ? gap : min(size, KEEP) / 2;
        barrier();
        UNROLLED(turn, TILE / 2 / THREADS) {
            uint pair = turn * THREADS + gl_LocalInvocationID.x, block = (pair >> findMSB(pairs)) * size, own = pair & pairs - 1;
            if (KEEP < RUN && block >= TILE) continue;
            uint a = block + 2 * own - (own & gap - 1), b = mirrors ? block + size / 2 + gap - 1 - own : a + gap;
            uint place_a = places[a], place_b = places[b];
            RANK rank_a = ranks[a], rank_b = ranks[b];
            if (mix(op_less(rank_b, rank_a), place_b < place_a, rank_a == rank_b)) {
                ranks[a] = rank_b; ranks[b] = rank_a; places[a] = place_b; places[b] = place_a;
            }
        }
    }
    barrier();
#endif
    for (uint i = gl_LocalInvocationID.x; i < TILE; i += THREADS) if (i % RUN < p.kept && places[i] != NOWHERE) {
        uvec2 run = run_of(i);
        uvec3 at = locate(run.x);
        uint target = run.y * p.kept + i % RUN;
        key_store(at.y + target * p.key_step, x_load(at.x + places[i] * p.x_step));
#ifdef payload_DTYPE
        index_store(at.z + target * p.index_step, payload_load(at.x + places[i] * p.x_step));
#else
        index_store(at.z + target * p.index_step, JOIN(to_, index_DTYPE)(int(places[i])));
#endif
    }
}
