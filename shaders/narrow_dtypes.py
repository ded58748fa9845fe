"""Writes the end of formats.glsl, which gives each narrow dtype the macros of its family."""

NAME = "narrow_dtypes.glsl"

_INTEGER = """
#define INPUT_{name}(t) INPUT_CODES(t, {size})
#define OUTPUT_{name}(t) OUTPUT_CODES(t, {size})
#define VALUE_{name} int
#define to_{name}(a) TO_INTEGER({name}, a)
"""
_FLOAT = """
#define INPUT_{name} INPUT_small_float
#define OUTPUT_{name} OUTPUT_small_float
#define VALUE_{name} float
#define VALUE4_{name} vec4
#define to_{name}(a) TO_FLOAT({name}, a)
"""
_INTEGER_BYTES = {"int16": 2, "uint16": 2, "int8": 1, "uint8": 1, "int4": 1, "uint4": 1, "int2": 1, "uint2": 1}
_FLOATS = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"


def source() -> str:
    integers = (_INTEGER.format(name=name, size=size) for name, size in _INTEGER_BYTES.items())
    return "".join([*integers, *(_FLOAT.format(name=name) for name in _FLOATS)])
