#version 460
// A whole Winograd convolution in one kernel. A workgroup owns 4×4 tiles and 32 columns of all 36 products.
//
// A step covers 8 channels. The patch of input under the tiles goes to shared memory, and each of the 128 invocations
// transforms one channel of one tile from there. It then multiplies, with weights straight from memory, since no other
// subgroup needs them. 36 planes do not divide among the invocations, so each has 16×8 sums of one of the first 32, and
// 4×4 of one of the last four. Nothing depends on the subgroup size.
//
// The sums leave few registers. Where the loads stand in the loop changes the speed by a third on NVIDIA: time any move.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "winograd.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor blocks_x, blocks_y, across;
    uint channels, columns, y_height, y_width, y_pixel;
    DIRECT_FIELDS;
} p;
INPUT(x)
#include "pieces.glsl"
INPUT(w)
#define Y_LANES 1
#include "epilogue.glsl"
#include "winograd_direct.glsl"

const uint BN = 32, BK = 8, AHEAD = 2, PATCH = 18;
// `memory` holds the transformed tiles, [channel][tile y][plane][tile x], and after them the patch, [y][x][channel].
// While the sums are stored, it holds [plane][tile y][column]. All are padded to avoid bank conflicts.
const uint PITCH = 4 * 36 + 1, START = BK * PITCH, ROW = (PATCH + PATCH / 4) * 2, PLANE = BN + 1;
shared vec4 memory[START + PATCH * ROW];

// An invocation loads four channels of one column of the patch, in every third row.
const uint ROWS_AT_ONCE = 3, LOADS = PATCH / ROWS_AT_ONCE;
#define own gl_LocalInvocationID.x
#define own_row (own / 2 / PATCH)
#define own_cell (own / 2 % PATCH)
#define exists(load) ((in_image & 1u << load) != 0)

uint image, top, left, first_column, first_pixel, in_image;
vec4 next[LOADS];
uint spoilt;  // a bit for each of the invocation's four tiles that met a NaN or an infinity

void locate() {
    uint y = top + own_row * DILATION_Y - p.pad_y, x = left + own_cell * DILATION_X - p.pad_x;
    first_pixel = image * p.x_image + y * p.x_row + x * p.x_column, in_image = 0;
    UNROLLED(load, LOADS)
        in_image |= uint(all(lessThan(uvec3(own_row, y + load * ROWS_AT_ONCE * DILATION_Y, x), uvec3(ROWS_AT_ONCE, p.x_height, p.x_width)))) << load;
}

void fetch(uint first) {
    // In the padding the first pixel is negative, so a quarter of it has only 30 right bits.
#define PLACE(unit, start) ((first_pixel * unit + first - start) / 4 + own % 2 + load * (ROWS_AT_ONCE * DILATION_Y * p.x_row * unit / 4) & 0x3fffffffu)
#define READ(t, unit, start) UNROLLED(load, LOADS) next[load] = t##_load4(mix(0u, PLACE(unit, start), exists(load)));
    IN_PIECE(first, READ)
}

void keep() {
    uint at = START + own_row * ROW + (own_cell + own_cell / 4) * 2 + own % 2;
    if (own_row < ROWS_AT_ONCE) UNROLLED(load, LOADS) memory[at + load * ROWS_AT_ONCE * ROW] = mix(vec4(0), next[load], bvec4(exists(load)));
}

void transform() {
    uint number = own / BK, channel = own % BK;
    uint from = START + number / 4 * 4 * ROW + number % 4 * 10 + channel / 4;
    Line tile[6];
    UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] = memory[from + i * ROW + (j + j / 4) * 2][channel % 4];
    TRANSFORM(tile, from_input)
    UNROLLED(i, 6) UNROLLED(j, 6) memory[channel * PITCH + number / 4 * 36 + i * 6 + j][number % 4] = tile[i][j];
}

// These say where an invocation's sums are. Columns count in fours. Neighbouring planes take their two fours in
// opposite order, so that they load from different banks.
#define main_plane (own / 4)
#define main_four(j) (own % 4 + (j ^ main_plane % 2) * 4)
#define rest_plane (32 + own / 32)
#define rest_line (own / 8 % 4)
#define rest_four (own % 8)

struct Weights { vec4 main[2], rest; };

