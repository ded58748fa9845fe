#version 460
// Computes any elementwise expression over views of any strides. A run is LANES neighbouring elements. An invocation
// computes one run, or with IN_TURNS its part of the p.share runs of its workgroup. generated.glsl declares the
// operands and the push constants, and defines compute(run). With RAGGED, compute_one takes the last few elements.
//
// With TILE_LINES, an operand's elements adjoin from one line of runs to the next, as in a change of layout. Then an
// invocation computes a run in each of ROWS lines, and neighbours cover a tile, so that all operands move in long pieces.
#include "prelude.glsl"
#include "math.glsl"
#include "lanes.glsl"
layout(local_size_x = THREADS) in;
#include "generated.glsl"

void main() {
#ifdef RAGGED
    if (4 * p.runs + thread_index() < p.size) compute_one(4 * p.runs + thread_index());
#endif
#ifdef TILE_LINES
    uint n = thread_index(), place = n % TILE_RUNS, line = n / TILE_RUNS % TILE_LINES;
    n /= TILE_RUNS * TILE_LINES;
    // Tiles go along the shorter side first.
    if (DOWN_FIRST != 0) line += peel(n, p.tiles_down) * TILE_LINES;
    place += peel(n, p.tiles_across) * TILE_RUNS;
    if (DOWN_FIRST == 0) line += peel(n, p.tiles_down) * TILE_LINES;
    uint run = (n * LINES + line * ROWS) * LINE + place;
    if (all(lessThan(uvec3(place, line * ROWS, run), uvec3(LINE, LINES, p.runs)))) compute(run);
#elif defined(IN_TURNS)
    if (group_index() >= p.groups) return;
    uint first = group_index() * p.share, end = min(first + p.share, p.runs);
    [[dont_unroll]] for (uint run = first + gl_LocalInvocationID.x; run < end; run += THREADS) compute(run);
#else
    if (thread_index() < p.runs) compute(thread_index());
#endif
}
