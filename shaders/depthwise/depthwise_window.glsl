// What the depthwise kernels share: an invocation owns four channels of a RUN_Y×RUN_X tile of outputs, and loads
// each element of the WINDOW_Y×WINDOW_X inputs under it once. Window cells are PITCH apart in x.
layout(push_constant) uniform Push {
    HEADER;
    Divisor quads, tiles_x, tiles_y;  // the counts of quads (four channels each), and of an image's tiles
    uint tiles, channels, y_height, y_width, parts;
    uint x_height, x_width, x_image, x_row, x_column, x_channel, pad_y, pad_x;
    uint y_image, y_row, y_column, y_channel;
} p;
INPUT(x)

// Loads what output channels c to c + 3 read from channel `input_` of their groups. Outside the image it is zero.
// Where groups are wide, all four are in one group, and it loads that group's channels from `input_` on.
real4 cell(uint image, uint y, uint x, uint c, uint input_) {
    // There is no branch, so that all the loads of a window are in flight together.
    bool exists = all(bvec2(y < p.x_height, x < p.x_width));
    uint at = mix(0u, image * p.x_image + y * p.x_row + x * p.x_column, exists);
    real4 four;
#if X_CHUNKED
    four = real4(x_load4((at + (FAN_IN > 1 ? c / FAN_OUT * FAN_IN + input_ : c)) / 4));
#else
    UNROLLED(i, 4) four[i] = real(x_load(at + (min(c + i, p.channels - 1) / FAN_OUT * FAN_IN + input_) * p.x_channel));
#endif
    return mix(real4(0), four, bvec4(exists));
}

// One row of the window, whose cells the kernel's LOAD_CELL(x) loads. Where the registers cannot hold a row, each cell is
// loaded where it is used, and the compiler keeps only those that a later tap needs.
#if defined(LOADS_LATE) && LOADS_LATE
#define LOAD_ROW
#define ROW_CELL(x) LOAD_CELL(x)
#else
#define LOAD_ROW real4 cells[WINDOW_X]; UNROLLED(x, WINDOW_X) cells[x] = LOAD_CELL(x);
#define ROW_CELL(x) cells[x]
#endif
