// What the pooling and resize kernels share: an invocation's place in [N, C, H, W], and moving runs of neighbouring
// elements, X_RUN of x and Y_RUN of y, in one access of up to 16 bytes. generated.glsl declares the push constants.
#include "generated.glsl"
INPUT(x)
OUTPUT(y)
LOADER(x, x_word, uint, uint, 4)
LOADER(x, x_pair, uvec2, uvec2, 8)
STORER(y, y_put_word, uint, uint, 4)
STORER(y, y_put_pair, uvec2, uvec2, 8)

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

#ifdef WHOLE_ROWS
#define PEEL_COLUMN(n) 0
#else
#define PEEL_COLUMN(n) peel(n, p.columns)
#endif

// Rows and columns count tiles. The bases are the addresses of the first lane's plane.
struct Place { uint x_base, y_base; int row, column; };

Place locate(uint n) {
#if CHANNELS_FIRST
    uint channel = peel(n, p.channels), column = PEEL_COLUMN(n), row = peel(n, p.rows);
#else
    uint column = PEEL_COLUMN(n), row = peel(n, p.rows), channel = peel(n, p.channels);
#endif
    channel *= LANES;
    return Place(X_ORIGIN + n * X_IMAGE + channel * X_CHANNEL, n * Y_IMAGE + channel * Y_CHANNEL, int(row), int(column));
}

// Elements `at` and on, or NOTHING if they are not wanted.
void fetch(bool wanted, uint at, out real values[X_RUN]) {
#if X_RUN == 1
    values[0] = NOTHING;
    if (wanted) values[0] = x_load(at);
#else
    const uint NOTHING_16 = OPERATION == MAX ? 0xfc00fc00u : OPERATION == MIN ? 0x7c007c00u : 0u;
    uvec4 words = uvec4(X_BYTES == 2 ? NOTHING_16 : floatBitsToUint(NOTHING));
#if X_RUN * X_BYTES == 16
    if (wanted) words = x_bits(at / X_RUN);
#elif X_RUN * X_BYTES == 8
    if (wanted) words.xy = x_pair(at / X_RUN);
#else
    if (wanted) words.x = x_word(at / X_RUN);
#endif
#if X_BYTES == 2
    UNROLLED(i, X_RUN) values[i] = unpackHalf2x16(words[i / 2])[i % 2];
#else
    UNROLLED(i, X_RUN) values[i] = uintBitsToFloat(words[i]);
#endif
#endif
}

void put(uint at, real values[Y_RUN]) {
#if Y_RUN == 1
    y_store(at, VALUE(y)(values[0]));
#else
    uvec4 words = uvec4(0);
#if Y_BYTES == 2
    UNROLLED(i, Y_RUN / 2) words[i] = packHalf2x16(vec2(values[2 * i], values[2 * i + 1]));
#else
    UNROLLED(i, Y_RUN) words[i] = floatBitsToUint(values[i]);
#endif
#if Y_RUN * Y_BYTES == 16
    y_put_bits(at / Y_RUN, words);
#elif Y_RUN * Y_BYTES == 8
    y_put_pair(at / Y_RUN, words.xy);
#else
    y_put_word(at / Y_RUN, words.x);
#endif
#endif
}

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
