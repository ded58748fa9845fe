"""Activation functions. Each has a second contract for its gradient, so that a backward is one dispatch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.arithmetic import erf_reference, unary_samples
from pumice.ml.ops.logic import where
from pumice.ml.ops.writes import update
from pumice.ml.pointwise import Elementwise, Saved
from pumice.ml.samples import BadSample, Sample, draw, image


class Activation(Elementwise):
    domain = "floats"


class Slope(Elementwise):
    """The incoming gradient, which is the first operand, times an activation's derivative."""

    domain, cancels = "floats", True


def sigmoid_reference(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def relu(x: Matrix, inplace: bool = False) -> Matrix:
    """max(x, 0). With `inplace`, here and in the other activations, the result is written into x.

    >>> pm.relu(pm.matrix([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    return update("relu", Relu.call, x) if inplace else Relu.call(x)


class Relu(Elementwise, name="relu"):
    glsl, numpy, domain = "op_max({0}, {T}(0))", staticmethod(lambda x: np.maximum(x, 0)), "numbers"
    saves_outputs = True  # so that the input is not saved, and fusion can keep it out of memory

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return ReluSlope.call(saved.grad, saved.result)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from unary_samples(relu)
        yield Sample(relu, draw(4, values=(0, 1, -1, 0)))
        yield Sample(relu, draw(7, dtype="int64"))
        yield BadSample(TypeError, "must be a Matrix", relu, 1.0)


class ReluSlope(Slope, name="relu_backward"):
    glsl, numpy, cancels = "({1} <= 0 ? {T}(0) : {0})", staticmethod(lambda g, y: np.where(y <= 0, 0, g)), False


def relu6(x: Matrix, inplace: bool = False) -> Matrix:
    """x limited to the range from 0 to 6."""
    return update("relu6", Relu6.call, x) if inplace else Relu6.call(x)


class Relu6(Activation, name="relu6"):
    glsl, numpy, saves_outputs = "op_min(op_max({0}, {T}(0)), {T}(6))", staticmethod(lambda x: np.clip(x, 0, 6)), True
    survives_writes = True
    samples = partial(unary_samples, relu6, high=9)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return where((saved.result > 0) & (saved.result < 6), saved.grad, 0)


def leaky_relu(x: Matrix, negative_slope: float = 0.01, inplace: bool = False) -> Matrix:
    """x where it is positive, and negative_slope * x elsewhere."""
    arguments.matrices("leaky_relu", x=x)
    rising = isinstance(negative_slope, int | float) and negative_slope >= 0
    call = RisingRelu.call if rising else LeakyRelu.call
    return update("leaky_relu", call, x, negative_slope) if inplace else call(x, negative_slope)


def prelu(x: Matrix, weight: Matrix) -> Matrix:
    """Leaky ReLU with a learned slope: a single one, or one for each channel (axis 1)."""
    arguments.matrices("prelu", x=x, weight=weight)
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or weight.size not in (1, channels):
        raise ValueError(f"prelu: weight has shape {weight.shape}, but x {x.shape} needs (1,) or ({channels},)")
    return LeakyRelu.call(x, weight.reshape((-1, *[1] * (x.ndim - 2)) if x.ndim else ()))


class LeakyRelu(Activation, name="prelu"):
    saves: ClassVar[tuple[int, ...]]
    glsl, numpy, saves = "({0} > 0 ? {0} : {0} * {1})", staticmethod(lambda x, s: np.where(x > 0, x, x * s)), (0, 1)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        if place:
            return where(saved[0] > 0, 0, saved.grad * saved[0])
        return LeakyReluSlope.call(saved.grad, saved[0], saved[1])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from unary_samples(leaky_relu)
        yield Sample(leaky_relu, draw(3, 5), -0.3)
        yield Sample(prelu, image(2, 4, 3, 5), draw(4))
        yield Sample(prelu, draw(5), draw(1))
        yield BadSample(ValueError, r"needs \(1,\) or \(4,\)", prelu, draw(2, 4, 3), draw(3))


class RisingRelu(LeakyRelu, name="leaky_relu"):
    """Leaky ReLU with a slope that is not negative. Its result has its input's sign, so the input is not saved."""

    saves: ClassVar[tuple[int, ...]] = ()
    saves_outputs = survives_writes = True

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return LeakyReluSlope.call(saved.grad, saved.result, saved[1])


class LeakyReluSlope(Slope, name="leaky_relu_backward"):
    glsl, cancels = "({1} > 0 ? {0} : {0} * {2})", False
    numpy = staticmethod(lambda g, x, s: np.where(x > 0, g, g * s))


def elu(x: Matrix, alpha: float = 1.0, inplace: bool = False) -> Matrix:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    arguments.matrices("elu", x=x)
    return update("elu", Elu.call, x, alpha) if inplace else Elu.call(x, alpha)


class Elu(Activation, name="elu"):
    glsl, saves = "({0} > 0 ? {0} : {1} * op_expm1({0}))", (0,)
    numpy = staticmethod(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)))
    samples = partial(unary_samples, elu)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return EluSlope.call(saved.grad, saved[0], saved[1])


