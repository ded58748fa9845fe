#version 460
// The forward pass for a few queries, which the reading of keys and values binds. They go straight into registers.
// A team of invocations shares a key, eight columns each. Every team keeps a softmax of its own, joined at the end.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "attention.glsl"

const uint TEAM = WIDE / 8, TEAMS = THREADS / TEAM, TURNS = BN / TEAMS, ROUNDS = (BM * BN + THREADS - 1) / THREADS;
shared real products[BM * BN * (TEAM + 1)], scores[BM * BN], tops[TEAMS], wholes[TEAMS];
shared real4 results[THREADS * 2];

#define FETCH(into, t, row, column) \
    if (t##_VECTOR == 8) { \
        uvec4 bits = t##_eight(row, column); \
        into[0] = real4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y)); \
        into[1] = real4(unpackHalf2x16(bits.z), unpackHalf2x16(bits.w)); \
    } else UNROLLED(h, 2) into[h] = t##_four(row, column + 4 * h);

void main() {
    if (group_index() >= p.groups) return;
    begin();
    uint t = gl_LocalInvocationID.x, team = t / TEAM, member = t % TEAM;
    real4 queries[BM][2], sums[BM][2];
    real top[BM], whole[BM];
    UNROLLED(i, BM) {
        FETCH(queries[i], own_qk, own_first + i, member * 8)
        sums[i][0] = sums[i][1] = real4(0), top[i] = LOWEST, whole[i] = 0;
    }
    [[dont_unroll]] for (uint first = start; first < end; first += BN) {
        real4 keys[TURNS][2], values[TURNS][2];
        UNROLLED(turn, TURNS) { FETCH(keys[turn], other_qk, first + turn * TEAMS + team, member * 8) }
        UNROLLED(turn, TURNS) { FETCH(values[turn], other_v, first + turn * TEAMS + team, member * 8) }
        real added[ROUNDS];  // The mask's trip to memory overlaps that of the keys.
        UNROLLED(round, ROUNDS) added[round] = bias(own_first + (round * THREADS + t) / BN, first + (round * THREADS + t) % BN);
        UNROLLED(i, BM) UNROLLED(turn, TURNS)
            products[(i * BN + turn * TEAMS + team) * (TEAM + 1) + member] =
                dot(queries[i][0], keys[turn][0]) + dot(queries[i][1], keys[turn][1]);
        barrier();
        UNROLLED(round, ROUNDS) {
            uint pair = round * THREADS + t;
            if (pair < BM * BN) {
                real product = 0;
                UNROLLED(m, TEAM) product += products[pair * (TEAM + 1) + m];
                scores[pair] = biased(scaled(product), added[round]);
            }
        }
        barrier();
        UNROLLED(i, BM) {
            real own_scores[TURNS], higher = top[i];
            UNROLLED(turn, TURNS) higher = max(higher, own_scores[turn] = scores[i * BN + turn * TEAMS + team]);
            real fade = power(top[i] - higher);
            top[i] = higher, whole[i] *= fade, sums[i][0] *= fade, sums[i][1] *= fade;
            UNROLLED(turn, TURNS) {
                real weight = power(own_scores[turn] - higher);
                whole[i] += weight;
                weight *= survival(own_first + i, first + turn * TEAMS + team);
                UNROLLED(h, 2) sums[i][h] += weight * values[turn][h];
            }
        }
    }
    UNROLLED(i, BM) {
        if (i > 0) barrier();
        UNROLLED(h, 2) results[2 * t + h] = sums[i][h];
        if (member == 0) tops[team] = top[i], wholes[team] = whole[i];
        barrier();
        if (t < 2 * TEAM) {
            real highest = LOWEST, total = 0;
            real4 sum = real4(0);
            MAYBE_UNROLLED(one, TEAMS) highest = max(highest, tops[one]);
            MAYBE_UNROLLED(one, TEAMS) {
                real fade = power(tops[one] - highest);
                total += fade * wholes[one], sum += fade * results[one * 2 * TEAM + t];
            }
            out_v_put(own_first + i, 4 * t, sum * inverse_of(total));
            if (t == 0) put_statistics(own_first + i, highest, total);
        }
    }
}
