// An image x that may be PIECES dense images, side by side along the channels. The first is named x. END_i is the
// channel after the i-th, and a multiple of PIECE_STEP. The strides of pieces count pixels, and their channel's is 0.
//
// IN_PIECE(channel, READ) runs READ(tensor, unit, start) for the piece that has the channel, or else for the last: a
// stride of 1 is `unit` elements of it, and `start` is its first channel. READ holds all the loads, so that they overlap.
#define FIRST_1(c, READ) { READ(x, END_0, 0) }
#define FIRST_2(c, READ) if (c >= END_0) { READ(piece1, (END_1 - END_0), END_0) } else FIRST_1(c, READ)
#define FIRST_3(c, READ) if (c >= END_1) { READ(piece2, (END_2 - END_1), END_1) } else FIRST_2(c, READ)
#define FIRST_4(c, READ) if (c >= END_2) { READ(piece3, (END_3 - END_2), END_2) } else FIRST_3(c, READ)
#define FIRST_5(c, READ) if (c >= END_3) { READ(piece4, (END_4 - END_3), END_3) } else FIRST_4(c, READ)
#define FIRST_6(c, READ) if (c >= END_4) { READ(piece5, (END_5 - END_4), END_4) } else FIRST_5(c, READ)
#ifdef PIECES
PIECE_INPUTS  // declares all but x
#define IN_PIECE(channel, READ) JOIN(FIRST_, PIECES)(channel, READ)
#else
#define PIECE_STEP 1
#define IN_PIECE(channel, READ) READ(x, 1u, 0u)
#endif
