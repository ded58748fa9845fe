// What the pooling and resize kernels share: an invocation's place in [N, C, H, W], and moving runs of neighbouring
// elements, X_RUN of x and Y_RUN of y, in one access of up to 16 bytes. generated.glsl declares the push constants.
#include "generated.glsl"
#include "runs.glsl"
INPUT(x)
OUTPUT(y)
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
#if OPERATION == ROUTE
INPUT(places)
LOADER(places, places_word, uint, uint, 4)
LOADER(places, places_pair, uvec2, uvec2, 8)

void fetch_places(bool wanted, uint at, out int found[X_RUN]) {
#if PLACES_BYTES == 1 && X_RUN >= 4
    uvec2 words = uvec2(0);
#if X_RUN == 8
    if (wanted) words = places_pair(at / 8);
#else
    if (wanted) words.x = places_word(at / 4);
#endif
    UNROLLED(i, X_RUN) found[i] = int(bitfieldExtract(words[i / 4], int(i % 4 * 8), 8));
#else
    UNROLLED(i, X_RUN) found[i] = 0;
    if (wanted) UNROLLED(i, X_RUN) found[i] = places_load(at + i);
#endif
}
#elif defined(PLACES_BYTES)
OUTPUT(places)
STORER(places, places_put_word, uint, uint, 4)
STORER(places, places_put_pair, uvec2, uvec2, 8)

void put_places(uint at, int found[Y_RUN]) {
#if PLACES_BYTES == 1 && Y_RUN >= 4
    uvec2 words = uvec2(0);
    UNROLLED(i, Y_RUN) words[i / 4] |= (uint(found[i]) & 255u) << i % 4 * 8;
#if Y_RUN == 8
    places_put_pair(at / 8, words);
#else
    places_put_word(at / 4, words.x);
#endif
#else
    UNROLLED(i, Y_RUN) places_store(at + i, found[i]);
#endif
}
#endif
