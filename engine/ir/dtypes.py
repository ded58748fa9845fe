"""Element types that NumPy lacks, and the name of every dtype.

A Format, such as bfloat16, has the `name`, `kind` and `itemsize` of a NumPy dtype, which is all that code for the
device asks of one. On the host its values are held in a NumPy dtype that has them all, such as float32.
shaders/common/formats.glsl has the same encodings for the device.

Packed weights are stored in groups that fill a byte, and a group counts as one element: uint4x2[576, 16] is 576 rows
of 32 numbers in 9,216 bytes. So strides, offsets and extents need no case of their own. To NumPy such a type is a
record with one field, which holds the byte and refuses all arithmetic.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

UINT4X2 = np.dtype([("uint4x2", "u1")])  # two numbers from 0 to 15, the first in the low bits


class Format:
    """It also has the limits that `np.finfo` or `np.iinfo` would give. It equals its name, as a NumPy dtype does."""

    names = None
    kind, itemsize, host = "f", 1, np.dtype("float32")
    min: float
    max: float

    def __init__(self, name: str) -> None:
        self.name = name

    def encode(self, values: Array) -> Array:
        """The stored codes, as unsigned integers."""
        raise NotImplementedError

    def decode(self, codes: Array) -> Array:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.dtype) and other.isbuiltin == 1:  # NumPy is slow to give a name
            return False
        return self.name == (other.name if isinstance(other, np.dtype | Format) else other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"dtype({self.name!r})"


class _BFloat16(Format):
    """The upper half of a float32."""

    itemsize, eps, tiny = 2, 2.0**-7, 2.0**-126
    max = (2 - eps) * 2.0**127
    min = -max

    def encode(self, values: Array) -> Array:
        values = values.astype(np.float32, copy=False)
        bits = values.view(np.uint32)
        nearest = bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1)) >> np.uint32(16)
        return np.where(np.isnan(values), 0x7FC0, nearest).astype(np.uint16)

    def decode(self, codes: Array) -> Array:
        return np.asarray(codes.astype(np.uint32) << np.uint32(16)).view(np.float32)


class _SmallFloat(Format):
    """A float in a byte. `top` is the code of the largest finite value, and `sign` the sign bit, if it has one.

    A value beyond the range gets the next code: an infinity, or NaN. A format with neither saturates.
    """

    def __init__(self, name: str, fraction: int, bias: int, top: int, nan: int | None, sign: int = 0x80) -> None:
        super().__init__(name)
        self._fraction, self._bias, self._top, self._nan, self._sign = fraction, bias, top, nan, sign
        self.eps, self.tiny = 2.0**-fraction, 2.0 ** (1 - bias)
        self.max = self._magnitude(top)
        self.min = -self.max if sign else self._magnitude(0)

    def _magnitude(self, code: int) -> float:
        exponent, part = divmod(code, 1 << self._fraction)
        is_normal = exponent > 0 or not self._fraction
        return (is_normal + part * self.eps) * 2.0 ** (exponent + (not is_normal) - self._bias)

    @functools.cached_property
    def _magnitudes(self) -> Array:
        return np.array([self._magnitude(code) for code in range(self._top + 2)])

    def encode(self, values: Array) -> Array:
        values = values.astype(np.float64)
        size, halfway = np.abs(values), (self._magnitudes[:-1] + self._magnitudes[1:]) / 2
        codes = np.searchsorted(halfway, size, "right")
        if self._fraction:  # a tie goes to the even code
            codes = np.where(codes % 2, np.searchsorted(halfway, size), codes)
        is_negative = np.signbit(values) & ((codes > 0) | (self._nan != self._sign))
        if self._nan is None:
            return np.where(np.isnan(values), 0, np.minimum(codes, self._top) | is_negative * self._sign).astype("u1")
        is_nan = np.isnan(values) | ((values < 0) & (not self._sign))
        return np.where(is_nan, self._nan, codes | is_negative * self._sign).astype("u1")

    def decode(self, codes: Array) -> Array:
        table = np.full(256, np.nan, self.host)
        has_infinity = self._nan is not None and self._nan > self._top + 1
        sizes = [*self._magnitudes[:-1], *[np.inf] * has_infinity]
        table[self._sign :][: len(sizes)] = np.negative(sizes)
        table[: len(sizes)] = sizes
        if self._nan is not None:
            table[self._nan] = np.nan
        return np.asarray(table[codes])


class _SmallInteger(Format):
    """An integer in the low bits of a byte."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.kind, self.host, self._count = name[0], np.dtype(f"{name[0]}1"), 1 << int(name[-1])
        self.min = -self._count // 2 if self.kind == "i" else 0
        self.max = self.min + self._count - 1

    def encode(self, values: Array) -> Array:
        return np.asarray(values.astype(np.int64) % self._count, np.uint8)

    def decode(self, codes: Array) -> Array:
        return np.asarray((codes.astype(np.int16) - self.min) % self._count + self.min, self.host)


