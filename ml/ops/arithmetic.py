"""Elementwise arithmetic. Operands broadcast, and any but one may be a Python number."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array, Spec
from pumice.ml.core.matrix import Matrix, Operand
from pumice.ml.ops.creation import zeros_like
from pumice.ml.ops.logic import where
from pumice.ml.pointwise import Elementwise, Saved
from pumice.ml.samples import SPECIAL, BadSample, Sample, constant, draw, image

erf_reference = np.vectorize(math.erf, otypes=[np.float64])


def unary_samples(function: Callable[..., Matrix], low: float = -4, high: float = 4) -> Iterator[Sample]:
    yield Sample(function, image(2, 4, 3, 5, low=low, high=high))
    yield Sample(function, constant(1, 4, 3, 1, values=SPECIAL))


def _signed_samples(function: Callable[..., Matrix]) -> Iterator[Sample]:
    yield from unary_samples(function)
    yield Sample(function, draw(7, dtype="int64", low=-(2**40), high=2**40))


def _binary_samples(function: Callable[..., Matrix]) -> Iterator[Sample]:
    yield Sample(function, image(2, 4, 3, 5, low=-4), draw(4, 1, 1, low=0.5))
    yield Sample(function, constant(len(SPECIAL), 1, values=SPECIAL), constant(len(SPECIAL), values=SPECIAL))
    yield Sample(
        function, draw(7, dtype="int64", low=-(2**40), high=2**40), draw(7, dtype="int32", values=(3, -7, 1, 2))
    )


def add(a: Operand, b: Operand) -> Matrix:
    """a + b."""
    return Add.call(a, b)


class Add(Elementwise, name="add"):
    glsl, numpy = "op_add({0}, {1})", np.add

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from _binary_samples(add)
        yield Sample(add, draw(3, 5), 2)
        yield Sample(add, draw(0, 5), draw(5))
        yield Sample(add, draw(), draw(2, dtype="float32"))
        yield Sample(add, draw(2, 1, 3, 1, 2, 1, 3, 1), draw(3, 1, 2, 1, 2, 1, 2))
        yield Sample(add, draw(9, dtype="uint8", high=255), draw(9, dtype="uint8", high=255))
        yield Sample(add, draw(9, dtype="bool"), draw(9, dtype="bool"))
        yield Sample(add, draw(3, dtype="int32"), 0.5)
        yield BadSample(ValueError, "do not broadcast", add, draw(2, 3), draw(4))
        yield BadSample(TypeError, "pm.matrix", add, draw(2), np.ones(2))
        yield BadSample(ValueError, "does not fit int32", add, draw(2, dtype="int32"), 2**31)


def sub(a: Operand, b: Operand) -> Matrix:
    """a - b."""
    return Sub.call(a, b)


class Sub(Elementwise, name="sub"):
    glsl, numpy, domain = "op_sub({0}, {1})", np.subtract, "numbers"

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return -saved.grad if place else saved.grad

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from _binary_samples(sub)
        yield Sample(sub, 1, draw(3, 5))
        yield BadSample(TypeError, "must be numbers", sub, draw(2, dtype="bool"), draw(2, dtype="bool"))


def mul(a: Operand, b: Operand) -> Matrix:
    """a * b."""
    return Mul.call(a, b)


class Mul(Elementwise, name="mul"):
    glsl, numpy, saves = "op_mul({0}, {1})", np.multiply, (0, 1)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return mul(saved.grad, saved[1 - place])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from _binary_samples(mul)
        yield Sample(mul, draw(3, 5), 0.1)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Matrix:
    """a * b + c, as one dispatch."""
    return MultiplyAdd.call(a, b, c)


class MultiplyAdd(Elementwise, name="multiply_add"):
    glsl, domain, saves = "fma({0}, {1}, {2})", "floats", (0, 1)
    numpy = staticmethod(lambda a, b, c: a * b + c)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad if place == 2 else mul(saved.grad, saved[1 - place])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(multiply_add, image(2, 4, 3, 5), draw(4, 1, 1), draw(4, 1, 1))


def div(a: Operand, b: Operand) -> Matrix:
    """a / b. Integers give float32."""
    return Div.call(a, b)


class Div(Elementwise, name="div"):
    glsl, numpy, domain, saves = "op_div({0}, {1})", np.divide, "floats", (0, 1)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return mul(-saved.grad, div(saved[0], saved[1]) / saved[1]) if place else div(saved.grad, saved[1])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from _binary_samples(div)
        yield Sample(div, 2, draw(3, 5, low=0.5))


class Stepwise(Elementwise):
    """A function that is flat between its steps, so that its gradient is zero."""

    domain = "numbers"

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return zeros_like(saved.grad)


class Division(Elementwise):
    """A division whose result may be an integer. Integers have no infinity or NaN, so a Python 0 is refused."""

    def infer(self, *inputs: Spec) -> Spec:
        result = super().infer(*inputs)
        if result.dtype.kind != "f" and self.scalars[1] is not None and self.numbers() == [0]:
            raise ZeroDivisionError(f"{self.name}: {result.dtype} cannot be divided by zero")
        return result


def floor_divide(a: Operand, b: Operand) -> Matrix:
    """a // b. Integers divided by a Matrix give zero where it holds zero, as in NumPy."""
    return FloorDivide.call(a, b)


