"""The discrete Fourier transform, made of matrix products. A complex Matrix is a pair of real ones.

A short transform is one product with a table of sines and cosines. A long one is split into two shorter ones (Cooley
and Tukey), and a long prime length becomes a convolution (Bluestein), so memory grows only with the length.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from pumice.engine.ir.spec import INT64
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, padding, sequences

Complex: TypeAlias = tuple[Matrix, Matrix]

_DIRECT = 512  # the longest transform that is one product


def _turned(steps: Matrix, period: int, like: Matrix) -> Complex:
    """exp(-2πi × steps / period). Whole quarter turns are taken out as integers, so zeros and ones come out exact."""
    quarters, rest = steps * 4 // period % 4, steps * 4 % period
    angle = math.pi / 2 / period
    cosine, sine = (arithmetic.sin(part.astype(like.dtype) * angle) for part in (period - rest, rest))
    # With q quarter turns, the factor is (-i) ** q.
    real, imaginary = (1 - quarters) * (1 - quarters % 2), (quarters - 2) * (quarters % 2)
    return cosine * real + sine * imaginary, cosine * imaginary - sine * real


def _count(n: int, like: Matrix) -> Matrix:
    return sequences.arange(0, 1, n, INT64, like.engine)


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def transform(real: Matrix, imaginary: Matrix | None, bins: int | None = None) -> Complex:
    """The DFT along the last axis. `bins` keeps only the first frequencies."""
    n = int(real.shape[-1])
    if n <= _DIRECT:
        table = _turned(_count(n, real).unsqueeze(1) * _count(n if bins is None else bins, real), n, real)
        if imaginary is None:
            return real @ table[0], real @ table[1]
        return real @ table[0] - imaginary @ table[1], real @ table[1] + imaginary @ table[0]
    factor = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0)
    result = _split(real, imaginary, factor) if factor > 1 else _as_convolution(real, imaginary)
    return result[0][..., :bins], result[1][..., :bins]


def inverse(real: Matrix, imaginary: Matrix | None) -> Complex:
    """The inverse DFT along the last axis, as the conjugate of the conjugate's DFT."""
    result, n = transform(real, None if imaginary is None else -imaginary), real.shape[-1]
    return result[0] / n, result[1] / -n


def _split(real: Matrix, imaginary: Matrix | None, rows: int) -> Complex:
    *batch, n = real.shape

    def columns_of(x: Matrix) -> Matrix:
        return x.reshape(*batch, rows, n // rows).transpose(-2, -1)

    down = transform(columns_of(real), None if imaginary is None else columns_of(imaginary))
    a, b = _times(down, _turned(_count(n // rows, real).unsqueeze(1) * _count(rows, real), n, real))
    a, b = transform(a.transpose(-2, -1), b.transpose(-2, -1))
    return a.transpose(-2, -1).flatten(-2), b.transpose(-2, -1).flatten(-2)


def _as_convolution(real: Matrix, imaginary: Matrix | None) -> Complex:
    n = int(real.shape[-1])
    size = 1 << (2 * n - 2).bit_length()
    chirp = _turned(_count(n, real) ** 2, 2 * n, real)
    a, b = (real * chirp[0], real * chirp[1]) if imaginary is None else _times((real, imaginary), chirp)
    signal = transform(padding.pad(a, (0, size - n)), padding.pad(b, (0, size - n)))
    distances = arithmetic.minimum(_count(size, real), size - _count(size, real))
    a, b = inverse(*_times(signal, transform(*_turned(-(distances**2), 2 * n, real))))
    return _times((a[..., :n], b[..., :n]), chirp)
