// With SIBLINGS, the two or three products of a batch share A, and each has a B, a bias and a Y in bindings of its own,
// named first_b, second_b and so on. The usual accessors then reach those of the product that `sibling` numbers.
#ifndef SIBLINGS
#define FOR_OWN_SIBLING(call) call;
#else
uint sibling;
// In each branch `sibling` is a constant, so the many accesses of the call need no branches of their own.
#define FOR_OWN_SIBLING(call) \
    if (sibling == 0) { sibling = 0; call; } \
    else if (SIBLINGS == 2 || sibling == 1) { sibling = 1; call; } \
    else { sibling = 2; call; }

#if SIBLINGS == 2
#define EACH_SIBLING(DECLARE, t) DECLARE(first_##t) DECLARE(second_##t)
#define OWN(name, arguments) (sibling == 0 ? first_##name arguments : second_##name arguments)
#else
#define EACH_SIBLING(DECLARE, t) DECLARE(first_##t) DECLARE(second_##t) DECLARE(third_##t)
#define OWN(name, arguments) (sibling == 0 ? first_##name arguments : sibling == 1 ? second_##name arguments : third_##name arguments)
#endif
#define OWN_LOADER(Value, name) Value name(uint i) { return OWN(name, (i)); }
#define OWN_STORER(Value, name) void name(uint i, Value v) { OWN(name, (i, v)); }

// A tensor of this dtype has been declared here.
#define INPUT_own(t)
#define OUTPUT_own(t)
#define VALUE_own float
#define VALUE4_own vec4

#ifdef first_b_DTYPE
#define b_DTYPE own
EACH_SIBLING(INPUT, b) OWN_LOADER(float, b_load) OWN_LOADER(vec4, b_load4) OWN_LOADER(uvec4, b_bits)
#endif
#ifdef first_codes_DTYPE
#define codes_DTYPE own
#define scales_DTYPE own
EACH_SIBLING(INPUT, codes) OWN_LOADER(int, codes_load) OWN_LOADER(uvec4, codes_bits)
EACH_SIBLING(INPUT, scales) OWN_LOADER(float, scales_load)
#endif
#ifdef first_zeros_DTYPE
#define zeros_DTYPE own
EACH_SIBLING(INPUT, zeros) OWN_LOADER(VALUE(first_zeros), zeros_load)
#endif
#ifdef first_bias_DTYPE
#define bias_DTYPE own
EACH_SIBLING(INPUT, bias) OWN_LOADER(float, bias_load) OWN_LOADER(vec4, bias_load4)
#endif
#ifdef first_y_DTYPE
#define y_DTYPE own
EACH_SIBLING(OUTPUT, y) OWN_STORER(float, y_store) OWN_STORER(vec4, y_store4)
#endif
#endif
