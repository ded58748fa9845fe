// Functions of one floating-point type R, which math.glsl includes once for float and once for double.
// GLSL leaves many of them undefined outside their domain, or loose, so those cases are written out.

R op_add(R a, R b) { return a + b; }
R op_neg(R a) { return -a; }
R op_sub(R a, R b) { return a - b; }
R op_abs(R a) { return abs(a); }
R op_mul(R a, R b) { precise R product = a * b; return product; }  // or 0 * infinity may be folded to 0
bool op_less(R a, R b) { return !isnan(a) && !isnan(b) && a < b; }
bool op_less_equal(R a, R b) { return !isnan(a) && !isnan(b) && a <= b; }
bool op_equal(R a, R b) { return !isnan(a) && !isnan(b) && a == b; }
R op_max(R a, R b) { return mix(mix(max(a, b), b, isnan(b)), a, isnan(a)); }
R op_min(R a, R b) { return mix(mix(min(a, b), b, isnan(b)), a, isnan(a)); }
R op_sign(R a) { return isnan(a) ? R(0) : sign(a); }
R op_floor(R a) { return floor(a); }

// A device's division may be a unit off in the last place, but a whole quotient, such as 255 / 255, must be exact.
R op_div(R a, R b) {
    precise R quotient = a / b, whole = round(quotient), back = whole * b;
    return mix(quotient, whole, op_equal(back, a));
}

// Long division in base 2, each of whose subtractions is exact. A rounded quotient would spoil a small remainder.
R op_remainder(R a, R b) {
    if (isnan(a) || isnan(b) || isinf(a) || b == 0) return R(NAN);
    R rest = abs(a), part = abs(b);
    int doublings = 0;
    [[dont_unroll]] for (; doublings < 2100 && part <= rest * R(0.5); doublings++) part *= 2;
    [[dont_unroll]] for (; doublings >= 0; doublings--, part *= R(0.5)) rest = rest >= part ? rest - part : rest;
    rest = a < 0 ? -rest : rest;
    return rest != 0 && (a < 0) != (b < 0) ? rest + b : rest;
}
R op_floor_divide(R a, R b) {
    if (isinf(b) && !isinf(a) && !isnan(a)) return -R(a != 0 && (a < 0) != (b < 0));
    return b == 0 ? a / b : roundEven((a - op_remainder(a, b)) / b);
}

R op_sqrt(R a) { return a < 0 ? R(NAN) : a == 0 || isinf(a) ? a : sqrt(a); }
R op_rsqrt(R a) {
    R signed_infinity = R(uintBitsToFloat(floatBitsToUint(float(a)) & 0x80000000u | 0x7f800000u));
    return a < 0 ? R(NAN) : a == 0 ? signed_infinity : isinf(a) ? R(0) : inversesqrt(a);
}
R op_exp(R a) { return isnan(a) ? a : exp_of(a); }
R op_log(R a) { return a < 0 || isnan(a) ? R(NAN) : a == 0 ? -R(INFINITY) : isinf(a) ? a : log_of(a); }
R op_sigmoid(R a) { return 1 / (1 + op_exp(-a)); }

R op_expm1(R a) {
    if (!(abs(a) < R(0.25))) return op_exp(a) - 1;
    R sum = 1;
    [[unroll]] for (int k = SERIES_TERMS; k > 1; k--) sum = 1 + sum * a * (R(1) / k);
    return sum * a;
}

R op_log1p(R a) { return abs(a) < R(0.25) ? 2 * atanh_series(a / (2 + a)) : op_log(1 + a); }

R op_tanh(R a) {
    R e = op_expm1(-2 * abs(a));
    return (a < 0 ? e : -e) / (e + 2);
}

R op_pow(R a, R b) {
    if (b == 0 || a == 1) return R(1);
    bool whole = b == floor(b);
    if (whole && abs(b) <= 16) {
        R result = 1, square = a;
        UNROLLED(bit, 5) { result = (int(abs(b)) >> bit & 1) != 0 ? result * square : result; square *= square; }
        return b < 0 ? 1 / result : result;
    }
    R magnitude = abs(a) == 1 && !isnan(b) ? R(1) : op_exp(b * op_log(abs(a)));
    return !(a < 0) ? magnitude : !whole && !isinf(a) ? R(NAN) : whole && fract(b / 2) == R(0.5) ? -magnitude : magnitude;
}

