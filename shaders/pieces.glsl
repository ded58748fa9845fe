// An image x that may be PIECES dense images, side by side along the channels; END_i is the channel after the i-th.
// The first is named x. Their strides then count pixels, and the channel's stride is 0.
//
// IN_PIECE(channel, READ) runs READ(tensor, unit, shift) for the piece that has the channel, or else for the last. A
// place found from the strides is element place * unit + shift. READ holds all the loads, so that they overlap.
#ifdef piece1_DTYPE
INPUT(piece1)
#endif
#ifdef piece2_DTYPE
INPUT(piece2)
#endif
#ifdef piece3_DTYPE
INPUT(piece3)
#endif
#ifdef piece4_DTYPE
INPUT(piece4)
#endif
#ifdef piece5_DTYPE
INPUT(piece5)
#endif

#define FROM(t, start, end, c, READ) { READ(t, (end - start), (c - start)) }
#define FIRST_1(c, READ) FROM(x, 0, END_0, c, READ)
#define FIRST_2(c, READ) if (c >= END_0) FROM(piece1, END_0, END_1, c, READ) else FIRST_1(c, READ)
#define FIRST_3(c, READ) if (c >= END_1) FROM(piece2, END_1, END_2, c, READ) else FIRST_2(c, READ)
#define FIRST_4(c, READ) if (c >= END_2) FROM(piece3, END_2, END_3, c, READ) else FIRST_3(c, READ)
#define FIRST_5(c, READ) if (c >= END_3) FROM(piece4, END_3, END_4, c, READ) else FIRST_4(c, READ)
#define FIRST_6(c, READ) if (c >= END_4) FROM(piece5, END_4, END_5, c, READ) else FIRST_5(c, READ)
#ifdef PIECES
#define IN_PIECE(channel, READ) JOIN(FIRST_, PIECES)(channel, READ)
#else
#define IN_PIECE(channel, READ) READ(x, 1u, 0u)
#endif
