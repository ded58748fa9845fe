// Y = (A - a_zero) (B - b_zero), exactly, for batches of bytes. A's lines are its rows, and B's its columns. With
// WINDOWS, a row of A is the window of an image under one output of a convolution, with its channels fastest.
// Bytes are read as signed ones, so an unsigned code and its zero point are 128 less.
layout(push_constant) uniform Push {
    HEADER;
    Divisor down, across;  // tiles in one product
    uint rows, columns, depth, y_pitch;
    uint a_product, a_pitch, a_step, b_product, b_pitch, b_step;
    uint a_zero_product, a_zero_pitch, b_zero_product, b_zero_pitch;
#if WINDOWS
    Divisor out_height, out_width;
    uint height, width, a_image, a_down, top, left;
#endif
} p;
INPUT(a)
INPUT(b)
INPUT(a_zero)
INPUT(b_zero)
LOADER(a, a_four, uint, uint, 4)
LOADER(b, b_four, uint, uint, 4)

// An epilogue reads its sums here, since a float would round them.
ivec4 exact;
#define VALUE4_int8 ivec4
#define VALUE4_uint8 ivec4
#define VALUE4_int32 ivec4
#if Y_BYTES && Y_LANES == 4
STORER(y, y_put_word, uint, uint, 4)
void y_store4(uint i, ivec4 v) { y_put_word(i, uint(v.x & 255 | (v.y & 255) << 8 | (v.z & 255) << 16 | v.w << 24)); }
#elif IS_EXACT && Y_LANES == 4
STORER(y, y_store4, ivec4, ivec4, 16)
#endif
#include "epilogue.glsl"

const uint ONES = 0x01010101u;
ivec4 bytes_of(uint word) { return ivec4(word) << ivec4(24, 16, 8, 0) >> 24; }

uint product;
int a_zero_at(uint row) { return a_zero_load(product * p.a_zero_product + min(row, p.rows - 1) * p.a_zero_pitch) - int(a_FLIP); }
int b_zero_at(uint column) { return b_zero_load(product * p.b_zero_product + min(column, p.columns - 1) * p.b_zero_pitch) - int(b_FLIP); }

struct Target { uint row, column, at; int a_zero; ivec4 b_zeros; Operands operands; };
#define all_rows p.rows
// The products of a convolution are its groups, whose channels lie side by side.
#define channel_of(column) (WINDOWS != 0 ? product * p.columns + (column) : (column))

Target aim(uint split, uint product, uint row, uint column) {
    Target target;
    target.row = row, target.column = column;
    row = min(row, p.rows - 1), column = column < p.columns ? column : 0;
    target.at = (WINDOWS != 0 ? row : product * p.rows + row) * p.y_pitch + channel_of(column);
    target.a_zero = a_zero_at(row);
    UNROLLED(j, 4) target.b_zeros[j] = b_zero_at(column + j);
    if (Y_LANES == 4) target.operands = operands_at(target.at, channel_of(column));
    return target;
}

void store_exact(Target target, ivec4 sums) {
    UNROLLED(j, 4 / Y_LANES) if (target.column + j < p.columns) {
        exact = Y_LANES == 4 ? sums : ivec4(sums[j]);
#if !IS_EXACT
        finish_with(Y_LANES == 4 ? target.operands : operands_at(target.at + j, channel_of(target.column + j)), real4(0));
#elif Y_LANES == 4
        y_store4(target.at / 4, exact);
#else
        y_store(target.at + j, exact.x);
#endif
    }
}

// Where a line's value k lies, or OUTSIDE if that is in the padding of an image.
const uint OUTSIDE = ~0u;
uint b_start(uint column) { return product * p.b_product + column * p.b_pitch; }
uint b_at(uint line, uint k) { return line + k * p.b_step; }
#if WINDOWS
#define ALine uvec3  // the image's start, and the window's first row and column
ALine a_start(uint row) {
    uint across = peel(row, p.out_width), down = peel(row, p.out_height);
    return uvec3(product * p.a_product + row * p.a_image, uvec2(down, across) * uvec2(STRIDES) - uvec2(p.top, p.left));
}
uint a_at(ALine line, uint k) {
    uint tap = k / CHANNELS;
    uvec2 place = line.yz + uvec2(tap / TAPS_ACROSS, tap % TAPS_ACROSS) * uvec2(DILATIONS);
    uint at = line.x + place.x * p.a_down + place.y * p.a_pitch + k % CHANNELS * p.a_step;
    return mix(OUTSIDE, at, all(lessThan(place, uvec2(p.height, p.width))));
}
#else
#define ALine uint
ALine a_start(uint row) { return product * p.a_product + row * p.a_pitch; }
uint a_at(ALine line, uint k) { return line + k * p.a_step; }
#endif
