"""Pools, and the nodes that put windows back into an image."""

import functools
import math
from dataclasses import dataclass

from pumice.engine.ir.spec import FLOAT32, INT64
from pumice.ml.composites.reductions import powers, root
from pumice.ml.composites.windows import Axes, fold_columns, places_of_largest, pooled, window_max, window_mean
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts
from pumice.ml.onnx.nodes.checks import bad_window, not_positive
from pumice.ml.onnx.nodes.windows import AutoPad, Ints, pad_pairs, window
from pumice.ml.ops import creation, indexing, pooling, sequences


@dataclass(kw_only=True)
class PoolAttributes:
    kernel_shape: Ints
    auto_pad: AutoPad = "NOTSET"
    ceil_mode: int = 0
    dilations: Ints | None = None
    pads: Ints | None = None
    strides: Ints | None = None

    @property
    def ceil(self) -> bool:
        return bool(self.ceil_mode) and self.auto_pad == "NOTSET"

    def axes(self, x: Matrix) -> Axes:
        return self.kernel_shape, *window(x, self.kernel_shape, self.strides, self.dilations, self.pads, self.auto_pad)


@converts("MaxPool", refuses=bad_window)
def max_pool(
    x: Matrix, *, storage_order: int = 0, attributes: PoolAttributes, context: Context
) -> Matrix | tuple[Matrix, Matrix]:
    axes, ceil = attributes.axes(x), attributes.ceil
    real = x if x.dtype.kind == "f" else x.astype(FLOAT32)
    y = pooled(functools.partial(window_max, ceil=ceil), real, axes).astype(x.dtype)
    if context.outputs == 1:
        return y
    within, sizes = places_of_largest(real.detach(), axes, ceil), x.shape[2:]
    if storage_order:  # the first axis counts fastest
        terms = [within // math.prod(sizes[i + 1 :]) % n * math.prod(sizes[:i]) for i, n in enumerate(sizes)]
        within = sum(terms[1:], terms[0])
    planes = sequences.arange(0, math.prod(sizes), x.shape[0] * x.shape[1], INT64, x.engine)
    return y, within + planes.reshape(*x.shape[:2], *[1] * len(sizes))


@converts("AveragePool", refuses=bad_window)
def average_pool(x: Matrix, *, count_include_pad: int = 0, attributes: PoolAttributes) -> Matrix:
    mean = functools.partial(window_mean, ceil=attributes.ceil, counts_padding=bool(count_include_pad))
    return pooled(mean, x, attributes.axes(x))


@converts("LpPool", refuses=bad_window)
def lp_pool(x: Matrix, *, p: int = 2, attributes: PoolAttributes) -> Matrix:
    kernel_shape, strides, pairs, dilations = attributes.axes(x)
    if attributes.ceil:  # padded until the last window is whole, so that all have one divisor
        spans = [d * (k - 1) + 1 for k, d in zip(kernel_shape, dilations, strict=True)]
        axes = zip(pairs, strides, spans, strict=True)
        pairs = tuple((before, max(after, min(after + s, span) - 1)) for (before, after), s, span in axes)
    mean = functools.partial(window_mean, ceil=False, counts_padding=True)
    return root(pooled(mean, powers(x, p), (kernel_shape, strides, pairs, dilations)) * math.prod(kernel_shape), p)


@converts("LRN", refuses=not_positive("size"))
def local_response_norm(x: Matrix, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Matrix:
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    means = pooling.avg_pool2d(squares, (size, 1), 1, (((size - 1) // 2, size // 2), (0, 0)))
    return x * (means.reshape(x.shape) * alpha + bias) ** -beta


@converts("MaxUnpool", sizes=(2,), refuses=bad_window)
def max_unpool(
    x: Matrix,
    indices: Matrix,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Matrix:
    strides, pairs, _ = window(x, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], kernel_shape, strides, pairs, strict=True)
    shape = output_shape or (*x.shape[:2], *((n - 1) * s + k - sum(pair) for n, k, s, pair in axes))
    nothing = creation.zeros((), x.dtype, engine=x.engine).expand(math.prod(shape))
    return indexing.scatter(nothing, 0, indices.flatten(), x.flatten()).reshape(shape)


@converts("Col2Im", sizes=(1, 2), refuses=bad_window)
def columns_to_image(
    x: Matrix,
    sizes: Ints,
    kernel: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Matrix:
    ones = [1] * len(sizes)
    return fold_columns(x, sizes, kernel, strides or ones, pad_pairs(pads, len(sizes)), dilations or ones)