class FloorDivide(Division, Stepwise, name="floor_divide"):
    glsl, numpy = "op_floor_divide({0}, {1})", np.floor_divide

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        for dtype, high in (("float32", 50), ("int32", 50), ("int64", 2**50)):
            yield Sample(
                floor_divide,
                constant(40, dtype=dtype, low=-high, high=high),
                constant(40, dtype=dtype, values=(3, -7, 1, -2)),
            )


def remainder(a: Operand, b: Operand) -> Matrix:
    """a % b, with the sign of b."""
    return Remainder.call(a, b)


class Remainder(Division, name="remainder"):
    glsl, numpy, domain, saves = "op_remainder({0}, {1})", np.remainder, "numbers", (0, 1)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return -saved.grad * floor_divide(saved[0], saved[1]) if place else saved.grad

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        for dtype, high in ((None, 50), ("int32", 50), ("int64", 2**50)):
            yield Sample(
                remainder, draw(40, dtype=dtype, low=-high, high=high), draw(40, dtype=dtype, values=(3, -7, 1, -2))
            )


def pow(a: Operand, b: Operand) -> Matrix:
    """a ** b."""
    return Pow.call(a, b)


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.abs(b)))


class Pow(Elementwise, name="pow"):
    glsl, numpy, domain, saves = "op_pow({0}, {1})", staticmethod(_power), "numbers", (0, 1)
    tolerance = 64  # exp(b log a) magnifies the logarithm's error

    def gradient(self, saved: Saved, place: int) -> Matrix:
        a, b = saved[0], saved[1]
        if place:
            slope = pow(a, b) * (
                log(a) if isinstance(a, Matrix) else math.log(a) if a > 0 else math.nan if a else -math.inf
            )
            return saved.grad * where((b >= 0) & (a == 0), 0, slope)
        if isinstance(b, Matrix):
            return saved.grad * where(b == 0, 0, b * pow(a, b - 1))
        return saved.grad * (pow(a, b - 1) * b) if b else zeros_like(saved.grad)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(pow, image(2, 4, 3, 5, low=0.1), draw(4, 1, 1))
        yield from (Sample(pow, draw(3, 5), exponent) for exponent in (2, 3, 0))
        yield Sample(pow, 2.0, draw(3, 5))
        yield Sample(
            pow,
            constant(7, 1, values=(-2, -1, 0, 1, 0.5, np.inf, np.nan)),
            constant(6, values=(-3, 0, 0.5, 2, 17, np.nan)),
        )
        yield Sample(pow, draw(9, dtype="int64", low=-9, high=9), 15)


def maximum(a: Operand, b: Operand) -> Matrix:
    """The larger of each pair. NaN wins."""
    return Maximum.call(a, b)


def minimum(a: Operand, b: Operand) -> Matrix:
    """The smaller of each pair. NaN wins."""
    return Minimum.call(a, b)


class Maximum(Elementwise, name="maximum"):
    glsl, numpy, saves = "op_max({0}, {1})", np.maximum, (0, 1)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        own, other = saved[place], saved[1 - place]
        return where(own < other, 0, where(own == other, saved.grad * 0.5, saved.grad))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from _binary_samples(maximum)
        yield Sample(maximum, draw(4, values=(1, 2)), draw(4, values=(1,)))


class Minimum(Elementwise, name="minimum"):
    glsl, numpy, saves = "op_min({0}, {1})", np.minimum, (0, 1)
    samples = partial(_binary_samples, minimum)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        own, other = saved[place], saved[1 - place]
        return where(own > other, 0, where(own == other, saved.grad * 0.5, saved.grad))


def clamp(x: Matrix, min: Operand | None = None, max: Operand | None = None) -> Matrix:
    """x limited to the range from min to max, either of which may be left out."""
    if min is None and max is None:
        raise ValueError("clamp: give min, max or both")
    floats = _is_float(x) or _is_float(min) or _is_float(max)
    low = min if min is not None else -math.inf if floats else minimum(x, max)  # type: ignore[arg-type]
    return Clamp.call(x, low, max if max is not None else math.inf if floats else maximum(x, low))


def _is_float(x: object) -> bool:
    return isinstance(x, Matrix) and x._view.spec.dtype.kind == "f"


