"""Reading and writing by a Matrix of indices.

The contracts see x as [*before, *indexed, *after]. The last axis of `index` holds a coordinate for each indexed axis,
and its others are [*before, *picks, *after], where `before` and `after` may be broadcast. What is read or written has
those axes. A negative coordinate counts from the end. One out of range reads zero and writes nothing, and is noted in
the error record that is the last input, so that the next read raises an error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.sizes import all_same, same
from pumice.engine.ir.spec import INT32, INT64, Array, Shape, Spec, ceil_divide, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime import device_errors
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping
from pumice.ml.kernels.codegen import Parameters, Walk, origin
from pumice.ml.kernels.index_check import check_indices
from pumice.ml.kernels.sorting import sort
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.copies import stack
from pumice.ml.ops.creation import ones, zeros
from pumice.ml.ops.logic import where
from pumice.ml.ops.sequences import arange
from pumice.ml.ops.views import expanded_axes
from pumice.ml.samples import BadSample, Sample, draw, image

Reduction = Literal["none", "add", "mul", "max", "min"]
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_MAX_CPU_TERMS = 8192  # for each of four lanes: lavapipe silently ends an invocation's loops after 65,535 iterations


def index_select(x: Matrix, axis: int, index: Matrix) -> Matrix:
    """The slices of x that `index` names along an axis, which is replaced by the axes of `index`.

    A negative index counts from the end. One out of range raises an IndexError at the next read or synchronize.

    >>> pm.index_select(pm.matrix([10, 20, 30]), 0, pm.matrix([2, 0, -1])).tolist()
    [30, 10, 30]
    """
    arguments.matrices("index_select", x=x, index=index)
    axis = arguments.axis_in("index_select", axis, x.ndim)
    require_integers("index_select", index._spec)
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

    def around(self, own: Shape, index: Shape, picks: Sequence[int] | None = None) -> Shape:
        """Turn the sizes or strides of x into those of the picked elements. The new axes get `picks`, or zeros."""
        after = own[self.axis + index[-1] :]
        count = len(index) - 1 - self.axis - len(after)
        return (*own[: self.axis], *((0,) * count if picks is None else picks[self.axis :][:count]), *after)

    def picked_shape(self, x: Spec, index: Spec) -> Shape:
        require_integers(self.name, index)
        if index.rank and 0 <= self.axis <= x.rank - index.shape[-1] < index.rank:
            shape = self.around(x.shape, index.shape, index.shape)
            if all(n in (1, full) for n, full in zip(index.shape, shape, strict=False)):
                return shape
        raise ValueError(f"{self.name}: index {index.shape} does not fit x {x.shape} at axis {self.axis}")

    def places(self, x: Array, index: Array) -> tuple[Array, tuple[Array, ...]]:
        """Which of the picked elements lie in x, and the coordinates of those. The references use this."""
        shape, count = self.around(x.shape, index.shape, index.shape), index.shape[-1]
        index, sizes = np.broadcast_to(index, (*shape, count)), np.array(x.shape[self.axis :][:count])
        inside = np.asarray(((index >= -sizes) & (index < sizes)).all(-1))
        own = [grid[inside] for grid in np.indices(shape)]
        return inside, (*own[: self.axis], *index[inside].T, *own[len(own) - (x.ndim - self.axis - count) :])

    wraps: ClassVar[bool] = True  # a negative index counts from the end, and is no error

    def check(self, on: Lowering, x: View, index: View, records: Sequence[View]) -> None:
        for record in records:
            check_indices(on, index, x.shape[self.axis :][: index.shape[-1]], record, wraps=self.wraps)

    def follow(self, x: Spec, index: View, parameters: Parameters, tag: str = "") -> str:
        """GLSL that reads the coordinates at `entry` of the index. It sets `inside`, and sets `place` to the
        element's position in x, counted from `base`. `tag` tells the strides of two such in one kernel apart."""
        lines = ["bool inside = true; uint place = base; uvec2 wide; int i;"]
        first = f"entry{origin(index, 'index', parameters)}"
        step = parameters.add("step", index.strides[-1] % 2**32) if index.shape[-1] > 1 else "0u"
        for k in range(index.shape[-1]):
            size = parameters.add(f"size{k}", x.shape[self.axis + k])
            stride = parameters.add(f"stride{tag}{k}", x.strides[self.axis + k] % 2**32)
            lines.append(
                f"wide = to_int64(index_load({first} + {k}u * {step})); i = int(wide.x);"
                f"inside = inside && wide == to_int64(i); if (i < 0) i += int({size});"
                f"inside = inside && uint(i) < {size}; place += uint(i) * {stride};"
            )
        return "\n".join(lines)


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
        nothing = zeros((), node.grad.dtype, engine=node.grad.engine).expand(node.specs[0].shape)
        return [apply(Scatter(self.axis, "add"), nothing, node.input(1), node.grad, node.input(2))]

    def lower(self, on: Lowering, x: View, index: View, *rest: View) -> None:
        *records, y = rest
        self.check(on, x, index, records)
        parameters = Parameters()
        body = self.follow(x.spec, index, parameters)
        body += f"y = VALUE(y)(0); if (inside) y = x_load(place{origin(x, 'x', parameters)});"
        indices = {"entry": index.strides[:-1], "base": self.around(x.strides, index.shape)}
        tables = {"x": x, "index": index}
        mapping.map_elements(on, body, writes={"y": y}, parameters=parameters, indices=indices, tables=tables)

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
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= arguments.whole("embedding", "padding_idx", padding_idx) < rows:
        raise ValueError(f"embedding: padding_idx must be from {-rows} to {rows - 1}, not {padding_idx}")
    if max_norm is not None:
        most, power = (
            arguments.real("embedding", "max_norm", max_norm),
            arguments.real("embedding", "norm_type", norm_type, 1e-3),
        )
        _limit_norms(weight.detach(), index.reshape(-1), most, power)
    y = apply(_EMBEDDING, weight, index.reshape(*index.shape, 1, 1), index_record("embedding", weight))
    if y.requires_grad and scale_grad_by_freq:
        none, each = zeros(rows, engine=y.engine), ones(index.size, engine=y.engine)
        counts = index_select(scatter_nd(none, index.reshape(-1, 1), each, "add"), 0, index).unsqueeze(-1)
        y = y.detach() + ((y - y.detach()) / counts).astype(y.dtype)
    if y.requires_grad and padding_idx is not None:
        y = where((index == padding_idx % rows).unsqueeze(-1), y.detach(), y)
    return y