class EluSlope(Slope, name="elu_backward"):
    glsl = "({1} > 0 ? {0} : {0} * {2} * op_exp({1}))"
    numpy = staticmethod(lambda g, x, alpha: np.where(x > 0, g, g * alpha * np.exp(x)))


def sigmoid(x: Matrix) -> Matrix:
    """1 / (1 + exp(-x))."""
    return Sigmoid.call(x)


class Sigmoid(Activation, name="sigmoid"):
    glsl, numpy, saves_outputs = "op_sigmoid({0})", staticmethod(sigmoid_reference), True
    samples = partial(unary_samples, sigmoid)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return SigmoidSlope.call(saved.grad, saved.result)


class SigmoidSlope(Slope, name="sigmoid_backward"):
    glsl, numpy = "({0} * {1} * (1 - {1}))", staticmethod(lambda g, y: g * y * (1 - y))


def tanh(x: Matrix) -> Matrix:
    """The hyperbolic tangent."""
    return Tanh.call(x)


class Tanh(Activation, name="tanh"):
    glsl, numpy, saves_outputs = "op_tanh({0})", np.tanh, True
    samples = partial(unary_samples, tanh)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return TanhSlope.call(saved.grad, saved.result)


class TanhSlope(Slope, name="tanh_backward"):
    glsl, numpy = "({0} * (1 - {1} * {1}))", staticmethod(lambda g, y: g * (1 - y * y))


def softplus(x: Matrix, beta: float = 1.0, threshold: float = 20.0) -> Matrix:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above the threshold."""
    arguments.matrices("softplus", x=x)
    return Softplus.call(x, beta, threshold)


class Softplus(Activation, name="softplus"):
    glsl = "({0} * {1} > {2} ? {0} : (op_max({0} * {1}, {T}(0)) + op_log1p(op_exp(-abs({0} * {1})))) / {1})"
    numpy = staticmethod(lambda x, beta, most: np.where(x * beta > most, x, np.logaddexp(x * beta, 0) / beta))
    saves = (0,)
    samples = partial(unary_samples, softplus)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        scaled = saved[0] * saved[1]
        return where(scaled > saved[2], saved.grad, saved.grad * sigmoid(scaled))


def silu(x: Matrix, inplace: bool = False) -> Matrix:
    """x * sigmoid(x)."""
    return update("silu", Silu.call, x) if inplace else Silu.call(x)


class Silu(Activation, name="silu"):
    glsl, saves, cancels = "op_mul({0}, op_sigmoid({0}))", (0,), True
    numpy = staticmethod(lambda x: x * sigmoid_reference(x))
    samples = partial(unary_samples, silu)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return SiluSlope.call(saved.grad, saved[0])


class SiluSlope(Slope, name="silu_backward"):
    glsl = "({0} * op_sigmoid({1}) * (1 + {1} * (1 - op_sigmoid({1}))))"
    numpy = staticmethod(lambda g, x: g * sigmoid_reference(x) * (1 + x * (1 - sigmoid_reference(x))))


def gelu(x: Matrix, approximate: str = "none") -> Matrix:
    """x times the normal distribution's probability below x; `approximate="tanh"` takes the usual estimate of it."""
    arguments.one_of("gelu", "approximate", approximate, ("none", "tanh"))
    return (Gelu if approximate == "none" else GeluTanh).call(x)


