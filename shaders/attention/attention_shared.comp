#version 460
// Attention as tiled products through shared memory, for any float dtype. Nothing depends on the subgroup size.
//
// ACROSS invocations share TM own rows. Each has TN of their scores, and TV fours of their results. Products go through
// shared memory BK columns at a time, and sums BJ other rows at a time, while the next piece is fetched into registers.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "attention.glsl"

const uint DOWN = THREADS / ACROSS, TM = BM / DOWN, TN = BN / ACROSS, TV = WIDE / 4 / ACROSS;
const uint QK = 0, V = 1;
// Lines have an odd number of fours, which spreads them over the banks. The weights take the place of the operands.
const uint PITCH = BK / 4 + 1, WEIGHT_PITCH = BN / 4 + 1, ROWS_START = BM * WEIGHT_PITCH;
shared real4 memory[max((BM + BN) * PITCH, ROWS_START + BJ * WIDE / 4)], exchanged[BM * ACROSS / 4];

const uint OWN_FOURS = BM * BK / 4, OTHER_FOURS = BN * BK / 4, ROW_FOURS = BJ * WIDE / 4;
#define loads(fours) ((fours + THREADS - 1) / THREADS)
#define place (load * THREADS + gl_LocalInvocationID.x)
#define EACH_LOAD(fours) UNROLLED(load, loads(fours)) if (fours % THREADS == 0 || place < fours)
// Four neighbours form a square. NVIDIA serves their load sooner if they ask for only two addresses.
#define down (gl_LocalInvocationID.x / (2 * ACROSS) * 2 + gl_LocalInvocationID.x / 2 % 2)
#define across (gl_LocalInvocationID.x / 4 % (ACROSS / 2) * 2 + gl_LocalInvocationID.x % 2)
// 32 neighbouring invocations own neighbouring rows. Where all of those are past the last, they only help to fetch.
const uint TOGETHER = 32 / ACROSS;
#define line_of(i) ((down / TOGETHER * TM + (i)) * TOGETHER + down % TOGETHER)
#define own_row(i) (own_first + line_of(i))
#define is_busy (own_first + down / TOGETHER * TM * TOGETHER < n_own)
#define other_row(j) (first + (across + (j) * ACROSS) * 4)
#define EACH_SCORES UNROLLED(i, TM) UNROLLED(j, TN / 4)
#define EACH_SUMS UNROLLED(i, TM) UNROLLED(c, TV)
real4 own_next[loads(OWN_FOURS)], other_next[loads(OTHER_FOURS)], rows_next[loads(ROW_FOURS)];

real4 other_four(uint pair, uint row, uint column) { return pair == QK ? other_qk_four(row, column) : other_v_four(row, column); }

// Other rows are dealt out to the lines so that an invocation gets four neighbours, and reads without a bank conflict.
void fetch_operands(uint pair, uint first, uint column) {
    EACH_LOAD(OWN_FOURS) {
        uint row = own_first + place / (BK / 4), at = column + place % (BK / 4) * 4;
#if PASS != FORWARD
        if (pair == V) own_next[load] = own_v_four(row, at); else
#endif
        own_next[load] = own_qk_four(row, at);
    }
    EACH_LOAD(OTHER_FOURS) {
        uint line = place / (BK / 4);
        other_next[load] = other_four(pair, first + line % (BN / 4) * 4 + line / (BN / 4), column + place % (BK / 4) * 4);
    }
}

void fetch_rows(uint pair, uint first) {
    EACH_LOAD(ROW_FOURS) rows_next[load] = other_four(pair, first + place / (WIDE / 4), slice * WIDE + place % (WIDE / 4) * 4);
}

// Own rows times other rows. The first operands must have been fetched.
void multiply(uint pair, uint first, out real4 products[TM][TN / 4]) {
    uint width = pair == QK ? WIDTH_QK : WIDTH_V;
    EACH_SCORES products[i][j] = real4(0);
    [[dont_unroll]] for (uint column = 0; column < width; column += BK) {
        barrier();
        EACH_LOAD(OWN_FOURS) memory[place / (BK / 4) * PITCH + place % (BK / 4)] = own_next[load];
        EACH_LOAD(OTHER_FOURS) memory[(BM + place / (BK / 4)) * PITCH + place % (BK / 4)] = other_next[load];
        barrier();
        if (column + BK < width) fetch_operands(pair, first, column + BK);
        if (is_busy) MAYBE_UNROLLED(step, BK / 4) {
            real4 a[TM];
            UNROLLED(i, TM) a[i] = memory[line_of(i) * PITCH + step];
            UNROLLED(j, TN) {
                real4 b = memory[(BM + j % 4 * (BN / 4) + across + j / 4 * ACROSS) * PITCH + step];
                UNROLLED(i, TM)
                    products[i][j / 4][j % 4] = fma(a[i].w, b.w, fma(a[i].z, b.z, fma(a[i].y, b.y, fma(a[i].x, b.x, products[i][j / 4][j % 4]))));
            }
        }
    }
}

