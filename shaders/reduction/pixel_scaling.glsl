// Shifts and scales the channels of x, and stores them through an epilogue in y, which is dense and channels-last. The
// workgroups of one block of channels each take one of p.pieces of the pixels. Include it after pixel_sums.glsl.
#include "epilogue.glsl"

uint scaled_pixel, scaled_end, scaled_channel;
real4 unscaled[SCALED];
Operands scaled_operands[SCALED];
#define pixel_of(i) min(scaled_pixel + (i) * ALONG, p.pixels - 1)
#define place_of(i) ((image * p.pixels + pixel_of(i)) * p.channels + channel)

void fetch_unscaled() {
    uint channel = min(scaled_channel, p.channels - 4);
    UNROLLED(i, SCALED) {
        unscaled[i] = pixel_at(pixel_of(i));
        if (Y_LANES == 4) scaled_operands[i] = operands_at(place_of(i), channel);
    }
}

// Finds the workgroup's image, block and pixels, and asks for the first few.
void begin_scaling() {
    image = group_index(), block = peel(image, p.blocks);
    uint start = peel(image, p.pieces) * p.piece_pixels;
    scaled_pixel = start + own / ACROSS, scaled_end = min(start + p.piece_pixels, p.pixels);
    scaled_channel = (block * ACROSS + own % ACROSS) * 4;
    fetch_unscaled();
}

void store_scaled(real4 centre, real4 scale) {
    uint channel = scaled_channel;
    if (channel >= p.channels || own >= ALONG * ACROSS) return;
    [[dont_unroll]] for (;; fetch_unscaled()) {
        UNROLLED(i, SCALED) if (scaled_pixel + i * ALONG < scaled_end) {
            real4 values;
            UNROLLED(lane, 4) values[lane] = op_mul(unscaled[i][lane] - centre[lane], scale[lane]);
            if (Y_LANES == 4) finish_with(scaled_operands[i], values);
            else finish(place_of(i), channel, values, p.channels - channel);
        }
        if ((scaled_pixel += SCALED * ALONG) >= scaled_end) break;
    }
}
