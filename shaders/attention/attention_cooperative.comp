#version 460
// Attention on float16 cooperative matrices with float32 sums. A subgroup owns DOWN lines of fragments. In the forward
// pass, TEAMS of subgroups may own the same rows and share out the keys of each step, and their sums meet at the end.
//
// Which invocation holds which element of a fragment is not specified, so whatever depends on an element's place goes
// through the subgroup's strip of shared memory, or with BY_ELEMENT through GL_NV_cooperative_matrix2. A row's maximum
// is such a thing. It is therefore only taken when a score exceeds `top` by more than LAG, which after the first step is
// rare; all else is elementwise.
//
// Without LAZY the maximum is taken in every step, and without IDLES no subgroup skips one.
//
// With QUICK, the forward pass does not even look for a larger score: it keeps `top` for as long as the weights fit
// float16. Those steps have a loop of their own, since NVIDIA copies the sums at each branch that may scale them.
//
// A wide head is cut into CHUNKS, each with subgroups of its own. Those add up their shares of the scores
// through their strips, so no product is computed twice.
//
// A loop that indexes fragments must have no branch beside a barrier. NVIDIA would leave it rolled, and keep the
// fragments in memory.
#include "fragments.glsl"
#extension GL_KHR_shader_subgroup_vote : require
#if BY_ELEMENT
#extension GL_NV_cooperative_matrix2 : require
#endif
#include "prelude.glsl"
#include "runs.glsl"
layout(local_size_x = THREADS) in;
#include "attention.glsl"

const uint SUBGROUPS = THREADS / SUBGROUP, IN_TEAM = SUBGROUPS / TEAMS / CHUNKS, STEP = BN / TEAMS;
const uint SCORES = STEP / FN, CHUNK = WIDE / CHUNKS, SUMS = CHUNK / FN, DEEP = CHUNK / FK, IN_PIECE = PIECE / FN;
const uint QK = 0, V = 1, PAIRS = PASS == FORWARD ? 1 : 2;
// Lines are padded by 16 bytes, which spreads a fragment's rows over the banks. A strip is FM lines of PIECE floats.
// A line of results starts with a cell for its row's `top` and one for its `whole`.
const uint EIGHTS = WIDE / 8, PITCH = EIGHTS + 1, STRIP_PITCH = PIECE / 4 + 1, DRAINED = CHUNK / DRAINS, RESULT_PITCH = DRAINED / 4 + 3;
// Weights are rounded to float16 before they are divided by their sum. Slopes need more room above them.
const float LAG = (PASS == FORWARD ? 5.5 : 2.0) * UNIT;
// The panels hold the own rows first, then the other rows of each step, and last the results.
const uint RESULT_LINES = IN_TEAM * FM;
shared uvec4 panels[max(max(BM, 2 * BN) * PITCH, TEAMS * RESULT_LINES * RESULT_PITCH)];
#if !BY_ELEMENT || defined(mask_DTYPE) || CHUNKS > 1
#define HAS_STRIPS
shared uvec4 strips[SUBGROUPS * FM * STRIP_PITCH];
#endif
#if PASS == KEY_GRADIENT
shared float by_query[3 * BN];
vec3 by_query_next[(BN + THREADS - 1) / THREADS];
#endif
#if QUICK
shared uint failed_step;  // the latest in which some subgroup's weights did not fit
#endif
uvec4 next[2][(BN * EIGHTS + THREADS - 1) / THREADS];
FragmentA mine[PAIRS][DOWN][DEEP];

#define team (TEAMS == 1 ? 0 : gl_SubgroupID / IN_TEAM)
#define chunk (CHUNKS == 1 ? 0 : gl_SubgroupID / IN_TEAM)
#define member (TEAMS * CHUNKS == 1 ? gl_SubgroupID : gl_SubgroupID % IN_TEAM)
#define own_line(i) ((member * DOWN + (i)) * FM)
#define own_row(i) (own_first + own_line(i))
#define other_line(pair, line) ((pair) * BN + team * STEP + (line))
#define cell_at(line, column) ((line) * PITCH + chunk * (CHUNK / 8) + (column) / 8)
#define EACH_ELEMENT [[unroll]] for (int e = 0; e < Sums(0).length(); e++)
#define EACH_SCORES UNROLLED(i, DOWN) UNROLLED(j, SCORES)
#define EACH_SUMS UNROLLED(i, DOWN) UNROLLED(c, SUMS)

