"""Sums, means and extremes along axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, INT32, INT64, Array, DType, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Axes, Matrix
from pumice.ml.kernels.reducing import Total, average, reduce_elements
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.logic import isnan, where
from pumice.ml.samples import SPECIAL, BadSample, Sample, constant, draw, image


@dataclass(frozen=True)
class AlongAxes(Operator):
    axes: Shape

    def kept_shape(self, x: Spec) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape))

    def terms(self, *inputs: Spec) -> int:
        return math.prod(inputs[0].shape[axis] for axis in self.axes)

    def mean_of(self, x: Array, keepdims: bool = True) -> Array:
        """For references. Unlike NumPy's own, it does not warn where there are no elements."""
        return np.asarray(x.sum(self.axes, keepdims=keepdims) / math.prod(x.shape[axis] for axis in self.axes))

    def statistic(self, x: Spec, *others: Spec) -> Spec:
        """The Spec of a sum over x and the other operands, with the axes kept."""
        return x.like(self.kept_shape(x), sum_dtype(*(spec.dtype for spec in (x, *others))))


@dataclass(frozen=True)
class Reduction(AlongAxes):
    keepdims: bool

    @classmethod
    def call(cls, x: Matrix, axis: Axes, keepdims: bool) -> Matrix:
        arguments.matrices(cls.name, x=x)
        return apply(cls.over(x.ndim, axis, keepdims), x)

    @classmethod
    @arguments.remembered
    def over(cls, rank: int, axis: Axes, keepdims: bool) -> Reduction:
        return cls(arguments.axes_in(cls.name, axis, rank), bool(keepdims))

    def dtype(self, x: Spec) -> DType:
        return x.dtype

    def infer(self, x: Spec) -> Spec:
        y = x.like(self.kept_shape(x), self.dtype(x))
        left = [axis for axis in range(x.rank) if self.keepdims or axis not in self.axes]
        return Spec(tuple(y.shape[axis] for axis in left), tuple(y.strides[axis] for axis in left), y.dtype)

    def with_axes(self, y: View, x: View) -> View:
        """View the output with the reduced axes kept, at size 1."""
        kept = y.reshape(self.kept_shape(x.spec))
        assert kept is not None
        return kept


def sum(x: Matrix, axis: Axes = None, keepdims: bool = False) -> Matrix:
    """The sum along the axes. Integers and bools give int64."""
    return Sum.call(x, axis, keepdims)


def accumulator_dtype(dtype: DType) -> DType:
    """The dtype in which a sum or a product is computed."""
    return sum_dtype(dtype) if dtype.kind == "f" else INT64


class Accumulation(Reduction):
    """A sum or a product. Integers and bools give int64."""

    combine: ClassVar[Literal["add", "mul"]]

    def dtype(self, x: Spec) -> DType:
        return x.dtype if x.dtype.kind == "f" else INT64

    def reference(self, x: Array) -> Array:
        combine = np.sum if self.combine == "add" else np.prod
        return np.asarray(combine(x, self.axes, x.dtype if x.dtype.kind == "f" else np.int64, keepdims=self.keepdims))

    def lower(self, on: Lowering, x: View, y: View) -> None:
        dtype = accumulator_dtype(x.dtype)
        totals, writes = {"total": Total(self.combine, f"to_{dtype.name}(x)", dtype)}, {"y": self.with_axes(y, x)}
        reduce_elements(on, x.shape, self.axes, totals, "y = total;", reads={"x": x}, writes=writes)


class Sum(Accumulation, name="sum"):
    combine, multilinear = "add", True

    def backward(self, node: Node) -> list[Matrix]:
        return [node.grad.reshape(self.kept_shape(node.specs[0])).expand(node.specs[0].shape)]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(sum, draw(3, 5, 7))
        yield Sample(sum, image(2, 8, 30, 50), (0, 2, 3))
        yield Sample(sum, draw(2, 8, 30, 50), (0, 2, 3), True)
        yield Sample(sum, draw(5, 3, 7), -2)
        yield Sample(sum, draw(70_001, low=-0.5, high=1))
        yield Sample(sum, draw(3, 0), 1)
        yield Sample(sum, draw())
        yield Sample(sum, draw(3, 900, dtype="int32", low=2**30, high=2**31 - 1), 1)
        yield Sample(sum, draw(3, 9, dtype="bool"))
        yield BadSample(ValueError, "out of range", sum, draw(2, 3), 2)
        yield BadSample(ValueError, "twice", sum, draw(2, 3), (1, -1))


def mean(x: Matrix, axis: Axes = None, keepdims: bool = False) -> Matrix:
    return Mean.call(x, axis, keepdims)


