// Sums over the pixels of channels-last images, x. A workgroup takes a block of ACROSS fours of channels, and one of
// p.parts of an image's pixels. Include it after the push constants, which have these fields:
//
//     Divisor blocks, parts; uint pixels, part_pixels, channels, x_image, x_pixel;
#define own gl_LocalInvocationID.x
shared real4 totals[SUMS][THREADS];

// Adds up the values of the invocations that are `across` apart, in a fixed order, into the first `across` of `totals`.
// Invocations past the last whole row of that length do not count.
#define ADD_UP(values, across) { \
    const uint ROWS = THREADS / (across), FEWER = (ROWS + 7) / 8; \
    UNROLLED(s, SUMS) totals[s][own] = values[s]; \
    barrier(); \
    if (ROWS > 8) { \
        if (own < FEWER * (across)) add_rows(ROWS, FEWER, across, 8); \
        barrier(); \
    } \
    if (own < (across)) add_rows(ROWS > 8 ? FEWER : ROWS, 1, across, ROWS > 8 ? FEWER : ROWS); \
    barrier(); \
}
#define add_rows(rows, apart, across, count) UNROLLED(s, SUMS) { \
    real4 sum = totals[s][own]; \
    UNROLLED(i, (count) - 1) { \
        uint at = own + (i + 1) * (apart) * (across); \
        sum += mix(real4(0), totals[s][min(at, THREADS - 1)], bvec4(at < (rows) * (across))); \
    } \
    totals[s][own] = sum; \
}

#ifdef x_DTYPE
INPUT(x)
const uint ALONG = THREADS / ACROSS;
uint image, part, block, first, end;

// The invocation's four channels. Those past the last repeat others.
real4 pixel_at(uint pixel) {
    uint at = image * p.x_image + pixel * p.x_pixel, channel = (block * ACROSS + own % ACROSS) * 4;
#if X_CHUNKED
    return real4(x_load4((at + min(channel, p.channels - 4)) / 4));
#else
    real4 four;
    UNROLLED(i, 4) four[i] = real(x_load(at + min(channel + i, p.channels - 1)));
    return four;
#endif
}

uint pixel;
real4 some[8];

void fetch_pixels(uint from) {
    pixel = from;
    UNROLLED(i, 8) some[i] = pixel_at(min(pixel + i * ALONG, end - 1));
}

// Finds the workgroup's pixels, and asks for the first few.
void begin() {
    image = group_index(), block = peel(image, p.blocks), part = peel(image, p.parts);
    first = part * p.part_pixels, end = min(first + p.part_pixels, p.pixels);
    fetch_pixels(first + own / ACROSS);
}

// Leaves in `totals` the sums of the pixels less the pilot, and with two SUMS those of their squares.
void add_pixels(real4 pilot) {
    real4 sums[SUMS];
    UNROLLED(s, SUMS) sums[s] = real4(0);
    [[dont_unroll]] for (;; fetch_pixels(pixel + 8 * ALONG)) {
        UNROLLED(i, 8) {
            real4 gap = mix(real4(0), some[i] - pilot, bvec4(pixel + i * ALONG < end));
            UNROLLED(s, SUMS) sums[s] += s == 0 ? gap : gap * gap;
        }
        if (pixel + 8 * ALONG >= end) break;
    }
    ADD_UP(sums, ACROSS)
}
#endif
