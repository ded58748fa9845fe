"""Nodes that read or write by indices."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.spec import INT64, Array
from pumice.ml.composites import scattering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Value, converts, upload
from pumice.ml.onnx.nodes.checks import only
from pumice.ml.ops import indexing, logic, parts, sequences


def _taken(x: Array, index: Array, *, axis: int = 0) -> Any:
    return x.take(index, axis)


@converts(
    "Gather", either=(1,), as_stored=(0,), fold=_taken, work=lambda x, index: index.size * (x.size if x.ndim > 1 else 1)
)
def gather(x: Matrix, index: Value, *, axis: int = 0) -> Matrix:
    axis = arguments.axis_in("Gather", axis, x.ndim)
    if isinstance(index, Matrix):
        return indexing.index_select(x, axis, index)
    if not index.ndim:
        return x[(*[slice(None)] * axis, index.item())]
    length = x.shape[axis]
    if index.size and not -length <= index.min() <= index.max() < length:
        raise IndexError(f"indices from {index.min()} to {index.max()} do not fit axis {axis} of {x.shape}")
    if index.size and (first := int(index.flat[0])) >= 0 and (index.reshape(-1) - first == np.arange(index.size)).all():
        run = x[(*[slice(None)] * axis, slice(first, first + index.size))]
        return run.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return indexing.index_select(x, axis, upload(x.engine, index))


@converts("GatherElements")
def gather_elements(x: Matrix, index: Matrix, *, axis: int = 0) -> Matrix:
    return indexing.gather(x, axis, index)


@converts("GatherND")
def gather_nd(x: Matrix, index: Matrix, *, batch_dims: int = 0) -> Matrix:
    return indexing.gather_nd(x, index, batch_dims)


converts("Scatter")(scattering.scatter_elements)
converts("ScatterElements")(scattering.scatter_elements)
converts("ScatterND")(scattering.scatter_nd)


@converts("TensorScatter")
def tensor_scatter(
    cache: Matrix,
    update: Matrix,
    starts: Matrix | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Matrix:
    places = parts.along(update, axis := arguments.axis_in("TensorScatter", axis, cache.ndim))
    places = places if starts is None else places + starts.reshape(starts.size, *[1] * (cache.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return indexing.scatter(cache, axis, places.expand(update.shape), update)


@converts("OneHot", sizes=(1,))
def one_hot(index: Matrix, depth: float | list[float], values: Matrix, *, axis: int = -1) -> Matrix:
    count = n if isinstance(n := only(depth), int) else int(n)
    index = index.astype(INT64).unsqueeze(axis)
    return logic.where(logic.where(index < 0, index + count, index) == parts.along(index, axis, count), *values[::-1])


@converts("ReverseSequence")
def reverse_sequence(x: Matrix, lengths: Matrix, *, batch_axis: int = 1, time_axis: int = 0) -> Matrix:
    steps, ends = (
        parts.along(x, time_axis),
        lengths.reshape(x.shape[batch_axis], *[1] * (x.ndim - 1 - batch_axis % x.ndim)),
    )
    return indexing.gather(x, time_axis, logic.where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


@converts("Compress")
def compress(x: Matrix, places: Matrix, *, axis: int | None = None) -> Matrix:
    """`places` comes from a NonZero of the condition."""
    if places.shape[0] != 1:
        raise ValueError(f"the condition must have 1 axis, not {places.shape[0]}")
    return indexing.index_select(x.flatten() if axis is None else x, axis or 0, places[0])


@converts("NonZero")
def nonzero(x: Matrix) -> Matrix:
    """A schedule replaces it by the next two, with a cut between them."""
    return sequences.nonzero(x).T


converts("pumice.CountNonZero")(sequences.count_nonzero_so_far)


@converts("pumice.ListNonZero", sizes=(1, 2))
def list_nonzero(counts: Matrix, shape: Sequence[int], count: int) -> Matrix:
    return sequences.nonzero_places(counts, shape, count).T
