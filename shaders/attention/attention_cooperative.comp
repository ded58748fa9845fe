#version 460
// Attention on float16 cooperative matrices with float32 sums. A subgroup owns DOWN lines of fragments.
//
// Which invocation holds which element of a fragment is not specified, so whatever depends on an element's place goes
// through the subgroup's strip of shared memory. A row's maximum is such a thing. It is therefore only taken when a
// score exceeds `top` by more than LAG, which after the first step is rare; all else is elementwise.
//
// Without LAZY, all subgroups take the same branches: the maximum is taken in every step, and none idles.
//
// Heads wider than WIDE are multiplied in CHUNKS, in an order that ends with the workgroup's own slice.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_vote : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "attention.glsl"

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, FM, FK, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, FK, FN, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FM, FN, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint SUBGROUPS = THREADS / SUBGROUP, DOWN = BM / SUBGROUPS / FM, SCORES = BN / FN, SUMS = WIDE / FN, DEEP = WIDE / FK;
// Lines are padded by 16 bytes, which spreads a fragment's rows over the banks. A strip is FM lines of PIECE floats.
const uint PITCH = WIDE / 8 + 1, STRIP_PITCH = PIECE / 4 + 1, IN_PIECE = PIECE / FN, PANEL = BN * WIDE / 8;
const uint QK = 0, V = 1;
// Weights are rounded to float16 before they are divided by their sum. Slopes need more room above them.
const float LAG = (PASS == FORWARD ? 5.5 : 2.0) * UNIT;
shared uvec4 panels[2 * BN * PITCH], strips[SUBGROUPS * FM * STRIP_PITCH];
#if PASS == KEY_GRADIENT
shared float by_query[3 * BN];
vec3 by_query_next[(BN + THREADS - 1) / THREADS];
#endif
uvec4 next[2][(PANEL + THREADS - 1) / THREADS];
FragmentA mine[PASS == FORWARD ? 1 : 2][DOWN][DEEP];

#define strip (gl_SubgroupID * FM * STRIP_PITCH)
#define own_row(i) (own_first + (gl_SubgroupID * DOWN + (i)) * FM)
#define place (load * THREADS + gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#define EACH_LOAD(count) UNROLLED(load, (count + THREADS - 1) / THREADS) if (count % THREADS == 0 || place < count)
#define EACH_ELEMENT [[unroll]] for (int e = 0; e < Sums(0).length(); e++)
#define EACH_SCORES UNROLLED(i, DOWN) UNROLLED(j, SCORES)
// The subgroup shares out the cells, of 16 bytes, in the first lines of its strip.
#define cell_number (turn * SUBGROUP + gl_SubgroupInvocationID)
#define EACH_CELL(count) UNROLLED(turn, (count + SUBGROUP - 1) / SUBGROUP) if (count % SUBGROUP == 0 || cell_number < count)
#define line (cell_number / (PIECE / 4))
#define cell (cell_number % (PIECE / 4))
#define strip_cell strips[strip + line * STRIP_PITCH + cell]
const uint CELLS = FM * PIECE / 4;

uint chunk_column(uint turn) { return CHUNKS == 1 ? 0 : (slice + 1 + turn) % CHUNKS * WIDE; }

void fetch(uint first, uint column) {
    EACH_LOAD(PANEL) next[QK][load] = other_qk_eight(first + place / (WIDE / 8), column + place % (WIDE / 8) * 8);
    EACH_LOAD(PANEL) next[V][load] = other_v_eight(first + place / (WIDE / 8), column + place % (WIDE / 8) * 8);
#if PASS == KEY_GRADIENT
    EACH_LOAD(BN) by_query_next[load] = vec3(top_of(first + place), share_of(first + place), delta_of(first + place));
#endif
}

void keep() {
    UNROLLED(pair, 2) EACH_LOAD(PANEL) panels[(pair * BN + place / (WIDE / 8)) * PITCH + place % (WIDE / 8)] = next[pair][load];
#if PASS == KEY_GRADIENT
    EACH_LOAD(BN) UNROLLED(k, 3) by_query[k * BN + place] = by_query_next[load][k];
#endif
}

