// Winograd's F(4×4, 3×3) turns a 3×3 convolution into 36 matrix products with a quarter of the multiplications.
// The points are 0, ±5/8, ±3/2 and infinity, which round several times less than the usual 0, ±1, ±2.
// Each transform works in place on a line of six, of which weights take the first three and outputs the first four.
const float P = 0.625, Q = 1.5, PP = P * P, QQ = Q * Q;
const float FOR_0 = 1 / (PP * QQ), FOR_P = 1 / (2 * PP * (PP - QQ)), FOR_Q = 1 / (2 * QQ * (QQ - PP));

#define Line float[6]

Line from_input(Line v) {
    float even_p = v[4] - QQ * v[2], odd_p = v[3] - QQ * v[1], even_q = v[4] - PP * v[2], odd_q = v[3] - PP * v[1];
    return Line(v[4] - (PP + QQ) * v[2] + PP * QQ * v[0], even_p + P * odd_p, even_p - P * odd_p,
                even_q + Q * odd_q, even_q - Q * odd_q, v[5] - (PP + QQ) * v[3] + PP * QQ * v[1]);
}

Line from_output(Line v) {
    float even_p = v[0] + PP * v[2], odd_p = v[1] + PP * v[3], even_q = v[0] + QQ * v[2], odd_q = v[1] + QQ * v[3];
    return Line(v[0], even_p + P * odd_p, even_p - P * odd_p, even_q + Q * odd_q, even_q - Q * odd_q, v[3]);
}

Line from_weights(Line v) {
    float even_p = v[0] + PP * v[2], even_q = v[0] + QQ * v[2];
    return Line(FOR_0 * v[0], FOR_P * (even_p + P * v[1]), FOR_P * (even_p - P * v[1]),
                FOR_Q * (even_q + Q * v[1]), FOR_Q * (even_q - Q * v[1]), v[2]);
}

Line to_output(Line v) {
    float even_p = v[1] + v[2], odd_p = v[1] - v[2], even_q = v[3] + v[4], odd_q = v[3] - v[4];
    return Line(v[0] + even_p + even_q, P * odd_p + Q * odd_q, PP * even_p + QQ * even_q,
                v[5] + P * PP * odd_p + Q * QQ * odd_q, 0, 0);
}

Line to_weights(Line v) {
    float even_p = FOR_P * (v[1] + v[2]), even_q = FOR_Q * (v[3] + v[4]);
    return Line(FOR_0 * v[0] + even_p + even_q, FOR_P * P * (v[1] - v[2]) + FOR_Q * Q * (v[3] - v[4]),
                v[5] + PP * even_p + QQ * even_q, 0, 0, 0);
}

// With a dilation, the pixels that lie that far apart form an image of their own. Along an axis, the blocks of `side`
// pixels of those images take turns. This gives the first row and column of a block.
const uvec2 DILATION = uvec2(DILATION_Y, DILATION_X);
uvec2 corner_of(uvec2 block, uint side) { return block / DILATION * (side * DILATION) + block % DILATION; }

// The push constants that winograd_direct.glsl reads: the image's sizes and strides, and the weights' strides.
#define DIRECT_FIELDS uint x_height, x_width, x_image, x_row, x_column, pad_y, pad_x, w_origin, w_column, w_channel, w_tap_y, w_tap_x

// Applies one of the functions above to a tile of six Lines, along both axes.
#define TRANSFORM(tile, function) { \
    UNROLLED(j, 6) { \
        Line column = function(Line(tile[0][j], tile[1][j], tile[2][j], tile[3][j], tile[4][j], tile[5][j])); \
        UNROLLED(i, 6) tile[i][j] = column[i]; \
    } \
    UNROLLED(i, 6) tile[i] = function(tile[i]); \
}