// Adds weights times other rows. The first rows must have been fetched, and a barrier passed since `memory` was read.
void accumulate(uint pair, uint first, real4 weights[TM][TN / 4], inout real4 sums[TM][TV]) {
    EACH_SCORES memory[line_of(i) * WEIGHT_PITCH + across + j * ACROSS] = weights[i][j];
    [[dont_unroll]] for (uint done = 0; done < BN && first + done < end; done += BJ) {
        if (done > 0) barrier();
        EACH_LOAD(ROW_FOURS) memory[ROWS_START + place] = rows_next[load];
        barrier();
        if (done + BJ < BN) fetch_rows(pair, first + done + BJ);
        else if (PASS != KEY_GRADIENT || pair == QK) fetch_operands(QK, first + BN, 0);
        if (is_busy) MAYBE_UNROLLED(step, BJ / 4) {
            real4 a[TM];
            UNROLLED(i, TM) a[i] = memory[line_of(i) * WEIGHT_PITCH + done / 4 + step];
            UNROLLED(k, 4) UNROLLED(c, TV) {
                real4 b = memory[ROWS_START + (step * 4 + k) * (WIDE / 4) + across + c * ACROSS];
                UNROLLED(i, TM) sums[i][c] = fma(real4(a[i][k]), b, sums[i][c]);
            }
        }
    }
}

// The maximum or the sum over the invocations that share each row.
void exchange(bool is_sum, inout real values[TM]) {
    UNROLLED(i, TM) exchanged[line_of(i) * (ACROSS / 4) + across / 4][across % 4] = values[i];
    barrier();
    UNROLLED(i, TM) {
        real4 four = exchanged[line_of(i) * (ACROSS / 4)];
        UNROLLED(k, ACROSS / 4 - 1) {
            real4 next = exchanged[line_of(i) * (ACROSS / 4) + k + 1];
            four = is_sum ? four + next : max(four, next);
        }
        values[i] = is_sum ? (four.x + four.y) + (four.z + four.w) : max(max(four.x, four.y), max(four.z, four.w));
    }
}

void main() {
    if (group_index() >= p.groups) return;
    begin();
    real4 sums_qk[TM][TV], sums_v[TM][TV];
    real top[TM], whole[TM];
    EACH_SUMS sums_qk[i][c] = sums_v[i][c] = real4(0);
    UNROLLED(i, TM) top[i] = LOWEST, whole[i] = 0;
    fetch_operands(QK, start, 0);
    [[dont_unroll]] for (uint first = start; first < end; first += BN) {
        real4 weights[TM][TN / 4], slopes[TM][TN / 4];
        multiply(QK, first, weights);
#if PASS != FORWARD
        fetch_operands(V, first, 0);
        multiply(V, first, slopes);
#endif
        fetch_rows(PASS == QUERY_GRADIENT ? QK : V, first);
        EACH_SCORES EACH_LANE weights[i][j][lane] = scaled(weights[i][j][lane]);
        if (has_bias(first)) EACH_SCORES {
            real4 added = biases(own_row(i), other_row(j));
            EACH_LANE weights[i][j][lane] = biased(weights[i][j][lane], added[lane]);
        }
#if PASS == KEY_GRADIENT
        UNROLLED(j, TN / 4) EACH_LANE {
            real their_top = top_of(other_row(j) + lane), share = share_of(other_row(j) + lane);
            UNROLLED(i, TM) weights[i][j][lane] = power(weights[i][j][lane] - their_top) * share;
        }
        barrier();
#else
        real higher[TM] = top;
        EACH_SCORES EACH_LANE higher[i] = max(higher[i], weights[i][j][lane]);
        exchange(false, higher);
        UNROLLED(i, TM) {
            real fade = power(top[i] - higher[i]);
            top[i] = higher[i], whole[i] *= fade;
            UNROLLED(c, TV) sums_qk[i][c] *= fade, sums_v[i][c] *= fade;
        }
        EACH_SCORES EACH_LANE whole[i] += weights[i][j][lane] = power(weights[i][j][lane] - top[i]);
#endif
        EACH_SCORES EACH_LANE {
            uint own = own_row(i), other = other_row(j) + lane;
            real kept = survival(own, other);
#if PASS != FORWARD
            slopes[i][j][lane] = weights[i][j][lane] * (slopes[i][j][lane] * kept - delta_of(query_of(own, other)));
#endif
#if PASS == KEY_GRADIENT
            put_slope(own, other, slopes[i][j][lane]);
#endif
            weights[i][j][lane] *= kept;
        }
#if PASS != QUERY_GRADIENT
        accumulate(V, first, weights, sums_v);
#endif
#if PASS == KEY_GRADIENT
        fetch_rows(QK, first);
        barrier();
#endif
#if PASS != FORWARD
        accumulate(QK, first, slopes, sums_qk);
#endif
    }
#if PASS != KEY_GRADIENT
    exchange(true, whole);
    if (across == 0) UNROLLED(i, TM) put_statistics(own_row(i), top[i], whole[i]);
#endif
    EACH_SUMS {
        real factor = PASS == KEY_GRADIENT ? real(1) : inverse_of(whole[i]);
        uint column = slice * WIDE + (across + c * ACROSS) * 4;
#if PASS != FORWARD
        out_qk_put(own_row(i), column, sums_qk[i][c] * (factor * n_scale));
#endif
#if PASS != QUERY_GRADIENT
        out_v_put(own_row(i), column, sums_v[i][c] * factor);
#endif
    }
}
