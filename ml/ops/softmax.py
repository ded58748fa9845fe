"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import Array, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.rows import RowProgram, Stage, can_follow_rows, map_rows
from pumice.ml.operator import Operator, apply
from pumice.ml.samples import BadSample, Sample, constant, draw, image


def softmax(x: Matrix, axis: int = -1) -> Matrix:
    """exp(x), scaled so that it sums to 1 along the axis.

    >>> pm.softmax(pm.matrix([3.0, 3.0])).tolist()
    [0.5, 0.5]
    """
    return Softmax.call(x, axis)


def log_softmax(x: Matrix, axis: int = -1) -> Matrix:
    """The logarithm of softmax, which stays finite where softmax rounds to zero."""
    return LogSoftmax.call(x, axis)


def log_softmax_reference(x: Array, axes: Shape) -> Array:
    lowered = x - x.max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(lowered - np.log(np.exp(lowered).sum(axes, keepdims=True)))


@dataclass(frozen=True)
class AlongAxis(Operator):
    axis: int
    tolerance = 16

    def axes(self, rank: int) -> Shape:
        return arguments.axes_in(self.name, self.axis, rank)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].shape[self.axis] if inputs[0].rank else 1

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 8 * inputs[0].size


class Exponential(AlongAxis):
    row_glsl: ClassVar[str]  # computes `factor` from `whole`, the sum of exp(x - top); `top` is the largest x
    glsl: ClassVar[str]  # assigns `value`, from x, `top` and `factor`
    fusion, saves_outputs = "root", True

    @classmethod
    def call(cls, x: Matrix, axis: int) -> Matrix:
        arguments.matrices(cls.name, x=x)
        return apply(cls(arguments.axis_in(cls.name, axis, x.ndim)), x)

    def infer(self, x: Spec) -> Spec:
        self.axes(x.rank)
        return x.like(dtype=arguments.floats(self.name, x=x))

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return can_follow_rows(output, operands)

    def lower(self, on: Lowering, x: View, y: View, epilogue: Epilogue | None = None) -> None:
        stages = [
            Stage("max", {"greatest": "x"}, {"top": "greatest"}),
            Stage("add", {"whole": "op_exp(x - top)"}, {"factor": self.row_glsl}),
        ]
        map_rows(on, RowProgram(self.axes(x.spec.rank), stages, self.glsl, {"x": x}), y, epilogue)


class Softmax(Exponential, name="softmax"):
    row_glsl, glsl = "op_div(real(1), whole)", "value = op_mul(op_exp(x - top), factor);"

    def reference(self, x: Array) -> Array:
        return np.asarray(np.exp(log_softmax_reference(x, self.axes(x.ndim))))

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(SoftmaxBackward(self.axis), node.output(), node.grad)]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(softmax, draw(3, 1000, low=900, high=910))
        yield Sample(softmax, image(2, 8, 3, 5), 1)
        yield Sample(softmax, constant(3, 2, values=(0, -np.inf, -np.inf, -np.inf, np.nan, 1)))
        yield Sample(softmax, draw(2, 0))
        yield BadSample(ValueError, "out of range", softmax, draw(2, 3), 2)
        yield BadSample(TypeError, "float dtype", softmax, draw(2, dtype="int32"))


class RowGradient(AlongAxis):
    """x's gradient, from the forward's result y and its gradient."""

    term: ClassVar[str]  # GLSL whose sum along the axis is `whole`
    glsl: ClassVar[str]  # the result, from y, `grad` and `whole`

    def infer(self, y: Spec, grad: Spec) -> Spec:
        return y.like()

    def lower(self, on: Lowering, y: View, grad: View, dx: View) -> None:
        stages = [Stage("add", {"total": self.term}, {"whole": "total"})]
        map_rows(on, RowProgram(self.axes(y.spec.rank), stages, f"value = {self.glsl};", {"y": y, "grad": grad}), dx)


class SoftmaxBackward(RowGradient, name="softmax_backward"):
    term, glsl = "grad * y", "y * (grad - whole)"

    def reference(self, y: Array, grad: Array) -> Array:
        return np.asarray(y * (grad - (grad * y).sum(self.axes(y.ndim), keepdims=True)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        y, grad = inputs
        return [y * 2 * np.abs(grad).max(initial=0)]


class LogSoftmax(Exponential, name="log_softmax"):
    row_glsl = "op_log(whole)"
    # Unless both steps are precise, a driver adds the logarithm to top, which swallows it.
    glsl = "precise real lowered = (x - top) - factor; value = lowered;"

    def reference(self, x: Array) -> Array:
        return log_softmax_reference(x, self.axes(x.ndim))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [1 + np.abs(finite(expected[0]))]

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(LogSoftmaxBackward(self.axis), node.output(), node.grad)]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(log_softmax, draw(5, 7, low=900, high=910), 0)
        yield Sample(log_softmax, draw(2, 3, values=(0, -np.inf, 200, 1, 2, 3)))


class LogSoftmaxBackward(RowGradient, name="log_softmax_backward"):
    term, glsl = "grad", "grad - op_exp(y) * whole"

    def reference(self, y: Array, grad: Array) -> Array:
        return np.asarray(grad - np.exp(y) * grad.sum(self.axes(y.ndim), keepdims=True))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        y, grad = inputs
        return [np.abs(grad) + np.exp(y) * np.abs(grad).sum(self.axes(y.ndim), keepdims=True)]
