// How the depthwise kernels of depthwise_window.glsl store. y is channels-last, or plain if Y_PLAIN.
#include "epilogue.glsl"

// Stores those of channels c to c + 3 that exist. `pixel` is the index of channel 0.
void finish_quad(uint pixel, uint c, real4 values) {
#if Y_PLAIN
    UNROLLED(i, 4) if (c + i < p.channels) finish(pixel + (c + i) * p.y_channel, c + i, real4(values[i]), 1);
#else
    finish(pixel + c, c, values, p.channels - c);
#endif
}
