"""The contracts of batch, instance and group norm: statistics along axes, their use, and the gradient of both.

A forward reads x twice, and so does the backward of a norm whose weight is the same along the axes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array, DType, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import moments
from pumice.ml.kernels.codegen import Parameters, glsl_type
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.kernels.reducing import Total, average, reduce_elements
from pumice.ml.operator import apply, apply_all
from pumice.ml.ops.reductions import AlongAxes
from pumice.ml.pointwise import Pointwise

PILOT_TERMS = 64


def standardize(
    x: Matrix, axes: Shape, weight: Matrix | None, bias: Matrix | None, eps: float
) -> tuple[Matrix, Matrix, Matrix]:
    """Return the normalized x, and its mean and variance, which have no gradient. Weight and bias broadcast against
    x."""
    mean, variance, rstd = apply_all(Moments(axes, eps), [x.detach()])
    y = apply(Standardize(axes, weight is not None, bias is not None), x, mean, rstd, *present(weight, bias))
    return y, mean, variance


def present(*operands: Matrix | None) -> list[Matrix]:
    return [x for x in operands if x is not None]


def require_specs(name: str, x: Spec, shape: Shape, *named: tuple[str, Spec]) -> None:
    """Check that a norm's operands are all floats, and that the named ones have this shape."""
    arguments.floats(name, x=x, **dict(named))
    for argument, spec in named:
        if spec.shape != shape:
            raise ValueError(f"{name}: {argument} has shape {spec.shape}, but x {x.shape} needs {shape}")


def weight_and_bias(weighted: bool, biased: bool, given: Sequence[Any]) -> tuple[Any, Any]:
    """Pick both out of a norm's optional inputs, which are arrays or GLSL. A missing weight is 1, and a bias 0."""
    return given[0] if weighted else 1, given[-1] if biased else 0


def working(f: Formula, *values: Value) -> tuple[DType, list[str]]:
    """The dtype that a formula of these values computes in, and the GLSL of each value in that dtype."""
    dtype = sum_dtype(*(value.spec.dtype for value in values))
    return dtype, [f.cast(value, dtype) for value in values]


def narrowed(code: str, dtype: DType) -> str:
    return f"{glsl_type(dtype)}({code})"


@dataclass(frozen=True)
class Moments(AlongAxes, name="moments"):
    """The mean, the variance, and 1 / sqrt(variance + eps), in float32 or float64."""

    eps: float
    tolerance = 32

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        arguments.floats(self.name, x=x)
        return (self.statistic(x),) * 3

    def reference(self, x: Array) -> tuple[Array, ...]:
        mean = self.mean_of(x)
        variance = self.mean_of(np.square(x - mean))
        return mean, variance, 1 / np.sqrt(variance + self.eps)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        mean, variance, rstd = expected
        return [np.abs(mean) + np.sqrt(variance), variance + np.square(1e-6 * mean), rstd]

    def lower(self, on: Lowering, x: View, mean: View, variance: View, rstd: View) -> None:
        """Take the squares about a pilot, the mean of a few elements, so that a single pass loses little to
        cancellation."""
        if found := self._as_pixels(on, x, mean.spec):
            moments.measure(on, *found, self.eps, {}, {"mean": mean, "variance": variance, "rstd": rstd})
            return
        dtype, pilot = mean.dtype, on.scratch(mean.spec)
        average(on, self._spread_sample(x), self.axes, pilot, "pilot")

        parameters = Parameters()
        count = parameters.add("count", self.terms(x.spec), glsl_type(dtype))
        eps = parameters.add("eps", self.eps, glsl_type(dtype))
        totals = {
            "gap": Total("add", "x - pilot", dtype),
            "square": Total("add", "(x - pilot) * (x - pilot)", dtype),
            "centre": Total("max", "pilot", dtype),  # a total, because `finish` sees nothing else
        }
        finish = (
            f"gap = op_div(gap, {count}); mean = centre + gap; "
            f"variance = op_max(op_div(square, {count}) - gap * gap, VALUE(variance)(0)); "
            f"rstd = op_rsqrt(variance + {eps});"
        )
        writes = {"mean": mean, "variance": variance, "rstd": rstd}
        reads = {"x": x, "pilot": pilot}
        reduce_elements(on, x.shape, self.axes, totals, finish, reads=reads, writes=writes, parameters=parameters)

    def _as_pixels(self, on: Lowering, x: View, mean: Spec) -> tuple[View, int] | None:
        """x as the kernel for channels-last images takes it, and the channels in a group, if that kernel is chosen."""
        rank = x.spec.rank
        if rank > 1 and self.axes == (0, *range(2, rank)):  # A batch norm has one image with all the pixels.
            x, splits = (
                x.restride((1, x.shape[1], x.shape[0], *x.shape[2:]), (0, x.strides[1], x.strides[0], *x.strides[2:])),
                [2],
            )
        else:  # The channels are axis 1 in an instance norm, and axes 1 and 2 in a group norm.
            splits = [*range(2, min(rank, 4))] if self.axes == tuple(range(2, rank)) and mean.is_contiguous else []
        for split in splits:
            if pixels := moments.choose(on, x, split, group := math.prod(x.shape[2:split])):
                return pixels, group
        return None

    def _spread_sample(self, x: View) -> View:
        left = PILOT_TERMS
        for axis in x.spec.order():
            if axis in self.axes and (size := x.shape[axis]):
                taken = min(size, left)
                step = size // taken
                x, left = x.narrow(axis, step // 2, taken, step), left // taken
        return x


@dataclass(frozen=True)
class Standardize(Pointwise, name="standardize"):
    """(x - mean) * rstd * weight + bias, in x's dtype. Its gradient assumes that mean and rstd were computed from x
    along the axes."""

    axes: Shape
    weighted: bool
    biased: bool
    saves = (0, 1, 2, 3)

    def infer(self, x: Spec, *others: Spec) -> Spec:
        return x.like()

    def reference(self, x: Array, mean: Array, rstd: Array, *affine: Array) -> Array:
        weight, bias = weight_and_bias(self.weighted, self.biased, affine)
        return np.asarray((x - mean) * rstd * weight + bias)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.abs(expected[0]) + np.abs(weight_and_bias(self.weighted, self.biased, inputs[3:])[1])]

    def formula(self, f: Formula, *inputs: Value) -> str:
        _, (x, mean, rstd, *affine) = working(f, *inputs)
        weight, bias = weight_and_bias(self.weighted, self.biased, affine)
        return narrowed(f"op_mul({x} - {mean}, {rstd}) * {weight} + {bias}", inputs[0].spec.dtype)

    def backward(self, node: Node) -> list[Matrix | None]:
        x, mean, rstd = (node.input(i) for i in range(3))
        weight = [node.input(3)] if self.weighted else []
        operands = [x, node.grad, mean, rstd]
        shared_along = self.axes  # the axes that weight and bias are the same along
        if self.weighted or self.biased:
            shape = (1,) * (x.ndim - node.specs[3].rank) + node.specs[3].shape
            shared_along = tuple(axis for axis, n in enumerate(shape) if n == 1)
        constant = set(self.axes) <= set(shared_along)
        sums = dx = None
        if node.needs[0]:
            sums = apply_all(StandardizeSums(self.axes), operands if constant else operands + weight)
            dx = apply(StandardizeBackward(self.axes, constant), *operands, *sums, *weight)
        if not any(node.needs[3:]):
            return [dx]
        if sums is None or not constant:
            sums = apply_all(StandardizeSums(shared_along), operands)
        return [dx, None, None, *[sums[1]] * self.weighted, *[sums[0]] * self.biased]