class Clamp(Elementwise, name="clamp"):
    glsl, domain, saves = "op_min(op_max({0}, {1}), {2})", "numbers", (0, 1, 2)
    numpy = staticmethod(lambda x, low, high: np.minimum(np.maximum(x, low), high))

    def gradient(self, saved: Saved, place: int) -> Matrix:
        x, low, high = saved[0], saved[1], saved[2]
        if place == 0:
            return where((x >= low) & (x <= high), saved.grad, 0)
        return where((x < low) & (low < high) if place == 1 else (x > high) | (high < low), saved.grad, 0)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(clamp, draw(3, 8), -1, 0.5)
        yield Sample(clamp, draw(3, 8), min=0)
        yield Sample(clamp, draw(3, 8), draw(8, high=0), draw(3, 1, low=0.1))
        yield Sample(clamp, draw(9, dtype="int64", low=-9, high=9), max=3)
        yield BadSample(ValueError, "give min, max or both", clamp, draw(2))


def neg(x: Matrix) -> Matrix:
    """-x."""
    return Neg.call(x)


class Neg(Elementwise, name="neg"):
    glsl, numpy, domain = "op_neg({0})", np.negative, "numbers"
    samples = partial(_signed_samples, neg)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return -saved.grad


def abs(x: Matrix) -> Matrix:
    """The magnitude."""
    return Abs.call(x)


class Abs(Elementwise, name="abs"):
    glsl, numpy, domain = "op_abs({0})", np.abs, "numbers"
    saves = (0,)
    samples = partial(_signed_samples, abs)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * sign(saved[0])


def exp(x: Matrix) -> Matrix:
    """e ** x."""
    return Exp.call(x)


class Exp(Elementwise, name="exp"):
    glsl, numpy, domain = "op_exp({0})", np.exp, "floats"
    saves_outputs = True
    samples = partial(unary_samples, exp)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * saved.result


def log(x: Matrix) -> Matrix:
    """The natural logarithm."""
    return Log.call(x)


class Log(Elementwise, name="log"):
    glsl, numpy, domain = "op_log({0})", np.log, "floats"
    saves = (0,)
    samples = partial(unary_samples, log, low=0.05)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return div(saved.grad, saved[0])


def sqrt(x: Matrix) -> Matrix:
    """The square root."""
    return Sqrt.call(x)


class Sqrt(Elementwise, name="sqrt"):
    glsl, numpy, domain = "op_sqrt({0})", np.sqrt, "floats"
    saves_outputs = True
    samples = partial(unary_samples, sqrt, low=0.05)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * 0.5 / saved.result


def rsqrt(x: Matrix) -> Matrix:
    """1 / sqrt(x)."""
    return Rsqrt.call(x)


class Rsqrt(Elementwise, name="rsqrt"):
    glsl, numpy, domain = "op_rsqrt({0})", staticmethod(lambda x: 1 / np.sqrt(x)), "floats"
    saves_outputs = True
    samples = partial(unary_samples, rsqrt, low=0.05)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * -0.5 * saved.result**3


def sin(x: Matrix) -> Matrix:
    """The sine, of radians."""
    return Sin.call(x)


class Sin(Elementwise, name="sin"):
    glsl, numpy, domain = "op_sin({0})", np.sin, "floats"
    saves = (0,)
    samples = partial(unary_samples, sin, -1000, 1000)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * cos(saved[0])


def cos(x: Matrix) -> Matrix:
    """The cosine, of radians."""
    return Cos.call(x)


class Cos(Elementwise, name="cos"):
    glsl, numpy, domain = "op_cos({0})", np.cos, "floats"
    saves = (0,)
    samples = partial(unary_samples, cos, -1000, 1000)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return -saved.grad * sin(saved[0])


def erf(x: Matrix) -> Matrix:
    """The error function."""
    return Erf.call(x)


class Erf(Elementwise, name="erf"):
    glsl, numpy, domain = "op_erf({0})", staticmethod(erf_reference), "floats"
    saves = (0,)
    samples = partial(unary_samples, erf)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return saved.grad * (2 / math.sqrt(math.pi)) * exp(-(saved[0] ** 2))


def sign(x: Matrix) -> Matrix:
    """-1, 0 or 1; 0 for NaN."""
    return Sign.call(x)


class Sign(Stepwise, name="sign"):
    glsl, numpy, domain = "op_sign({0})", staticmethod(lambda x: (x > 0) * 1 - (x < 0)), "numbers"
    samples = partial(_signed_samples, sign)


def floor(x: Matrix) -> Matrix:
    """Rounded down."""
    return Floor.call(x)


class Floor(Stepwise, name="floor"):
    glsl, numpy, domain = "op_floor({0})", np.floor, "numbers"
    samples = partial(unary_samples, floor)


def ceil(x: Matrix) -> Matrix:
    """Rounded up."""
    return Ceil.call(x)


class Ceil(Stepwise, name="ceil"):
    glsl, numpy, domain = "op_neg(op_floor(op_neg({0})))", np.ceil, "numbers"
    samples = partial(unary_samples, ceil)


def round(x: Matrix) -> Matrix:
    """Rounded to the nearest whole number, ties to even."""
    return Round.call(x)


class Round(Stepwise, name="round"):
    glsl, numpy, domain = "op_round({0})", np.round, "numbers"
    samples = partial(unary_samples, round)
