"""Nodes that combine elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.dtypes import limits
from pumice.engine.ir.sizes import same
from pumice.engine.ir.spec import Array, Shape
from pumice.ml.composites.reductions import (
    extreme,
    log_cumsum_exp,
    log_sum_exp,
    powers,
    prefix_scan,
    product,
    root,
    widened,
)
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.onnx.nodes.checks import not_positive, only
from pumice.ml.ops import arithmetic, logic, padding, sequences

Ints = Sequence[int]
_LEAST_NORM = 1e-12  # that of PyTorch's normalize, which decides the gradient of a row of zeros


def _reduces(
    op: str, fold: Callable[..., Any] | None = None, **details: Any
) -> Callable[[Callable[[Matrix, Shape, bool], Matrix]], None]:
    def chosen(axes: Ints | None, rank: int, noop: int) -> Shape:
        distinct = list({arguments.axis_in(op, axis, rank) for axis in axes or ()})
        return arguments.axes_in(op, distinct if distinct or noop else None, rank)

    def register(reduce: Callable[[Matrix, Shape, bool], Matrix]) -> None:
        def run(x: Matrix, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Matrix:
            return reduce(x, chosen(axes, x.ndim, noop_with_empty_axes), bool(keepdims)).astype(x.dtype)

        def folded(x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
            assert fold is not None
            return fold(x, chosen(axes, x.ndim, noop_with_empty_axes), keepdims=bool(keepdims)).astype(x.dtype)

        host = {} if fold is None else {"fold": folded, "work": lambda x, axes=None: x.size}
        converts(op, sizes=(1,), **host, **details)(run)

    return register


_reduces("ReduceSum", np.sum)(Matrix.sum)
_reduces("ReduceL1")(lambda x, *how: abs(x).sum(*how))
_reduces("ReduceSumSquare")(lambda x, *how: (widened(x) ** 2).sum(*how))
_reduces("ReduceL2")(lambda x, *how: root((widened(x) ** 2).sum(*how)))
_reduces("ReduceLogSum")(lambda x, *how: arithmetic.log(widened(x).sum(*how)))
_reduces("ReduceProd", np.prod)(product)
_reduces("ReduceLogSumExp")(log_sum_exp)


@_reduces("ReduceMean")
def _mean(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    if all(same(x.shape[axis], 1) for axis in axes):
        return x if keepdims else x.squeeze(axes)
    if x.dtype.kind == "f":
        return x.mean(axes, keepdims)
    total, count = x.sum(axes, keepdims), math.prod(x.shape[axis] for axis in axes)
    return abs(total) // count * arithmetic.sign(total)


@_reduces("ReduceMax", lambda x, axes, keepdims: x.max(axes, keepdims=keepdims, initial=limits(x.dtype)[0]))
def _max(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    return extreme(x, axes, keepdims, True)


@_reduces("ReduceMin", lambda x, axes, keepdims: x.min(axes, keepdims=keepdims, initial=limits(x.dtype)[1]))
def _min(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    return extreme(x, axes, keepdims, False)


def _places(op: str, find: Callable[[Matrix, int, bool], Matrix]) -> None:
    @converts(op)
    def run(x: Matrix, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Matrix:
        if select_last_index:
            return (x.shape[axis] - 1) - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


_places("ArgMax", Matrix.argmax)
_places("ArgMin", Matrix.argmin)


@converts("CumSum", sizes=(1,))
def cumsum(x: Matrix, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Matrix:
    along = only(axis)
    sums = sequences.cumsum(x.flip(along) if reverse else x, along, bool(exclusive)).astype(x.dtype)
    return sums.flip(along) if reverse else sums


@converts("CumProd", sizes=(1,))
def cumprod(x: Matrix, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Matrix:
    rows = x.transpose(only(axis), -1)[..., :: -1 if reverse else 1]
    rows = padding.pad(rows, (1, -1), value=1) if exclusive and x.size else rows
    return prefix_scan(arithmetic.mul, rows)[..., :: -1 if reverse else 1].transpose(only(axis), -1)


@converts("LogCumSumExp")
def log_running_sum(x: Matrix, *, axis: int = 0) -> Matrix:
    return log_cumsum_exp(x, axis)


@converts("GlobalAveragePool")
def global_average_pool(x: Matrix) -> Matrix:
    return x.mean(range(2, x.ndim), True)


@converts("GlobalMaxPool")
def global_max_pool(x: Matrix) -> Matrix:
    return x.max(range(2, x.ndim), True)


@converts("GlobalLpPool", refuses=not_positive("p"))
def global_lp_pool(x: Matrix, *, p: int = 2) -> Matrix:
    return root(powers(widened(x), p).sum(range(2, x.ndim), True), p).astype(x.dtype)


@converts("LpNormalization")
def lp_normalization(x: Matrix, *, axis: int = -1, p: Literal[1, 2] = 2) -> Matrix:
    wide = widened(x)
    norm = root(powers(wide, p).sum(axis, True), p)
    return (wide / logic.where(norm == 0, _LEAST_NORM, norm)).astype(x.dtype)