// The transformed weights are [column / BN][channel][plane][BN].
Weights weights_of(uint first, uint step) {
    const uint CHANNEL = 36 * BN / 4;
    uint at = (first_column / BN * p.channels + first) * CHANNEL + step * CHANNEL;
    Weights weights;
    UNROLLED(j, 2) weights.main[j] = w_load4(at + main_plane * (BN / 4) + main_four(j));
    weights.rest = w_load4(at + rest_plane * (BN / 4) + rest_four);
    return weights;
}

#define LEAVE(INSIDE) { \
    Operands operands[4][4]; \
    UNROLLED(i, 4) UNROLLED(j, 4) operands[i][j] = operands_at(INSIDE(i, j) ? at + (i * DILATION_Y * p.y_width + j * DILATION_X) * p.y_pixel : 0, column); \
    Line tile[6]; \
    UNROLLED(i, 6) UNROLLED(j, 6) tile[i][j] = memory[(i * 6 + j) * PLANE + own / 4][own % 4]; \
    TRANSFORM(tile, to_output) \
    UNROLLED(i, 4) UNROLLED(j, 4) if (INSIDE(i, j)) finish_with(operands[i][j], real4(tile[i][j])); \
    spoilt |= uint(IS_SPOILT(tile)) << tile_x; \
}

#define FIND_TILE(tile_x) \
    uint y = top + own / BN * 4 * DILATION_Y, x = left + tile_x * 4 * DILATION_X, column = first_column + own % BN; \
    uint at = ((image * p.y_height + y) * p.y_width + x) * p.y_pixel + column;

// Stores one column of one tile. Most tiles are whole, and are stored with no branches.
void leave(uint tile_x) {
    FIND_TILE(tile_x)
#define WITHIN(i, j) all(bvec3(y + i * DILATION_Y < p.y_height, x + j * DILATION_X < p.y_width, column < p.columns))
#define ALWAYS(i, j) true
    if (WITHIN(3, 3)) LEAVE(ALWAYS) else if (WITHIN(0, 0)) LEAVE(WITHIN)
}

void main() {
    image = group_index();
    if (image >= p.groups) return;
    first_column = peel(image, p.across) * BN;
    left = peel(image, p.blocks_x), top = peel(image, p.blocks_y);
    uvec2 corner = corner_of(uvec2(top, left), 16);
    top = corner[0], left = corner[1];

    vec4 main_sums[16][2], rest_sums[4];
    UNROLLED(i, 16) UNROLLED(j, 2) main_sums[i][j] = vec4(0);
    UNROLLED(i, 4) rest_sums[i] = vec4(0);
    locate();
    fetch(0);
    keep();
    [[dont_unroll]] for (uint first = 0; first < p.channels; first += BK) {
        barrier();
        transform();
        Weights b[BK];
        UNROLLED(step, AHEAD) b[step] = weights_of(first, step);
        barrier();
        MAYBE_UNROLLED(step, BK) {
            if (step == BK - AHEAD) fetch(min(first + BK, p.channels - BK));
            UNROLLED(i, 4) {
                vec4 a = memory[step * PITCH + i * 36 + main_plane];
                UNROLLED(k, 4) UNROLLED(j, 2) main_sums[i * 4 + k][j] += a[k] * b[step].main[j];
            }
            vec4 a = memory[step * PITCH + rest_line * 36 + rest_plane];
            UNROLLED(k, 4) rest_sums[k] += a[k] * b[step].rest;
            if (step + AHEAD < BK) b[step + AHEAD] = weights_of(first, step + AHEAD);
        }
        keep();
    }
    spoilt = 0;
    // Shared memory holds a quarter of the sums at a time.
    [[dont_unroll]] for (uint tile_x = 0; tile_x < 4; tile_x++) {
        barrier();
        UNROLLED(k, 4) if (k == tile_x) {
            UNROLLED(i, 4) UNROLLED(j, 2) memory[main_plane * PLANE + i * (BN / 4) + main_four(j)] = main_sums[i * 4 + k][j];
            memory[rest_plane * PLANE + rest_line * (BN / 4) + rest_four] = rest_sums[k];
        }
        barrier();
        leave(tile_x);
    }
    // Only now are the registers of the sums free.
    [[dont_unroll]] for (; spoilt != 0; spoilt &= spoilt - 1) {
        FIND_TILE(findLSB(spoilt))
        convolve_directly(image, uvec2(y, x), column, at, uvec2(p.y_height, p.y_width), p.y_pixel, p.channels);
    }
}
