"""Convolutions, pools and resizing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from pumice.engine.ir.spec import INT64
from pumice.ml.composites import windows
from pumice.ml.composites.windows import by_planes
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import convolution, creation, indexing, pooling, resize, sequences, volumes, warping
from pumice.ml.torch.aten.elementwise import as_floats
from pumice.ml.torch.table import implements

Ints = Sequence[int]


def _each(given: Any, count: int) -> Any:
    """PyTorch lets one number stand for every axis."""
    return given if isinstance(given, str) else tuple(given) * (count // len(given))


def _convolves(name: str, function: Callable[..., Matrix]) -> None:
    @implements(name)
    def run(x: Matrix, w: Matrix, bias: Matrix | None, *settings: Any) -> Matrix:
        return function(x, w, bias, *(n if isinstance(n, int) else _each(n, w.ndim - 2) for n in settings))


for _module, _names in (
    (convolution, "conv1d conv2d conv_transpose1d conv_transpose2d"),
    (volumes, "conv3d conv_transpose3d"),
):
    for _name in _names.split():
        _convolves(_name, getattr(_module, _name))


@implements("convolution _convolution")
def any_convolution(x: Matrix, w: Matrix, bias: Matrix | None, *settings: Any) -> Matrix:
    stride, padding, dilation, is_transposed, extra, groups = settings[:6]
    stride, padding, dilation, extra = (_each(n, w.ndim - 2) for n in (stride, padding, dilation, extra))
    pairs = tuple((n, n) for n in padding)
    if is_transposed:
        return volumes.convolve_transposed(x, w, bias, stride, pairs, extra, groups, dilation)
    return volumes.convolve(x, w, bias, stride, pairs, dilation, groups)


def _window(count: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[Any]:
    pairs = tuple((n, n) for n in _each(padding, count))
    return [_each(kernel, count), _each(stride or kernel, count), pairs, _each(dilation, count)]


def _batched(count: int, function: Callable[..., Any], x: Matrix, *settings: Any) -> Any:
    if x.ndim == count + 2:
        return function(count, x, *settings)
    y = function(count, x.unsqueeze(0), *settings)
    return y[0] if isinstance(y, Matrix) else [one[0] for one in y]


def _max_pool(count: int, x: Matrix, *settings: Any) -> Matrix:
    largest = functools.partial(windows.window_max, ceil=settings[4])
    return windows.pooled(largest, as_floats(x), _window(count, *settings[:4]))


def _max_pool_with_indices(count: int, x: Matrix, *settings: Any) -> list[Matrix]:
    places = windows.places_of_largest(as_floats(x.detach()), _window(count, *settings[:4]), settings[4])
    return [_max_pool(count, x, *settings), places]


def _avg_pool(count: int, x: Matrix, *settings: Any) -> Matrix:
    kernel, stride, padding, ceil, counts_padding = settings[:5]
    divisor: int | None = settings[5] if count > 1 else None
    window = _window(count, kernel, stride, padding, [1])
    y = windows.pooled(
        functools.partial(windows.window_mean, ceil=ceil, counts_padding=counts_padding or bool(divisor)), x, window
    )
    if not divisor:
        return y
    for axis, (k, step, (pad, _), _) in enumerate(zip(*window, strict=True), 2):  # the last window may be cut short
        left = sequences.arange(x.shape[axis] + 2 * pad, -step, y.shape[axis], y.dtype)
        y = y * (left - (left - k) * (left > k)).reshape(-1, *[1] * (y.ndim - axis - 1))
    return y / divisor


def _adaptive_avg_pool(count: int, x: Matrix, size: Ints) -> Matrix:
    pool, size = pooling.adaptive_avg_pool2d, _each(size, count)
    if count == 3:
        return by_planes(x, lambda y: pool(y, size[1:]), lambda y: pool(y, (size[0], None)))
    return pool(x, size) if count == 2 else pooling.adaptive_avg_pool1d(x, size)


def _adaptive_max_pool(count: int, x: Matrix, size: Ints) -> list[Matrix]:
    """One axis at a time, from the last, so that the first of equal elements wins. A short window repeats its end."""
    places = sequences.arange(0, 1, x.flatten(2).shape[2], INT64).reshape(x.shape[2:]).expand(x.shape)
    for axis, m in reversed(list(enumerate(_each(size, count), 2))):
        n, outputs = x.shape[axis], sequences.arange(0, 1, m, INT64).unsqueeze(1)
        taps = outputs * n // m + sequences.arange(0, 1, -(-n // m) + 1, INT64)
        last = ((outputs + 1) * n - 1) // m
        taps = taps - (taps - last) * (taps > last)
        x, places = (indexing.index_select(one, axis, taps) for one in (x, places))
        best = x.argmax(axis + 1, True)
        x, places = (indexing.gather(one, axis + 1, best).squeeze(axis + 1) for one in (x, places))
    return [x, places]


def _max_unpool(count: int, x: Matrix, places: Matrix, size: Ints, *window: Ints) -> Matrix:
    nothing = creation.zeros((*x.shape[:-count], *size), x.dtype)
    y = indexing.scatter(nothing.flatten(-count), -1, places.flatten(-count), x.flatten(-count))
    return y.reshape(nothing.shape)


for _count in (1, 2, 3):
    for _name, _pool in (
        ("max_pool{}d", _max_pool),
        ("max_pool{}d_with_indices", _max_pool_with_indices),
        ("avg_pool{}d", _avg_pool),
        ("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d", _adaptive_avg_pool),
        ("adaptive_max_pool{}d", _adaptive_max_pool),
    ):
        implements(_name.format(_count))(functools.partial(_batched, _count, _pool))
    implements(f"max_unpool{_count}d")(functools.partial(_max_unpool, _count))


def _resized(x: Matrix, size: Any, factors: Any, mode: str, corners: bool = False, antialias: bool = False) -> Matrix:
    if x.ndim < 5:
        function: Any = resize.interpolate_to if size and factors else resize.interpolate
        return cast(Matrix, function(x, size and tuple(size), factors and tuple(factors), mode, corners, antialias))

    def along_depth(y: Matrix) -> Matrix:
        return _resized(y, size and (size[0], y.shape[3]), factors and (factors[0], 1.0), mode, corners)

    return by_planes(x, lambda y: _resized(y, size and size[1:], factors and factors[1:], mode, corners), along_depth)


def _resizes(names: str, mode: str, antialias: bool = False) -> None:
    @implements(" ".join(f"{name}.vec" for name in names.split()))
    def run(x: Matrix, size: Ints | None, *settings: Any) -> Matrix:
        return _resized(x, size, settings[-1], mode, len(settings) > 1 and settings[0], antialias)

    @implements(" ".join(f"{name}.default" for name in names.split()))
    def run_with_both(x: Matrix, size: Ints, *settings: Any) -> Matrix:
        """Each factor that is given decides the coordinates along its axis."""
        corners, factors = settings[: 2 - x.ndim], settings[2 - x.ndim :]
        if not any(factors):
            return run(x, size, *corners, None)
        return run(x, size, *corners, [f or m / n for f, m, n in zip(factors, size, x.shape[2:], strict=True)])


_resizes("upsample_nearest1d upsample_nearest2d upsample_nearest3d", "nearest")
_resizes("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", "nearest-exact")
_resizes("upsample_linear1d", "linear")
_resizes("upsample_bilinear2d upsample_trilinear3d", "bilinear")
_resizes("upsample_bicubic2d", "bicubic")
_resizes("_upsample_bilinear2d_aa", "bilinear", antialias=True)
_resizes("_upsample_bicubic2d_aa", "bicubic", antialias=True)


@implements("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Matrix, grid: Matrix, mode: int, padding: int, corners: bool) -> Matrix:
    modes: Any = "bilinear", "nearest", "bicubic"
    paddings: Any = "zeros", "border", "reflection"
    return warping.grid_sample(x, grid, modes[mode], paddings[padding], corners)


@implements("im2col")
def image_to_columns(x: Matrix, *settings: Ints) -> Matrix:
    first = x.ndim - 2
    for axis, (kernel, dilation, padding, stride) in enumerate(
        zip(*(_each(n, 2) for n in settings), strict=True), first
    ):
        x = volumes.unfold(x, axis, x.ndim, kernel, stride, dilation, (padding, padding))
    return x.permute(*range(first), first + 2, first + 3, first, first + 1).flatten(-2).flatten(first - 1, -2)


@implements("col2im")
def columns_to_image(x: Matrix, *settings: Ints) -> Matrix:
    size, kernel, dilation, padding, stride = (list(_each(n, 2)) for n in settings)
    batch = x if x.ndim == 3 else x.unsqueeze(0)
    y = windows.fold_columns(batch, size, kernel, stride, [(n, n) for n in padding], dilation)
    return y if x.ndim == 3 else y[0]
