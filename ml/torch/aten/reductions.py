"""Sums, extremes, norms and orders along axes. An empty list of axes means all of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pumice.engine.ir.spec import INT64, DType
from pumice.ml.composites import distinct
from pumice.ml.composites import reductions as shared
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, creation, indexing, noise, ordering, parts, sampling, sequences, softmax
from pumice.ml.ops.logic import where
from pumice.ml.torch.aten.elementwise import truth
from pumice.ml.torch.aten.shapes import sliced
from pumice.ml.torch.table import implements

Axes = int | Sequence[int] | None


def _axes(x: Matrix, axes: Axes) -> tuple[int, ...]:
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(axis % x.ndim for axis in listed) if listed and x.ndim else tuple(range(x.ndim))


def _numbers(x: Matrix) -> Matrix:
    return x.astype(INT64) if x.dtype.kind == "b" else x


def _reduces(names: str, function: Any) -> None:
    @implements(names)
    def run(x: Matrix, axes: Axes = None, keepdim: bool = False, *, dtype: DType) -> Any:
        return function(x.astype(dtype) if x.dtype.kind != "b" or dtype.kind == "f" else x, _axes(x, axes), keepdim)


_reduces("sum prims.sum", Matrix.sum)
_reduces("mean", Matrix.mean)
_reduces("amax max.default prims.amax", Matrix.max)
_reduces("amin min.default prims.amin", Matrix.min)
_reduces("prod prims.prod", lambda x, axes, keep: shared.product(_numbers(x), axes, keep))
_reduces("logsumexp", shared.log_sum_exp)


@implements("any")
def any_of(x: Matrix, axes: Axes = None, keepdim: bool = False) -> Matrix:
    return truth(x) if axes == [] else truth(x).sum(_axes(x, axes), keepdim) > 0


implements("all")(lambda x, axes=None, keepdim=False: ~any_of(~truth(x), axes, keepdim))


def _along(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of one axis. PyTorch takes a tensor with no axes to have one."""

    def run(x: Matrix, *rest: Any) -> Any:
        if x.ndim:
            return function(x, *rest)
        y = function(x.reshape(1), *rest)
        return y.reshape(()) if isinstance(y, Matrix) else [one.reshape(()) for one in y]

    return run


def _extreme(x: Matrix, axis: int, keepdim: bool, find: Callable[..., Matrix]) -> tuple[Matrix, Matrix]:
    """The gradient goes to the one element that the index names."""
    places = find(x, axis, True)
    if x.requires_grad:
        values = indexing.gather(x, axis, places)
    else:
        values = x.max(axis, True) if find is Matrix.argmax else x.min(axis, True)
    return (values, places) if keepdim else (values.squeeze(axis), places.squeeze(axis))


def _cumprod(x: Matrix, axis: int) -> Matrix:
    return shared.prefix_scan(arithmetic.mul, x.transpose(axis, -1)).transpose(axis, -1)


implements("max.dim")(lambda x, axis, keepdim: _along(_extreme)(x, axis, keepdim, Matrix.argmax))
implements("min.dim")(lambda x, axis, keepdim: _along(_extreme)(x, axis, keepdim, Matrix.argmin))
implements("argmax")(_along(Matrix.argmax))
implements("argmin")(_along(Matrix.argmin))
implements("topk")(_along(ordering.topk))
implements("sort.default")(_along(ordering.sort))
implements("sort.stable")(lambda x, *, stable=True, dim=-1, descending=False: _along(ordering.sort)(x, dim, descending))
implements("cumsum")(lambda x, axis, *, dtype: _along(sequences.cumsum)(x.astype(dtype), axis))
implements("cumprod")(lambda x, axis, *, dtype: _along(_cumprod)(x.astype(dtype), axis))
implements("logcumsumexp")(_along(shared.log_cumsum_exp))
implements("softmax.int _softmax")(lambda x, axis, _, *, dtype: _along(softmax.softmax)(x.astype(dtype), axis))
implements("log_softmax.int _log_softmax")(
    lambda x, axis, _, *, dtype: _along(softmax.log_softmax)(x.astype(dtype), axis)
)


@implements("_safe_softmax")
@_along
def safe_softmax(x: Matrix, axis: int, dtype: None) -> Matrix:
    """Zeros where every score is masked."""
    is_seen = any_of(x != -math.inf, axis, True)
    return where(is_seen, softmax.softmax(where(is_seen, x, 0), axis), 0)


@implements("kthvalue")
@_along
def kth_smallest(x: Matrix, k: int, axis: int, keepdim: bool) -> list[Matrix]:
    found = [sliced(one, axis, k - 1, k) for one in ordering.sort(x, axis)]
    return found if keepdim else [one.squeeze(axis) for one in found]


