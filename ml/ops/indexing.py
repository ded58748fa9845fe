"""Reading and writing by a Matrix of indices.

The contracts see x as [*before, *indexed, *after]. The last axis of `index` holds a coordinate for each indexed axis,
and its others are [*before, *picks, *after], where `before` and `after` may be broadcast. What is read or written has
those axes. A negative coordinate counts from the end. One out of range reads zero and writes nothing, and is noted in
the error record that is the last input, so that the next read raises an error.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.sizes import all_same
from pumice.engine.ir.spec import INT32, INT64, Array, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime import device_errors
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import gather_scatter, mapping
from pumice.ml.kernels.index_check import check_indices
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.copies import stack
from pumice.ml.ops.creation import ones, zeros
from pumice.ml.ops.logic import where
from pumice.ml.ops.sequences import arange
from pumice.ml.ops.views import expanded_axes
from pumice.ml.samples import BadSample, Sample, constant, draw, image

Reduction = Literal["none", "add", "mul", "max", "min"]
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def index_select(x: Matrix, axis: int, index: Matrix) -> Matrix:
    """The slices of x that `index` names along an axis, which is replaced by the axes of `index`.

    A negative index counts from the end. One out of range raises an IndexError at the next read or synchronize.

    >>> pm.index_select(pm.matrix([10, 20, 30]), 0, pm.matrix([2, 0, -1])).tolist()
    [30, 10, 30]
    """
    arguments.matrices("index_select", x=x, index=index)
    axis = arguments.axis_in("index_select", axis, x.ndim)
    require_integers("index_select", index._spec)
    if not x.ndim and index.size == 1:
        return index_select(x.reshape(1), 0, index).reshape(())
    index = index.reshape((1,) * axis + index.shape + (1,) * max(x.ndim - axis, 1))
    return apply(_gather_along(axis), x, index, index_record("index_select", x))


def gather(x: Matrix, axis: int, index: Matrix) -> Matrix:
    """For each element of `index`, the element of x with that coordinate along the axis and its own on the others."""
    arguments.matrices("gather", x=x, index=index)
    if not (x.ndim and index.ndim) and max(x.ndim, index.ndim) < 2:
        return gather(x.reshape(x.size), axis, index.reshape(index.size)).reshape(index.shape)
    axis = _elementwise_axis("gather", x, axis, index)
    covered = [n if i == axis else index.shape[i] for i, n in enumerate(x.shape)]
    x = x if all_same(covered, x.shape) else x[tuple(map(slice, covered))]
    return apply(_gather_along(axis), x, index.unsqueeze(-1), index_record("gather", x))


def gather_nd(x: Matrix, index: Matrix, batch_axes: int = 0) -> Matrix:
    """The slices of x whose leading coordinates, after the shared batch axes, lie along the last axis of `index`."""
    return apply(Gather(batch_axes), x, _over_slices("gather_nd", x, index, batch_axes), index_record("gather_nd", x))


def scatter(x: Matrix, axis: int, index: Matrix, updates: Matrix, reduction: Reduction = "none") -> Matrix:
    """A copy of x, with `updates` where `gather` would read."""
    axis = _elementwise_axis("scatter", x, axis, index)
    record = index_record("scatter", x)
    if all(i == axis or n == x.shape[i] for i, n in enumerate(index.shape)):
        return apply(Scatter(axis, reduction), x, index.unsqueeze(-1), updates, record)
    # The index covers only a corner of x, so every coordinate is spelled out.
    lines = [
        arange(0, 1, n, index.dtype, x.engine).reshape(n, *[1] * (x.ndim - i - 1)) for i, n in enumerate(index.shape)
    ]
    coordinates = [index if i == axis else line.expand(index.shape) for i, line in enumerate(lines)]
    return apply(Scatter(0, reduction), x, stack(coordinates, -1), updates, record)


def scatter_nd(x: Matrix, index: Matrix, updates: Matrix, reduction: Reduction = "none") -> Matrix:
    """A copy of x, with `updates` where `gather_nd` would read."""
    index = _over_slices("scatter_nd", x, index, 0)
    return apply(Scatter(0, reduction), x, index, updates, index_record("scatter_nd", x))


def put_nd(x: Matrix, index: Matrix, updates: Matrix) -> Matrix:
    """Write `updates` into x itself, where `gather_nd` would read. It has no gradient."""
    apply_all(Put(0), [x, _over_slices("index", x, index, 0), updates, index_record("index", x)])
    return x


def scatter_into_zeros(
    shape: Shape, axis: int, index: Matrix, updates: Matrix, *record: Matrix, reduction: Reduction = "add"
) -> Matrix:
    """The gradient of a read by `index`, which is laid out as the contracts take it."""
    nothing = zeros((), updates.dtype, engine=updates.engine).expand(shape)
    return apply(Scatter(axis, reduction), nothing, index, updates, *record)


def index_record(name: str, x: Matrix) -> Matrix:
    """The error record in which the operator `name`, called from the user's current line, notes a bad index."""
    return Matrix(device_errors.record_here(x.engine, _index_error, name))