BFLOAT16 = cast(DType, _BFloat16("bfloat16"))
# These are for storage. A Matrix of one can be converted, viewed, joined and indexed.
SMALL_DTYPES = cast(
    "tuple[DType, ...]",
    (
        _SmallFloat("float8_e4m3fn", fraction=3, bias=7, top=0x7E, nan=0x7F),
        _SmallFloat("float8_e4m3fnuz", fraction=3, bias=8, top=0x7F, nan=0x80),
        _SmallFloat("float8_e5m2", fraction=2, bias=15, top=0x7B, nan=0x7F),
        _SmallFloat("float8_e5m2fnuz", fraction=2, bias=16, top=0x7F, nan=0x80),
        _SmallFloat("float8_e8m0fnu", fraction=0, bias=127, top=0xFE, nan=0xFF, sign=0),
        _SmallFloat("float4_e2m1fn", fraction=1, bias=1, top=7, nan=None, sign=8),
        *map(_SmallInteger, ("int4", "uint4", "int2", "uint2")),
    ),
)
FORMATS = {dtype.name: dtype for dtype in (BFLOAT16, *SMALL_DTYPES)}


def name_of(dtype: DType) -> str:
    return dtype.names[0] if dtype.names else dtype.name


def named(name: str) -> DType:
    return FORMATS[name] if name in FORMATS else UINT4X2 if name == "uint4x2" else np.dtype(name)


def dtype_of(array: Any) -> DType:
    """The dtype of a Matrix, or that which an array would have as one. The package ml_dtypes has arrays of Formats."""
    dtype: DType = array.dtype
    return FORMATS.get(dtype.name, dtype) if getattr(dtype, "isbuiltin", 0) == 2 else dtype


def host_dtype(dtype: DType) -> DType:
    """The NumPy dtype in which the host holds these values."""
    return getattr(dtype, "host", dtype)


def info(dtype: DType) -> Any:
    """`np.finfo` or `np.iinfo`, for any dtype of numbers."""
    return dtype if isinstance(dtype, Format) else np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a dtype, which are the maximum and the minimum of no elements."""
    if dtype.kind in "iu":
        return info(dtype).min, info(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)


def holds(wide: DType, narrow: DType) -> bool:
    """Whether a float dtype has room for another's values. Neither of float16 and bfloat16 has for the other's."""
    return wide == narrow or wide.itemsize > narrow.itemsize


def encoded(array: Array, dtype: DType) -> Array:
    """The values in that dtype, as an array whose bytes the device reads."""
    if array.dtype is dtype:
        return array
    with np.errstate(all="ignore"):
        if not isinstance(dtype, Format):
            return array.astype(dtype, copy=False)
        return array.view(f"u{dtype.itemsize}") if dtype == array.dtype else dtype.encode(array)


def decoded(codes: Array, dtype: DType) -> Array:
    return dtype.decode(codes) if isinstance(dtype, Format) else codes


def rounded_to(array: Array, dtype: DType) -> Array:
    """`array.astype(dtype)`, held in the host's dtype."""
    return decoded(encoded(np.asarray(array), dtype), dtype)


def require_unpacked(dtype: DType) -> None:
    if dtype.names:
        raise TypeError(
            f"a Matrix of {name_of(dtype)} holds packed 4-bit weights, which only quantized_linear and "
            "quantized_embedding can read. Give this operator a Matrix of numbers."
        )