class StandardizeSums(AlongAxes, name="standardize_backward_sums"):
    """The sums of grad, and of grad times the standardized x. Given a weight, grad is multiplied by it first."""

    def infer(self, x: Spec, *others: Spec) -> tuple[Spec, ...]:
        return (self.statistic(x, *others),) * 2

    def _terms(self, x: Array, grad: Array, mean: Array, rstd: Array, weight: Any = 1) -> tuple[Array, Array]:
        return grad * weight, grad * weight * (x - mean) * rstd

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(term.sum(self.axes, keepdims=True) for term in self._terms(*inputs))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.abs(term).sum(self.axes, keepdims=True) for term in self._terms(*inputs)]

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, plain, moment = operands
        reads = dict(zip(("x", "grad", "mean", "rstd", "weight"), inputs, strict=False))
        grad = "grad * weight" if "weight" in reads else "grad"
        totals = {
            "first": Total("add", grad, plain.dtype),
            "second": Total("add", f"{grad} * op_mul(x - mean, rstd)", plain.dtype),
        }
        finish, writes = "plain = first; moment = second;", {"plain": plain, "moment": moment}
        reduce_elements(on, inputs[0].shape, self.axes, totals, finish, reads=reads, writes=writes)


@dataclass(frozen=True)
class StandardizeBackward(Pointwise, name="standardize_backward"):
    """The gradient of x, from x, grad, mean, rstd, the two sums, and the weight if there is one."""

    axes: Shape
    weight_last: bool  # the weight is the same along the axes, and was left out of the sums

    def infer(self, x: Spec, *others: Spec) -> Spec:
        return x.like()

    def _terms(
        self, x: Array, grad: Array, mean: Array, rstd: Array, plain: Array, moment: Array, weight: Any = 1
    ) -> list[Array]:
        share = rstd * (weight if self.weight_last else 1) / math.prod(x.shape[axis] for axis in self.axes)
        return [grad * weight * rstd, -plain * share, -(x - mean) * rstd * moment * share]

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(sum(self._terms(*inputs)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.asarray(sum(map(np.abs, self._terms(*inputs))))]

    def formula(self, f: Formula, *inputs: Value) -> str:
        dtype, (x, grad, mean, rstd, plain, moment, *weight) = working(f, *inputs)
        share = f.constant(1 / math.prod(inputs[0].spec.shape[axis] for axis in self.axes), dtype)
        taken, factor = f"({plain} + op_mul({x} - {mean}, {rstd}) * {moment}) * {share}", (*weight, "1")[0]
        inner = f"({grad} - {taken}) * {factor}" if self.weight_last else f"({grad} * {factor} - {taken})"
        return narrowed(f"{inner} * {rstd}", inputs[0].spec.dtype)
