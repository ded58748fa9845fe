// Integer arithmetic and conversions. An int64 is a uvec2 (low word, high word), so no device feature is needed.
// A uint32 is computed as an int64. A uint64 is the same two words as an ivec2, so that it has overloads of its own.

bool is_negative(uvec2 a) { return int(a.y) < 0; }

uvec2 op_add(uvec2 a, uvec2 b) {
    uint carry, low = uaddCarry(a.x, b.x, carry);
    return uvec2(low, a.y + b.y + carry);
}
uvec2 op_neg(uvec2 a) { return op_add(~a, uvec2(1, 0)); }
uvec2 op_sub(uvec2 a, uvec2 b) { return op_add(a, op_neg(b)); }
uvec2 op_abs(uvec2 a) { return is_negative(a) ? op_neg(a) : a; }
uvec2 op_mul(uvec2 a, uvec2 b) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
}
bool op_less(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }
bool op_less_equal(uvec2 a, uvec2 b) { return !op_less(b, a); }
uvec2 op_max(uvec2 a, uvec2 b) { return op_less(a, b) ? b : a; }
uvec2 op_min(uvec2 a, uvec2 b) { return op_less(a, b) ? a : b; }
uvec2 op_sign(uvec2 a) { return is_negative(a) ? uvec2(~0u) : uvec2(a != uvec2(0), 0); }

ivec2 op_add(ivec2 a, ivec2 b) { return ivec2(op_add(uvec2(a), uvec2(b))); }
ivec2 op_neg(ivec2 a) { return ivec2(op_neg(uvec2(a))); }
ivec2 op_sub(ivec2 a, ivec2 b) { return op_add(a, op_neg(b)); }
ivec2 op_abs(ivec2 a) { return a; }
ivec2 op_mul(ivec2 a, ivec2 b) { return ivec2(op_mul(uvec2(a), uvec2(b))); }
bool op_less(ivec2 a, ivec2 b) { return a.y == b.y ? uint(a.x) < uint(b.x) : uint(a.y) < uint(b.y); }
bool op_less_equal(ivec2 a, ivec2 b) { return !op_less(b, a); }
ivec2 op_max(ivec2 a, ivec2 b) { return op_less(a, b) ? b : a; }
ivec2 op_min(ivec2 a, ivec2 b) { return op_less(a, b) ? a : b; }
ivec2 op_sign(ivec2 a) { return ivec2(a != ivec2(0), 0); }

// Rounds toward zero; division by zero gives zero.
ivec2 op_quotient(ivec2 a, ivec2 b) {
    if (b == ivec2(0)) return b;
    uvec2 n = uvec2(a), d = uvec2(b), rest = uvec2(0);
    if ((n.y | d.y) == 0) n.x /= d.x;
    else for (uint i = 0; i < 64; i++) {
        rest = uvec2(rest.x << 1 | n.y >> 31, rest.y << 1 | rest.x >> 31);
        n = uvec2(n.x << 1, n.y << 1 | n.x >> 31);
        if (!op_less(ivec2(rest), b)) { rest = op_sub(rest, d); n.x |= 1; }
    }
    return ivec2(n);
}
uvec2 op_quotient(uvec2 a, uvec2 b) {
    uvec2 q = uvec2(op_quotient(ivec2(op_abs(a)), ivec2(op_abs(b))));
    return is_negative(a) != is_negative(b) ? op_neg(q) : q;
}

int op_add(int a, int b) { return a + b; }
int op_neg(int a) { return -a; }
int op_sub(int a, int b) { return a - b; }
int op_abs(int a) { return abs(a); }
int op_mul(int a, int b) { return a * b; }
bool op_less(int a, int b) { return a < b; }
bool op_less_equal(int a, int b) { return a <= b; }
int op_max(int a, int b) { return max(a, b); }
int op_min(int a, int b) { return min(a, b); }
int op_sign(int a) { return sign(a); }

// Drivers disagree on dividing negative integers, so only magnitudes are divided.
int op_quotient(int a, int b) {
    int q = b == 0 ? 0 : int(uint(abs(a)) / uint(abs(b)));
    return (a < 0) != (b < 0) ? -q : q;
}

int to_int32(bool a) { return int(a); }
int to_int32(int a) { return a; }
int to_int32(uvec2 a) { return int(a.x); }
int to_int32(ivec2 a) { return a.x; }
uvec2 to_int64(int a) { return uvec2(a, a >> 31); }
uvec2 to_int64(uvec2 a) { return a; }
uvec2 to_int64(ivec2 a) { return uvec2(a); }
int to_bool(bool a) { return int(a); }
int to_bool(int a) { return int(a != 0); }
int to_bool(uvec2 a) { return int(a != uvec2(0)); }
int to_bool(ivec2 a) { return int(a != ivec2(0)); }
#define to_uint32(a) uvec2(to_int64(a).x, 0)
#define to_uint64(a) ivec2(to_int64(a))

#define INTEGER_FUNCTIONS(T) \
    bool op_equal(T a, T b) { return a == b; } \
    T op_floor(T a) { return a; } \
    T op_round(T a) { return a; } \
    T op_floor_divide(T a, T b) { \
        T q = op_quotient(a, b); \
        bool rounded_up = b != T(0) && op_mul(q, b) != a && op_less(a, T(0)) != op_less(b, T(0)); \
        return rounded_up ? op_add(q, ~T(0)) : q; \
    } \
    T op_remainder(T a, T b) { return b == T(0) ? b : op_sub(a, op_mul(op_floor_divide(a, b), b)); } \
    T op_pow(T a, T b) { \
        T one = op_neg(~T(0)), result = one; \
        if (op_less(b, T(0)) && op_abs(a) != one) return T(0); \
        for (uint n = uint(to_int32(op_abs(b))); n != 0; n >>= 1, a = op_mul(a, a)) \
            if ((n & 1) != 0) result = op_mul(result, a); \
        return result; \
    }
INTEGER_FUNCTIONS(int)
INTEGER_FUNCTIONS(uvec2)
INTEGER_FUNCTIONS(ivec2)
