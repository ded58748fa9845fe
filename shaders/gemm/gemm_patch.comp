#version 460
// Stride-1 convolution on cooperative matrices. A workgroup owns BM pixels of one image, as lines of LINE, and loads
// the patch of input under them once for all taps. Weights, packed as fragments, come straight from memory.
// The depth of this product is the channels alone. With SLICES, that many teams share out the channels of each step, so
// that a small image keeps many invocations busy without a second dispatch.
#include "cooperative.glsl"
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#define V 8
#include "gemm_problem.glsl"
#include "pieces.glsl"

const uint LINES = BM / LINE, REACH_Y = (KERNEL_Y - 1) * DILATION_Y, REACH_X = (KERNEL_X - 1) * DILATION_X;
const uint WIDE = LINE + REACH_X, CELLS = (LINES + REACH_Y) * WIDE, CHUNKS = BK / V, PITCH = CHUNKS + 1;
const uint LOADS = (CELLS * CHUNKS + THREADS - 1) / THREADS;
// The taps of a column read the same fragments of the patch, BELOW apart. A BAND of them share each load.
// Keep branches out of these loops: with one, NVIDIA's driver leaves them rolled, and the sums go to local memory.
const uint BELOW = DILATION_Y * LINE / FM, BAND = KERNEL_Y <= 3 && BELOW <= 2 && TM % LINE == 0 ? KERNEL_Y : 1;
const uint AHEAD = (BAND - 1) * BELOW;
const uint OWNERS = BM / TM * (BN / TN), STEPS = BK / SLICES / FK, SUM_PITCH = BN / 4 + 1, RESULTS = BM * BN / 4;
shared uvec4 cells[max(CELLS * PITCH, SLICES > 1 ? SLICES * BM * SUM_PITCH : STRIPS)];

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
        places[load] = mix(NOWHERE, GROUP_START(x_group) + image * p.x_image + y * p.x_row + x * p.x_column, exists);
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
    uint index = group_index();
    if (index >= p.groups) return;
#if WHOLE
    uint tile_column = peel(index, p.tiles_across) * BN;
    left = peel(index, p.tiles_x) * LINE, top = peel(index, p.tiles_y) * LINES, image = index;
    uint split = 0, product = 0, start = 0, end = p.channels.value;
#else
    uint across = ceil_divide(p.columns, BN), tiles_x = ceil_divide(p.width.value, LINE), tiles_y = ceil_divide(p.height.value, LINES);
    uint images = divide(divide(p.pixels, p.width), p.height), tile_column = index % across * BN;
    index /= across, left = index % tiles_x * LINE;
    index /= tiles_x, top = index % tiles_y * LINES;
    index /= tiles_y, image = index % images;
    index /= images;
    uint split = index % p.splits, product = index / p.splits;
    uint start = split * p.split_depth, end = min(p.channels.value, start + p.split_depth);
#endif
    begin(product);
    uint slice = SLICES > 1 ? gl_SubgroupID / OWNERS : 0, owner = gl_SubgroupID - slice * OWNERS;
    uint first_column = tile_column + owner % (BN / TN) * TN, down = owner / (BN / TN) * TM;

    Sums sums[TM / FM][TN / FN];
    UNROLLED(i, TM / FM) UNROLLED(j, TN / FN) sums[i][j] = Sums(0);
    // The weights are [group][column / FN][channel / FK][tap][FN][FK], padded to whole tiles.
    const uint FRAGMENT = FK * FN / V, TAPS = KERNEL_Y * KERNEL_X;
    uint weights = (GROUP_START(w_group) + first_column / FN * p.w_row) / V;
    // The validation layer does not count coopMatLoad as a read, and reports a buffer that is never read as written.
    if (false) weights = w_bits_memory.at[0].x;
    locate();
    warm_weights();
#if SLICES > 1
#define result (turn * THREADS + gl_LocalInvocationID.x)
    Target targets[(RESULTS + THREADS - 1) / THREADS];
    UNROLLED(turn, targets.length())
        targets[turn] = aim(split, product, result < RESULTS ? pixel_of(result / (BN / 4), 0) : rows, tile_column + result % (BN / 4) * 4);
#endif
    [[dont_unroll]] for (uint channel = start; channel < end; channel += BK) {
        fetch(channel);
        UNROLLED(load, LOADS) if (cell_of(load) < CELLS) cells[cell_of(load) * PITCH + own_chunk] = next[load];
        barrier();
#if KERNEL_Y * KERNEL_X <= 12 && !ROLLED
        [[unroll]]
#else
        [[dont_unroll]]
#endif
        for (uint turn = 0; turn < TAPS / BAND; turn++) UNROLLED(step, STEPS) {
            uint band = turn / KERNEL_X * BAND, kx = turn % KERNEL_X;
            FragmentB b[BAND][TN / FN];
            // A slice that is past the last channel multiplies the weights' last fragments, which are zeros.
            uint deep = channel / FK + slice * STEPS + step;
            if (SLICES > 1) deep = min(deep, p.w_row / (V * TAPS * FRAGMENT) - 1);
            UNROLLED(ky, BAND) UNROLLED(j, TN / FN) {
                uint place = (band + ky) * KERNEL_X + kx, tap = TRANSPOSED != 0 ? TAPS - 1 - place : place;
                coopMatLoad(b[ky][j], w_bits_memory.at, weights + j * (p.w_row / V) + (deep * TAPS + tap) * FRAGMENT, FK / V, BY_COLUMNS);
            }
            uint first = ((down / LINE + band * DILATION_Y) * WIDE + down % LINE + kx * DILATION_X) * PITCH + (slice * STEPS + step) * FK / V;
            FragmentA a[TM / FM + AHEAD];
#define LOAD_A(i) coopMatLoad(a[i], cells, first + ((i) * FM / LINE * WIDE + (i) * FM % LINE) * PITCH, PITCH, BY_ROWS);
            UNROLLED(i, AHEAD) LOAD_A(i)
            UNROLLED(i, TM / FM) {
                LOAD_A(i + AHEAD)
                UNROLLED(ky, BAND) UNROLLED(j, TN / FN) sums[i][j] = coopMatMulAdd(a[i + ky * BELOW], b[ky][j], sums[i][j]);
            }
        }
        barrier();
    }
#if SLICES > 1
    UNROLLED(i, TM / FM) UNROLLED(j, TN / FN)
        coopMatStore(sums[i][j], cells, (slice * BM + down + i * FM) * SUM_PITCH + (first_column - tile_column + j * FN) / 4, SUM_PITCH, BY_ROWS);
    barrier();
    UNROLLED(turn, targets.length()) {
        uint at = min(result / (BN / 4), BM - 1) * SUM_PITCH + result % (BN / 4);
        vec4 sum = vec4(0);
        UNROLLED(other, SLICES) sum += uintBitsToFloat(cells[at + other * BM * SUM_PITCH]);
        store(targets[turn], sum);
    }
#else
#define aim_own(i, row, column) aim(split, product, pixel_of(down + i * FM, row), first_column + column)
    DRAIN(cells, sums)
#endif
    if (never()) store(aim(split, product, 0, 0), vec4(0));
}
