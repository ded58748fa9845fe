// What winograd_in.comp and winograd_out.comp share. One invocation transforms one channel of one tile.
// The transformed tensor is [36][tiles][channels].
#include "winograd.glsl"
layout(push_constant) uniform Push {
    HEADER;
    Divisor channels, tiles_x, tiles_y;
    uint first, tiles, height, width, image, row, column;
#ifdef taps_DTYPE  // the image is a convolution's output, which is channels-last and not padded
    uint x_channels;
    DIRECT_FIELDS;
#else
    uint channel, origin, pad_y, pad_x;
#endif
} p;

// A Corner is the first element of an invocation's tile, with its index in the image.
struct Corner { uint image, channel, y, x, at; };

// Finds the invocation's Corner. Returns false past the last tile.
bool locate(out Corner corner) {
    uint tile = thread_index();
    corner.channel = peel(tile, p.channels);
    bool exists = tile < p.tiles;
    tile += p.first;
    uint across = peel(tile, p.tiles_x), down = peel(tile, p.tiles_y);
    uvec2 first = corner_of(uvec2(down, across), 4);
    corner.y = first[0], corner.x = first[1], corner.image = tile;
#ifdef taps_DTYPE
    corner.at = corner.channel;
#else
    corner.x -= p.pad_x, corner.y -= p.pad_y, corner.at = p.origin + corner.channel * p.channel;
#endif
    corner.at += tile * p.image + corner.y * p.row + corner.x * p.column;
    return exists;
}

bool inside(Corner corner, uint y, uint x) { return all(bvec2(corner.y + y * DILATION_Y < p.height, corner.x + x * DILATION_X < p.width)); }
uint element(Corner corner, uint y, uint x) { return corner.at + y * DILATION_Y * p.row + x * DILATION_X * p.column; }
uint transformed(uint plane) { return plane * p.tiles * p.channels.value + thread_index(); }
