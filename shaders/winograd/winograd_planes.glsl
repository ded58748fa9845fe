// For the transforms that are dispatches of their own. One invocation transforms one channel of one tile.
// The transformed tensor is [36][tiles][channels].
#include "winograd.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor channels, tiles_x, tiles_y;
    uint first, tiles, parts, height, width, image, row, column, channel, origin, pad_y, pad_x;
} p;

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