@implements("median.dim")
@_along
def median(x: Matrix, axis: int, keepdim: bool) -> list[Matrix]:
    """The lower of two middle elements. A NaN wins."""
    places = kth_smallest(x.detach(), (x.shape[axis] + 1) // 2, axis, True)[1]
    places = where(any_of(x != x, axis, True), x.argmax(axis, True), places)
    return [one if keepdim else one.squeeze(axis) for one in (indexing.gather(x, axis, places), places)]


@implements("median.default")
def median_of_all(x: Matrix) -> Matrix:
    """Equal elements share the gradient."""
    value: Matrix = median(x.detach().reshape(x.size), 0, False)[0]
    if not x.requires_grad:
        return value
    return value + where(x == value, x - x.detach(), 0).sum() / arithmetic.clamp((x == value).sum(), 1)


def _running_extreme(x: Matrix, axis: int, extreme: Callable[[Matrix, Matrix], Matrix]) -> list[Matrix]:
    """Of equal elements, the latest counts."""
    rows = x.detach().transpose(axis, -1)
    is_best = (rows == shared.prefix_scan(extreme, rows)) | (rows != rows)
    places = shared.prefix_scan(arithmetic.maximum, where(is_best, parts.along(rows, -1), 0)).transpose(axis, -1)
    return [indexing.gather(x, axis, places), places]


implements("cummax")(lambda x, axis: _along(_running_extreme)(x, axis, arithmetic.maximum))
implements("cummin")(lambda x, axis: _along(_running_extreme)(x, axis, arithmetic.minimum))
implements("randperm.default")(lambda n: ordering.sort(noise.rand(n)).indices)


implements("multinomial")(sampling.multinomial)


@implements("var_mean.correction")
def var_mean(x: Matrix, axes: Axes, *, correction: float | None = None, keepdim: bool = False) -> list[Matrix]:
    axes, x = _axes(x, axes), shared.widened(x)
    mean, count = x.mean(axes, True), math.prod(x.shape[axis] for axis in axes)
    centred, freedom = x - mean, count - (1 if correction is None else correction)
    variance = (centred * centred).sum(axes, keepdim) / max(freedom, 0)
    return [variance, mean.reshape(variance.shape)]


@implements("std_mean.correction")
def std_mean(x: Matrix, axes: Axes, *, correction: float | None = None, keepdim: bool = False) -> list[Matrix]:
    variance, mean = var_mean(x, axes, correction=correction, keepdim=keepdim)
    return [shared.root(variance), mean]


implements("prims.var")(lambda x, axes, correction: var_mean(x, axes, correction=correction)[0])
implements("var.correction")(lambda x, axes, **how: var_mean(x, axes, **how)[0])
implements("std.correction")(lambda x, axes, **how: std_mean(x, axes, **how)[0])


@implements("linalg_vector_norm")
def vector_norm(x: Matrix, p: float, axes: Axes, keepdim: bool, *, dtype: DType) -> Matrix:
    axes, x = _axes(x, axes), shared.widened(x.astype(dtype))
    if math.isinf(p):
        return abs(x).max(axes, keepdim) if p > 0 else abs(x).min(axes, keepdim)
    if p == 0:
        return abs(arithmetic.sign(x)).sum(axes, keepdim)
    if p < 1 and x.requires_grad:  # where the slope at zero is infinite, and PyTorch takes it as zero
        x = where(x == 0, 0, x)
        x = where(any_of(x == 0, axes, True), x.detach(), x) if p < 0 else x
    return shared.root(shared.powers(x, p).sum(axes, keepdim), p)


implements("norm.Scalar")(lambda x, p, *, dtype: vector_norm(x, p, None, False, dtype=dtype))
implements("norm.ScalarOpt_dim")(
    lambda x, p, axes, keepdim, *, dtype: vector_norm(x, 2 if p is None else p, axes, keepdim, dtype=dtype)
)
implements("_cdist_forward cdist")(
    lambda a, b, p, mode, *, dtype: vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1, False, dtype=dtype)
)


@implements("histc")
def histogram(x: Matrix, bins: int, low: Any, high: Any) -> Matrix:
    x = x.detach().reshape(x.size)
    if low == high and x.size:
        low, high = x.min(), x.max()
        low, high = low - (low == high).astype(x.dtype), high + (low == high).astype(x.dtype)
    places = arithmetic.clamp(((x - low) * bins / (high - low)).astype(INT64), 0, bins - 1)
    return indexing.scatter(creation.zeros(bins, INT64), 0, places, ((x >= low) & (x <= high)).astype(INT64), "add")


@implements("bincount")
def count_each(x: Matrix, weights: Matrix | None, least: int, *, dtype: DType) -> Matrix:
    counts = creation.zeros(max(x.max().item() + 1 if x.size else 0, least), dtype)
    each = creation.ones(x.shape, dtype) if weights is None else weights.astype(dtype)
    return indexing.scatter(counts, 0, x.astype(INT64), each, "add")


def _distinct(x: Matrix, axis: int | None, sorts: bool) -> list[Matrix]:
    """The distinct elements or slices, the place of each among them, and their counts."""
    if not x.size:
        return [
            x.reshape(0) if axis is None else x,
            creation.zeros(x.shape if axis is None else 0, INT64),
            creation.zeros(0, INT64),
        ]
    count = x.size if axis is None else x.shape[axis]
    order = distinct.sort_slices(x, axis=axis) if sorts else sequences.arange(0, 1, count, INT64)
    starts = distinct.starts_run(x, order, axis=axis)
    values, _, inverse, counts = distinct.unique(x, order, starts, sequences.nonzero(starts).T, axis=axis)
    return [values, inverse.reshape(x.shape) if axis is None else inverse, counts]


implements("_unique _unique2")(lambda x, *wanted: _distinct(x, None, True)[: len(wanted)])
implements("unique_dim")(lambda x, axis, *wanted: _distinct(x, axis, True))
implements("unique_consecutive")(lambda x, inverse, counts, axis: _distinct(x, axis, False))
