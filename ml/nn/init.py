"""Fills a Matrix in place with starting values, recording no gradient. `pm.manual_seed` seeds the random ones."""

import math

from pumice.engine.ir.spec import sum_dtype
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.arithmetic import multiply_add
from pumice.ml.ops.noise import rand, randn

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]


def constant_(x: Matrix, value: float) -> Matrix:
    """Fill x with one value."""
    arguments.matrices("constant_", x=x)
    x.detach().copy_(value)
    return x


def zeros_(x: Matrix) -> Matrix:
    """Fill x with zeros."""
    return constant_(x, 0)


def ones_(x: Matrix) -> Matrix:
    """Fill x with ones."""
    return constant_(x, 1)


def uniform_(x: Matrix, a: float = 0.0, b: float = 1.0) -> Matrix:
    """Fill x with uniform random numbers from a to b."""
    arguments.matrices("uniform_", x=x)
    a = real("uniform_", "a", a, -math.inf)
    width = real("uniform_", "b", b, a) - a
    dtype = sum_dtype(arguments.floats("uniform_", x=x._spec))
    x.detach().copy_(multiply_add(rand(x.shape, dtype, engine=x.engine), width, a))
    return x


def normal_(x: Matrix, mean: float = 0.0, std: float = 1.0) -> Matrix:
    """Fill x with normal random numbers."""
    arguments.matrices("normal_", x=x)
    mean, std = real("normal_", "mean", mean, -math.inf), real("normal_", "std", std)
    dtype = sum_dtype(arguments.floats("normal_", x=x._spec))
    x.detach().copy_(multiply_add(randn(x.shape, dtype, engine=x.engine), std, mean))
    return x