def _index_error(identity: tuple[str, SourceLocation], details: device_errors.Details) -> Exception:
    (name, location), (low, high, size) = identity, details
    index, where = (high << 32 | low) - (high >> 31 << 64), device_errors.describe_location(location)
    if name == "cross_entropy":
        problem = f"for {size} classes. A target must be from 0 to {size - 1}, or ignore_index"
    elif name == "embedding":
        problem = f"for a table of {size} rows. It must be from 0 to {size - 1}"
    else:
        problem = f"for an axis of size {size}. " + (f"It must be from {-size} to {size - 1}" if size else "None fits")
    return device_errors.IndexOutOfRangeError(
        f"{name}: index {index} is out of range {problem}. The call was at {where}. "
        "The device found this later, and what was computed from that call is wrong."
    )


def require_record(name: str, record: Spec | None) -> None:
    if record is not None and not device_errors.is_record(record):
        raise ValueError(f"{name}: the last input, {record}, is not an error record")


def require_integers(name: str, index: Spec) -> None:
    if index.dtype not in (INT32, INT64):
        raise TypeError(f"{name}: index must be int32 or int64, not {index.dtype}. Convert with astype('int64').")


def _elementwise_axis(name: str, x: Matrix, axis: int, index: Matrix) -> int:
    axis = arguments.axis_in(name, axis, x.ndim)
    if index.ndim != x.ndim or any(i != axis and n > x.shape[i] for i, n in enumerate(index.shape)):
        raise ValueError(
            f"{name}: index {index.shape} must have as many axes as x {x.shape}, and be no larger on any but {axis}"
        )
    return axis


def _over_slices(name: str, x: Matrix, index: Matrix, batch_axes: int) -> Matrix:
    if not 0 <= batch_axes < index.ndim or not 1 <= index.shape[-1] <= x.ndim - batch_axes:
        raise ValueError(
            f"{name}: the last axis of index {index.shape} must hold from 1 to {x.ndim - batch_axes} coordinates "
            f"of x {x.shape}"
        )
    return index.reshape(*index.shape[:-1], *[1] * (x.ndim - batch_axes - index.shape[-1]), index.shape[-1])