void load_own(uint column) {
    const uint AT_ONCE = 2 * PIECE / FK;
    UNROLLED(pair, mine.length()) UNROLLED(i, DOWN) UNROLLED(d, DEEP) {
        if (d % AT_ONCE == 0) {
            subgroupBarrier();
            EACH_CELL(CELLS) if (d * FK + cell * 8 < WIDE) {
#if PASS != FORWARD
                if (pair == V) strip_cell = own_v_eight(own_row(i) + line, column + d * FK + cell * 8); else
#endif
                strip_cell = own_qk_eight(own_row(i) + line, column + d * FK + cell * 8);
            }
            subgroupBarrier();
        }
        coopMatLoad(mine[pair][i][d], strips, strip + d % AT_ONCE * FK / 8, STRIP_PITCH, BY_ROWS);
    }
}

// Fragment j of line i of something that depends on the place. It must be asked for in the order of j.
const uint BIASES = 0, SURVIVALS = 1, DELTAS = 2;
Sums staged(uint what, uint i, uint j, uint first) {
    bool one_line = what == BIASES && SAME_BIAS_FOR_ALL_ROWS != 0;
    if (j % IN_PIECE == 0 && (i == 0 || !one_line || SCORES > IN_PIECE)) {
        subgroupBarrier();
        EACH_CELL(CELLS) if (!one_line || turn * SUBGROUP < PIECE / 4 && line == 0) {
            uint own = own_row(i) + line, other = first + j * FN + cell * 4;
            vec4 four;
            if (what == BIASES) four = biases(own, other);
            if (what == SURVIVALS) EACH_LANE four[lane] = survival(own, other + lane);
#if PASS == QUERY_GRADIENT
            if (what == DELTAS) four = vec4(delta_of(own));
#endif
            strip_cell = floatBitsToUint(four);
        }
        subgroupBarrier();
    }
    Sums fragment;
    coopMatLoad(fragment, strips, strip + j % IN_PIECE * FN / 4, one_line ? 0 : STRIP_PITCH, BY_ROWS);
    return fragment;
}

// Stores fragment j of `count` in line i. They must be given in the order of j.
const uint SLOPES = 2;
void drain(uint what, Sums fragment, uint i, uint j, uint count, uint first) {
    if (j % IN_PIECE == 0) subgroupBarrier();
    coopMatStore(fragment, strips, strip + j % IN_PIECE * FN / 4, STRIP_PITCH, BY_ROWS);
    if ((j + 1) % IN_PIECE != 0 && j + 1 < count) return;
    subgroupBarrier();
    EACH_CELL(CELLS) if (cell * 4 < (j % IN_PIECE + 1) * FN) {
        uint own = own_row(i) + line, column = first + j / IN_PIECE * PIECE + cell * 4;
        vec4 four = uintBitsToFloat(strip_cell);
#if PASS != FORWARD
        if (what == QK) out_qk_put(own, column, four);
#endif
#if PASS != QUERY_GRADIENT
        if (what == V) out_v_put(own, column, four);
#endif
#if PASS == KEY_GRADIENT
        if (what == SLOPES) EACH_LANE put_slope(own, column + lane, four[lane]);
#endif
    }
}

// Gives each element its row's maximum or sum. The invocation numbered as a row also returns that row's.
float across_rows(bool is_sum, inout Sums fragment) {
    subgroupBarrier();
    coopMatStore(fragment, strips, strip, STRIP_PITCH, BY_ROWS);
    subgroupBarrier();
    float total = 0;
    if (gl_SubgroupInvocationID < FM) {
        uint at = strip + gl_SubgroupInvocationID * STRIP_PITCH;
        vec4 four = uintBitsToFloat(strips[at]);
        UNROLLED(k, FN / 4 - 1) four = is_sum ? four + uintBitsToFloat(strips[at + k + 1]) : max(four, uintBitsToFloat(strips[at + k + 1]));
        total = is_sum ? (four.x + four.y) + (four.z + four.w) : max(max(four.x, four.y), max(four.z, four.w));
        UNROLLED(k, FN / 4) strips[at + k] = uvec4(floatBitsToUint(total));
    }
    subgroupBarrier();
    coopMatLoad(fragment, strips, strip, STRIP_PITCH, BY_ROWS);
    return total;
}