// What is left of a large angle after the nearest whole number of quarter turns, by Payne and Hanek's method. The angle's
// digits are multiplied by just those 128 bits of 2 / pi that count modulo 4, with the highest word first.
R far_angle(R a, out int quadrant) {
    int exponent;
    R digits = frexp(abs(a), exponent);
    uint word = uint(exponent + 9) / 32, shift = uint(exponent + 9) % 32;
    uvec4 factor, turns = uvec4(0), carry;
    UNROLLED(k, 4) factor[k] = TWO_OVER_PI_BITS[word + k] << shift | TWO_OVER_PI_BITS[word + k + 1] >> 1 >> (31 - shift);
    [[dont_unroll]] for (int digit = 0; digit < 53; digit++, digits = fract(2 * digits)) {
        turns = uaddCarry(turns << 1 | uvec4(turns.yzw >> 31, 0), digits < R(0.5) ? uvec4(0) : factor, carry);
        UNROLLED(k, 3) turns = uaddCarry(turns, uvec4(carry.yzw, 0), carry);
    }
    bool rounds_up = (turns.x & 1u << 29) != 0;
    quadrant = int((turns.x >> 30) + uint(rounds_up)) * (a < 0 ? 3 : 1);
    turns = (rounds_up ? ~turns : turns) & uvec4((1u << 30) - 1, ~0u, ~0u, ~0u);
    R rest = 0;
    UNROLLED(k, 4) rest = (rest + R(turns[3 - k])) * R(1.0 / 4294967296.0);
    return rest * (rounds_up == a < 0 ? R(6.283185307179586lf) : -R(6.283185307179586lf));
}

// sin(a + quarter turns). Pi / 2 is subtracted in parts, whose multiples are exact up to NEAR_ANGLE.
R sine(R a, int quarters) {
    R n = roundEven(a * TWO_OVER_PI);
    precise R r = a - n * HALF_PI_1 - n * HALF_PI_2 - n * HALF_PI_3 - n * HALF_PI_4;
    int quadrant = int(n - 4 * floor(n / 4));
    [[dont_flatten]] if (op_less(NEAR_ANGLE, abs(a)) && !isinf(a)) r = far_angle(a, quadrant);
    quadrant += quarters;
    bool cosine = (quadrant & 1) != 0;
    R sum = 1;
    [[unroll]] for (int k = SERIES_TERMS * 2 / 3; k > 0; k--)
        sum = 1 - sum * r * r * (cosine ? R(1) / (2 * k * (2 * k - 1)) : R(1) / (2 * k * (2 * k + 1)));
    sum *= cosine ? R(1) : r;
    return isinf(a) ? R(NAN) : (quadrant & 2) != 0 ? -sum : sum;
}
R op_sin(R a) { return sine(a, 0); }
R op_cos(R a) { return sine(a, 1); }

R op_erf(R a) { return isnan(a) ? a : sign(a) * erf_of(abs(a)); }

// The chance that a standard normal value is below `a`. A NaN may give anything.
R normal_below(R a) {
    R tail = 0.5 * erfc_of(abs(a) * R(0.7071067811865476lf));
    return mix(1 - tail, tail, a < 0);
}

int to_int32(R a) { return int(a); }
int to_bool(R a) { return int(isnan(a) || a != 0); }
uvec2 to_int64(R a) {
    if (!op_less(abs(a), R(18446744073709551616.0))) return uvec2(0, 0x80000000u);  // the least int64, as a CPU gives
    R high = floor(abs(a) * R(1.0 / 4294967296.0));
    uvec2 magnitude = uvec2(abs(a) - high * R(4294967296.0), high);
    return a < 0 ? op_neg(magnitude) : magnitude;
}
