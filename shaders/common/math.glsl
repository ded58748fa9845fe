// The scalar functions that elementwise expressions are made of, overloaded for float, double and the integers.
#include "integers.glsl"

// atanh(s) for |s| < 0.18: the logarithm of (1 + s) / (1 - s), halved.
#define ATANH_SERIES(R, terms) \
    R atanh_series(R s) { \
        R sum = 0; \
        [[unroll]] for (int k = terms; k >= 0; k--) sum = R(1) / (2 * k + 1) + sum * s * s; \
        return sum * s; \
    }

ATANH_SERIES(float, 4)
float exp_of(float a) { return a > 88.7228 ? INFINITY : a < -87.4 ? 0.0 : exp(a); }
float log_of(float a) { return abs(a - 1) < 0.25 ? 2 * atanh_series((a - 1) / (a + 1)) : log(a); }

// 1 - erf(a) for a >= 0, by Abramowitz and Stegun's formula 7.1.26. It has no branch, which would slow an epilogue.
float erfc_of(float a) {
    float t = 1 / (1 + 0.3275911 * a), bell = exp2(max(-1.442695041 * a * a, -126));
    return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) * bell;
}

// Near zero that difference would cancel, so this takes the Taylor series there.
float erf_of(float a) {
    float s = a * a;
    if (a < 0.5) return 1.128379167 * a * (1 - s * (1.0 / 3 - s * (0.1 - s * (1.0 / 42 - s * (1.0 / 216 - s / 1320)))));
    return 1 - erfc_of(a);
}

// The bits of 2 / pi, starting with that for 2^63.
const uint TWO_OVER_PI_BITS[] = {
    0x00000000u, 0x00000000u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u,
    0xFE5163ABu, 0xDEBBC561u, 0xB7246E3Au, 0x424DD2E0u, 0x06492EEAu, 0x09D1921Cu, 0xFE1DEB1Cu, 0xB129A73Eu,
    0xE88235F5u, 0x2EBB4484u, 0xE99C7026u, 0xB45F7E41u, 0x3991D639u, 0x835339F4u, 0x9C845F8Bu, 0xBDF9283Bu,
    0x1FF897FFu, 0xDE05980Fu, 0xEF2F118Bu, 0x5A0A6D1Fu, 0x6D367ECFu, 0x27CB09B7u, 0x4F463F66u, 0x9E5FEA2Du,
    0x7527BAC7u, 0xEBE5F17Bu, 0x3D0739F7u, 0x8A5292EAu, 0x6BFB5FB1u,
};

#define R float
#define SERIES_TERMS 8
#define TWO_OVER_PI 0.636619772
#define NEAR_ANGLE 8192.0
#define HALF_PI_1 1.5703125
#define HALF_PI_2 4.8351287841796875e-4
#define HALF_PI_3 3.1385570764541626e-7
#define HALF_PI_4 6.0771006282767104e-11
#include "reals.glsl"
float op_round(float a) { return roundEven(a); }
#undef R
#undef SERIES_TERMS
#undef TWO_OVER_PI
#undef NEAR_ANGLE
#undef HALF_PI_1
#undef HALF_PI_2
#undef HALF_PI_3
#undef HALF_PI_4

float to_float32(int a) { return float(a); }
float to_float32(float a) { return a; }
float to_float32(ivec2 a) { return float(uint(a.y)) * 4294967296.0 + float(uint(a.x)); }
float to_float32(uvec2 a) { return (is_negative(a) ? -1.0 : 1.0) * to_float32(ivec2(op_abs(a))); }

// Rounds to the nearest float16, ties to even. A device's own conversion may round toward zero.
float round_to_half(float a) {
    uint bits = floatBitsToUint(a), magnitude = bits & 0x7fffffffu;
#ifdef overflow_BINDING
    if (magnitude >= 0x477ff000u) return a;  // left too large, so that the store reports the overflow
#endif
    if (magnitude < 0x38800000u) return roundEven(a * 16777216.0) / 16777216.0;
    uint rounded = magnitude + 0xfffu + (magnitude >> 13 & 1u) & ~0x1fffu;
    return isnan(a) ? a : uintBitsToFloat(bits & 0x80000000u | (rounded > 0x477fe000u ? 0x7f800000u : rounded));
}
#define to_float16(a) round_to_half(to_float32(a))

#if defined(FLOAT64) || defined(DOUBLES)  // a tensor is float64, or a value inside the generated code is
// GLSL has no transcendental functions of doubles.
ATANH_SERIES(double, 11)
const double LN2_HIGH = 0.693147180369123816490lf, LN2_LOW = 1.90821492927058770002e-10lf;

double power_of_two(int n) { return packDouble2x32(uvec2(0, uint(n + 1023) << 20)); }

double exp_of(double a) {
    if (a > 709.782712893384lf) return double(INFINITY);
    if (a < -745.2lf) return 0.0lf;
    double n = roundEven(a * 1.4426950408889634lf), sum = 1;
    precise double r = a - n * LN2_HIGH - n * LN2_LOW;
    [[unroll]] for (int k = 14; k > 0; k--) sum = 1 + sum * r * (1.0lf / k);
    precise double scaled = sum * power_of_two(int(n) >> 1) * power_of_two(int(n) - (int(n) >> 1));
    return scaled;
}

double log_of(double a) {
    int lift = a < 1e-300lf ? 64 : 0;  // makes a subnormal number normal
    uvec2 bits = unpackDouble2x32(a * power_of_two(lift));
    int n = int(bits.y >> 20) - 1023 - lift;
    double m = packDouble2x32(uvec2(bits.x, bits.y & 0xfffffu | 0x3ff00000u));
    if (m > 1.4142135623730951lf) { m /= 2; n++; }
    return n * LN2_HIGH + (n * LN2_LOW + 2 * atanh_series((m - 1) / (m + 1)));
}

// This is Abramowitz and Stegun's series 7.1.6, whose terms are all positive.
double erf_of(double a) {
    if (a > 6) return 1.0lf;
    double term = a, sum = a;
    for (int k = 1; k < 200 && term > sum * 1e-17lf; k++) { term *= 2 * a * a / (2 * k + 1); sum += term; }
    return 1.1283791670955126lf * exp_of(-a * a) * sum;
}
double erfc_of(double a) { return 1 - erf_of(a); }

#define R double
#define SERIES_TERMS 14
#define TWO_OVER_PI 0.6366197723675814lf
#define NEAR_ANGLE 1e6lf
#define HALF_PI_1 1.57079632673412561417lf
#define HALF_PI_2 6.07710050630396597660e-11lf
#define HALF_PI_3 2.02226624871116645580e-21lf
#define HALF_PI_4 8.47842766036889956997e-32lf
#include "reals.glsl"
// Lavapipe's roundEven is wrong for doubles.
double op_round(double a) { return fract(a) == 0.5 ? 2 * round(a / 2) : round(a); }
#undef R

float to_float32(double a) { return float(a); }
double to_float64(int a) { return double(a); }
double to_float64(float a) { return double(a); }
double to_float64(double a) { return a; }
double to_float64(ivec2 a) { return double(uint(a.y)) * 4294967296.0lf + double(uint(a.x)); }
double to_float64(uvec2 a) { return double(int(a.y)) * 4294967296.0lf + double(a.x); }
#endif