// The workgroup shares out `count` items, which are in lines of `length`.
#define item (load * THREADS + gl_LocalInvocationID.x)
#define EACH_ITEM(count) UNROLLED(load, (count + THREADS - 1) / THREADS) if (count % THREADS == 0 || item < count)
#define line_of(length) (THREADS % (length) == 0 ? load * (THREADS / (length)) + gl_LocalInvocationID.x / (length) : item / (length))
#define place_of(length) (THREADS % (length) == 0 ? gl_LocalInvocationID.x % (length) : item % (length))

void fetch(uint first) {
    EACH_ITEM(BN * EIGHTS) next[QK][load] = other_qk_eight(first + line_of(EIGHTS), place_of(EIGHTS) * 8);
    EACH_ITEM(BN * EIGHTS) next[V][load] = other_v_eight(first + line_of(EIGHTS), place_of(EIGHTS) * 8);
#if PASS == KEY_GRADIENT
    EACH_ITEM(BN) by_query_next[load] = vec3(top_of(first + item), share_of(first + item), delta_of(first + item));
#endif
}

// Puts the fetched rows in the panels, and fetches the next. The last step does so in vain, since a branch would take
// more registers.
void begin_step(uint step) {
    UNROLLED(pair, 2) EACH_ITEM(BN * EIGHTS) panels[(pair * BN + line_of(EIGHTS)) * PITCH + place_of(EIGHTS)] = next[pair][load];
#if PASS == KEY_GRADIENT
    EACH_ITEM(BN) UNROLLED(k, 3) by_query[k * BN + item] = by_query_next[load][k];
#endif
    barrier();
    fetch(step + BN);
}

#define LOAD_OWN(pair, t) \
    EACH_ITEM(BM * EIGHTS) panels[line_of(EIGHTS) * PITCH + place_of(EIGHTS)] = t##_eight(own_first + line_of(EIGHTS), place_of(EIGHTS) * 8); \
    barrier(); \
    UNROLLED(i, DOWN) UNROLLED(d, DEEP) coopMatLoad(mine[pair][i][d], panels, cell_at(own_line(i), d * FK), PITCH, BY_ROWS);

#ifdef HAS_STRIPS
// The subgroup shares out the cells, of 16 bytes, in the first lines of its strip.
#define strip (gl_SubgroupID * FM * STRIP_PITCH)
#define cell_number (turn * SUBGROUP + gl_SubgroupInvocationID)
#define EACH_CELL(count) UNROLLED(turn, (count + SUBGROUP - 1) / SUBGROUP) if (count % SUBGROUP == 0 || cell_number < count)
#define line (cell_number / (PIECE / 4))
#define cell (cell_number % (PIECE / 4))
#define strip_cell strips[strip + line * STRIP_PITCH + cell]
const uint CELLS = FM * PIECE / 4;
#endif

// Does something for each piece of each line of the scores, in code that is written out.
#if DOWN == 1
#define EACH_PIECE(f) { const uint i = 0; TIMES(PIECES, f) }
#else
#define EACH_PIECE(f) { const uint i = 0; TIMES(PIECES, f) } { const uint i = 1; TIMES(PIECES, f) }
#endif

// What depends on the place, for the fragments of one piece.
const uint BIASES = 0, SURVIVALS = 1, DELTAS = 2;
Sums staged[IN_PIECE];

float staged_at(const in uint down, const in uint across, const in float unused, const in uint what, const in uint own, const in uint other) {
#if PASS == QUERY_GRADIENT
    if (what == DELTAS) return delta_of(own + down);
#endif
    return what == BIASES ? bias(own + down, other + across) : survival(own + down, other + across);
}

