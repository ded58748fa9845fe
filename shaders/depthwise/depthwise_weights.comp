#version 460
// The weight gradient of a depthwise convolution. An invocation keeps the sums of a band of TAPS_Y×TAPS_X taps. The
// workgroups of a band and of ACROSS fours of channels take turns at the tiles, and each gives one of p.parts partial sums.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
#include "depthwise_window.glsl"
INPUT(dy)
#include "depthwise_sums.glsl"

#define CELL(A, o, k) ((o * STRIDE_##A + k * DILATION_##A) / PITCH_##A)
const uint BANDS_X = (KERNEL_X + TAPS_X - 1) / TAPS_X, BANDS = (KERNEL_Y + TAPS_Y - 1) / TAPS_Y * BANDS_X;
uint first_quad, band_y, band_x, part;

real4 gradient(uint image, uint y, uint x, uint c) {
    bool exists = all(bvec2(y < p.y_height, x < p.y_width));
    uint at = mix(0u, image * p.y_image + y * p.y_row + x * p.y_column, exists);
    real4 four;
#if DY_CHUNKED
    four = real4(dy_load4((at + c) / 4));
#else
    UNROLLED(i, 4) four[i] = real(dy_load(at + min(c + i, p.channels - 1) * p.y_channel));
#endif
    return mix(real4(0), four, bvec4(exists));
}

void put_sum(uint across, uint index, real total) {
    uint channel = (first_quad + across) * 4 + index % 4, ky = band_y + index / 4 / TAPS_X, kx = band_x + index / 4 % TAPS_X;
    if (channel < p.channels && ky < KERNEL_Y && kx < KERNEL_X) put_tap(channel, ky * KERNEL_X + kx, part, total);
}

void main() {
    uint group = group_index(), t = gl_LocalInvocationID.x;
    if (group >= p.groups) return;
    first_quad = peel(group, p.quads) * ACROSS;  // here p.quads counts the workgroups across the channels
    band_y = group % BANDS / BANDS_X * TAPS_Y;
    band_x = group % BANDS_X * TAPS_X;
    part = group / BANDS;
    uint quad = min(first_quad + t % ACROSS, (p.channels - 1) / 4);
    real4 sums[TAPS_Y][TAPS_X];
    UNROLLED(y, TAPS_Y) UNROLLED(x, TAPS_X) sums[y][x] = real4(0);
    [[dont_unroll]] for (uint tile = part * ALONG + t / ACROSS; tile < p.tiles; tile += p.parts * ALONG) {
        uint image = tile, first_x = peel(image, p.tiles_x) * RUN_X, first_y = peel(image, p.tiles_y) * RUN_Y;
        uint top = first_y * STRIDE_Y + band_y * DILATION_Y - p.pad_y, left = first_x * STRIDE_X + band_x * DILATION_X - p.pad_x;
        real4 grads[RUN_Y][RUN_X];
        UNROLLED(y, RUN_Y) UNROLLED(x, RUN_X) grads[y][x] = gradient(image, first_y + y, first_x + x, quad * 4);
        UNROLLED(row, WINDOW_Y) {
            real4 cells[WINDOW_X];
            UNROLLED(x, WINDOW_X) cells[x] = cell(image, top + row * PITCH_Y, left + x * PITCH_X, quad * 4, 0);
            UNROLLED(y, RUN_Y) UNROLLED(ky, TAPS_Y) if (CELL(Y, y, ky) == row) UNROLLED(x, RUN_X)
                UNROLLED(kx, TAPS_X) sums[ky][kx] += cells[CELL(X, x, kx)] * grads[y][x];
        }
    }
    real own[SUMS];
    UNROLLED(i, SUMS) own[i] = sums[i / 4 / TAPS_X][i / 4 % TAPS_X][i % 4];
    add_up(own);
}