@dataclass(frozen=True)
class Indexed(Operator):
    axis: int  # the first of the indexed axes
    wraps: ClassVar[bool] = True  # a negative index counts from the end, and is no error

    def picked_shape(self, x: Spec, index: Spec) -> Shape:
        require_integers(self.name, index)
        if index.rank and 0 <= self.axis <= x.rank - index.shape[-1] < index.rank:
            shape = gather_scatter.around(self.axis, x.shape, index.shape, index.shape)
            if all(n in (1, full) for n, full in zip(index.shape, shape, strict=False)):
                return shape
        raise ValueError(f"{self.name}: index {index.shape} does not fit x {x.shape} at axis {self.axis}")

    def places(self, x: Array, index: Array) -> tuple[Array, tuple[Array, ...]]:
        """Which of the picked elements lie in x, and the coordinates of those. The references use this."""
        shape, count = gather_scatter.around(self.axis, x.shape, index.shape, index.shape), index.shape[-1]
        index, sizes = np.broadcast_to(index, (*shape, count)), np.array(x.shape[self.axis :][:count])
        inside = np.asarray(((index >= -sizes) & (index < sizes)).all(-1))
        own = [grid[inside] for grid in np.indices(shape)]
        return inside, (*own[: self.axis], *index[inside].T, *own[len(own) - (x.ndim - self.axis - count) :])

    def check(self, on: Lowering, x: View, index: View, records: Sequence[View]) -> None:
        for record in records:
            check_indices(on, index, x.shape[self.axis :][: index.shape[-1]], record, wraps=self.wraps)


class Gather(Indexed, name="gather"):
    saves, tolerance = (1, 2), 0

    def infer(self, x: Spec, index: Spec, record: Spec | None = None) -> Spec:
        require_record(self.name, record)
        shape = self.picked_shape(x, index)
        return x.like(shape) if len(shape) == x.rank else Spec.dense(shape, x.dtype)

    def reference(self, x: Array, index: Array, record: Array | None = None) -> Array:
        inside, places = self.places(x, index)
        y = np.zeros(inside.shape, x.dtype)
        y[inside] = x[places]
        return y

    def backward(self, node: Node) -> list[Matrix]:
        return [scatter_into_zeros(node.specs[0].shape, self.axis, node.input(1), node.grad, node.input(2))]

    def lower(self, on: Lowering, x: View, index: View, *rest: View) -> None:
        *records, y = rest
        self.check(on, x, index, records)
        gather_scatter.gather(on, self.axis, x, index, y)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(index_select, draw(7, 8), 0, draw(3, 11, dtype="int64", low=-7, high=6))
        yield Sample(index_select, image(2, 4, 3, 5), 2, draw(4, dtype="int32", low=0, high=2))
        yield Sample(index_select, draw(3, 5, dtype="bool"), -1, draw(dtype="int64", values=(4,)))
        yield Sample(index_select, draw(3, 2, dtype="float32"), 0, draw(5, dtype="int64", values=(2, -3, -1, 1)))
        yield Sample(index_select, draw(3, 2, dtype="float32"), 0, draw(0, dtype="int64"))
        yield Sample(gather, draw(4, 5, 3, dtype="float32"), 1, draw(3, 7, 3, dtype="int64", low=0, high=4))
        yield Sample(gather, draw(3, dtype="float32"), 0, draw(dtype="int64", values=(2,)))
        yield Sample(gather_nd, draw(2, 3, 4, 2, dtype="float32"), draw(2, 5, 2, dtype="int64", low=-3, high=2), 1)
        yield BadSample(TypeError, "int32 or int64", index_select, draw(3), 0, draw(2))
        yield BadSample(ValueError, "out of range", index_select, draw(3), 1, draw(2, dtype="int64"))
        yield BadSample(ValueError, "as many axes", gather, draw(3, 2), 0, draw(2, dtype="int64"))
        yield BadSample(ValueError, "from 1 to 2 coordinates", gather_nd, draw(3, 2), draw(3, dtype="int64"))


