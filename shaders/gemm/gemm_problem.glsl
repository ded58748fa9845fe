// Convolutions as C = A B, for the gemm_*.comp kernels. No matrix of patches is ever stored.
//
//   forward, TRANSPOSED   A is pixels by (tap, channel), gathered from x; B is the packed weights
//   WEIGHT_GRADIENT       A is (tap, channel) by pixels, gathered from x; B is the output's gradient
//
// A transposed convolution is a separate product for each phase of the stride, so that no zero is multiplied.
// Operands move in chunks of V neighbours: along (tap, channel) for A, and for B along the columns, unless
// it is B_ALONG_DEPTH. That gives a narrow tile longer runs.
//
// On a small image each instruction before the first load adds to the time. So a product that is WHOLE, which is one
// of its own with no split, finds its tile with less arithmetic.
layout(push_constant) uniform Push {
    HEADER;
    Divisor width, height, channels;  // of the grid of pixels, and of x in one group
#if WHOLE
    Divisor tiles_across, tiles_x, tiles_y;  // counts of tiles: along the columns, and of patches along the image
#else
    uint products, splits, split_depth, x_group, w_group, y_group;
#endif
    uint pixels, columns, x_height, x_width, x_image, x_row, x_column, x_channel, pad_y, pad_x, w_row;
#if WEIGHT_GRADIENT
    uint y_column, y_channel, y_tap_y, y_tap_x;
#else
    uint y_pixel, y_height, y_width, group_channels, w_size;
#endif
} p;

#if WHOLE
#define GROUP_START(stride) 0u
#else
#define GROUP_START(stride) (group * p.stride)
#endif
#define A_ALONG_DEPTH (WEIGHT_GRADIENT == 0)
#define all_rows (WEIGHT_GRADIENT != 0 ? KERNEL_Y * KERNEL_X * p.channels.value : p.pixels)

// Of the product that begin() chose.
uint rows, depth, group;
#if TRANSPOSED
const uint PHASES = STRIDE_Y * STRIDE_X;
uint phase_y, phase_x, taps_x, w_start;
int origin_y, origin_x;

// The taps that reach outputs of one phase are `first`, then every `period` more. Returns how many there are.
uint phase_taps(uint shifted, uint size, uint stride, uint dilation, uint period, out uint first, out int origin) {
    first = size;
    for (uint k = 0; k < min(period, size); k++) if (k * dilation % stride == shifted % stride) first = k;
    origin = int(shifted / stride) - int(first * dilation / stride);
    return ceil_divide(size - first, period);
}

void begin(uint product) {
    group = product / PHASES, phase_y = product % PHASES / STRIDE_X, phase_x = product % STRIDE_X;
    uint first_y, first_x, taps_y = phase_taps(phase_y + p.pad_y, KERNEL_Y, STRIDE_Y, DILATION_Y, PERIOD_Y, first_y, origin_y);
    taps_x = phase_taps(phase_x + p.pad_x, KERNEL_X, STRIDE_X, DILATION_X, PERIOD_X, first_x, origin_x);
    const uint CLASS_TAPS = (KERNEL_Y + PERIOD_Y - 1) / PERIOD_Y * ((KERNEL_X + PERIOD_X - 1) / PERIOD_X);
    w_start = GROUP_START(w_group) + (first_y * min(PERIOD_X, KERNEL_X) + first_x) * CLASS_TAPS * p.channels.value * p.w_row;
    rows = p.pixels, depth = taps_y * taps_x * p.channels.value;
}
#else
#define w_start (GROUP_START(w_group))
void begin(uint product) {
    uint patch_size = KERNEL_Y * KERNEL_X * p.channels.value;
    group = product, rows = WEIGHT_GRADIENT != 0 ? patch_size : p.pixels, depth = WEIGHT_GRADIENT != 0 ? p.pixels : patch_size;
}
#endif

#ifdef x_DTYPE
INPUT(x)
INPUT(w)

#include "chunks.glsl"

// A place in x is a pixel's Place plus a tap's. Either is far outside the image if it is past the end of the product.
struct Place { uint y, x, at, image; };
const uint OUTSIDE = 0x60000000u;
const uint RUN = X_CHUNKED != 0 ? 1 : V;
struct Taps { Place each[RUN]; };

Place pixel_at(uint pixel) {
    bool exists = pixel < p.pixels;
#if POINTWISE
    return Place(exists ? 0 : OUTSIDE, 0, GROUP_START(x_group) + pixel * p.x_column, divide(divide(pixel, p.width), p.height));
#else
    uint x = peel(pixel, p.width), y = peel(pixel, p.height);
#if TRANSPOSED
    y += origin_y, x += origin_x;
#else
    y = y * STRIDE_Y - p.pad_y, x = x * STRIDE_X - p.pad_x;
#endif
    return Place(exists ? y : OUTSIDE, x, GROUP_START(x_group) + pixel * p.x_image + y * p.x_row + x * p.x_column, pixel);
#endif
}

Place tap_at(uint k) {
    bool exists = k < (WEIGHT_GRADIENT != 0 ? rows : depth);
    uint channel_step = X_CHUNKED != 0 ? 1 : p.x_channel;
#if KERNEL_Y * KERNEL_X == 1
    return Place(exists ? 0 : OUTSIDE, 0, k * channel_step, 0);
#else
    uint channel = peel(k, p.channels);
#if TRANSPOSED
    // A phase has one of two widths, and dividing by a constant is cheap.
    const uint MOST = (KERNEL_X + PERIOD_X - 1) / PERIOD_X;
    uint row = taps_x == MOST ? k / MOST : k / max(MOST - 1, 1u);
    uint y = -row * (DILATION_Y * PERIOD_Y / STRIDE_Y), x = (row * taps_x - k) * (DILATION_X * PERIOD_X / STRIDE_X);
#else
    uint y = k / KERNEL_X * DILATION_Y, x = k % KERNEL_X * DILATION_X;
#endif
    return Place(exists ? y : OUTSIDE, x, y * p.x_row + x * p.x_column + channel * channel_step, 0);
#endif
}

