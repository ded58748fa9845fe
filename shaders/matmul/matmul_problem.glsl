// A batch of matrix products Y = A B, with both operands read where they lie.
//
// An operand is lines of values. A_ALONG_DEPTH and B_ALONG_DEPTH say whether a line runs along the depth (so it is a
// row of A, or a column of B) or across it. Lines are `pitch` apart, and the values of a line `step` apart. With
// a_CHUNKED, runs of V values adjoin and are aligned; with a_RAGGED, the last run of a line may be short.
// With BITS, B is quantized weights: see quantized.glsl.
layout(push_constant) uniform Push {
    HEADER;
    uint rows, columns, depth, products, splits, split_depth, y_pitch, y_product;
#ifdef BITS
    uint a_origin, a_pitch, a_step, blocks, block_shift;
#elif defined(a_DTYPE)
    uint a_origin, a_pitch, a_step;
    uint b_origin, b_pitch, b_step;
    uint batch[2], a_batch[3], b_batch[3];  // sizes and strides of the batch's axes, fastest first
#endif
} p;

#define all_rows p.rows
uint rows, a_start, b_start;

// Finds the operands of one product.
void begin(uint product) {
    rows = p.rows;
#ifdef BITS
    a_start = p.a_origin;
#elif defined(a_DTYPE)
    a_start = p.a_origin, b_start = p.b_origin;
    UNROLLED(axis, BATCH_AXES) {
        uint place = product;
        if (axis + 1 < BATCH_AXES) product /= p.batch[axis % 2], place -= product * p.batch[axis % 2];
        a_start += place * p.a_batch[axis], b_start += place * p.b_batch[axis];
    }
#endif
}

#ifdef V
struct Run { real4 fours[V / 4]; };

// x_run gives the V values from a position in a line. Only the first `count` are read, and the rest are zero.
#define RUN_READER(t) \
    INPUT(t) \
    uint t##_at(uint line, uint position) { \
        return t##_start + line * p.t##_pitch + position * (t##_CHUNKED != 0 ? 1 : p.t##_step); \
    } \
    Run t##_run(uint line, uint position, uint count) { \
        uint at = t##_at(line, position); \
        Run run; \
        if (t##_CHUNKED == 0 || count < V) { \
            UNROLLED(i, V) { \
                real value = real(t##_load(mix(0u, at + i * p.t##_step, i < count))); \
                run.fours[i / 4][i % 4] = mix(real(0), value, i < count); \
            } \
        } else if (V >= 8 && t##_HALVES != 0) { \
            uvec4 bits; \
            UNROLLED(i, V / 4) { \
                if (i % 2 == 0) bits = t##_bits(at / 8 + i / 2); \
                run.fours[i] = real4(unpackHalf2x16(bits[i % 2 * 2]), unpackHalf2x16(bits[i % 2 * 2 + 1])); \
            } \
        } else { \
            UNROLLED(i, V / 4) run.fours[i] = real4(t##_load4(at / 4 + i)); \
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
#ifdef y_DTYPE
#include "epilogue.glsl"
struct Target { bool exists; uint at, column; Operands operands; };

Target aim(uint split, uint product, uint row, uint column) {
    Target target;
    target.exists = row < p.rows && column < p.columns, target.column = column;
    target.at = product * p.y_product + row * p.y_pitch + column;
    if (Y_LANES == 4) target.operands = operands_at(target.exists ? target.at : 0, column < p.columns ? column : 0);
    return target;
}

void store(Target target, real4 sums) {
    if (!target.exists) return;
    if (Y_LANES == 4) finish_with(target.operands, sums);
    else finish(target.at, target.column, sums, p.columns - target.column);
}
#endif

#ifdef BM
// This workgroup's tile of Y, and its part of the depth.
struct Tile { uint product, split, row, column, start, end; };

// Workgroups go down a band of tiles before they move across, so that those that run together share their operands.
const uint BAND = 8;

Tile begin_tile() {
    uint index = group_index(), across = ceil_divide(p.columns, BN), down = ceil_divide(p.rows, BM);
    Tile tile;
    uint layer = index / (across * down);
    index -= layer * across * down;
    uint top = index / (BAND * across) * BAND, height = min(BAND, down - top);
    index -= top * across;
    tile.row = (top + index % height) * BM, tile.column = index / height * BN;
    tile.split = layer % p.splits, tile.product = layer / p.splits;
    begin(tile.product);
    tile.start = tile.split * p.split_depth, tile.end = min(p.depth, tile.start + p.split_depth);
    return tile;
}
#endif
