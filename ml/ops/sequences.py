"""Evenly spaced numbers, running sums, products along axes, and the places of nonzero elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.dtypes import named, rounded_to
from pumice.engine.ir.spec import BOOL, INT64, Array, DType, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Axes, Matrix
from pumice.ml.kernels.codegen import Parameters, glsl_type
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.kernels.scanning import running_sums
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.reductions import Accumulation, accumulator_dtype
from pumice.ml.samples import BadSample, Sample, constant, draw, image


def arange(start: float, step: float, count: int, dtype: DTypeLike, engine: Engine | None = None) -> Matrix:
    """start, start + step, and so on: `count` numbers."""
    operator = _arange(arguments.as_dtype("arange", dtype), start, step, count)
    return apply_all(operator, [], engine or default_engine())[0]


@arguments.remembered
def _arange(dtype: DType, start: float, step: float, count: int) -> Arange:
    return Arange(start, step, arguments.whole("arange", "count", count, 0), dtype.name)


@dataclass(frozen=True)
class Arange(Operator, name="arange"):
    start: float
    step: float
    count: int
    dtype: str

    def infer(self) -> Spec:
        return Spec.dense([self.count], arguments.as_dtype("arange", self.dtype))

    def reference(self) -> Array:
        values = self.start + self.step * np.arange(self.count)
        return values.astype(np.float64) if (dtype := named(self.dtype)).kind == "f" else rounded_to(values, dtype)

    def lower(self, on: Lowering, y: View) -> None:
        dtype, parameters = accumulator_dtype(y.dtype), Parameters()
        parameters.add("start", self.start, glsl_type(dtype))
        parameters.add("step", self.step, glsl_type(dtype))
        body = f"y = to_{y.dtype.name}(op_add(p.start, op_mul(p.step, to_{dtype.name}(int(place)))));"
        map_elements(on, body, writes={"y": y}, parameters=parameters, indices={"place": (1,)})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(arange, 2**40, -3, 7, "int64")
        yield Sample(arange, -1.0, 0.1, 40, "float32")
        yield BadSample(ValueError, "count must be from 0", arange, 0, 1, -1, "int64")


def cumsum(x: Matrix, axis: int, exclusive: bool = False) -> Matrix:
    """Each element's sum with those before it, or if `exclusive` of just those. Integers and bools give int64."""
    arguments.matrices("cumsum", x=x)
    y = apply(CumulativeSum(arguments.axis_in("cumsum", axis, x.ndim), exclusive), x if x.ndim else x.reshape(1))
    return y if x.ndim else y.reshape(())


@dataclass(frozen=True)
class CumulativeSum(Operator, name="cumsum"):
    axis: int
    exclusive: bool
    multilinear = True

    def infer(self, x: Spec) -> Spec:
        if not 0 <= self.axis < x.rank:
            raise ValueError(f"cumsum: x {x.shape} has no axis {self.axis}")
        return x.like(dtype=x.dtype if x.dtype.kind == "f" else INT64)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].shape[self.axis]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return inputs[0].size

    def reference(self, x: Array) -> Array:
        if self.exclusive:
            x = np.insert(x, 0, 0, self.axis).take(np.arange(x.shape[self.axis]), self.axis)
        return np.cumsum(x, self.axis, x.dtype if x.dtype.kind == "f" else np.int64)

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(self, node.grad.flip(self.axis)).flip(self.axis)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        running_sums(on, x, y, self.axis, accumulator_dtype(x.dtype), self.exclusive)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(cumsum, image(2, 4, 19, 3), 2)
        yield Sample(cumsum, draw(3, 5, dtype="float32"), -1, exclusive=True)
        yield Sample(cumsum, draw(3, 260), 1)
        yield Sample(cumsum, draw(2100, 5, dtype="float32"), 0)
        yield Sample(cumsum, draw(70_001, dtype="bool"), 0)
        yield Sample(cumsum, draw(dtype="float32"), 0)
        yield BadSample(ValueError, "out of range", cumsum, draw(3), 1)


def prod(x: Matrix, axis: Axes = None, keepdims: bool = False) -> Matrix:
    """The product along the axes. Integers and bools give int64."""
    return Prod.call(x, axis, keepdims)


class Prod(Accumulation, name="prod"):
    combine = "mul"

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(prod, constant(3, 5, 2), 1)
        yield Sample(prod, draw(3, 9, dtype="int32", low=20, high=90), -1, True)


def count_nonzero_so_far(x: Matrix) -> tuple[Matrix, Matrix]:
    """The running count of nonzero elements of the flattened x, which `nonzero_places` needs, and the total."""
    counts = cumsum((x if x.dtype == BOOL else x != 0).reshape(-1), 0)
    return counts, counts[-1] if counts.size else counts.sum()


def nonzero_places(counts: Matrix, shape: Sequence[int], count: int) -> Matrix:
    return apply(NonzeroPlaces(tuple(shape), count), counts)


def nonzero(x: Matrix) -> Matrix:
    """A row of coordinates for each element that is not zero. This waits for the device, to learn how many."""
    counts, count = count_nonzero_so_far(x)
    return nonzero_places(counts, x.shape, count.item())


# An element at which the running count rises writes its coordinates into the row of that number.
_LIST = """
INPUT(counts) OUTPUT(y)
void compute(uint run) {{
    uint row = run == 0 ? 0 : counts_load(run - 1).x;
    if (counts_load(run).x == row || row >= p.count) return;
    {stores}
}}
"""


@dataclass(frozen=True)
class NonzeroPlaces(Operator, name="nonzero"):
    """The coordinates, in `shape`, at which a running count first reaches 1, 2, and so on up to `count`."""

    shape: Shape
    count: int

    def infer(self, counts: Spec) -> Spec:
        size = math.prod(self.shape)
        if (counts.shape, counts.dtype) != ((size,), INT64) or not counts.is_contiguous or self.count > size:
            raise ValueError(f"nonzero: {counts} is not a running count to {self.count} over {self.shape}")
        return Spec.dense((self.count, len(self.shape)), INT64)

    def reference(self, counts: Array) -> Array:
        if not self.shape or not self.count:
            return np.zeros((self.count, len(self.shape)), np.int64)
        return np.stack(np.unravel_index(np.searchsorted(counts, np.arange(self.count), "right"), self.shape), 1)

    def lower(self, on: Lowering, counts: View, y: View) -> None:
        parameters, rank, stores = Parameters(runs=counts.spec.size, count=self.count), len(self.shape), ""
        for axis in reversed(range(rank)):
            size = parameters.add(f"size{axis}", self.shape[axis])
            stores += f"y_store(row * {rank} + {axis}, uvec2(run % {size}, 0)); run /= {size};"
        on.dispatch(
            "map",
            reads={"counts": counts},
            writes={"y": y},
            push=parameters.values,
            threads=counts.spec.size,
            generated=parameters.declaration() + _LIST.format(stores=stores),
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(nonzero, image(2, 4, 3, 5, dtype="bool"))
        yield Sample(nonzero, constant(6, values=(0, -0.0, np.nan, 1)))
        yield Sample(nonzero, draw(2, 3, dtype="int32", values=(0,)))
        yield Sample(nonzero, draw(0, 3, dtype="bool"))