class Mean(Reduction, name="mean"):
    multilinear = True

    def dtype(self, x: Spec) -> DType:
        return arguments.floats("mean", x=x)

    def reference(self, x: Array) -> Array:
        return self.mean_of(x, self.keepdims)

    def backward(self, node: Node) -> list[Matrix]:
        x = node.specs[0]
        return [(node.grad / max(self.terms(x), 1)).reshape(self.kept_shape(x)).expand(x.shape)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        average(on, x, self.axes, self.with_axes(y, x))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(mean, image(2, 8, 7, 7), (2, 3))
        yield Sample(mean, draw(256, 256, low=200, high=300))
        yield Sample(mean, draw(3, 0), 1)
        yield BadSample(TypeError, "float dtype", mean, draw(2, dtype="int32"))


class Extreme(Reduction):
    combine: ClassVar[Literal["max", "min"]]
    saves: ClassVar[tuple[int, ...]] = (0,)
    saves_outputs, exact, tolerance = True, True, 0

    def infer(self, x: Spec) -> Spec:
        if not self.terms(x):
            raise ValueError(
                f"{self.name}: x {x.shape} is empty along axis {self.axes}; there must be an element to pick"
            )
        return super().infer(x)

    def reference(self, x: Array) -> Array:
        return np.asarray(getattr(x, self.combine)(self.axes, keepdims=self.keepdims))

    def backward(self, node: Node) -> list[Matrix]:
        """The gradient is shared evenly among ties, or among the NaNs if there are any."""
        shape, x = self.kept_shape(node.specs[0]), node.input(0)
        hit = (x == node.output().reshape(shape)) | isnan(x)
        return [where(hit, node.grad.reshape(shape) / hit.sum(self.axes, keepdims=True), 0)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        dtype = sum_dtype(x.dtype) if x.dtype.kind == "f" else x.dtype if x.dtype.itemsize >= 4 else INT32
        totals = {"best": Total(self.combine, "x", dtype)}
        reduce_elements(on, x.shape, self.axes, totals, "y = best;", reads={"x": x}, writes={"y": self.with_axes(y, x)})


def amax(x: Matrix, axis: Axes = None, keepdims: bool = False) -> Matrix:
    """The largest values along the axes. NaN wins."""
    return Max.call(x, axis, keepdims)


def amin(x: Matrix, axis: Axes = None, keepdims: bool = False) -> Matrix:
    return Min.call(x, axis, keepdims)


class Max(Extreme, name="max"):
    combine = "max"

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(amax, image(2, 8, 30, 50), (2, 3))
        yield Sample(amax, constant(6, 2, values=SPECIAL), 1)
        yield Sample(amax, draw(2, 3, values=(1, 1, 0)), 1)
        yield Sample(amax, draw(3, 9, dtype="int64", low=-(2**40), high=-5), 1)
        yield BadSample(ValueError, "empty", amax, draw(2, 0), 1)


class Min(Extreme, name="min"):
    combine = "min"

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(amin, draw(5, 33), 0, True)
        yield Sample(amin, draw(3, 9, dtype="uint8", low=5, high=255))


class ExtremeIndex(Extreme):
    """The index of the first extreme, along one axis or in the flattened Matrix."""

    saves, saves_outputs = (), False

    def dtype(self, x: Spec) -> DType:
        return INT64

    def reference(self, x: Array) -> Array:
        axis = self.axes[0] if len(self.axes) == 1 else None
        return np.asarray(getattr(x, f"arg{self.combine}")(axis, keepdims=self.keepdims))

    def lower(self, on: Lowering, x: View, y: View) -> None:
        places, reads = Spec.dense([n if axis in self.axes else 1 for axis, n in enumerate(x.shape)], INT32), {"x": x}
        if x.dtype in (FLOAT16, FLOAT32):
            # One pass finds the largest int64 whose high word sorts as x does, and whose low word falls with the place.
            sign = "" if self.combine == "max" else "-"
            rank = f"isnan(x) ? 0x7fffffff : {sign}(floatBitsToInt(x) & 0x7fffffff) * (floatBitsToInt(x) >> 31 | 1)"
            first, finish = Total("max", f"uvec2(~place, {rank})", INT64), "y = uvec2(~first.x, 0);"
        else:
            (reads["best"],) = on.run((Max if self.combine == "max" else Min)(self.axes, True), x)
            found = "op_equal(x, best)" + (" || isnan(x)" if x.dtype.kind == "f" else "")
            first, finish = Total("min", f"{found} ? int(place) : 0x7fffffff", INT32), "y = to_int64(first);"
        writes, indices = {"y": self.with_axes(y, x)}, {"place": places.strides}
        reduce_elements(on, x.shape, self.axes, {"first": first}, finish, reads=reads, writes=writes, indices=indices)


def argmax(x: Matrix, axis: int | None = None, keepdims: bool = False) -> Matrix:
    return ArgMax.call(x, None if axis is None else arguments.whole("argmax", "axis", axis), keepdims)


def argmin(x: Matrix, axis: int | None = None, keepdims: bool = False) -> Matrix:
    return ArgMin.call(x, None if axis is None else arguments.whole("argmin", "axis", axis), keepdims)


class ArgMax(ExtremeIndex, name="argmax"):
    combine = "max"

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(argmax, draw(4, 1000), 1)
        yield Sample(argmax, image(2, 8, 3, 5))
        yield Sample(argmax, draw(2, 3, values=(1, 2, 2, 0, np.nan, 5)), 1, True)


class ArgMin(ExtremeIndex, name="argmin"):
    combine = "min"

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(argmin, draw(9, 4, dtype="int32"), 0)
