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
    EACH_ITEM(B_CHUNKS) b_next[turn] = b_chunk(k + line_of(B_LINE), tile.column + place_of(B_LINE) * V);
    k += gl_LocalInvocationID.x % A_LINE * V;
    Taps taps = taps_at(k);
    EACH_ITEM(A_CHUNKS) a_next[turn] = a_chunk(own_pixels[turn], taps);
#ifdef PROLOGUE_LANE
    UNROLLED(turn, turns(A_CHUNKS)) a_exists[turn] = inside(own_pixels[turn], taps.each[0]);
    UNROLLED(turn, PER_IMAGE != 0 ? turns(A_CHUNKS) : 1)
        a_factors[turn] = factors_at(own_pixels[turn].y == OUTSIDE ? 0 : own_pixels[turn].image, k < depth ? k : 0);
#endif
}

void main() {
    if (group_index() >= p.groups) return;
    Tile tile = begin_tile();
    UNROLLED(turn, turns(A_CHUNKS)) own_pixels[turn] = pixel_at(tile.row + line_of(A_LINE));
    fetch(tile, tile.start);
    warm_weights();
    multiply(tile);
    if (never()) store(targets[0], real4(0));
}
