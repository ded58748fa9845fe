"""Nodes that combine elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType, Shape
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.ops import arithmetic, creation, logic, sequences

Ints = Sequence[int]


def widened(x: Matrix) -> Matrix:
    """For a converter of several steps, which must round only once."""
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else x


def _reduces(
    op: str, fold: Callable[..., Any] | None = None, **details: Any
) -> Callable[[Callable[[Matrix, Shape, bool], Matrix]], None]:
    def chosen(axes: Ints | None, rank: int, noop: int) -> Shape:
        return arguments.axes_in(op, axes if axes else () if noop else None, rank)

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
_reduces("ReduceProd", np.prod)(sequences.prod)
_reduces("ReduceL1")(lambda x, *how: abs(x).sum(*how))
_reduces("ReduceSumSquare")(lambda x, *how: (widened(x) ** 2).sum(*how))
_reduces("ReduceL2")(lambda x, *how: arithmetic.sqrt((widened(x) ** 2).sum(*how)))
_reduces("ReduceLogSum")(lambda x, *how: arithmetic.log(widened(x).sum(*how)))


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
    along = axis[0] if isinstance(axis, list) else axis
    sums = sequences.cumsum(x.flip(along) if reverse else x, along, bool(exclusive)).astype(x.dtype)
    return sums.flip(along) if reverse else sums


@converts("GlobalAveragePool")
def global_average_pool(x: Matrix) -> Matrix:
    return x.mean(range(2, x.ndim), True)


@converts("GlobalMaxPool")
def global_max_pool(x: Matrix) -> Matrix:
    return x.max(range(2, x.ndim), True)


@converts("GlobalLpPool")
def global_lp_pool(x: Matrix, *, p: int = 2) -> Matrix:
    return ((abs(widened(x)) ** p).sum(range(2, x.ndim), True) ** (1 / p)).astype(x.dtype)


@converts("LpNormalization")
def lp_normalization(x: Matrix, *, axis: int = -1, p: Literal[1, 2] = 2) -> Matrix:
    wide = widened(x)
    norm = abs(wide).sum(axis, True) if p == 1 else arithmetic.sqrt((wide * wide).sum(axis, True))
    return (wide / logic.where(norm == 0, 1, norm)).astype(x.dtype)
