"""Nodes that combine elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType, Shape
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.onnx.nodes.checks import not_positive, only
from pumice.ml.ops import arithmetic, copies, creation, logic, near_zero, padding, sequences

Ints = Sequence[int]
_LEAST_NORM = 1e-12  # that of PyTorch's normalize, which decides the gradient of a row of zeros


def widened(x: Matrix) -> Matrix:
    """For a converter of several steps, which must round only once."""
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else x


def root(total: Matrix, p: float = 2) -> Matrix:
    """The last step of a norm. Its gradient at zero is zero, as in PyTorch, where the root's own is infinite."""
    if p == 1:
        return total
    if total.requires_grad:
        total = logic.where(total == 0, 0, total)  # which passes no gradient back from there
    return arithmetic.sqrt(total) if p == 2 else total ** (1 / p)


def powers(x: Matrix, p: float) -> Matrix:
    """The terms of a norm."""
    return x * x if p == 2 else abs(x) if p == 1 else abs(x) ** p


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


@_reduces("ReduceProd", np.prod)
def _product(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    if not x.requires_grad or not x.size:
        return sequences.prod(x.detach(), axes, keepdims)
    for axis in axes:  # by halves, whose gradients need no division and so are right at zeros
        x = x.transpose(axis, -1)
        while (n := x.shape[-1]) > 1:
            x = padding.pad(x, (0, n % 2), value=1)
            x = x[..., ::2] * x[..., 1::2]
        x = x.transpose(axis, -1)
    return x if keepdims else x.squeeze(axes)


@_reduces("ReduceMean")
def _mean(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    if x.dtype.kind == "f":
        return x.mean(axes, keepdims)
    total, count = x.sum(axes, keepdims), math.prod(x.shape[axis] for axis in axes)
    return abs(total) // count * arithmetic.sign(total)


def _limits(dtype: DType) -> tuple[float, float]:
    """What the largest and the smallest of no elements are."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)


def _extreme(x: Matrix, axes: Shape, keepdims: bool, largest: bool) -> Matrix:
    if all(x.shape[axis] for axis in axes):
        return x.max(axes, keepdims) if largest else x.min(axes, keepdims)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    return creation.full(shape, _limits(x.dtype)[not largest], x.dtype, engine=x.engine)


@_reduces("ReduceMax", lambda x, axes, keepdims: x.max(axes, keepdims=keepdims, initial=_limits(x.dtype)[0]))
def _max(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    return _extreme(x, axes, keepdims, True)


@_reduces("ReduceMin", lambda x, axes, keepdims: x.min(axes, keepdims=keepdims, initial=_limits(x.dtype)[1]))
def _min(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    return _extreme(x, axes, keepdims, False)


@_reduces("ReduceLogSumExp")
def _log_sum_exp(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    x = widened(x)
    top = _extreme(x.detach(), axes, True, True)
    top = logic.where(logic.isinf(top), 0, top)
    total = arithmetic.log(arithmetic.exp(x - top).sum(axes, True)) + top
    return total if keepdims else total.squeeze(axes)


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


def prefix_scan(combine: Callable[[Matrix, Matrix], Matrix], x: Matrix) -> Matrix:
    """Along the last axis. After the step with gap g, each element holds the result of the 2g that end with it."""
    gap = 1
    while gap < x.shape[-1]:
        x, gap = copies.concat([x[..., :gap], combine(x[..., :-gap], x[..., gap:])], -1), 2 * gap
    return x


@converts("CumProd", sizes=(1,))
def cumprod(x: Matrix, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Matrix:
    rows = x.transpose(only(axis), -1)[..., :: -1 if reverse else 1]
    rows = padding.pad(rows, (1, -1), value=1) if exclusive and x.size else rows
    return prefix_scan(arithmetic.mul, rows)[..., :: -1 if reverse else 1].transpose(only(axis), -1)


def _log_add_exp(a: Matrix, b: Matrix) -> Matrix:
    top, low = arithmetic.maximum(a, b), arithmetic.minimum(a, b)
    return top + near_zero.log1p(arithmetic.exp(logic.where(logic.isinf(top), 0, low - top)))


@converts("LogCumSumExp")
def log_cumsum_exp(x: Matrix, *, axis: int = 0) -> Matrix:
    return prefix_scan(_log_add_exp, x.transpose(axis, -1)).transpose(axis, -1)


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
