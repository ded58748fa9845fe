#version 460
// A convolution in the tiles of tiled.glsl.
#ifdef FM
#include "cooperative.glsl"
#define V 8
#else
#define V 4
#endif
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "gemm_problem.glsl"
#ifdef PROLOGUE_LANE
#include "prologue.glsl"
#define a_kept a_with_prologue
Chunk a_kept(uint turn);
#endif
#include "tiled.glsl"

Place own_pixels[turns(A_CHUNKS)];

// A chunk gets its prologue only when it is needed, so that nothing waits for its load.
#ifdef PROLOGUE_LANE
Factors a_factors[turns(A_CHUNKS)];
bool a_exists[turns(A_CHUNKS)];
Chunk a_kept(uint turn) { return with_prologue(a_next[turn], a_factors[PER_IMAGE * turn], a_exists[turn]); }
#endif

// A_LINE divides THREADS, so all of an invocation's chunks of x have the same taps.
void fetch(Tile tile, uint k) {
#if B_ALONG_DEPTH
    EACH_ITEM(B_CHUNKS) b_next[turn] = b_chunk(k + place_of(B_LINE) * V, tile.column + line_of(B_LINE));
#else
    EACH_ITEM(B_CHUNKS) b_next[turn] = b_chunk(k + line_of(B_LINE), tile.column + place_of(B_LINE) * V);
#endif
    k += gl_LocalInvocationID.x % A_LINE * V;
    Taps taps = taps_at(k);
    EACH_ITEM(A_CHUNKS) a_next[turn] = a_chunk(own_pixels[turn], taps);
#ifdef PROLOGUE_LANE
    UNROLLED(turn, turns(A_CHUNKS)) a_exists[turn] = inside(own_pixels[turn], taps.each[0]);
    UNROLLED(turn, PER_IMAGE != 0 ? turns(A_CHUNKS) : 1)
        a_factors[turn] = factors_at(own_pixels[turn].y == OUTSIDE ? 0 : own_pixels[turn].image, k < depth ? k : 0);
#endif
}

// Near the top and the bottom of an image, whole rows of a widely dilated filter meet only padding. This leaves those out,
// and shares out the rest anew. A step may overrun them, since it then loads zeros.
void skip_padding(inout Tile tile) {
    uint image = divide(tile.row, p.width), last_image = divide(min(tile.row + BM, p.pixels) - 1, p.width);
    int top = int(peel(image, p.height) * STRIDE_Y - p.pad_y), bottom = int(peel(last_image, p.height) * STRIDE_Y - p.pad_y);
    if (image != last_image) return;
    uint first = ceil_divide(max(-bottom, 0), DILATION_Y), end = ceil_divide(max(int(p.x_height) - top, 0), DILATION_Y);
    first = min(first, KERNEL_Y) * KERNEL_X * p.channels.value / BK * BK, end = clamp(min(end, KERNEL_Y) * KERNEL_X * p.channels.value, first, depth);
#if WHOLE
    tile.start = first, tile.end = end;
#else
    uint share = max(ceil_divide(end - first, BK * p.splits), 1) * BK;
    tile.start = first + tile.split * share, tile.end = min(end, tile.start + share);
#endif
}

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    if (TRANSPOSED == 0 && KERNEL_Y > 1 && DILATION_Y > 4) skip_padding(tile);
    UNROLLED(turn, turns(A_CHUNKS)) own_pixels[turn] = pixel_at(tile.row + line_of(A_LINE));
    fetch(tile, tile.start);
    warm_weights();
    multiply(tile);
    if (never()) store(targets[0], real4(0));
}
