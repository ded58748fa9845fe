// A batch of matrix products Y = A B, with both operands read where they lie.
//
// An operand is lines of values. A_ALONG_DEPTH and B_ALONG_DEPTH say whether a line runs along the depth (so it is a
// row of A, or a column of B) or across it. Lines are `pitch` apart, and the values of a line `step` apart. With
// a_CHUNKED, runs of V values adjoin and are aligned; with a_RAGGED, the last run of a line may be short.
// With BITS, B is quantized weights: see quantized.glsl. With SIBLINGS, p.columns is the most that a product has.
// With GATED, two siblings make one Y: the epilogue has the first's sum in `value`, and the second's in `gates`.
layout(push_constant) uniform Push {
    HEADER;
    uint rows, columns, depth, products, splits, split_depth, y_pitch, y_product;
#ifdef a_DTYPE
    Divisor down, across;  // tiles in one product
    uint a_origin, a_pitch, a_step;
#ifdef BITS
    uint blocks, block_shift;
#else
    uint b_origin, b_pitch, b_step;
#endif
#endif
#ifdef BATCH_AXES
    uint batch[2], a_batch[3], b_batch[3];  // sizes and strides of the batch's axes, fastest first
#endif
#if defined(SIBLINGS) && !defined(GATED)
    uint widths[3];
#endif
} p;
#include "matmul_siblings.glsl"

#define all_rows p.rows
uint rows, columns, a_start, a_pitch, b_start, b_pitch, y_start, y_pitch;

// Finds the operands of one product.
void begin(uint product) {
    rows = p.rows, columns = p.columns, y_start = product * p.y_product, y_pitch = p.y_pitch;
#ifdef a_DTYPE
    a_start = p.a_origin, a_pitch = p.a_pitch;
#ifndef BITS
    b_start = p.b_origin, b_pitch = p.b_pitch;
#endif
#endif
#ifdef BATCH_AXES
    UNROLLED(axis, BATCH_AXES) {
        uint place = product;
        if (axis + 1 < BATCH_AXES) product /= p.batch[axis % 2], place -= product * p.batch[axis % 2];
        a_start += place * p.a_batch[axis], b_start += place * p.b_batch[axis];
    }
#endif
#if defined(SIBLINGS) && !defined(GATED)
    sibling = product, y_pitch = columns = mix(mix(p.widths[0], p.widths[1], product == 1), p.widths[2], product == 2);
#if defined(a_DTYPE) && !B_ALONG_DEPTH
    b_pitch = columns;
#endif
#endif
}

#ifdef V
struct Run { real4 fours[V / 4]; };

// x_run gives the V values from a position in a line. Only the first `count` are read, and the rest are zero.
#define RUN_READER(t) \
    INPUT(t) \
    uint t##_at(uint line, uint position) { \
        return t##_start + line * t##_pitch + position * (t##_CHUNKED != 0 ? 1 : p.t##_step); \
    } \
    Run t##_whole_run(uint at) { \
        Run run; \
        uvec4 bits; \
        UNROLLED(i, V / 4) { \
            if (V < 8 || t##_HALVES == 0) run.fours[i] = real4(t##_load4(at / 4 + i)); \
            else { \
                if (i % 2 == 0) bits = t##_bits(at / 8 + i / 2); \
                run.fours[i] = real4(unpackHalf2x16(bits[i % 2 * 2]), unpackHalf2x16(bits[i % 2 * 2 + 1])); \
            } \
        } \
        return run; \
    } \
    Run t##_run(uint line, uint position, uint count) { \
        uint at = t##_at(line, position); \
        Run run; \
        if (t##_CHUNKED != 0 && count >= V) run = t##_whole_run(at); \
        else UNROLLED(i, V) { \
            real value = real(t##_load(mix(0u, at + i * p.t##_step, i < count))); \
            run.fours[i / 4][i % 4] = mix(real(0), value, i < count); \
        } \
        return run; \
    }
RUN_READER(a)

// The values of a run of B are still to be multiplied by its b_scale.
#ifdef BITS
#include "quantized.glsl"
#define b_scale scale_at

// A line is padded to whole blocks, so a run can always be read, and its surplus meets zeros or is never stored.
Run b_run(uint line, uint position, uint count) {
    Run run;
    codes_at(line, position, run.fours);
    return run;
}
#else
RUN_READER(b)
#define b_scale(line, position) real(1)
#endif
#endif

#include "partial.glsl"

// Where four sums of a row go. A kernel aims at several Targets before it stores any; see epilogue.glsl.
#ifdef GATED
real4 gates;
#endif
#ifdef y_DTYPE
#include "epilogue.glsl"
struct Target { bool exists; uint at, column; Operands operands; };

Target aim(uint split, uint product, uint row, uint column) {
    Target target;
    target.exists = row < p.rows && column < columns, target.column = column;
    target.at = y_start + row * y_pitch + column;
    if (Y_LANES == 4) target.operands = operands_at(target.exists ? target.at : 0, column < columns ? column : 0);
    return target;
}

void store(Target target, real4 sums) {
    if (!target.exists) return;
    if (Y_LANES == 4) finish_with(target.operands, sums);
    else finish(target.at, target.column, sums, columns - target.column);
}
#endif

#ifdef BM
// This workgroup's tile of Y, and its part of the depth.
struct Tile { uint product, split, row, column, start, end; };

// With many rows, workgroups go down a stack of tiles before they move across, so that those that run together share
// their operands. That takes divisions, which delay the first load.
const uint STACK = 8;

Tile begin_tile() {
    uint layer = group_index(), row = peel(layer, p.down), column = peel(layer, p.across);
#if STACKED
    uint index = column * p.down.value + row, top = divide(index / STACK, p.across) * STACK, height = min(STACK, p.down.value - top);
    index -= top * p.across.value;
    row = top + index % height, column = index / height;
#endif
    Tile tile;
    tile.row = row * BM, tile.column = column * BN;
#ifdef GATED
    tile.column /= 2;
#endif
#ifdef y_DTYPE
    tile.split = 0, tile.product = layer;
#else
    tile.split = layer % p.splits, tile.product = layer / p.splits;
#endif
    begin(tile.product);
    tile.start = tile.split * p.split_depth, tile.end = min(p.depth, tile.start + p.split_depth);
    return tile;
}
#endif
