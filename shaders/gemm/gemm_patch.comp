#version 460
// Stride-1 convolution on cooperative matrices. A workgroup owns BM pixels of one image, as lines of LINE, and loads
// the patch of input under them once for all taps. Weights, packed as fragments, come straight from memory.
// The depth of this product is the channels alone.
#include "cooperative.glsl"
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#define V 8
#include "gemm_problem.glsl"
#include "pieces.glsl"

const uint LINES = BM / LINE, REACH_Y = (KERNEL_Y - 1) * DILATION_Y, REACH_X = (KERNEL_X - 1) * DILATION_X;
const uint WIDE = LINE + REACH_X, CELLS = (LINES + REACH_Y) * WIDE, CHUNKS = BK / V, PITCH = CHUNKS + 1;
const uint LOADS = (CELLS * CHUNKS + THREADS - 1) / THREADS;
shared uvec4 cells[max(CELLS * PITCH, STRIPS)];

#define cell_of(load) (gl_LocalInvocationID.x / CHUNKS + (load) * (THREADS / CHUNKS))
#define own_chunk (gl_LocalInvocationID.x % CHUNKS)
const uint NOWHERE = ~0u;
uint image, top, left, places[LOADS];
uvec4 next[LOADS];

void locate() {
    UNROLLED(load, LOADS) {
#if TRANSPOSED
        uint y = top + cell_of(load) / WIDE + p.pad_y - REACH_Y, x = left + cell_of(load) % WIDE + p.pad_x - REACH_X;
#else
        uint y = top + cell_of(load) / WIDE - p.pad_y, x = left + cell_of(load) % WIDE - p.pad_x;
#endif
        bool exists = all(lessThan(uvec3(cell_of(load), y, x), uvec3(CELLS, p.x_height, p.x_width)));
        places[load] = mix(NOWHERE, group * p.x_group + image * p.x_image + y * p.x_row + x * p.x_column, exists);
    }
}

void fetch(uint first) {
    // A branch that the whole workgroup takes together is cheaper.
    uint channel = first + own_chunk * V, asked = PIECE_STEP % BK == 0 ? first : channel;
#define READ(t, unit, start) \
    UNROLLED(load, LOADS) next[load] = all(bvec2(places[load] != NOWHERE, channel < p.channels.value)) \
        ? t##_bits((places[load] * unit + channel - start) / V) : uvec4(0);
    IN_PIECE(asked, READ)
}

// The product's row for a pixel of the tile, or one past the last.
uint pixel_of(uint first, uint further) {
    uint y = top + first / LINE, x = left + first % LINE + further;
    return y < p.height.value && x < p.width.value ? (image * p.height.value + y) * p.width.value + x : rows;
}

void main() {
    uint index = group_index(), across = ceil_divide(p.columns, BN);
    if (index >= p.groups) return;
    uint tiles_x = ceil_divide(p.width.value, LINE), tiles_y = ceil_divide(p.height.value, LINES);
    uint images = divide(divide(p.pixels, p.width), p.height);
    uint first_column = index % across * BN + gl_SubgroupID % (BN / TN) * TN, down = gl_SubgroupID / (BN / TN) * TM;
    index /= across, left = index % tiles_x * LINE;
    index /= tiles_x, top = index % tiles_y * LINES;
    index /= tiles_y, image = index % images;
    index /= images;
    uint split = index % p.splits, product = index / p.splits;
    begin(product);
    uint start = split * p.split_depth, end = min(p.channels.value, start + p.split_depth);

    Sums sums[TM / FM][TN / FN];
    UNROLLED(i, TM / FM) UNROLLED(j, TN / FN) sums[i][j] = Sums(0);
    // The weights are [group][column / FN][channel / FK][tap][FN][FK], padded to whole tiles.
    const uint FRAGMENT = FK * FN / V, TAPS = KERNEL_Y * KERNEL_X;
    uint weights = (group * p.w_group + first_column / FN * p.w_row) / V;
    // The validation layer does not count coopMatLoad as a read, and reports a buffer that is never read as written.
    if (false) weights = w_bits_memory.at[0].x;
    locate();
    if (BUFFERS > 1) fetch(start);
    [[dont_unroll]] for (uint channel = start; channel < end; channel += BK) {
        if (BUFFERS == 1) fetch(channel);
#ifdef PROLOGUE_LANE
        bool exists = channel + own_chunk * V < p.channels.value;
        Factors factors = factors_at(image, exists ? group * p.channels.value + channel + own_chunk * V : 0);
        UNROLLED(load, LOADS) next[load] = with_prologue(next[load], factors, all(bvec2(exists, places[load] != NOWHERE)));
#endif
        UNROLLED(load, LOADS) if (cell_of(load) < CELLS) cells[cell_of(load) * PITCH + own_chunk] = next[load];
        barrier();
        if (BUFFERS > 1 && channel + BK < end) fetch(channel + BK);
#if KERNEL_Y * KERNEL_X <= 12 && !ROLLED
        [[unroll]]
#else
        [[dont_unroll]]
#endif
        for (uint tap = 0; tap < TAPS; tap++) UNROLLED(step, BK / FK) {
            uint place = TRANSPOSED != 0 ? TAPS - 1 - tap : tap;
            uint shift = place / KERNEL_X * DILATION_Y * WIDE + place % KERNEL_X * DILATION_X;
            FragmentB b[TN / FN];
            UNROLLED(j, TN / FN)
                coopMatLoad(b[j], w_bits_memory.at, weights + j * (p.w_row / V) + ((channel / FK + step) * TAPS + tap) * FRAGMENT, FK / V, BY_COLUMNS);
            UNROLLED(i, TM / FM) {
                FragmentA a;
                uint pixel = down + i * FM;
                coopMatLoad(a, cells, (pixel / LINE * WIDE + pixel % LINE + shift) * PITCH + step * FK / V, PITCH, BY_ROWS);
                UNROLLED(j, TN / FN) sums[i][j] = coopMatMulAdd(a, b[j], sums[i][j]);
            }
        }
        barrier();
    }
#define aim_own(i, row, column) aim(split, product, pixel_of(down + i * FM, row), first_column + column)
    DRAIN(cells, sums)
}
