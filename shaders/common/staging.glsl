// A Cell of shared memory holds CELL_BYTES of x as they are stored, in whole words.
//
//     CELL_OF(words, i)    the ith cell of a run
//     WORDS_OF(cell)       what ELEMENT takes
#if CELL_BYTES == 16
#define Cell uvec4
#define CELL_OF(words, i) words
#define WORDS_OF(cell) cell
#elif CELL_BYTES == 8
#define Cell uvec2
#define CELL_OF(words, i) uvec2(words[2 * i], words[2 * i + 1])
#define WORDS_OF(cell) uvec4(cell, 0, 0)
#else
#define Cell uint
#define CELL_OF(words, i) words[i]
#define WORDS_OF(cell) uvec4(cell, 0, 0, 0)
#endif