// Whether every invocation holds the same elements of a Sums and of a FragmentA, found by loading numbered elements.
bool layouts_agree() {
#if FN == FK && !RELAY
    Sums sums;
    FragmentA operand;
    if (sums.length() != operand.length()) return false;
    EACH_CELL(CELLS) strip_cell = floatBitsToUint(line * 16 + cell * 4 + vec4(0, 1, 2, 3));
    subgroupBarrier();
    coopMatLoad(sums, strips, strip, STRIP_PITCH, BY_ROWS);
    subgroupBarrier();
    EACH_CELL(CELLS) strip_cell = halves(line * 16 + cell * 8 + vec4(0, 1, 2, 3), line * 16 + cell * 8 + vec4(4, 5, 6, 7));
    subgroupBarrier();
    coopMatLoad(operand, strips, strip, STRIP_PITCH, BY_ROWS);
    bool agree = true;
    EACH_ELEMENT agree = agree && sums[e] == float(operand[e]);
    return subgroupAll(agree);
#else
    return false;
#endif
}

// Adds weights times the other rows. Unless the layouts agree, the weights become operands by way of the strip.
void accumulate(uint pair, bool agree, Sums weights[DOWN][SCORES], inout Sums sums[DOWN][SUMS]) {
    FragmentA operands[DOWN][BN / FK];
    if (agree) {
#if FN == FK
        EACH_SCORES EACH_ELEMENT operands[i][j][e] = float16_t(weights[i][j][e]);
#endif
    } else UNROLLED(i, DOWN) UNROLLED(piece, BN / PIECE) {
        const uint EIGHTS = CELLS / 2, IN_LINE = PIECE / 8;
        uvec4 rounded[(EIGHTS + SUBGROUP - 1) / SUBGROUP];
        subgroupBarrier();
        UNROLLED(j, IN_PIECE) coopMatStore(weights[i][piece * IN_PIECE + j], strips, strip + j * FN / 4, STRIP_PITCH, BY_ROWS);
        subgroupBarrier();
        EACH_CELL(EIGHTS) {
            uint at = strip + cell_number / IN_LINE * STRIP_PITCH + cell_number % IN_LINE * 2;
            rounded[turn] = halves(uintBitsToFloat(strips[at]), uintBitsToFloat(strips[at + 1]));
        }
        subgroupBarrier();
        EACH_CELL(EIGHTS) strips[strip + cell_number / IN_LINE * STRIP_PITCH + cell_number % IN_LINE] = rounded[turn];
        subgroupBarrier();
        UNROLLED(k, PIECE / FK) coopMatLoad(operands[i][piece * PIECE / FK + k], strips, strip + k * FK / 8, STRIP_PITCH, BY_ROWS);
    }
    UNROLLED(k, BN / FK) UNROLLED(c, SUMS) {
        FragmentB b;
        coopMatLoad(b, panels, (pair * BN + k * FK) * PITCH + c * FN / 8, PITCH, BY_ROWS);
        UNROLLED(i, DOWN) sums[i][c] = coopMatMulAdd(operands[i][k], b, sums[i][c]);
    }
}

void multiply(uint pair, inout Sums products[DOWN][SCORES]) {
    UNROLLED(d, DEEP) UNROLLED(j, SCORES) {
        FragmentB b;
        coopMatLoad(b, panels, (pair * BN + j * FN) * PITCH + d * FK / 8, PITCH, BY_COLUMNS);
        UNROLLED(i, DOWN) products[i][j] = coopMatMulAdd(mine[pair][i][d], b, products[i][j]);
    }
}