def _limit_norms(weight: Matrix, index: Matrix, most: float, power: float) -> None:
    rows = index_select(weight, 0, index).astype(sum_dtype(weight.dtype))
    norms = (abs(rows) ** power).sum(1, keepdims=True) ** (1 / power)
    weight[index] = where(norms > most, rows * (most / (norms + 1e-7)), rows)


class Embedding(Gather, name="embedding"):
    wraps = False

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(embedding, draw(3, 5, dtype="int64", low=0, high=6), draw(7, 8))


# Making a contract is a noticeable part of an eager call's time.
_gather_along, _EMBEDDING = functools.lru_cache(maxsize=64)(Gather), Embedding(0)


@dataclass(frozen=True)
class Updating(Indexed):
    def require_updates(self, x: Spec, index: Spec, updates: Spec, record: Spec | None) -> None:
        require_record(self.name, record)
        if updates.shape != (shape := self.picked_shape(x, index)):
            raise ValueError(f"scatter: updates has shape {updates.shape}, but the index picks {shape} of x {x.shape}")
        if updates.dtype != x.dtype:
            raise TypeError(f"scatter: updates is {updates.dtype}, but x is {x.dtype}. Convert with astype(...).")

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return inputs[2].size

    def slices(self, x: Spec, index: View, updates: View) -> tuple[Spec, list[int | None], int]:
        """The elements of x that share an index entry are a slice.

        Gives a dense Spec with an element for each slice; for each axis of x that runs through a slice, that axis of
        the updates; and how many entries may name one slice.
        """
        shift, indexed = updates.spec.rank - x.rank, range(self.axis, self.axis + index.shape[-1])
        theirs = [None if axis in indexed else axis + shift * (axis > self.axis) for axis in range(x.rank)]
        together = [axis if axis is not None and index.shape[axis] == 1 else None for axis in theirs]
        targets = Spec.dense([n if axis is None else 1 for n, axis in zip(x.shape, together, strict=True)], INT32)
        return targets, together, math.prod(index.shape[a] for a in range(updates.spec.rank) if a not in theirs)

    def overwrite(self, on: Lowering, index: View, updates: View, y: View) -> None:
        """Of the entries that name one slice, the last writes. They find that one through an integer for each slice,
        which they first clear and then raise to their own numbers."""
        targets, _, repeats = self.slices(y.spec, index, updates)
        strides = {"entry": index.strides[:-1], "base": self.around(y.strides, index.shape), "own": updates.strides}
        reads, parameters, body = {"index": index, "updates": updates}, Parameters(), "bool is_last = true;"
        if not same(repeats, 1) and y.spec.size:
            entries, reads["last"] = Spec.dense(index.shape[:-1], INT32), on.scratch(targets)
            strides |= {"number": entries.strides, "slices": self.around(targets.strides, index.shape)}
            marks = {"entry": strides["entry"], "base": strides["slices"], "number": entries.strides}
            for declared, mark in (("OUTPUT", "last_store(place, 0)"), ("MAXIMUM", "last_raise(place, int(number))")):
                code = f"{self.follow(targets, index, own := Parameters())} if (inside) {mark};"
                _for_each(on, entries.shape, marks, code, own, {"index": index}, {"last": reads["last"]}, declared)
            find = self.follow(targets, index, parameters, "_of_slices")
            body += f"{{ uint base = slices; {find} is_last = inside && last_load(place) == int(number); }}"
        value = f"updates_load(own{origin(updates, 'updates', parameters)})"
        body += self.follow(y.spec, index, parameters)
        body += f"if (inside && is_last) y_store(place{origin(y, 'y', parameters)}, {value});"
        _for_each(on, updates.shape, strides, body, parameters, reads, {"y": y})


