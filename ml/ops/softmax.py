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
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.kernels.reducing import Total, reduce_elements
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.reductions import Max
from pumice.ml.samples import BadSample, Sample, draw, image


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

    def summed(self, on: Lowering, term: str, **reads: View) -> View:
        first = next(iter(reads.values())).spec
        axes, dtype = self.axes(first.rank), arguments.sum_dtype(first.dtype)
        whole = on.scratch(first.like([1 if axis in axes else n for axis, n in enumerate(first.shape)], dtype))
        totals = {"total": Total("add", term, dtype)}
        reduce_elements(on, first.shape, axes, totals, "whole = total;", reads=reads, writes={"whole": whole})
        return whole


@dataclass(frozen=True)
class Exponential(AlongAxis):
    glsl: ClassVar[str]  # y from x, its greatest value `top`, and `whole`, the sum of exp(x - top)
    saves_outputs = True

    @classmethod
    def call(cls, x: Matrix, axis: int) -> Matrix:
        arguments.matrices(cls.name, x=x)
        return apply(cls(arguments.axis_in(cls.name, axis, x.ndim)), x)

    def infer(self, x: Spec) -> Spec:
        self.axes(x.rank)
        return x.like(dtype=arguments.floats(self.name, x=x))

    def lower(self, on: Lowering, x: View, y: View) -> None:
        (top,) = on.run(Max(self.axes(x.spec.rank), True), x)
        whole = self.summed(on, "op_exp(x - top)", x=x, top=top)
        map_elements(on, self.glsl, reads={"x": x, "top": top, "whole": whole}, writes={"y": y})


class Softmax(Exponential, name="softmax"):
    glsl = "y = op_div(op_exp(x - top), whole);"

    def reference(self, x: Array) -> Array:
        return np.asarray(np.exp(log_softmax_reference(x, self.axes(x.ndim))))

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(SoftmaxBackward(self.axis), node.output(), node.grad)]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(softmax, draw(3, 1000, low=900, high=910))
        yield Sample(softmax, image(2, 8, 3, 5), 1)
        yield Sample(softmax, draw(3, 2, values=(0, -np.inf, -np.inf, -np.inf, np.nan, 1), grad=False))
        yield Sample(softmax, draw(2, 0))
        yield BadSample(ValueError, "out of range", softmax, draw(2, 3), 2)
        yield BadSample(TypeError, "float dtype", softmax, draw(2, dtype="int32"))


class SoftmaxBackward(AlongAxis, name="softmax_backward"):
    def infer(self, y: Spec, grad: Spec) -> Spec:
        return y.like()

    def reference(self, y: Array, grad: Array) -> Array:
        return np.asarray(y * (grad - (grad * y).sum(self.axes(y.ndim), keepdims=True)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        y, grad = inputs
        return [y * 2 * np.abs(grad).max(initial=0)]

    def lower(self, on: Lowering, y: View, grad: View, dx: View) -> None:
        reads = {"y": y, "grad": grad, "whole": self.summed(on, "grad * y", y=y, grad=grad)}
        map_elements(on, "dx = y * (grad - whole);", reads=reads, writes={"dx": dx})


class LogSoftmax(Exponential, name="log_softmax"):
    # Unless both steps are precise, a driver adds the logarithm to top, which swallows it.
    glsl = "VALUE(y) spread = op_log(whole); precise VALUE(y) lowered = (x - top) - spread; y = lowered;"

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


class LogSoftmaxBackward(AlongAxis, name="log_softmax_backward"):
    def infer(self, y: Spec, grad: Spec) -> Spec:
        return y.like()

    def reference(self, y: Array, grad: Array) -> Array:
        return np.asarray(grad - np.exp(y) * grad.sum(self.axes(y.ndim), keepdims=True))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        y, grad = inputs
        return [np.abs(grad) + np.exp(y) * np.abs(grad).sum(self.axes(y.ndim), keepdims=True)]

    def lower(self, on: Lowering, y: View, grad: View, dx: View) -> None:
        reads = {"y": y, "grad": grad, "whole": self.summed(on, "grad", grad=grad)}
        map_elements(on, "dx = grad - op_exp(y) * whole;", reads=reads, writes={"dx": dx})
