"""Sorting along an axis, picking the largest or smallest elements, and searching sorted rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pumice.engine.ir.spec import INT64, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import sorting
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.indexing import scatter_into_zeros
from pumice.ml.samples import SPECIAL, BadSample, Sample, constant, draw, image


class Sorted(NamedTuple):
    values: Matrix
    indices: Matrix


def sort(x: Matrix, axis: int = -1, descending: bool = False, stable: bool = True) -> Sorted:
    """The `values` in order along an axis, and the `indices` that they came from.

    NaN counts as the largest. Equal elements always keep their order, whatever `stable` says.

    >>> [one.tolist() for one in pm.sort(pm.matrix([30, 10, 20]))]
    [[10, 20, 30], [1, 2, 0]]
    """
    return _first("sort", x, None, axis, descending)


def topk(x: Matrix, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Sorted:
    """The k largest or smallest `values` along an axis, and their `indices`.

    They are always in order, whatever `sorted` says. Of equal elements, the earlier comes first.

    >>> [one.tolist() for one in pm.topk(pm.matrix([30, 10, 20]), 2)]
    [[30, 20], [0, 2]]
    """
    return _first("topk", x, arguments.whole("topk", "k", k), axis, largest)


def _first(name: str, x: Matrix, k: int | None, axis: int, descending: bool) -> Sorted:
    arguments.matrices(name, x=x)
    axis = arguments.axis_in(name, axis, x.ndim)
    if not x.ndim:
        return Sorted(*(y.reshape(()) for y in _first(name, x.reshape(1), 1 if k == 0 else k, 0, descending)))
    return Sorted(*apply_all(Sort(axis, x.shape[axis] if k is None else k, bool(descending)), [x]))


@dataclass(frozen=True)
class Sort(Operator, name="sort"):
    """The first k elements in sorted order along an axis, and their indices."""

    axis: int
    k: int
    descending: bool
    saves_outputs, survives_writes, exact, tolerance = True, True, True, 0

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        if not 0 <= self.axis < x.rank:
            raise ValueError(f"sort: x {x.shape} has no axis {self.axis}")
        if not 0 <= self.k <= (length := x.shape[self.axis]):
            raise ValueError(f"topk: k must be from 0 to {length} for axis {self.axis} of {x.shape}, not {self.k}")
        shape = [self.k if axis == self.axis else n for axis, n in enumerate(x.shape)]
        return Spec.dense(shape, arguments.promote([x.dtype])), Spec.dense(shape, INT64)

    def reference(self, x: Array) -> tuple[Array, Array]:
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        order = order.take(np.arange(self.k), self.axis)
        return np.take_along_axis(x, order, self.axis), order

    def backward(self, node: Node) -> list[Matrix]:
        index = node.output(1).unsqueeze(-1)
        return [scatter_into_zeros(node.specs[0].shape, self.axis, index, node.grad, reduction="none")]

    def lower(self, on: Lowering, x: View, values: View, indices: View) -> None:
        order = [*(axis for axis in range(x.spec.rank) if axis != self.axis), self.axis]
        sorting.sort(on, x.permute(order), values.permute(order), indices.permute(order), self.descending)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(sort, image(2, 4, 19, 3), 2)
        yield Sample(sort, constant(2, 30, dtype="float32", values=SPECIAL), descending=True)
        yield Sample(sort, draw(37, dtype="int64", low=-(2**40), high=2**40))
        yield Sample(sort, draw(9, 2, dtype="uint8", high=4), 0)
        yield Sample(topk, draw(3, 1001, dtype="float32"), 5)
        yield Sample(topk, draw(2, 4500, dtype="float32"), 3)
        yield Sample(sort, draw(2100, dtype="int32", high=50), descending=True)
        yield Sample(topk, draw(3, 700, dtype="float32"), 40)
        yield Sample(topk, draw(21, 2, dtype="float32"), 11, 0, False)
        yield Sample(topk, draw(3, 4, dtype="float32"), 0)
        yield BadSample(ValueError, "k must be from 0 to 4", topk, draw(3, 4), 5)
        yield BadSample(ValueError, "out of range", sort, draw(3, 4), 2)


def count_not_above(rows: Matrix, values: Matrix) -> Matrix:
    """For each value, how many elements of its sorted row are no larger. Both are alike but for their last axis."""
    return apply(SearchSorted(), rows.detach(), values.detach())


_SEARCH = """
uint low = 0, high = p.count;
while (low < high) {{
    uint middle = (low + high) / 2;
    if (op_less(value, rows_load(row + middle * p.step{origin}))) high = middle; else low = middle + 1;
}}
y = uvec2(low, 0);
"""


class SearchSorted(Operator, name="search_sorted"):
    def infer(self, rows: Spec, values: Spec) -> Spec:
        if not rows.rank or (rows.rank, rows.shape[:-1], rows.dtype) != (values.rank, values.shape[:-1], values.dtype):
            raise ValueError(f"search_sorted: {rows} and {values} must have one dtype, and agree but for the last axis")
        return values.like(dtype=INT64)

    def reference(self, rows: Array, values: Array) -> Array:
        y = np.zeros(values.shape, np.int64)
        for row in np.ndindex(rows.shape[:-1]):
            y[row] = np.searchsorted(rows[row], values[row], "right")
        return y

    def lower(self, on: Lowering, rows: View, values: View, y: View) -> None:
        parameters = Parameters(count=rows.shape[-1], step=rows.strides[-1] % 2**32)
        map_elements(
            on,
            _SEARCH.format(origin=origin(rows, "rows", parameters)),
            reads={"value": values},
            writes={"y": y},
            parameters=parameters,
            indices={"row": (*rows.strides[:-1], 0)},
            tables={"rows": rows},
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(count_not_above, draw(2, 5, dtype="int64", values=(-1, 0, 0, 1, 4)), draw(2, 7, dtype="int64"))
        yield BadSample(ValueError, "must have one dtype", count_not_above, draw(5), draw(3, dtype="int64"))
