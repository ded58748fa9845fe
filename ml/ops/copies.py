"""Copies: conversion to another dtype or layout, and concatenation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.dtypes import Format, named, rounded_to
from pumice.engine.ir.spec import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT8,
    UINT64,
    Array,
    DType,
    Shape,
    Spec,
)
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import joining
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.operator import Operator, apply
from pumice.ml.pointwise import Pointwise
from pumice.ml.samples import BadSample, Sample, constant, draw, image


def converted(x: Value, dtype: DType) -> str:
    return x.code if x.spec.dtype == dtype else f"to_{dtype.name}({x})"


def converted_reference(x: Array, dtype: DType) -> Array:
    """Floats are truncated toward zero, and integers wrap."""
    if dtype.kind == "f":
        return (rounded_to(x, dtype) if isinstance(dtype, Format) else x).astype(np.float64)
    return x.astype(dtype) if dtype in (BOOL, UINT64) else rounded_to(x.astype(np.int64), dtype)


def astype(x: Matrix, dtype: DTypeLike) -> Matrix:
    wanted = arguments.as_dtype("astype", dtype)
    return x if wanted == x.dtype else apply(_conversion(x._view.spec, wanted, None), x)


def clone(x: Matrix) -> Matrix:
    return apply(_conversion(x._view.spec, x.dtype, None), x)


def contiguous(x: Matrix) -> Matrix:
    return in_order(x, tuple(range(x.ndim)))


def in_order(x: Matrix, order: Shape, copy: bool = False) -> Matrix:
    """Return x, copied if needed so that it is dense with its axes in that order in memory."""
    return apply(_conversion(x._spec, x.dtype, order), x) if copy or not x._spec.is_in_order(order) else x


@functools.lru_cache(maxsize=1024)
def _conversion(x: Spec, dtype: DType, order: Shape | None) -> Convert:
    return Convert(dtype.name, x.order() if order is None else order)


@dataclass(frozen=True)
class Convert(Pointwise, name="convert"):
    """A copy in another dtype or layout."""

    dtype: str
    order: Shape
    exact, tolerance = True, 1

    def infer(self, x: Spec) -> Spec:
        if sorted(self.order) != list(range(x.rank)):
            raise ValueError(f"convert: order {self.order} must name each axis of {x.shape} once")
        return Spec.dense(x.shape, arguments.as_dtype("astype", self.dtype), self.order)

    def reference(self, x: Array) -> Array:
        return converted_reference(x, named(self.dtype))

    def formula(self, f: Formula, x: Value) -> str:
        return converted(x, named(self.dtype))

    def backward(self, node: Node) -> list[Matrix]:
        return [node.grad]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        for source, target in itertools.permutations((FLOAT16, FLOAT32, FLOAT64, INT32, INT64, INT8, UINT8, BOOL), 2):
            if FLOAT16 not in (source, target) or "f" in (source.kind, target.kind) == ("f", "f"):
                yield Sample(
                    astype, draw(3, 7, dtype=source.name, low=0 if target.kind == "u" else -200, high=200), target.name
                )
        yield Sample(astype, draw(4, dtype="int64", values=(2**40 + 1, -(2**40), -1, 2**31)), "float32")
        yield Sample(astype, draw(4, dtype="float32", values=(2.0**40, -(2.0**33) - 1024, -0.9, 3e9)), "int64")
        yield Sample(
            astype,
            constant(6, dtype="float32", values=(65519, 65520, -1e6, np.nan, 1 + 2**-11, 1e-7)),
            "float16",
        )
        yield Sample(contiguous, image(2, 8, 3, 5))
        yield Sample(clone, image(2, 3, 4, 4))
        yield BadSample(TypeError, "dtype must be one of", astype, draw(2), "complex64")


def concat(matrices: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Join Matrices along an axis.

    >>> pm.concat([pm.matrix([1, 2]), pm.matrix([3])]).tolist()
    [1, 2, 3]
    """
    _require_list("concat", matrices)
    return apply(Concat(arguments.axis_in("concat", axis, matrices[0].ndim)), *matrices)


def stack(matrices: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Join Matrices of one shape along a new axis."""
    _require_list("stack", matrices)
    return concat([x.unsqueeze(axis) for x in matrices], axis)


def _require_list(name: str, matrices: Sequence[Matrix]) -> None:
    if not isinstance(matrices, list | tuple):
        raise TypeError(f"{name}: matrices must be a list of Matrices, not {type(matrices).__name__}")
    if not matrices:
        raise ValueError(f"{name}: matrices is empty; give at least one Matrix")
    arguments.matrices(name, **{f"matrices[{i}]": x for i, x in enumerate(matrices)})


@dataclass(frozen=True)
class Concat(Operator, name="concat"):
    axis: int
    fusion, tolerance = "join", 0

    def infer(self, *inputs: Spec) -> Spec:
        first = inputs[0]
        for i, x in enumerate(inputs):
            if not 0 <= self.axis < x.rank == first.rank or any(
                a != b for axis, (a, b) in enumerate(zip(x.shape, first.shape, strict=True)) if axis != self.axis
            ):
                raise ValueError(
                    f"concat: matrices[{i}] has shape {x.shape} and matrices[0] has {first.shape}, "
                    f"but they must have an axis {self.axis} and agree on all others"
                )
        shape = [
            sum(x.shape[self.axis] for x in inputs) if axis == self.axis else n for axis, n in enumerate(first.shape)
        ]
        return max(inputs, key=lambda x: x.size).like(shape, arguments.promote([x.dtype for x in inputs]))

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def places(self, inputs: Sequence[Spec]) -> list[tuple[int, int]]:
        lengths = [x.shape[self.axis] for x in inputs]
        return list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))

    def backward(self, node: Node) -> list[Matrix]:
        before = [slice(None)] * self.axis
        return [node.grad[(*before, slice(start, start + length))] for start, length in self.places(node.specs)]

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, y = operands
        joining.join(on, inputs, y, self.axis)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(concat, [image(2, 8, 3, 5), draw(2, 4, 3, 5), image(2, 0, 3, 5)], axis=1)
        yield Sample(concat, [image(2, 8, 3, 5)] * 6 + [image(2, 16, 3, 5)], axis=1)
        yield Sample(concat, [draw(3, 2), draw(3, 5, dtype="int32")], axis=-1)
        yield Sample(concat, [draw(3, dtype="bool"), draw(2, dtype="bool")])
        yield Sample(stack, [draw(3, 2), draw(3, 2)], axis=1)
        yield BadSample(ValueError, "agree on all others", concat, [draw(3, 2), draw(4, 2)], axis=1)
        yield BadSample(ValueError, "out of range", concat, [draw(3, 2)], axis=2)
        yield BadSample(ValueError, "empty", concat, [])