def _for_each(
    on: Lowering,
    shape: Shape,
    strides: Mapping[str, Shape],
    body: str,
    parameters: Parameters,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
    declared: str = "OUTPUT",
) -> None:
    """Like map_elements, but the body loads and stores wherever it likes. Each of `strides` names a uint."""
    walk = Walk.over("run", shape, range(len(shape)), strides)
    parameters.require("runs", walk.runs)
    locate, offsets, _ = walk.code(parameters)
    tensors = [*(f"INPUT({name})" for name in reads), *(f"{declared}({name})" for name in writes)]
    statements = [locate, *(f"uint {name} = {offset};" for name, offset in offsets.items()), body]
    lines = [parameters.declaration(), *tensors, "void compute(uint run) {", *statements, "}\n"]
    on.dispatch(
        "map", reads=reads, writes=writes, push=parameters.values, threads=walk.runs, generated="\n".join(lines)
    )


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
            self.overwrite(on, index, updates, x)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        rows = draw(2, 1, dtype="int64", values=(2, -4))
        yield Sample(put_nd, image(4, 3, 2, 2, grad=False), rows, draw(2, 3, 2, 2, grad=False))


# The updates are sorted by target, so an element's lie side by side, from its start to the next target's.
_FIND_START = """
uint low = row, high = row + p.count;
while (low < high) {
    uint middle = (low + high) / 2;
    if (uint(places_load(middle)) < target) low = middle + 1; else high = middle;
}
start = int(low);
"""
# One pass skips the first `skipped` of an element's updates, and combines up to `most`.
_COMBINE = """
y = x;
for (uint i = starts_load(target) + p.skipped, end = min(starts_load(target + 1), i + p.most); i < end; i++)
    y = op_{reduction}(y, updates_load(uint(sources_load(i)) + rest{origin}));
"""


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
            self._combine(on, x, index, updates, y)
            return
        mapping.copy(on, x, y)
        if updates.spec.size:
            self.overwrite(on, index, updates, y)

    def _sorted_updates(self, on: Lowering, targets: Spec, index: View, updates: View) -> tuple[View, View]:
        """Each entry of the index has a place in `targets` and one in `updates`. Give both, sorted by the first.

        The axes before the indexed ones make rows, which are sorted apart.
        """
        entries, parameters = index.shape[:-1], Parameters()
        rows = Spec.dense([*entries[: self.axis], math.prod(entries[self.axis :])], INT32)
        places, sources, sorted_places, sorted_sources = (on.scratch(rows) for _ in range(4))
        shaped, in_row = Spec.dense(entries, INT32), (0,) * self.axis + targets.strides[self.axis :]
        mapping.map_elements(
            on,
            self.follow(targets, index, parameters) + "target = int(inside ? place : 0x7fffffffu); source = int(own);",
            writes={"target": View(places.storage, shaped), "source": View(sources.storage, shaped)},
            parameters=parameters,
            indices={"entry": index.strides[:-1], "base": self.around(in_row, index.shape), "own": updates.strides},
            tables={"index": index},
        )
        sort(on, places, sorted_places, sorted_sources, payload=sources)
        return sorted_places, sorted_sources

    def _combine(self, on: Lowering, x: View, index: View, updates: View, y: View) -> None:
        """Lower a reduction, in which each element collects its own updates in a fixed order. The elements of a
        slice that share an index entry are sorted as one."""
        targets, together, repeats = self.slices(x.spec, index, updates)
        places, sources = self._sorted_updates(on, targets, index, updates)
        starts = on.scratch(Spec.dense([*places.shape[:-1], math.prod(targets.shape[self.axis :]) + 1], INT32))
        mapping.map_elements(
            on,
            _FIND_START,
            writes={"start": starts},
            parameters=Parameters(count=places.shape[-1]),
            indices={"target": [0] * self.axis + [1], "row": [*places.strides[:-1], 0]},
            tables={"places": places},
        )
        indices = {
            "target": [*starts.strides[:-1], *targets.strides[self.axis :]],
            "rest": [0 if axis is None else updates.strides[axis] for axis in together],
        }
        most = _MAX_CPU_TERMS if on.device.kind == "cpu" else repeats
        passes = range(ceil_divide(repeats, most))
        between = y.spec.like(dtype=sum_dtype(y.dtype) if y.dtype.kind == "f" else y.dtype)
        spare = [on.scratch(between) for _ in passes[1:3]]
        for number in passes:
            result = y if number == passes[-1] else spare[number % 2]
            parameters = Parameters(skipped=number * most, most=most)
            body = _COMBINE.format(reduction=self.reduction, origin=origin(updates, "updates", parameters))
            mapping.map_elements(
                on,
                body + ("y = to_bool(y);" if y.dtype.kind == "b" else ""),
                reads={"x": x},
                writes={"y": result},
                parameters=parameters,
                indices=indices,
                tables={"starts": starts, "sources": sources, "updates": updates},
            )
            x = result

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        rows = draw(3, 2, dtype="int64", values=(0, 1, -1, 2, 1, 0))
        yield Sample(scatter_nd, draw(3, 4, 5), rows, draw(3, 5))
        yield Sample(
            scatter_nd, draw(4, dtype="uint8"), draw(2, 1, dtype="int32", values=(-1, 1)), draw(2, dtype="uint8")
        )
        index, full = draw(2, 9, dtype="int64", low=0, high=3), {"dtype": "float32"}
        yield Sample(scatter, draw(2, 4, grad=False), 1, index, draw(2, 9, grad=False), "none")
        yield Sample(scatter, draw(3, 4, **full), 1, index, draw(2, 9, **full), "add")
        for reduction in ("mul", "max", "min"):
            yield Sample(scatter, draw(2, 4, grad=False, **full), 1, index, draw(2, 9, grad=False, **full), reduction)
        repeated = draw(70_001, 1, dtype="int32", values=(1,))
        yield Sample(scatter_nd, draw(4, dtype="int32"), repeated, draw(70_001, dtype="int32", high=9), "add")
        yield BadSample(ValueError, "the index picks", scatter_nd, draw(3, 4, 5), rows, draw(3, 4))
        yield BadSample(ValueError, "reduction must be one of", scatter_nd, draw(3, 4), rows, draw(3), "sum")
