"""The logarithm and the exponential in the forms that keep their precision near zero."""

from __future__ import annotations

from functools import partial

import numpy as np

from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.arithmetic import exp, unary_samples
from pumice.ml.pointwise import Elementwise, Saved


def log1p(x: Matrix) -> Matrix:
    """log(1 + x)."""
    return Log1p.call(x)


class Log1p(Elementwise, name="log1p"):
    glsl, numpy, domain, saves = "op_log1p({0})", np.log1p, "floats", (0,)
    samples = partial(unary_samples, log1p, low=-0.5)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad / (saved[0] + 1)  # type: ignore[no-any-return]


def expm1(x: Matrix) -> Matrix:
    """exp(x) - 1."""
    return Expm1.call(x)


class Expm1(Elementwise, name="expm1"):
    glsl, numpy, domain, saves = "op_expm1({0})", np.expm1, "floats", (0,)
    samples = partial(unary_samples, expm1)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * exp(saved[0])
