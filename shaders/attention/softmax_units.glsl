// Scores are kept in units of ln 2, except where that could overflow a mask's lowest finite value.
#ifdef FLOAT64
#define LOWEST (-1.7976931348623157e308lf)
#define UNIT 1
real power(real gap) { return op_exp(gap); }
#else
#define LOWEST (-3.4028234e38)
#define UNIT (FLOAT_MASK != 0 ? 1.0 : 1.442695041)
real power(real gap) { return exp2(FLOAT_MASK != 0 ? gap * 1.442695041 : gap); }
#endif
#ifdef NAN_IF_ALL_HIDDEN
#define FOR_NO_KEY real(uintBitsToFloat(0x7fc00000u))
#else
#define FOR_NO_KEY real(0)
#endif
real inverse_of(real whole) { return whole == 0 ? FOR_NO_KEY : 1 / whole; }
