"""Pools of any rank, and other work on the windows of an image."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pumice.ml.core.matrix import Matrix
from pumice.ml.operator import apply
from pumice.ml.ops import copies, indexing, parts, pooling, volumes, warping

Ints = Sequence[int]
Pairs = Sequence[tuple[int, int]]  # the padding before and after each spatial axis
Axes = Sequence[Sequence[Any]]  # the kernel, strides, padding and dilations, each with an item for every spatial axis
_UNCHANGED = 1, 1, (0, 0), 1


def as_images(x: Matrix) -> Matrix:
    """Turn a batch of volumes into a batch of images, by merging the depth into the batch."""
    return x.transpose(1, 2).flatten(0, 1)


def as_columns(images: Matrix, x: Matrix) -> Matrix:
    """Reshape a result that was computed from `as_images(x)` to [N, C, depth, pixels]."""
    return images.reshape(x.shape[0], x.shape[2], x.shape[1], math.prod(images.shape[2:])).transpose(1, 2)


def by_planes(x: Matrix, planes: Callable[[Matrix], Matrix], depth: Callable[[Matrix], Matrix]) -> Matrix:
    """For an operator on volumes that can be done to each plane, and then along the depth."""
    images = planes(as_images(x))
    y = depth(as_columns(images, x))
    return y.reshape(*y.shape[:3], *images.shape[2:])


def _split(axes: Axes) -> tuple[Axes, Axes]:
    """Split a pool's settings into those for each image and those for the depth."""
    return [one[1:] for one in axes], [(one[0], same) for one, same in zip(axes, _UNCHANGED, strict=True)]


def pooled(pool: Callable[..., Matrix], x: Matrix, axes: Axes) -> Matrix:
    """Pool in any number of dimensions: first each plane, and then along the depth."""
    if x.ndim <= 4:
        return pool(x, *axes)
    planes, depth = _split(axes)
    return by_planes(x, lambda images: pooled(pool, images, planes), lambda columns: pool(columns, *depth))


def window_max(x: Matrix, *axes: Any, ceil: bool) -> Matrix:
    return (pooling.max_pool1d if x.ndim == 3 else pooling.max_pool2d)(x, *axes, ceil_mode=ceil)  # type: ignore[misc]


def window_mean(x: Matrix, *axes: Any, ceil: bool, counts_padding: bool) -> Matrix:
    kernel, strides, pairs, dilations = axes
    geometry = pooling.geometry("AveragePool", x, x.ndim - 2, kernel, strides, pairs, dilations, ceil)
    return apply(pooling.AvgPool(*geometry, counts_padding), x)


def places_of_largest(x: Matrix, axes: Axes, ceil: bool) -> Matrix:
    """The index of each window's maximum, counted within its channel."""
    if x.ndim <= 4:
        kernel, strides, pairs, dilations = axes
        return pooling.max_pool_indices(x, kernel, strides, pairs, dilations, ceil)
    (planes, depth), images = _split(axes), as_images(x)
    within = places_of_largest(images, planes, ceil)
    chosen = places_of_largest(
        as_columns(pooled(functools.partial(window_max, ceil=ceil), images, planes), x), depth, ceil
    )
    picked = indexing.gather(as_columns(within, x).flatten(2), 2, chosen.flatten(2)).reshape(chosen.shape)
    return (chosen // chosen.shape[3] * math.prod(x.shape[3:]) + picked).reshape(*chosen.shape[:3], *within.shape[2:])


def fold_columns(x: Matrix, sizes: Ints, kernel: Ints, strides: Ints, pairs: Pairs, dilations: Ints) -> Matrix:
    """Adds each window of [N, C * taps, windows] into its place in an image."""
    rank = len(sizes)
    axes = list(zip(sizes, kernel, strides, dilations, pairs, strict=True))
    counts = [volumes.window_count("Col2Im", *axis) for axis in axes]
    y = x.reshape(x.shape[0], x.shape[1] // math.prod(kernel), *kernel, *counts)
    y = y.permute(0, 1, *range(2 + rank, y.ndim), *range(2, 2 + rank))
    for i, (n, _, stride, dilation, (before, _)) in enumerate(axes):
        y = volumes.fold(y, 2 + i, 2 + rank, n, stride, dilation, before)
    return y


def deformable_convolution(
    x: Matrix,
    w: Matrix,
    offset: Matrix,
    bias: Matrix | None,
    mask: Matrix | None,
    strides: Ints,
    pairs: Pairs,
    dilations: Ints,
    group: int,
    offset_group: int,
) -> Matrix:
    """Samples every tap of every window, and multiplies the samples by the weights."""
    (n, channels, *sizes), kernel, outputs = x.shape, w.shape[2:], offset.shape[2:]
    axes, taps, images = len(sizes), math.prod(kernel), n * offset_group
    offsets = offset.reshape(images, *kernel, axes, *outputs).permute(axes + 1, *range(axes + 1), *range(-axes, 0))
    places = [
        one + (parts.along(one, 1 + axes + i) * strides[i] + parts.along(one, 1 + i) * dilations[i] - pairs[i][0])
        for i, one in enumerate(offsets)
    ]
    grid = copies.stack(places[::-1], -1).reshape(images, taps * outputs[0], *outputs[1:], axes)
    planes = x.reshape(images, channels // offset_group, *sizes)
    samples = apply(warping.GridSample("bilinear", "zeros", "pixels"), planes, grid)
    if mask is not None:
        samples = samples * mask.reshape(images, 1, *samples.shape[2:])
    columns = samples.reshape(n, group, channels // group * taps, math.prod(outputs))
    y = (w.reshape(group, w.shape[0] // group, w.shape[1] * taps) @ columns).reshape(n, w.shape[0], *outputs)
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)