def embedding(
    index: Matrix,
    weight: Matrix,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Matrix:
    """The rows of `weight` that int32 or int64 indices name. One out of range raises an IndexError at the next read.

    The row `padding_idx` gets no gradient. With `max_norm`, the rows that are looked up are first scaled down, in
    place, to at most that norm. `sparse` changes nothing: the gradient is always dense.

    >>> pm.embedding(pm.matrix([1, 1, 0]), pm.matrix([[1.0], [2.0]])).tolist()
    [[2.0], [2.0], [1.0]]
    """
    arguments.matrices("embedding", index=index, weight=weight)
    require_integers("embedding", index._spec)
    if weight.ndim != 2:
        raise ValueError(f"embedding: weight has shape {weight.shape}, but must be [rows, features]")
    padding_idx = padding_row("embedding", padding_idx, weight.shape[0])
    if max_norm is not None:
        most = arguments.real("embedding", "max_norm", max_norm)
        power = arguments.real("embedding", "norm_type", norm_type, 1e-3)
        _limit_norms(weight.detach(), index.reshape(-1), most, power)
    is_scaled = (padding_idx is not None or scale_grad_by_freq) and weight.requires_grad
    operator = ScaledEmbedding(0, padding_idx, bool(scale_grad_by_freq)) if is_scaled else _EMBEDDING
    return apply(operator, weight, index.reshape(*index.shape, 1, 1), index_record("embedding", weight))


def padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    """Check `padding_idx`, and count it from the first row."""
    if padding_idx is not None and not -rows <= arguments.whole(name, "padding_idx", padding_idx) < rows:
        raise ValueError(f"{name}: padding_idx must be from {-rows} to {rows - 1}, not {padding_idx}")
    return None if padding_idx is None else int(padding_idx % rows)


def _limit_norms(weight: Matrix, index: Matrix, most: float, power: float) -> None:
    rows = index_select(weight, 0, index).astype(sum_dtype(weight.dtype))
    norms = (abs(rows) ** power).sum(1, keepdims=True) ** (1 / power)
    weight[index] = where(norms > most, rows * (most / (norms + 1e-7)), rows)


class Embedding(Gather, name="embedding"):
    wraps = False

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(embedding, draw(3, 5, dtype="int64", low=0, high=6), draw(7, 8))


@dataclass(frozen=True)
class ScaledEmbedding(Embedding, name="scaled_embedding"):
    """An embedding whose gradient leaves out one row, or is divided by how often each row was read."""

    padding_idx: int | None
    scale_grad_by_freq: bool

    def backward(self, node: Node) -> list[Matrix]:
        grad, index, record = node.grad, node.input(1), node.input(2)
        if self.scale_grad_by_freq:
            each = ones(index.shape[:-1], engine=grad.engine)
            counts = scatter_into_zeros((node.specs[0].shape[0], 1), 0, index, each, record)
            grad = (grad / apply(Gather(0), counts, index, record)).astype(grad.dtype)
        if self.padding_idx is not None:
            grad = where(index[..., 0] == self.padding_idx, 0, grad)
        return [scatter_into_zeros(node.specs[0].shape, 0, index, grad, record)]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(embedding, draw(3, 5, dtype="int64", low=0, high=6), draw(7, 8), 2, scale_grad_by_freq=True)


# Making a contract is a noticeable part of an eager call's time.
_gather_along, _EMBEDDING = functools.lru_cache(maxsize=64)(Gather), Embedding(0)


class Updating(Indexed):
    def require_updates(self, x: Spec, index: Spec, updates: Spec, record: Spec | None) -> None:
        require_record(self.name, record)
        if updates.shape != (shape := self.picked_shape(x, index)):
            raise ValueError(f"scatter: updates has shape {updates.shape}, but the index picks {shape} of x {x.shape}")
        if updates.dtype != x.dtype:
            raise TypeError(f"scatter: updates is {updates.dtype}, but x is {x.dtype}. Convert with astype(...).")

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return inputs[2].size


class Put(Updating, name="put"):
    """Writes the updates into x. An element that is named twice gets the last of them."""

    writes, exact, tolerance = (0,), True, 0

    def infer(self, x: Spec, index: Spec, updates: Spec, record: Spec) -> tuple[()]:
        self.require_updates(x, index, updates, record)
        if expanded_axes(x):
            raise ValueError(f"put: the target, {x}, is expanded, so its elements share memory. Write to a clone().")
        return ()

    def reference(self, x: Array, index: Array, updates: Array, record: Array) -> Array:
        return Scatter(self.axis, "none").reference(x, index, updates)

    def lower(self, on: Lowering, x: View, index: View, updates: View, record: View) -> None:
        self.check(on, x, index, [record])
        if updates.spec.size:
            gather_scatter.overwrite(on, self.axis, index, updates, x)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        rows = draw(2, 1, dtype="int64", values=(2, -4))
        yield Sample(put_nd, image(4, 3, 2, 2, grad=False), rows, constant(2, 3, 2, 2))


@dataclass(frozen=True)
class Scatter(Updating, name="scatter"):
    """A copy of x with updates. With the reduction "none", an element that is named twice gets the last."""

    reduction: Reduction
    saves = (1, 3)

    def infer(self, x: Spec, index: Spec, updates: Spec, record: Spec | None = None) -> Spec:
        arguments.one_of("scatter", "reduction", self.reduction, ("none", *REDUCTIONS))
        self.require_updates(x, index, updates, record)
        return x.like()

    def terms(self, *inputs: Spec) -> int:
        return 1 if self.reduction == "none" else max(inputs[1].size, 1)

    def reference(self, x: Array, index: Array, updates: Array, record: Array | None = None) -> Array:
        inside, places = self.places(x, index)
        y = x.copy()
        if self.reduction == "none":
            y[places] = updates[inside]
        else:
            REDUCTIONS[self.reduction].at(y, places, updates[inside])
        return y

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        x, index, updates = inputs[:3]
        return [self.reference(np.abs(x), index, np.abs(updates)) if self.reduction == "add" else np.abs(expected[0])]

    def backward(self, node: Node) -> list[Matrix | None]:
        if self.reduction not in ("none", "add"):
            raise NotImplementedError(f"scatter has a gradient for 'none' and 'add', but not for {self.reduction!r}")
        grad, index, record = node.grad, node.input(1), node.input(3)
        kept = grad
        if self.reduction == "none" and node.needs[0]:
            nothing = zeros((), grad.dtype, engine=grad.engine).expand(node.specs[2].shape)
            kept = apply(self, grad, index, nothing, record)
        return [kept, None, apply(Gather(self.axis), grad, index, record) if node.needs[2] else None]

    def lower(self, on: Lowering, x: View, index: View, updates: View, *rest: View) -> None:
        *records, y = rest
        self.check(on, x, index, records)
        if self.reduction != "none" and updates.spec.size:
            gather_scatter.combine(on, self.axis, self.reduction, x, index, updates, y)
            return
        mapping.copy(on, x, y)
        if updates.spec.size:
            gather_scatter.overwrite(on, self.axis, index, updates, y)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        rows = draw(3, 2, dtype="int64", values=(0, 1, -1, 2, 1, 0))
        yield Sample(scatter_nd, draw(3, 4, 5), rows, draw(3, 5))
        yield Sample(
            scatter_nd, draw(4, dtype="uint8"), draw(2, 1, dtype="int32", values=(-1, 1)), draw(2, dtype="uint8")
        )
        index, full = draw(2, 9, dtype="int64", low=0, high=3), {"dtype": "float32"}
        yield Sample(scatter, constant(2, 4), 1, index, constant(2, 9), "none")
        yield Sample(scatter, draw(3, 4, **full), 1, index, draw(2, 9, **full), "add")
        for reduction in ("mul", "max", "min"):
            yield Sample(scatter, constant(2, 4, **full), 1, index, constant(2, 9, **full), reduction)
        repeated = draw(70_001, 1, dtype="int32", values=(1,))
        yield Sample(scatter_nd, draw(4, dtype="int32"), repeated, draw(70_001, dtype="int32", high=9), "add")
        yield BadSample(ValueError, "the index picks", scatter_nd, draw(3, 4, 5), rows, draw(3, 4))
        yield BadSample(ValueError, "reduction must be one of", scatter_nd, draw(3, 4), rows, draw(3), "sum")