void stage(uint what, uint own, uint other) {
#ifdef HAS_STRIPS
    bool one_line = what == BIASES && SAME_BIAS_FOR_ALL_ROWS != 0;
    subgroupBarrier();
    EACH_CELL(CELLS) if (!one_line || turn * SUBGROUP < PIECE / 4 && line == 0) {
        vec4 four;
        if (what == BIASES) four = biases(own + line, other + cell * 4);
        else EACH_LANE four[lane] = staged_at(line, cell * 4 + lane, 0, what, own, other);
        strip_cell = floatBitsToUint(four);
    }
    subgroupBarrier();
    UNROLLED(j, IN_PIECE) coopMatLoad(staged[j], strips, strip + j * (FN / 4), one_line ? 0 : STRIP_PITCH, BY_ROWS);
#else
    UNROLLED(j, IN_PIECE) coopMatPerElementNV(staged[j], Sums(0), staged_at, what, own, other + j * FN);
#endif
}

// Gives each element its row's maximum or sum.
#if BY_ELEMENT
float larger(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return a + b; }

void across_rows(bool is_sum, inout Sums fragment) {
    if (is_sum) coopMatReduceNV(fragment, fragment, gl_CooperativeMatrixReduceRowNV, added);
    else coopMatReduceNV(fragment, fragment, gl_CooperativeMatrixReduceRowNV, larger);
}
#else
void across_rows(bool is_sum, inout Sums fragment) {
    subgroupBarrier();
    coopMatStore(fragment, strips, strip, STRIP_PITCH, BY_ROWS);
    subgroupBarrier();
    if (gl_SubgroupInvocationID < FM) {
        uint at = strip + gl_SubgroupInvocationID * STRIP_PITCH;
        vec4 four = uintBitsToFloat(strips[at]);
        UNROLLED(k, FN / 4 - 1) four = is_sum ? four + uintBitsToFloat(strips[at + k + 1]) : max(four, uintBitsToFloat(strips[at + k + 1]));
        float total = is_sum ? (four.x + four.y) + (four.z + four.w) : max(max(four.x, four.y), max(four.z, four.w));
        UNROLLED(k, FN / 4) strips[at + k] = uvec4(floatBitsToUint(total));
    }
    subgroupBarrier();
    coopMatLoad(fragment, strips, strip, STRIP_PITCH, BY_ROWS);
}
#endif

