"""Nodes that read or write by indices."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Value, converts, upload
from pumice.ml.ops import creation, indexing, sequences

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def _taken(x: Array, index: Array, *, axis: int = 0) -> Any:
    return x.take(index, axis)


@converts("Gather", either=(1,), fold=_taken, work=lambda x, index: index.size * (x.size if x.ndim > 1 else 1))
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


def _reduced(scatter: Callable[..., Matrix], x: Matrix, updates: Matrix, reduction: Reduction) -> Matrix:
    if reduction != "mean":
        return scatter(x, updates, reduction)
    total = scatter(x, updates, "add")
    counts = scatter(creation.ones_like(x), creation.ones_like(updates), "add")
    return total / counts if x.dtype.kind == "f" else total // counts


@converts("ScatterElements")
def scatter_elements(
    x: Matrix, index: Matrix, updates: Matrix, *, axis: int = 0, reduction: Reduction = "none"
) -> Matrix:
    return _reduced(lambda x, *rest: indexing.scatter(x, axis, index, *rest), x, updates, reduction)


@converts("ScatterND")
def scatter_nd(x: Matrix, index: Matrix, updates: Matrix, *, reduction: Reduction = "none") -> Matrix:
    return _reduced(lambda x, *rest: indexing.scatter_nd(x, index, *rest), x, updates, reduction)


@converts("NonZero")
def nonzero(x: Matrix) -> Matrix:
    """A schedule replaces it by the next two, with a cut between them."""
    return sequences.nonzero(x).T


@converts("pumice.CountNonZero")
def count_nonzero(x: Matrix) -> tuple[Matrix, Matrix]:
    return sequences.count_nonzero_so_far(x)


@converts("pumice.ListNonZero", sizes=(1, 2))
def list_nonzero(counts: Matrix, shape: Sequence[int], count: int) -> Matrix:
    return sequences.nonzero_places(counts, shape, count).T
