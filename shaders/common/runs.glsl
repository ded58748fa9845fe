// Moves a run of neighbouring elements of a float tensor in one access of up to 16 bytes.
//
//     RUN_INPUT(x, 8)     x_run(i) is the ith run of 8 bytes, in the first words of a uvec4
//     RUN_OUTPUT(y, 8)    y_put_run(i, words) stores one
//
// Nothing waits for a load until ELEMENT reads its words, so a kernel can load them well ahead.
#define EACH(i, count) [[unroll]] for (int i = 0; i < (count); i++)
// TIMES writes out f(0); f(1); and so on. It is for the outer loops of a large nest, which drivers give up unrolling.
#define TIMES(count, f) { JOIN(TIMES_, count)(f) }
#define TIMES_1(f) f(0);
#define TIMES_2(f) TIMES_1(f) f(1);
#define TIMES_3(f) TIMES_2(f) f(2);
#define TIMES_4(f) TIMES_3(f) f(3);
#define TIMES_5(f) TIMES_4(f) f(4);
#define TIMES_6(f) TIMES_5(f) f(5);
#define TIMES_7(f) TIMES_6(f) f(6);
#define TIMES_8(f) TIMES_7(f) f(7);
#define TIMES_9(f) TIMES_8(f) f(8);
#define TIMES_10(f) TIMES_9(f) f(9);
#define TIMES_11(f) TIMES_10(f) f(10);
#define TIMES_12(f) TIMES_11(f) f(11);

#define CODE_INPUT_float16(t) LOADER(t, t##_code, uint, uint16_t, 2)
#define CODE_INPUT_bfloat16(t)
#define RUN_INPUT_2(t) JOIN(CODE_INPUT_, t##_DTYPE)(t) uvec4 t##_run(uint i) { return uvec4(t##_code(i), 0, 0, 0); }
#define RUN_INPUT_4(t) LOADER(t, t##_word, uint, uint, 4) uvec4 t##_run(uint i) { return uvec4(t##_word(i), 0, 0, 0); }
#define RUN_INPUT_8(t) LOADER(t, t##_pair, uvec2, uvec2, 8) uvec4 t##_run(uint i) { return uvec4(t##_pair(i), 0, 0); }
#define RUN_INPUT_16(t) uvec4 t##_run(uint i) { return t##_bits(i); }
#define RUN_INPUT(t, bytes) JOIN(RUN_INPUT_, bytes)(t)

#define RUN_OUTPUT_2(t) void t##_put_run(uint i, uvec4 words) { t##_store(i, float(ELEMENT(t, words, 0))); }
#define RUN_OUTPUT_4(t) STORER(t, t##_put_word, uint, uint, 4) void t##_put_run(uint i, uvec4 words) { t##_put_word(i, words.x); }
#define RUN_OUTPUT_8(t) STORER(t, t##_put_pair, uvec2, uvec2, 8) void t##_put_run(uint i, uvec4 words) { t##_put_pair(i, words.xy); }
#define RUN_OUTPUT_16(t) void t##_put_run(uint i, uvec4 words) { t##_put_bits(i, words); }
#define RUN_OUTPUT(t, bytes) JOIN(RUN_OUTPUT_, bytes)(t)

#define ELEMENT_float16(words, i) unpackHalf2x16(words[(i) / 2])[(i) % 2]
#define ELEMENT_bfloat16(words, i) unpack_bfloat16(words[(i) / 2])[(i) % 2]
#define ELEMENT_float32(words, i) uintBitsToFloat(words[i])
#define ELEMENT_float64(words, i) packDouble2x32(words.xy)
#define ELEMENT(t, words, i) real(JOIN(ELEMENT_, t##_DTYPE)(words, i))

// Stores the `count` values from `first` on as run `at`.
#define PUT_PAIRS(pack, WATCH, t, at, values, first, count) \
    if (count == 1) t##_store(at, float(values[first])); \
    else { \
        uvec4 words = uvec4(0); \
        EACH(at_value, count) { WATCH(values[first + at_value]) } \
        EACH(word, count / 2) words[word] = pack(vec2(values[first + 2 * word], values[first + 2 * word + 1])); \
        t##_put_run(at, words); \
    }
#define PUT_RUN_float16(t, at, values, first, count) PUT_PAIRS(packHalf2x16, WATCH_HALF, t, at, values, first, count)
#define PUT_RUN_bfloat16(t, at, values, first, count) PUT_PAIRS(pack_bfloat16, WATCH_NOTHING, t, at, values, first, count)
#define PUT_RUN_float32(t, at, values, first, count) \
    uvec4 words = uvec4(0); \
    EACH(word, count) words[word] = floatBitsToUint(float(values[first + word])); \
    t##_put_run(at, words);
#define PUT_RUN_float64(t, at, values, first, count) t##_store(at, values[first]);
#define PUT_RUN(t, at, values, first, count) { JOIN(PUT_RUN_, t##_DTYPE)(t, at, values, first, count) }