def _normal_below(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * erf_reference(x / np.sqrt(2)))


class Gelu(Activation, name="gelu"):
    glsl, saves, cancels = "op_mul({0}, normal_below({0}))", (0,), True
    numpy = staticmethod(lambda x: x * _normal_below(x))

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return GeluSlope.call(saved.grad, saved[0])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(gelu, image(2, 4, 3, 5, low=-6, high=6))
        yield BadSample(ValueError, "approximate must be one of", gelu, draw(2), approximate="fast")


class GeluSlope(Slope, name="gelu_backward"):
    glsl = "({0} * (normal_below({1}) + {1} * op_exp(-0.5 * {1} * {1}) * {T}(0.3989422804014327lf)))"
    numpy = staticmethod(lambda g, x: g * (_normal_below(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)))


# 0.5 + 0.5 tanh(u) is sigmoid(2u), and 2u is x (A + B x²).
_A, _B = 1.5957691216057308, 0.07135481627260025
_GATE = "op_sigmoid(@ * ({T}(1.5957691216057308lf) + {T}(0.07135481627260025lf) * @ * @))"


def _gate(x: Array) -> Array:
    return sigmoid_reference(x * (_A + _B * x * x))


class GeluTanh(Activation, name="gelu_tanh"):
    glsl, saves, cancels = f"op_mul(@, {_GATE})".replace("@", "{0}"), (0,), True
    numpy = staticmethod(lambda x: x * _gate(x))

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return GeluTanhSlope.call(saved.grad, saved[0])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(gelu, image(2, 4, 3, 5, low=-6, high=6), approximate="tanh")


class GeluTanhSlope(Slope, name="gelu_tanh_backward"):
    glsl = f"({{0}} * {_GATE} * (1 + @ * (1 - {_GATE}) * ({{T}}({_A}lf) + {{T}}({3 * _B}lf) * @ * @)))".replace(
        "@", "{1}"
    )
    numpy = staticmethod(lambda g, x: g * _gate(x) * (1 + x * (1 - _gate(x)) * (_A + 3 * _B * x * x)))
    tolerance = 64  # 1 - gate is multiplied by a cube


def hardsigmoid(x: Matrix, inplace: bool = False) -> Matrix:
    """x / 6 + 1/2, limited to the range from 0 to 1."""
    return update("hardsigmoid", Hardsigmoid.call, x) if inplace else Hardsigmoid.call(x)


class Hardsigmoid(Activation, name="hardsigmoid"):
    glsl, saves = "(op_min(op_max({0} + 3, {T}(0)), {T}(6)) / 6)", (0,)
    numpy = staticmethod(lambda x: np.clip(x + 3, 0, 6) / 6)
    samples = partial(unary_samples, hardsigmoid)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return where(abs(saved[0]) < 3, saved.grad / 6, 0)


def hardswish(x: Matrix, inplace: bool = False) -> Matrix:
    """x * hardsigmoid(x)."""
    return update("hardswish", Hardswish.call, x) if inplace else Hardswish.call(x)


class Hardswish(Activation, name="hardswish"):
    glsl, saves = f"op_mul({{0}}, {Hardsigmoid.glsl})", (0,)
    numpy = staticmethod(lambda x: x * np.clip(x + 3, 0, 6) / 6)

    def gradient(self, saved: Saved, place: int) -> Matrix:
        return HardswishSlope.call(saved.grad, saved[0])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from unary_samples(hardswish)
        yield Sample(hardswish, draw(3, values=(-3, 0, 3)))


class HardswishSlope(Slope, name="hardswish_backward"):
    glsl = "({1} <= -3 ? {T}(0) : {1} < 3 ? {0} * ({1} / 3 + 0.5) : {0})"
    numpy = staticmethod(lambda g, x: np.where(x <= -3, 0, np.where(x < 3, g * (x / 3 + 0.5), g)))
