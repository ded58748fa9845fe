#version 460
// Ends a convolution with few output channels. Each pixel of x holds what that pixel of the input gives through every
// tap, as [tap][column]. One invocation adds those that reach one element of y.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    Divisor columns, width, height;
    uint size, x_height, x_width, x_image, x_row, x_column, pad_y, pad_x, y_pixel;
} p;
INPUT(x)
#define Y_LANES 1
#include "epilogue.glsl"

// Where along an axis the input is that a tap takes to `at`. It is past the end if there is none.
uint source(uint at, uint tap, uint pad, uint stride, uint dilation) {
#if TRANSPOSED
    uint ahead = at + pad, back = tap * dilation;
    return mix(~0u, (ahead - back) / stride, all(bvec2(ahead >= back, (ahead - back) % stride == 0)));
#else
    return at * stride + tap * dilation - pad;
#endif
}

void main() {
    uint image = thread_index();
    if (image >= p.size) return;
    uint column = peel(image, p.columns), index = image * p.y_pixel + column;
    uint across = peel(image, p.width), down = peel(image, p.height);
    Operands operands = operands_at(index, column);
    real sum = 0;
    for (uint i = 0; i < KERNEL_Y; i++) {
        uint y = source(down, i, p.pad_y, STRIDE_Y, DILATION_Y);
        UNROLLED(j, KERNEL_X) {
            uint x = source(across, j, p.pad_x, STRIDE_X, DILATION_X);
            uint at = image * p.x_image + y * p.x_row + x * p.x_column + (i * KERNEL_X + j) * p.columns.value + column;
            sum += all(bvec2(y < p.x_height, x < p.x_width)) ? real(x_load(at)) : real(0);
        }
    }
    finish_with(operands, real4(sum));
}
