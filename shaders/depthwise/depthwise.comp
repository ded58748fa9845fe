#version 460
// Convolution, plain or transposed, whose groups have one input channel or one output channel.
// A transposed tile starts where a tap lands on an input, so which taps reach which output is known when compiling.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "depthwise_window.glsl"
INPUT(w)
#include "depthwise_store.glsl"

// The window cell that tap k of output o reads, or -1. BACK cells come before the tile's own.
#if TRANSPOSED
#define BACK(A) ((KERNEL_##A - 1) * DILATION_##A / STRIDE_##A)
#define REACH(A, o, k) (int(o) + BACK(A) * STRIDE_##A - int(k) * DILATION_##A)
#define CELL(A, o, k) (REACH(A, o, k) >= 0 && REACH(A, o, k) % STRIDE_##A == 0 ? REACH(A, o, k) / STRIDE_##A / PITCH_##A : -1)
#define FIRST_OUTPUT(A, tile, pad) (tile * RUN_##A - pad % STRIDE_##A)
#define FIRST_INPUT(A, tile, pad) (tile * (RUN_##A / STRIDE_##A) + pad / STRIDE_##A - BACK(A))
#else
#define CELL(A, o, k) ((int(o) * STRIDE_##A + int(k) * DILATION_##A) / PITCH_##A)
#define FIRST_OUTPUT(A, tile, pad) (tile * RUN_##A)
#define FIRST_INPUT(A, tile, pad) (tile * RUN_##A * STRIDE_##A - pad)
#endif

void main() {
    uint image = thread_index(), quad = peel(image, p.quads);
    if (image >= p.tiles) return;
    uint tile_x = peel(image, p.tiles_x), tile_y = peel(image, p.tiles_y);
    uint top = FIRST_INPUT(Y, tile_y, p.pad_y), left = FIRST_INPUT(X, tile_x, p.pad_x);

    real4 sums[RUN_Y][RUN_X];
    UNROLLED(y, RUN_Y) UNROLLED(x, RUN_X) sums[y][x] = real4(0);
    for (uint input_ = 0; input_ < FAN_IN; input_++) UNROLLED(row, WINDOW_Y) {
#define LOAD_CELL(x) cell(image, top + row * PITCH_Y, left + (x) * PITCH_X, quad * 4, input_)
        LOAD_ROW
        UNROLLED(y, RUN_Y) UNROLLED(ky, KERNEL_Y) if (CELL(Y, y, ky) == row) UNROLLED(kx, KERNEL_X) {
            real4 weight = real4(w_load4(((input_ * KERNEL_Y + ky) * KERNEL_X + kx) * p.quads.value + quad));
            UNROLLED(x, RUN_X) if (CELL(X, x, kx) >= 0) sums[y][x] += ROW_CELL(max(CELL(X, x, kx), 0)) * weight;
        }
    }
    UNROLLED(i, RUN_Y) UNROLLED(j, RUN_X) {
        uint y = FIRST_OUTPUT(Y, tile_y, p.pad_y) + i, x = FIRST_OUTPUT(X, tile_x, p.pad_x) + j;
        if (y < p.y_height && x < p.y_width) finish_quad(image * p.y_image + y * p.y_row + x * p.y_column, quad * 4, sums[i][j]);
    }
}