void main() {
    if (group_index() >= p.groups) return;
    begin();
    fetch(start, chunk_column(0));
    bool agree = layouts_agree();
    if (CHUNKS == 1) load_own(0);
    Sums sums_qk[DOWN][SUMS], sums_v[DOWN][SUMS], top[DOWN], whole[DOWN], delta[DOWN];
    UNROLLED(i, DOWN) {
        UNROLLED(c, SUMS) sums_qk[i][c] = sums_v[i][c] = Sums(0);
        top[i] = Sums(LOWEST), whole[i] = Sums(0);
        if (PASS == QUERY_GRADIENT) delta[i] = staged(DELTAS, i, 0, 0);
    }
    [[dont_unroll]] for (uint first = start; first < end; first += BN) {
        // A subgroup whose rows are past the last, or see nothing in this step, only helps to fetch.
        bool is_hidden = PASS == KEY_GRADIENT ? own_row(0) >= first + BN : own_row(DOWN) <= first;
        bool is_idle = LAZY != 0 && (own_row(0) >= n_own || CAUSAL != 0 && is_hidden);
        Sums weights[DOWN][SCORES], slopes[DOWN][SCORES];
        EACH_SCORES weights[i][j] = slopes[i][j] = Sums(0);
#if CHUNKS > 1
        [[dont_unroll]] for (uint turn = 0; turn < CHUNKS; turn++) {
            load_own(chunk_column(turn));
#else
        {
            const uint turn = 0;
#endif
            barrier();
            keep();
            barrier();
            uint ahead = turn + 1 < CHUNKS ? first : first + BN;
            if (ahead < end) fetch(ahead, chunk_column(turn + 1));
            if (CHUNKS == 1 && is_idle) continue;
            multiply(QK, weights);
#if PASS != FORWARD
            multiply(V, slopes);
#endif
        }
        EACH_SCORES EACH_ELEMENT weights[i][j][e] = scaled(weights[i][j][e]);
        if (has_bias(first)) EACH_SCORES {
            Sums added = staged(BIASES, i, j, first);
            EACH_ELEMENT weights[i][j][e] = biased(weights[i][j][e], added[e]);
        }
#if PASS == KEY_GRADIENT
        UNROLLED(j, SCORES) {
            Sums tops, shares;
            coopMatLoad(tops, by_query, j * FN, 0, BY_ROWS);
            coopMatLoad(shares, by_query, BN + j * FN, 0, BY_ROWS);
            UNROLLED(i, DOWN) EACH_ELEMENT weights[i][j][e] = power(weights[i][j][e] - tops[e]) * shares[e];
        }
#else
        Sums higher[DOWN] = top;
        bool exceeds = false;
        EACH_SCORES EACH_ELEMENT higher[i][e] = max(higher[i][e], weights[i][j][e]);
        UNROLLED(i, DOWN) EACH_ELEMENT { bool own = higher[i][e] - top[i][e] > LAG; exceeds = exceeds || own; }
        if (LAZY == 0 || subgroupAny(exceeds)) UNROLLED(i, DOWN) {
            across_rows(false, higher[i]);
            EACH_ELEMENT {
                float fade = power(top[i][e] - higher[i][e]);
                top[i][e] = higher[i][e], whole[i][e] *= fade;
                UNROLLED(c, SUMS) if (PASS == FORWARD) sums_v[i][c][e] *= fade; else sums_qk[i][c][e] *= fade;
            }
        }
        EACH_SCORES EACH_ELEMENT whole[i][e] += weights[i][j][e] = power(weights[i][j][e] - top[i][e]);
#endif
        EACH_SCORES {
#ifdef seed_DTYPE
            Sums kept = staged(SURVIVALS, i, j, first);
            EACH_ELEMENT slopes[i][j][e] *= kept[e];
#endif
#if PASS == KEY_GRADIENT
            coopMatLoad(delta[i], by_query, 2 * BN + j * FN, 0, BY_ROWS);
#endif
#if PASS != FORWARD
            EACH_ELEMENT slopes[i][j][e] = weights[i][j][e] * (slopes[i][j][e] - delta[i][e]);
#endif
#ifdef seed_DTYPE
            EACH_ELEMENT weights[i][j][e] *= kept[e];
#endif
        }
#ifdef slopes_DTYPE
        EACH_SCORES drain(SLOPES, slopes[i][j], i, j, SCORES, first);
#endif
#if PASS != QUERY_GRADIENT
        accumulate(V, agree, weights, sums_v);
#endif
#if PASS != FORWARD
        accumulate(QK, agree, slopes, sums_qk);
#endif
    }
    UNROLLED(i, DOWN) {
        Sums factor = Sums(1);
#if PASS != KEY_GRADIENT
        float row_whole = across_rows(true, whole[i]);
        EACH_ELEMENT factor[e] = inverse_of(whole[i][e]);
#ifdef statistics_DTYPE
        float row_top = across_rows(false, top[i]);
        if (gl_SubgroupInvocationID < FM) put_statistics(own_row(i) + gl_SubgroupInvocationID, row_top, row_whole);
#endif
#endif
        if (PASS != FORWARD) UNROLLED(c, SUMS) drain(QK, sums_qk[i][c] * factor * n_scale, i, c, SUMS, slice * WIDE);
        if (PASS != QUERY_GRADIENT) UNROLLED(c, SUMS) drain(V, sums_v[i][c] * factor, i, c, SUMS, slice * WIDE);
    }
}
