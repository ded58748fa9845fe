// Loads and stores of the dtypes that are narrower than a word and that GLSL has no type for. prelude.glsl includes
// this. Each has decode_NAME(code) and encode_NAME(value), which engine/ir/dtypes.py repeats for the host.

// Codes are read from words. Where a device cannot store so few bytes, they are written by integer atomics, whose
// order cannot matter.
#define INPUT_CODES(t, bytes) \
    MEMORY(t, t##_code, readonly, uint) \
    uint t##_code(uint i) { \
        uint v = 0, byte = i * bytes + SHIFT(t), word = byte / 4; \
        FIND(t, word, 4) v = AT(t, t##_code, word, 4); \
        return v << 32 - 8 * bytes - byte % 4 * 8 >> 32 - 8 * bytes; \
    } \
    VALUE(t) t##_load(uint i) { return DECODE(t)(t##_code(i)); }
#define ATOMIC_STORER(t, bytes) \
    MEMORY(t, t##_put_code, restrict, uint) \
    void t##_put_code(uint i, uint code) { \
        uint byte = i * bytes + SHIFT(t), word = byte / 4, bit = byte % 4 * 8; \
        FIND(t, word, 4) { \
            atomicAnd(AT(t, t##_put_code, word, 4), ~((1u << 8 * bytes) - 1 << bit)); \
            atomicOr(AT(t, t##_put_code, word, 4), code << bit); \
        } \
    }
#ifdef STORAGE8
#define CODE_STORER_1(t) STORER(t, t##_put_code, uint, uint8_t, 1)
#else
#define CODE_STORER_1(t) ATOMIC_STORER(t, 1)
#endif
#ifdef STORAGE16
#define CODE_STORER_2(t) STORER(t, t##_put_code, uint, uint16_t, 2)
#else
#define CODE_STORER_2(t) ATOMIC_STORER(t, 2)
#endif
#define OUTPUT_CODES(t, bytes) \
    CODE_STORER_##bytes(t) void t##_store(uint i, VALUE(t) v) { t##_put_code(i, ENCODE(t)(v)); }
#define DECODE(t) JOIN(decode_, t##_DTYPE)
#define ENCODE(t) JOIN(encode_, t##_DTYPE)

// Integers. Encoding keeps the low bits.
#define SIGNED(code, bits) (int((code) << 32 - bits) >> 32 - bits)
#define decode_bool(code) int(code)
#define decode_uint16(code) int(code)
#define decode_uint8(code) int(code)
#define decode_uint4(code) int((code) & 15u)
#define decode_uint2(code) int((code) & 3u)
#define decode_int16(code) SIGNED(code, 16)
#define decode_int8(code) SIGNED(code, 8)
#define decode_int4(code) SIGNED(code, 4)
#define decode_int2(code) SIGNED(code, 2)
#define encode_uint16(v) (uint(v) & 65535u)
#define encode_uint8(v) (uint(v) & 255u)
#define encode_uint4(v) (uint(v) & 15u)
#define encode_uint2(v) (uint(v) & 3u)
#define encode_bool encode_uint8
#define encode_int16 encode_uint16
#define encode_int8 encode_uint8
#define encode_int4 encode_uint4
#define encode_int2 encode_uint2

// Floats. Encoding rounds to the nearest, and a tie to the even code.
bool is_nan(uint bits) { return (bits & 0x7fffffffu) > 0x7f800000u; }

#define decode_bfloat16(code) uintBitsToFloat((code) << 16)
uint encode_bfloat16(float v) {
    uint bits = floatBitsToUint(v);
    return mix(bits + 0x7fffu + (bits >> 16 & 1u) >> 16, 0x7fc0u, is_nan(bits));
}
vec2 unpack_bfloat16(uint word) { return uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u)); }
uint pack_bfloat16(vec2 v) { return encode_bfloat16(v.x) | encode_bfloat16(v.y) << 16; }

// `top` is the code of the largest finite value. If `nan` is the sign bit there is no negative zero, and if it is 0
// there is no NaN, and large values saturate.
float decode_small(uint code, int fraction, int bias, uint top, uint nan, uint sign) {
    uint magnitude = code & sign - 1, exponent = max(magnitude >> fraction, 1u);
    float v = ldexp(float(magnitude - (exponent - 1 << fraction)), int(exponent) - bias - fraction);
    uint bits = magnitude <= top ? floatBitsToUint(v) : magnitude == top + 1 && nan > magnitude ? 0x7f800000u : 0x7fc00000u;
    return uintBitsToFloat(nan != 0 && code == nan ? 0x7fc00000u : bits | uint((code & sign) != 0) << 31);
}
uint encode_small(float v, int fraction, int bias, uint top, uint nan, uint sign) {
    uint bits = floatBitsToUint(v), size = min(bits & 0x7fffffffu, 0x4f000000u);  // 2^31 is beyond every range
    int exponent = max(int(size >> 23) - 127, 1 - bias);
    uint code = uint(exponent + bias - 1 << fraction) + uint(roundEven(ldexp(uintBitsToFloat(size), fraction - exponent)));
    code = min(code, top + uint(nan != 0));
    return is_nan(bits) ? nan : code | (code == 0 && nan == sign ? 0u : sign * (bits >> 31));
}
#define decode_float8_e4m3fn(code) decode_small(code, 3, 7, 0x7eu, 0x7fu, 0x80u)
#define encode_float8_e4m3fn(v) encode_small(v, 3, 7, 0x7eu, 0x7fu, 0x80u)
#define decode_float8_e4m3fnuz(code) decode_small(code, 3, 8, 0x7fu, 0x80u, 0x80u)
#define encode_float8_e4m3fnuz(v) encode_small(v, 3, 8, 0x7fu, 0x80u, 0x80u)
#define decode_float8_e5m2(code) decode_small(code, 2, 15, 0x7bu, 0x7fu, 0x80u)
#define encode_float8_e5m2(v) encode_small(v, 2, 15, 0x7bu, 0x7fu, 0x80u)
#define decode_float8_e5m2fnuz(code) decode_small(code, 2, 16, 0x7fu, 0x80u, 0x80u)
#define encode_float8_e5m2fnuz(v) encode_small(v, 2, 16, 0x7fu, 0x80u, 0x80u)
#define decode_float4_e2m1fn(code) decode_small(code, 1, 1, 7u, 0u, 8u)
#define encode_float4_e2m1fn(v) encode_small(v, 1, 1, 7u, 0u, 8u)

// Only an exponent, with no sign and no zero. A tie goes up.
float decode_float8_e8m0fnu(uint code) { return uintBitsToFloat(code << 23 | (code % 255 == 0 ? 0x400000u : 0u)); }
uint encode_float8_e8m0fnu(float v) {
    uint bits = floatBitsToUint(v), size = bits & 0x7fffffffu;
    return bits > 0x80000000u ? 255u : size < 0x600000u ? 0u : min(size + 0x400000u >> 23, 255u);
}

// These floats also move four at a time, and as raw bits.
#define INPUT_bfloat16(t) \
    INPUT_CODES(t, 2) LOADER(t, t##_codes, uvec2, uvec2, 8) LOADER(t, t##_bits, uvec4, uvec4, 16) \
    vec4 t##_load4(uint i) { uvec2 words = t##_codes(i); return vec4(unpack_bfloat16(words.x), unpack_bfloat16(words.y)); }
#define OUTPUT_bfloat16(t) \
    OUTPUT_CODES(t, 2) STORER(t, t##_put_codes, uvec2, uvec2, 8) STORER(t, t##_put_bits, uvec4, uvec4, 16) \
    void t##_store4(uint i, vec4 v) { t##_put_codes(i, uvec2(pack_bfloat16(v.xy), pack_bfloat16(v.zw))); }
#define INPUT_small_float(t) \
    INPUT_CODES(t, 1) LOADER(t, t##_codes, uint, uint, 4) LOADER(t, t##_bits, uvec4, uvec4, 16) \
    vec4 t##_load4(uint i) { \
        uint word = t##_codes(i); \
        vec4 v; \
        UNROLLED(lane, 4) v[lane] = DECODE(t)(word >> 8 * lane & 255u); \
        return v; \
    }
#define OUTPUT_small_float(t) \
    OUTPUT_CODES(t, 1) STORER(t, t##_put_codes, uint, uint, 4) STORER(t, t##_put_bits, uvec4, uvec4, 16) \
    void t##_store4(uint i, vec4 v) { \
        uint word = 0; \
        UNROLLED(lane, 4) word |= ENCODE(t)(v[lane]) << 8 * lane; \
        t##_put_codes(i, word); \
    }

// Each dtype's accessors, its type in GLSL, and the conversion to_NAME, which gives the value that a store would keep.
#define TO_INTEGER(name, a) decode_##name(encode_##name(to_int32(a)))
#define TO_FLOAT(name, a) decode_##name(encode_##name(to_float32(a)))
#define VALUE_bfloat16 float
#define VALUE4_bfloat16 vec4
#define to_bfloat16(a) TO_FLOAT(bfloat16, a)
#define INPUT_bool(t) INPUT_CODES(t, 1)
#define OUTPUT_bool(t) OUTPUT_CODES(t, 1)
#define VALUE_bool int
#include "narrow_dtypes.glsl"  // the same for the others, which shaders/narrow_dtypes.py writes
