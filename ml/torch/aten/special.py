"""The complements of the error function, which keep their precision where 1 - erf(x) has none left."""

import functools
import math

import numpy as np

from pumice.engine.ir.spec import FLOAT32, FLOAT64, DType
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, near_zero
from pumice.ml.ops.logic import where
from pumice.ml.torch.table import implements

_MIDDLE = 4.0  # the x that is mapped to t = 0


def _exact(x: float) -> float:
    """erfcx on the host, for x >= 0. From 2 on, where the factors lose digits, it is Laplace's continued fraction."""
    if x < 2:
        return math.exp(x * x) * math.erfc(x)
    return 1 / math.sqrt(math.pi) / functools.reduce(lambda rest, k: x + k / 2 / rest, range(200, 0, -1), x)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Of (1 + x) erfcx(x) as a polynomial in t = (x - 4) / (x + 4), highest first. In t it is smooth up to infinity."""

    def scaled(t: float) -> float:
        return (1 + (x := _MIDDLE * (1 + t) / (1 - t))) * _exact(x)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled), degree)
    return [float(n) for n in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


def _of_magnitude(x: Matrix) -> Matrix:
    size = where(x < 0, -x, x)  # whose slope at zero, unlike that of abs, is 1
    t, (first, *rest) = 1 - 2 * _MIDDLE / (size + _MIDDLE), _coefficients(23 if x.dtype == FLOAT64 else 11)
    total = t * first
    for n in rest[:-1]:
        total = (total + n) * t
    y: Matrix = (total + rest[-1]) / (1 + size)
    return y


@implements("special_erfcx prims.erfcx")
def erfcx(x: Matrix, *, dtype: DType) -> Matrix:
    """exp(x * x) * erfc(x)."""
    x = x.astype(FLOAT64 if dtype == FLOAT64 else FLOAT32)
    y, left = _of_magnitude(x), where(x < 0, x, 0)  # An overflow on the unused side would make the gradient NaN.
    return where(x < 0, 2 * arithmetic.exp(left * left) - y, y)


@implements("erfc prims.erfc")
def erfc(x: Matrix, *, dtype: DType) -> Matrix:
    x = x.astype(FLOAT64 if dtype == FLOAT64 else FLOAT32)
    tail = arithmetic.exp(-x * x) * _of_magnitude(x)
    return where(x < 0, 2 - tail, tail)


@implements("special_log_ndtr")
def log_normal_below(x: Matrix, *, dtype: DType) -> Matrix:
    """In PyTorch's decomposition, the side that is not chosen overflows, and makes the gradient NaN."""
    t = x.astype(FLOAT64 if dtype == FLOAT64 else FLOAT32) * math.sqrt(0.5)
    half = _of_magnitude(t) / 2
    return where(t < 0, arithmetic.log(half) - t * t, near_zero.log1p(-arithmetic.exp(-t * t) * half))