// Whether every invocation holds the same elements of a Sums and of a FragmentA, found by loading numbered elements.
bool layouts_agree() {
#if FN == FK && !RELAY && !BY_ELEMENT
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

#ifdef HAS_STRIPS
#define TO_STRIP(fragments, piece) \
    subgroupBarrier(); \
    UNROLLED(j, IN_PIECE) coopMatStore(fragments[i][piece * IN_PIECE + j], strips, strip + j * (FN / 4), STRIP_PITCH, BY_ROWS); \
    subgroupBarrier();

// Rounds the strip's floats to float16, in place.
void narrow_strip() {
    const uint COUNT = CELLS / 2, IN_LINE = PIECE / 8;
    uvec4 rounded[(COUNT + SUBGROUP - 1) / SUBGROUP];
    EACH_CELL(COUNT) {
        uint at = strip + cell_number / IN_LINE * STRIP_PITCH + cell_number % IN_LINE * 2;
        rounded[turn] = halves(uintBitsToFloat(strips[at]), uintBitsToFloat(strips[at + 1]));
    }
    subgroupBarrier();
    EACH_CELL(COUNT) strips[strip + cell_number / IN_LINE * STRIP_PITCH + cell_number % IN_LINE] = rounded[turn];
    subgroupBarrier();
}
#endif

// Adds weights times the other rows. Unless the layouts agree, the weights become operands by way of the strip.
void accumulate(uint pair, bool agree, Sums weights[DOWN][SCORES], inout Sums sums[DOWN][SUMS]) {
    FragmentA operands[DOWN][STEP / FK];
#if BY_ELEMENT
    EACH_SCORES operands[i][j] = FragmentA(weights[i][j]);
#else
#define RELAY_PIECE(piece) \
    TO_STRIP(weights, piece) \
    narrow_strip(); \
    UNROLLED(k, PIECE / FK) coopMatLoad(operands[i][piece * PIECE / FK + k], strips, strip + k * (FK / 8), STRIP_PITCH, BY_ROWS)
    if (agree) {
#if FN == FK
        EACH_SCORES EACH_ELEMENT operands[i][j][e] = float16_t(weights[i][j][e]);
#endif
    } else { EACH_PIECE(RELAY_PIECE) }
#endif
    UNROLLED(k, STEP / FK) UNROLLED(c, SUMS) {
        FragmentB b;
        coopMatLoad(b, panels, cell_at(other_line(pair, k * FK), c * FN), PITCH, BY_ROWS);
        UNROLLED(i, DOWN) sums[i][c] = coopMatMulAdd(operands[i][k], b, sums[i][c]);
    }
}

// Gives the subgroups of all chunks the sum of their products. It needs DOWN and PIECES to be 1.
void join_chunks(inout Sums products[DOWN][SCORES]) {
#if CHUNKS > 1
    const uint i = 0;
    TO_STRIP(products, 0)
    barrier();
    UNROLLED(one, CHUNKS) UNROLLED(j, SCORES) {
        Sums share;
        coopMatLoad(share, strips, (one * IN_TEAM + member) * FM * STRIP_PITCH + j * (FN / 4), STRIP_PITCH, BY_ROWS);
        products[0][j] = one == 0 ? share : products[0][j] + share;
    }
#if PASS != FORWARD || !BY_ELEMENT || defined(mask_DTYPE) || defined(seed_DTYPE)
    barrier();
#endif
#endif
}

void multiply(uint pair, out Sums products[DOWN][SCORES]) {
    EACH_SCORES products[i][j] = Sums(0);
    UNROLLED(d, DEEP) UNROLLED(j, SCORES) {
        FragmentB b;
        coopMatLoad(b, panels, cell_at(other_line(pair, j * FN), d * FK), PITCH, BY_COLUMNS);
        UNROLLED(i, DOWN) products[i][j] = coopMatMulAdd(mine[pair][i][d], b, products[i][j]);
    }
    join_chunks(products);
}

Sums sums_qk[DOWN][SUMS], sums_v[DOWN][SUMS], top[DOWN], whole[DOWN], delta[DOWN];

#define result_at(which_team, line) (((which_team) * RESULT_LINES + (line)) * RESULT_PITCH)

// Stores one of the DRAINS pieces of a line of fragments of each subgroup, through the panels. It adds up the teams' sums.
void drain(uint pair, uint i, uint piece, Sums sums[SUMS], Sums tops, Sums wholes) {
    [[dont_unroll]] for (uint turn = 0; turn < CHUNKS; turn++) {
        barrier();
        uint at = result_at(team, member * FM);
#if PASS != KEY_GRADIENT
        // All of a row's elements are equal. Each fragment covers all but the first cell of the one before it.
        if (chunk == turn) coopMatStore(tops, panels, at, RESULT_PITCH, BY_ROWS);
        subgroupBarrier();
        if (chunk == turn) coopMatStore(wholes, panels, at + 1, RESULT_PITCH, BY_ROWS);
        subgroupBarrier();
#endif
        if (chunk == turn) UNROLLED(c, SUMS / DRAINS) coopMatStore(sums[piece * (SUMS / DRAINS) + c], panels, at + 2 + c * (FN / 4), RESULT_PITCH, BY_ROWS);
        barrier();
        [[dont_unroll]] for (uint four = gl_LocalInvocationID.x; four < RESULT_LINES * DRAINED / 4; four += THREADS) {
            uint result_line = four / (DRAINED / 4), place = four % (DRAINED / 4), column = turn * CHUNK + piece * DRAINED + place * 4;
            uint row = own_first + (result_line / FM * DOWN + i) * FM + result_line % FM;
#define RESULT(one, cell) uintBitsToFloat(panels[result_at(one, result_line) + cell])
            vec4 sum = RESULT(0, 2 + place);
#if PASS != KEY_GRADIENT
            float top = RESULT(0, 0).x, whole = RESULT(0, 1).x;
            UNROLLED(other, TEAMS - 1) {
                float theirs = RESULT(other + 1, 0).x, higher = max(top, theirs);
                float fade = power(top - higher), share = power(theirs - higher);
                top = higher, whole = whole * fade + RESULT(other + 1, 1).x * share, sum = sum * fade + RESULT(other + 1, 2 + place) * share;
            }
            sum *= inverse_of(whole);
            if (column == 0) put_statistics(row, top, whole);
#endif
#if PASS != FORWARD
            if (pair == QK) out_qk_put(row, column, sum * n_scale);
#endif
#if PASS != QUERY_GRADIENT
            if (pair == V) out_v_put(row, column, sum);
#endif
        }
    }
}

// Takes in the rows that the panels hold, if that is wanted. With chunks, all subgroups must reach the products' barriers.
void advance(uint step, bool agree, bool is_wanted) {
    if (CHUNKS == 1 && !is_wanted) return;
    uint first = step + team * STEP;
    Sums weights[DOWN][SCORES], slopes[DOWN][SCORES];
    multiply(QK, weights);
#if PASS != FORWARD
    multiply(V, slopes);
#endif
    if (CHUNKS > 1 && !is_wanted) return;
    EACH_SCORES EACH_ELEMENT weights[i][j][e] = scaled(weights[i][j][e]);
#define EACH_STAGED(what, piece) stage(what, own_row(i), first + piece * PIECE); UNROLLED(j, IN_PIECE) EACH_ELEMENT
#define staged_in(fragments, piece) fragments[i][piece * IN_PIECE + j][e]
#define ADD_BIASES(piece) EACH_STAGED(BIASES, piece) staged_in(weights, piece) = biased(staged_in(weights, piece), staged[j][e])
    if (has_bias(step)) { EACH_PIECE(ADD_BIASES) }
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
    if (LAZY == 0 || subgroupAny(exceeds)) {
#define ROW_MAXIMA(i) across_rows(false, higher[i])
        TIMES(DOWN, ROW_MAXIMA)
        UNROLLED(i, DOWN) EACH_ELEMENT {
            float fade = power(top[i][e] - higher[i][e]);
            top[i][e] = higher[i][e], whole[i][e] *= fade;
            UNROLLED(c, SUMS) if (PASS == FORWARD) sums_v[i][c][e] *= fade; else sums_qk[i][c][e] *= fade;
        }
    }
    EACH_SCORES EACH_ELEMENT whole[i][e] += weights[i][j][e] = power(weights[i][j][e] - top[i][e]);
#endif
#ifdef seed_DTYPE
    Sums kept[DOWN][SCORES];
#define DROP_OUT(piece) EACH_STAGED(SURVIVALS, piece) staged_in(kept, piece) = staged[j][e]
    EACH_PIECE(DROP_OUT)
    EACH_SCORES EACH_ELEMENT slopes[i][j][e] *= kept[i][j][e];
#endif
#if PASS != FORWARD
    EACH_SCORES {
#if PASS == KEY_GRADIENT
        coopMatLoad(delta[i], by_query, 2 * BN + j * FN, 0, BY_ROWS);
#endif
        EACH_ELEMENT slopes[i][j][e] = weights[i][j][e] * (slopes[i][j][e] - delta[i][e]);
    }
#endif
#ifdef seed_DTYPE
    EACH_SCORES EACH_ELEMENT weights[i][j][e] *= kept[i][j][e];
#endif
#ifdef slopes_DTYPE
#define PUT_SLOPES(piece) \
    TO_STRIP(slopes, piece) \
    if (chunk == 0) EACH_CELL(CELLS) EACH_LANE put_slope(own_row(i) + line, first + piece * PIECE + cell * 4 + lane, uintBitsToFloat(strip_cell[lane]))
    EACH_PIECE(PUT_SLOPES)
#endif
#if PASS != QUERY_GRADIENT
    accumulate(V, agree, weights, sums_v);
#endif
#if PASS != FORWARD
    accumulate(QK, agree, slopes, sums_qk);
#endif
}

#if QUICK
// The same for a step with no bias, unless an invocation's weights add up to `room`. Returns whether it did.
bool advance_quickly(bool agree, float room) {
    Sums weights[DOWN][SCORES], added[DOWN];
    multiply(QK, weights);
    EACH_SCORES EACH_ELEMENT {
        float weight = weights[i][j][e] = power(fma(weights[i][j][e], n_scale * UNIT, -top[i][e]));
        added[i][e] = j == 0 ? weight : added[i][e] + weight;
    }
    float totals[DOWN];
    UNROLLED(i, DOWN) EACH_ELEMENT totals[i] = e == 0 ? added[i][e] : totals[i] + added[i][e];
    bool fits = subgroupAll(totals[0] + (DOWN > 1 ? totals[DOWN - 1] : 0) < room);
    if (fits) {
        UNROLLED(i, DOWN) whole[i] += added[i];
        accumulate(V, agree, weights, sums_v);
    }
    return fits;
}

// The first step, those with a bias, and those that failed to be quick go the long way.
void walk(bool agree) {
    if (start >= end) return;
    if (gl_LocalInvocationID.x == 0) failed_step = start;
    barrier();
    begin_step(start);
    bool is_pending = true;
    [[dont_unroll]] for (uint step = start; step < end;) {
        advance(step, agree, is_pending);
        barrier();
        // A quick step does not round its scores. Beside a huge `top`, equal scores would then get unequal weights.
        float room = 32768;
        UNROLLED(i, DOWN) EACH_ELEMENT room = abs(top[i][e]) < 1024 ? room : 0;
        [[dont_unroll]] for (step += BN; step < end; step += BN) {
            begin_step(step);
            is_pending = true;
            if (has_bias(step)) break;
            is_pending = !advance_quickly(agree, room);
            if (is_pending) failed_step = step;
            barrier();
            if (failed_step == step) break;
        }
    }
}
#else
// A subgroup whose rows are past the last, or see nothing in this step, only helps to fetch.
bool is_idle(uint step) {
    uint first = step + team * STEP;
    bool is_hidden = PASS == KEY_GRADIENT ? own_row(0) >= first + STEP : own_row(DOWN) <= first;
    return IDLES != 0 && any(bvec3(own_row(0) >= n_own, TEAMS > 1 && first >= end, CAUSAL != 0 && is_hidden));
}

void walk(bool agree) {
    [[dont_unroll]] for (uint step = start; step < end; step += BN) {
        barrier();
        begin_step(step);
        advance(step, agree, !is_idle(step));
    }
}
#endif

void main() {
    if (group_index() >= p.groups) return;
    begin();
    fetch(start);
    LOAD_OWN(QK, own_qk)
#if PASS != FORWARD
    barrier();
    LOAD_OWN(V, own_v)
#endif
    bool agree = layouts_agree();
    EACH_SUMS sums_qk[i][c] = sums_v[i][c] = Sums(0);
    UNROLLED(i, DOWN) top[i] = Sums(LOWEST), whole[i] = Sums(0);
#define STAGE_DELTAS(i) stage(DELTAS, own_row(i), 0); delta[i] = staged[0]
    if (PASS == QUERY_GRADIENT) TIMES(DOWN, STAGE_DELTAS)
    walk(agree);
#define DRAIN_PIECE(i, piece) \
    if (PASS != FORWARD) drain(QK, i, piece, sums_qk[i], top[i], whole[i]); \
    if (PASS != QUERY_GRADIENT) drain(V, i, piece, sums_v[i], top[i], whole[i]);
#define DRAIN(i) \
    if (PASS != KEY_GRADIENT) across_rows(true, whole[i]); \
    DRAIN_PIECE(i, 0) \
    if (DRAINS > 1) { DRAIN_PIECE(i, DRAINS - 1) }
    TIMES(DOWN, DRAIN)
}
