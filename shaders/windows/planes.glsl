// What the pooling and resize kernels share: an invocation's place in [N, C, H, W], and moving runs of neighbouring
// elements, X_RUN of x and Y_RUN of y, in one access of up to 16 bytes. generated.glsl declares the push constants
// and the tensors.
#include "generated.glsl"
#include "runs.glsl"
RUN_INPUT(x, X_RUN_BYTES)
RUN_OUTPUT(y, Y_RUN_BYTES)

// The values of OPERATION. ROUTE is the gradient of MAX and MIN.
#define SUM 0
#define MAX 1
#define MIN 2
#define ROUTE 3
// BEATS avoids ||, and its users avoid ?:, which compile to branches that halve the speed.
#if OPERATION == MAX
#define NOTHING (-INFINITY)
#define BEST max
#define BEATS(a, b) any(bvec2(a > b, isnan(a)))
#elif OPERATION == MIN
#define NOTHING INFINITY
#define BEST min
#define BEATS(a, b) any(bvec2(a < b, isnan(a)))
#else
#define NOTHING 0.0
#endif

// `row` and `column` count tiles. The bases are the addresses of the first lane's plane.
struct Place { uint x_base, y_base; int row, column; };

Place locate(uint n) {
#if CHANNELS_FIRST
    uint channel = peel(n, p.channels), column = peel(n, p.columns), row = peel(n, p.rows);
#else
    uint column = peel(n, p.columns), row = peel(n, p.rows), channel = peel(n, p.channels);
#endif
    channel *= LANES;
    return Place(X_ORIGIN + n * X_IMAGE + channel * X_CHANNEL, n * Y_IMAGE + channel * Y_CHANNEL, int(row), int(column));
}

// Loads the run that starts at element `at`, or gives NOTHING if it is not wanted.
void fetch(bool wanted, uint at, out real values[X_RUN]) {
#if X_RUN == 1
    values[0] = NOTHING;
    if (wanted) values[0] = x_load(at);
#else
    const uint NOTHING_16 = OPERATION == MAX ? 0xfc00fc00u : OPERATION == MIN ? 0x7c007c00u : 0u;
    uvec4 words = uvec4(X_RUN_BYTES == 2 * X_RUN ? NOTHING_16 : floatBitsToUint(NOTHING));
    if (wanted) words = x_run(at / X_RUN);
    UNROLLED(i, X_RUN) values[i] = ELEMENT(x, words, i);
#endif
}

void put(uint at, real values[Y_RUN]) PUT_RUN(y, at / Y_RUN, values, 0, Y_RUN)

// `places` says which element of each window won. It is laid out as y is when written, and as x is when read.
#if OPERATION == ROUTE && PLACES_BYTES == 1 && X_RUN >= 4
RUN_INPUT(places, X_RUN)

void fetch_places(bool wanted, uint at, out int found[X_RUN]) {
    uvec4 words = uvec4(0);
    if (wanted) words = places_run(at / X_RUN);
    UNROLLED(i, X_RUN) found[i] = int(bitfieldExtract(words[i / 4], int(i % 4 * 8), 8));
}
#elif OPERATION == ROUTE
void fetch_places(bool wanted, uint at, out int found[X_RUN]) {
    UNROLLED(i, X_RUN) found[i] = 0;
    if (wanted) UNROLLED(i, X_RUN) found[i] = places_load(at + i);
}
#elif defined(PLACES_BYTES) && PLACES_BYTES == 1 && Y_RUN >= 4
RUN_OUTPUT(places, Y_RUN)

void put_places(uint at, int found[Y_RUN]) {
    uvec4 words = uvec4(0);
    UNROLLED(i, Y_RUN) words[i / 4] |= (uint(found[i]) & 255u) << i % 4 * 8;
    places_put_run(at / Y_RUN, words);
}
#elif defined(PLACES_BYTES)
void put_places(uint at, int found[Y_RUN]) {
    UNROLLED(i, Y_RUN) places_store(at + i, found[i]);
}
#endif
