"""Comparisons, bitwise operators, and choosing by a mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from pumice.engine.ir.dtypes import info
from pumice.engine.ir.spec import BOOL, DType, Spec
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix, Operand
from pumice.ml.pointwise import Elementwise, Saved
from pumice.ml.samples import SPECIAL, BadSample, Sample, draw, image


def _comparison_samples(function: Callable[..., Matrix]) -> Iterator[Sample]:
    yield Sample(function, draw(len(SPECIAL), 1, values=SPECIAL), draw(len(SPECIAL), values=SPECIAL))
    yield Sample(function, draw(5, dtype="int64", values=(2**32, -(2**32), 0, 2**32 + 1, -1)), 2**32)


def _special_samples(function: Callable[..., Matrix]) -> Iterator[Sample]:
    yield Sample(function, draw(len(SPECIAL), values=SPECIAL))


def _bitwise_samples(function: Callable[..., Matrix]) -> Iterator[Sample]:
    yield Sample(function, draw(9, dtype="bool"), draw(9, dtype="bool"))
    yield Sample(function, draw(9, dtype="int64", low=-(2**40), high=2**40), -6)
    yield BadSample(TypeError, "bools or integers", function, draw(2), 1)


def eq(a: Operand, b: Operand) -> Matrix:
    """a == b."""
    return Equal.call(a, b)


class Equal(Elementwise, name="equal"):
    glsl, numpy, compares = "op_equal({0}, {1})", np.equal, True
    samples = partial(_comparison_samples, eq)


def ne(a: Operand, b: Operand) -> Matrix:
    """a != b."""
    return NotEqual.call(a, b)


class NotEqual(Elementwise, name="not_equal"):
    glsl, numpy, compares = "!op_equal({0}, {1})", np.not_equal, True
    samples = partial(_comparison_samples, ne)


def lt(a: Operand, b: Operand) -> Matrix:
    """a < b."""
    return Less.call(a, b)


class Less(Elementwise, name="less"):
    glsl, numpy, compares = "op_less({0}, {1})", np.less, True
    samples = partial(_comparison_samples, lt)


def le(a: Operand, b: Operand) -> Matrix:
    """a <= b."""
    return LessEqual.call(a, b)


class LessEqual(Elementwise, name="less_equal"):
    glsl, numpy, compares = "op_less_equal({0}, {1})", np.less_equal, True
    samples = partial(_comparison_samples, le)


def gt(a: Operand, b: Operand) -> Matrix:
    """a > b."""
    return Greater.call(a, b)


class Greater(Elementwise, name="greater"):
    glsl, numpy, compares = "op_less({1}, {0})", np.greater, True
    samples = partial(_comparison_samples, gt)


def ge(a: Operand, b: Operand) -> Matrix:
    """a >= b."""
    return GreaterEqual.call(a, b)


class GreaterEqual(Elementwise, name="greater_equal"):
    glsl, numpy, compares = "op_less_equal({1}, {0})", np.greater_equal, True
    samples = partial(_comparison_samples, ge)


def isnan(x: Matrix) -> Matrix:
    """Where x is NaN."""
    return IsNan.call(x)


class IsNan(Elementwise, name="isnan"):
    glsl, numpy, domain, compares = "isnan({0})", np.isnan, "floats", True
    samples = partial(_special_samples, isnan)


def isinf(x: Matrix) -> Matrix:
    """Where x is infinite."""
    return IsInf.call(x)


class IsInf(Elementwise, name="isinf"):
    glsl, numpy, domain, compares = "isinf({0})", np.isinf, "floats", True
    samples = partial(_special_samples, isinf)


def bitwise_and(a: Operand, b: Operand) -> Matrix:
    """a & b."""
    return BitwiseAnd.call(a, b)


class BitwiseAnd(Elementwise, name="bitwise_and"):
    glsl, numpy, domain = "({0} & {1})", np.bitwise_and, "integers"
    samples = partial(_bitwise_samples, bitwise_and)


def bitwise_or(a: Operand, b: Operand) -> Matrix:
    """a | b."""
    return BitwiseOr.call(a, b)


class BitwiseOr(Elementwise, name="bitwise_or"):
    glsl, numpy, domain = "({0} | {1})", np.bitwise_or, "integers"
    samples = partial(_bitwise_samples, bitwise_or)


def bitwise_xor(a: Operand, b: Operand) -> Matrix:
    """a ^ b."""
    return BitwiseXor.call(a, b)


class BitwiseXor(Elementwise, name="bitwise_xor"):
    glsl, numpy, domain = "({0} ^ {1})", np.bitwise_xor, "integers"
    samples = partial(_bitwise_samples, bitwise_xor)


def bitwise_not(x: Matrix) -> Matrix:
    """~x."""
    return bitwise_xor(x, info(x.dtype).max if x.dtype.kind == "u" else True if x.dtype.kind == "b" else -1)


def where(condition: Matrix, a: Operand, b: Operand) -> Matrix:
    """a where the condition holds, and b elsewhere.

    >>> pm.where(pm.matrix([True, False]), 1.0, pm.matrix([5.0, 6.0])).tolist()
    [1.0, 6.0]
    """
    arguments.matrices("where", condition=condition)
    return Where.call(condition, a, b)


class Where(Elementwise, name="where"):
    glsl, numpy, saves = "({0} != {T}(0) ? {1} : {2})", staticmethod(np.where), (0,)

    def working_dtype(self, inputs: Sequence[Spec]) -> DType:
        if inputs[0].dtype != BOOL:
            raise TypeError(f"where: condition must be bool, not {inputs[0].dtype}. Make one with a comparison.")
        return super().working_dtype(inputs[1:])

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return where(saved[0], saved.grad, 0) if place == 1 else where(saved[0], 0, saved.grad)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(where, draw(3, 5, dtype="bool"), image(2, 4, 3, 5), draw(4, 1, 1))
        yield Sample(where, draw(6, dtype="bool"), draw(6), -np.inf)
        yield Sample(where, draw(6, dtype="bool"), 2**40, draw(6, dtype="int64"))
        yield BadSample(TypeError, "must be bool", where, draw(2), 1, 0)