Taps taps_at(uint k) {
    Taps taps;
    UNROLLED(i, RUN) taps.each[i] = tap_at(k + i);
    return taps;
}

bool inside(Place pixel, Place tap) {
    return POINTWISE != 0 ? (pixel.y | tap.y) == 0 : all(bvec2(pixel.y + tap.y < p.x_height, pixel.x + tap.x < p.x_width));
}

Chunk a_chunk(Place pixel, Taps taps) {
#if X_CHUNKED
    return inside(pixel, taps.each[0]) ? LOAD_CHUNK(x, pixel.at + taps.each[0].at) : Chunk(0);
#else
    real v[V];
    UNROLLED(i, V) {
        bool exists = inside(pixel, taps.each[i]);
        v[i] = mix(real(0), real(x_load(mix(0u, pixel.at + taps.each[i].at, exists))), exists);
    }
    return chunk_of(v);
#endif
}

Chunk b_chunk(uint k, uint column) {
    uint at = w_start + k * p.w_row + column;
#if B_ALONG_DEPTH
    return k < depth ? LOAD_CHUNK(w, w_start + min(column, p.columns - 1) * p.w_row + k) : Chunk(0);
#elif W_CHUNKED
    return all(bvec2(k < depth, column < p.columns)) ? LOAD_CHUNK(w, at) : Chunk(0);
#else
    real v[V];
    UNROLLED(i, V) v[i] = k < depth && column + i < p.columns ? real(w_load(at + i)) : real(0);
    return chunk_of(v);
#endif
}

#if WARMS
// A network's weights come from main memory, and each step would wait for them. So at the start the workgroups share
// them out, and read one value in each 64 bytes, which brings them into the device's cache.
float touched[4] = float[](0, 0, 0, 0);
void warm_weights() {
    if (p.w_size != 0) UNROLLED(i, 4) {
        uint at = ((i * p.groups + group_index()) * THREADS + gl_LocalInvocationID.x) * 32;
        touched[i] = at < p.w_size ? w_load(at) : 0;
    }
}

// A store under this condition keeps the compiler from dropping those reads.
bool never() { return (floatBitsToUint(touched[0] + touched[1] + touched[2] + touched[3]) & p.pixels >> 31) != 0; }
#else
void warm_weights() {}
bool never() { return false; }
#endif

// The same with no branch, for a k that is within the depth. Columns past the last are never stored.
Chunk b_within(uint k, uint column) {
    return W_CHUNKED != 0 ? LOAD_CHUNK(w, w_start + k * p.w_row + min(column, (p.columns - 1) / V * V)) : b_chunk(k, column);
}
#endif

#if !WHOLE
#include "partial.glsl"
#endif

// Where four sums of a row go. A kernel aims at several Targets before it stores any; see epilogue.glsl.
#ifdef y_DTYPE
#include "epilogue.glsl"
struct Target { bool exists; uint at, column; Operands operands; };

Target aim(uint split, uint product, uint row, uint column) {
    Target target;
    target.exists = row < rows && column < p.columns, target.column = column;
#if WEIGHT_GRADIENT
    uint channel = peel(row, p.channels);
    target.at = GROUP_START(y_group) + channel * p.y_channel + row / KERNEL_X * p.y_tap_y + row % KERNEL_X * p.y_tap_x + column * p.y_column;
    target.operands = operands_at(target.at, 0);
#else
#if TRANSPOSED && STRIDE_Y * STRIDE_X > 1
    uint x = peel(row, p.width) * STRIDE_X + phase_x, y = peel(row, p.height) * STRIDE_Y + phase_y;
    target.exists = target.exists && y < p.y_height && x < p.y_width;
    row = (row * p.y_height + y) * p.y_width + x;
#endif
    target.at = GROUP_START(y_group) + row * p.y_pixel + column;
    if (Y_LANES == 4)
        target.operands = operands_at(target.exists ? target.at : 0, column < p.columns ? GROUP_START(group_channels) + column : 0);
#endif
    return target;
}

void store(Target target, real4 sums) {
    if (!target.exists) return;
#if Y_LANES == 4
    finish_with(target.operands, sums);
#elif WEIGHT_GRADIENT
    UNROLLED(i, 4) if (target.column + i < p.columns) finish_with(operands_at(target.at + i * p.y_column, 0), real4(sums[i]));
#else
    finish(target.at, GROUP_START(group_channels) + target.column, sums, p.columns - target.column);
#endif
}
#endif

#ifdef BM
// This workgroup's tile of C, and its part of the depth.
struct Tile { uint product, split, row, column, start, end; };

Tile begin_tile() {
    uint index = group_index();
    Tile tile;
#if WHOLE
    begin(0);
    tile.column = peel(index, p.tiles_across) * BN, tile.row = index * BM;
    tile.product = tile.split = tile.start = 0, tile.end = depth;
#else
    uint across = ceil_divide(p.columns, BN), down = ceil_divide(all_rows, BM);
    tile.column = index % across * BN, index /= across;
    tile.row = index % down * BM, index /= down;
    tile.split = index % p.splits, tile.product = index / p.splits;
    begin(tile.product);
    tile.start = tile.split * p.split_depth, tile.end = min(depth, tile.start + p.split_depth);
#endif
    return tile;
}
#endif
