// A driver may assume that there is no NaN or infinity, unless the kernel declares that there is. The engine adds that
// declaration where the device takes it, and defines PRESERVED. Elsewhere these tests look at the bits instead.
#ifndef PRESERVED
#define BIT_TESTS(Bools, Floats, Words) \
    Bools has_nan_bits(Floats a) { return greaterThan(floatBitsToUint(a) & 0x7fffffffu, Words(0x7f800000u)); } \
    Bools has_infinite_bits(Floats a) { return equal(floatBitsToUint(a) & 0x7fffffffu, Words(0x7f800000u)); }
BIT_TESTS(bvec2, vec2, uvec2)
BIT_TESTS(bvec3, vec3, uvec3)
BIT_TESTS(bvec4, vec4, uvec4)
bool has_nan_bits(float a) { return has_nan_bits(vec2(a)).x; }
bool has_infinite_bits(float a) { return has_infinite_bits(vec2(a)).x; }
#if defined(FLOAT64) || defined(DOUBLES)
// A double's high word without its sign, with the lowest bit set if the low word is not zero.
uint high_bits(double a) { uvec2 words = unpackDouble2x32(a); return words.y & 0x7fffffffu | min(words.x, 1u); }
uvec4 high_bits(dvec4 a) { return uvec4(high_bits(a.x), high_bits(a.y), high_bits(a.z), high_bits(a.w)); }
bool has_nan_bits(double a) { return high_bits(a) > 0x7ff00000u; }
bool has_infinite_bits(double a) { return high_bits(a) == 0x7ff00000u; }
bvec4 has_nan_bits(dvec4 a) { return greaterThan(high_bits(a), uvec4(0x7ff00000u)); }
bvec4 has_infinite_bits(dvec4 a) { return equal(high_bits(a), uvec4(0x7ff00000u)); }
#endif
#define isnan has_nan_bits
#define isinf has_infinite_bits
#endif

// MoltenVK turns these two into calls of functions that Metal may not optimize. See engine/vulkan/quirks.py.
#ifdef METAL
#ifdef PRESERVED  // Fast math is then off, so Metal keeps the order of operations anyway.
#define precise
#endif
#define WIDE_PRODUCT(Words) \
    void wide_product(Words a, Words b, out Words high, out Words low) { \
        Words middle = (a >> 16) * (b & 0xffffu) + ((a & 0xffffu) * (b & 0xffffu) >> 16); \
        Words other = (a & 0xffffu) * (b >> 16) + (middle & 0xffffu); \
        high = (a >> 16) * (b >> 16) + (middle >> 16) + (other >> 16); \
        low = a * b; \
    }
WIDE_PRODUCT(uint)
WIDE_PRODUCT(uvec2)
#define umulExtended wide_product
#endif
