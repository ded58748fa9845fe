// Winograd's F(4×4, 3×3) turns a 3×3 convolution into 36 matrix products with a quarter of the multiplications.
// The points are 0, ±5/8, ±3/2 and infinity, which round several times less than the usual 0, ±1, ±2.
// One invocation transforms one channel of one tile. The transformed tensor is [36][tiles][channels].
layout(push_constant) uniform Push {
    HEADER;
    Divisor channels, tiles_x, tiles_y;
    uint first, tiles, parts, height, width, image, row, column, channel, origin, pad_y, pad_x;
} p;

const float P = 0.625, Q = 1.5, PP = P * P, QQ = Q * Q;
#if SIDE == 6  // the input
const float TRANSFORM[6][6] = {
    {PP * QQ, 0, -PP - QQ, 0, 1, 0},
    {0, -P * QQ, -QQ, P, 1, 0}, {0, P * QQ, -QQ, -P, 1, 0},
    {0, -Q * PP, -PP, Q, 1, 0}, {0, Q * PP, -PP, -Q, 1, 0},
    {0, PP * QQ, 0, -PP - QQ, 0, 1},
};
#elif SIDE == 4  // the output, or its gradient
const float TRANSFORM[6][4] = {
    {1, 0, 0, 0}, {1, P, PP, P * PP}, {1, -P, PP, -P * PP}, {1, Q, QQ, Q * QQ}, {1, -Q, QQ, -Q * QQ}, {0, 0, 0, 1},
};
#else  // the weights, or their gradient
const float SP = 1 / (2 * PP * (PP - QQ)), SQ = 1 / (2 * QQ * (QQ - PP));
const float TRANSFORM[6][3] = {
    {1 / (PP * QQ), 0, 0},
    {SP, SP * P, SP * PP}, {SP, -SP * P, SP * PP}, {SQ, SQ * Q, SQ * QQ}, {SQ, -SQ * Q, SQ * QQ},
    {0, 0, 1},
};
#endif

struct Corner { uint channel, y, x, at; };

// False past the last tile.
bool locate(out Corner corner) {
    uint tile = thread_index();
    corner.channel = peel(tile, p.channels);
    bool exists = tile < p.tiles;
    tile += p.first;
    corner.x = peel(tile, p.tiles_x) * 4 - p.pad_x, corner.y = peel(tile, p.tiles_y) * 4 - p.pad_y;
    corner.at = p.origin + tile * p.image + corner.y * p.row + corner.x * p.column + corner.channel * p.channel;
    return exists;
}

bool inside(Corner corner, uint y, uint x) { return all(bvec2(corner.y + y < p.height, corner.x + x < p.width)); }
uint element(Corner corner, uint y, uint x) { return corner.at + y * p.row + x * p.column; }
uint transformed(uint plane) { return plane * p.tiles * p.channels.value + thread_index(); }
