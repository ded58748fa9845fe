"""Average, maximum and minimum pooling, and adaptive average pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from pumice.engine.ir.sizes import largest
from pumice.engine.ir.spec import INT32, INT64, MAX_ELEMENTS, UINT8, Array, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node, mode
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import axes, mapping
from pumice.ml.kernels.axes import Resampling, Window, fraction
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.conv_settings import Padding, Sizes
from pumice.ml.ops.reductions import Mean
from pumice.ml.ops.separable import Separable, Transposed, gradient_spec, lower_planes, spatial_sizes
from pumice.ml.samples import BadSample, Sample, draw, image

Geometry: TypeAlias = tuple[Shape, Shape, tuple[Shape, ...], Shape, bool]

_BYTE_PLACES = 255  # the taps that a byte can tell apart, with one value left for a window of only padding


@dataclass(frozen=True)
class Pooling(Operator):
    """The settings of a pooling. Each tuple has an item for each spatial axis, which are the last one or two."""

    kernel: Shape
    stride: Shape
    padding: tuple[Shape, ...]  # before and after
    dilation: Shape
    ceil_mode: bool

    @property
    def geometry(self) -> Geometry:
        return self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode

    def windows(self, shape: Shape, counts_padding: bool = True) -> list[Window]:
        spatial = len(self.kernel)
        sizes, found = spatial_sizes(self.name, shape, spatial), []
        for word, size, kernel, stride, (before, after), dilation in zip(
            ("height", "width") if spatial == 2 else ("length",), sizes, *self.geometry[:4], strict=True
        ):
            padded, width = size + before + after, dilation * (kernel - 1) + 1
            if min(kernel, stride, dilation) < 1 or min(before, after) < 0:
                raise ValueError(f"{self.name}: {self} needs positive sizes, and padding that is not negative")
            outputs = (padded - width + (stride - 1) * self.ceil_mode) // stride + 1
            if self.ceil_mode and (outputs - 1) * stride >= size + before:  # the last window must not start in padding
                outputs -= 1
            if outputs < 1 or not size:
                raise ValueError(
                    f"{self.name}: the window spans {dilation}×({kernel} − 1) + 1 = {width}, but x {shape} has a "
                    f"padded {word} of {before} + {size} + {after} = {padded}. "
                    + ("Use a smaller kernel_size or more padding." if size else f"The {word} must not be 0.")
                )
            if (end := largest(padded, (outputs - 1) * stride + width)) > MAX_ELEMENTS:
                raise ValueError(f"{self.name}: the padded {word} is {end:,}, but at most {MAX_ELEMENTS:,} is possible")
            found.append(Window(size, outputs, kernel, stride, dilation, before, after, counts_padding))
        if math.prod(self.kernel) > MAX_ELEMENTS:
            raise ValueError(f"{self.name}: kernel_size {self.kernel} has more than {MAX_ELEMENTS:,} elements")
        return found


def geometry(
    name: str,
    x: Matrix,
    spatial: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
) -> Geometry:
    """Check a pooling's settings. An axis's padding is one number, at most half the window, or any (before, after)."""
    arguments.matrices(name, x=x)
    spatial_sizes(name, x.shape, spatial)
    return _geometry(name, spatial, kernel_size, stride, padding, dilation, ceil_mode)


@arguments.remembered
def _geometry(
    name: str,
    spatial: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
) -> Geometry:
    kernel = arguments.per_axis(name, "kernel_size", kernel_size, spatial, 1)
    unset = stride is None or (isinstance(stride, list | tuple) and not stride)
    steps = kernel if unset else arguments.per_axis(name, "stride", stride, spatial, 1)
    gaps = arguments.per_axis(name, "dilation", dilation, spatial, 1)
    if isinstance(padding, list | tuple) and len(padding) == spatial and all(isinstance(p, Sequence) for p in padding):
        pairs = tuple(arguments.per_axis(name, "padding", pair, 2, 0) for pair in padding)
    else:
        pairs = tuple((n, n) for n in arguments.per_axis(name, "padding", padding, spatial, 0))
        for (n, _), k in zip(pairs, kernel, strict=True):
            if n > k // 2:
                raise ValueError(f"{name}: padding {n} must be at most half of kernel_size: {k} // 2 = {k // 2}")
    return kernel, steps, pairs, gaps, bool(ceil_mode)


@arguments.remembered
def _pooling(kind: type[Pooling], *attributes: Any) -> Pooling:
    return kind(*attributes)


def avg_pool2d(
    x: Matrix,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Matrix:
    """The mean of each window of [N, C, H, W] or [C, H, W]. `padding` may be a (before, after) pair for each axis.

    >>> pm.avg_pool2d(pm.matrix([[[1.0, 2.0], [3.0, 6.0]]]), 2).tolist()
    [[[3.0]]]
    """
    shape = geometry("avg_pool2d", x, 2, kernel_size, stride, padding, 1, ceil_mode)
    return apply(_pooling(AvgPool, *shape, bool(count_include_pad)), x)


def avg_pool1d(
    x: Matrix,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Matrix:
    """The mean of each window of [N, C, L] or [C, L]."""
    shape = geometry("avg_pool1d", x, 1, kernel_size, stride, padding, 1, ceil_mode)
    return apply(_pooling(AvgPool, *shape, bool(count_include_pad)), x)


@dataclass(frozen=True)
class AvgPool(Pooling, Separable, name="avg_pool"):
    """The mean of each window, in one or two dimensions."""

    count_include_pad: bool

    def maps(self, shape: Shape) -> list[Window]:
        return self.windows(shape, self.count_include_pad)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(avg_pool2d, image(2, 8, 6, 8), 2)
        yield Sample(avg_pool2d, draw(3, 9, 8), (3, 4), (2, 3), (1, 2), True, False)
        yield Sample(avg_pool1d, draw(2, 3, 11), 4, 3, 1, True)
        yield Sample(avg_pool2d, draw(0, 3, 4, 4), 2)
        yield BadSample(ValueError, r"0 \+ 4 \+ 0 = 4", avg_pool2d, draw(1, 1, 4, 6), 5)
        yield BadSample(ValueError, "at most half", avg_pool2d, draw(1, 1, 4, 6), 3, 1, 2)
        yield BadSample(ValueError, r"\[N, C, L\]", avg_pool1d, draw(1, 1, 4, 6), 2)
        yield BadSample(TypeError, "float dtype", avg_pool2d, draw(1, 4, 4, dtype="int32"), 2)


@dataclass(frozen=True)
class AvgPoolBackward(Transposed, AvgPool, name="avg_pool_backward"):
    """Gives each element its share of the gradient of every window that covers it."""


def max_pool2d(
    x: Matrix,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Matrix:
    """The largest element of each window of [N, C, H, W] or [C, H, W]. NaN wins; of equals, the first has the gradient.

    >>> pm.max_pool2d(pm.matrix([[[1.0, 2.0], [3.0, 6.0]]]), 2).tolist()
    [[[6.0]]]
    """
    return _extreme(x, geometry("max_pool2d", x, 2, kernel_size, stride, padding, dilation, ceil_mode), False)


def max_pool1d(
    x: Matrix,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Matrix:
    """The largest element of each window of [N, C, L] or [C, L]."""
    return _extreme(x, geometry("max_pool1d", x, 1, kernel_size, stride, padding, dilation, ceil_mode), False)


def min_pool2d(
    x: Matrix,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Matrix:
    """Like max_pool2d, with the smallest element."""
    return _extreme(x, geometry("min_pool2d", x, 2, kernel_size, stride, padding, dilation, ceil_mode), True)


def min_pool1d(
    x: Matrix,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Matrix:
    """Like max_pool1d, with the smallest element."""
    return _extreme(x, geometry("min_pool1d", x, 1, kernel_size, stride, padding, dilation, ceil_mode), True)


def _extreme(x: Matrix, shape: Geometry, smallest: bool) -> Matrix:
    keeps_places = x.requires_grad and mode.enabled and math.prod(shape[0]) <= _BYTE_PLACES
    return apply(_pooling(MaxPoolPlaces if keeps_places else MaxPool, *shape, smallest), x)


@dataclass(frozen=True)
class ExtremePooling(Pooling):
    smallest: bool
    exact, tolerance = True, 0

    def pooled(self, x: Spec) -> Spec:
        sizes = [window.outputs for window in self.windows(x.shape)]
        return x.like((*x.shape[: -len(sizes)], *sizes), arguments.floats(self.name, x=x))

    def picked(self, x: Array) -> tuple[Array, Array, Array]:
        """Each window's value, winning tap, and index in the plane. The last two are -1 for a window of only
        padding."""
        indices = _plane_indices(self.windows(x.shape))
        sign, inside = -1 if self.smallest else 1, indices >= 0
        planes = x.reshape(*x.shape[: -len(self.kernel)], math.prod(x.shape[-len(self.kernel) :]))
        values = np.where(inside, sign * planes[..., indices], -np.inf)
        best = values.max(-1, keepdims=True)
        first = np.argmax(inside & (values == best), -1)
        last_nan = values.shape[-1] - 1 - np.argmax(np.isnan(values)[..., ::-1], -1)
        taps = np.where(np.isnan(best[..., 0]), last_nan, first)
        found = np.take_along_axis(np.broadcast_to(indices, values.shape), taps[..., None], -1)[..., 0]
        return sign * best[..., 0], np.where(found < 0, -1, taps), found

    def terms(self, *inputs: Spec) -> int:
        return math.prod(self.kernel)

    def can_store(self, output: Spec) -> bool:
        return output.dtype.kind == "f"

    def lower(self, on: Lowering, x: View, *outputs: View) -> None:
        lower_planes(on, "min" if self.smallest else "max", self.windows(x.shape), False, x, *outputs)

    def routed(self, node: Node, places: Matrix) -> list[Matrix]:
        x = node.specs[0]
        return [apply(MaxPoolBackward(*self.geometry, x.shape, x.order()), node.grad, places)]


def _plane_indices(windows: Sequence[Window]) -> Array:
    """Where each tap lies in the flattened plane, or -1 for padding, as [*outputs, tap]."""
    down, across = (axes.UNCHANGED, *windows)[-2:]
    rows, columns = down.sources()[:, None, :, None], across.sources()[None, :, None, :]
    inside = (rows >= 0) & (rows < down.inputs) & (columns >= 0) & (columns < across.inputs)
    return np.where(inside, rows * across.inputs + columns, -1).reshape(*(window.outputs for window in windows), -1)


class MaxPool(ExtremePooling, name="max_pool"):
    """The largest, or the smallest, element of each window."""

    saves = (0,)

    def infer(self, x: Spec) -> Spec:
        return self.pooled(x)

    def reference(self, x: Array) -> Array:
        return self.picked(x)[0]

    def backward(self, node: Node) -> list[Matrix]:
        return self.routed(node, apply_all(MaxPoolPlaces(**self.attributes), [node.input(0)])[1])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(max_pool2d, image(2, 8, 9, 12, grad=False), 3, 2, 1)
        yield Sample(min_pool2d, draw(2, 20, 19), (17, 16), 2)
        yield Sample(max_pool2d, draw(0, 3, 4, 4), 2)
        yield BadSample(ValueError, r"2×\(3 − 1\) \+ 1 = 5", max_pool2d, draw(1, 1, 4, 6), 3, dilation=2)
        yield BadSample(ValueError, "stride must be from 1", max_pool1d, draw(1, 4), 2, 0)
        yield BadSample(ValueError, "must not be 0", max_pool2d, draw(1, 1, 0, 4), 2, 1, 1)


class MaxPoolPlaces(ExtremePooling, name="max_pool_places"):
    """max_pool that also gives which tap of each window won, for the gradient. That is a byte up to 255 taps."""

    saves_outputs = True

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        y = self.pooled(x)
        return y, Spec(y.shape, y.strides, UINT8 if math.prod(self.kernel) <= _BYTE_PLACES else INT32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        values, taps, _ = self.picked(x)
        return values, taps % 256 if math.prod(self.kernel) <= _BYTE_PLACES else taps

    def backward(self, node: Node) -> list[Matrix]:
        return self.routed(node, node.output(1))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(max_pool2d, image(2, 8, 9, 12), 3, 2, 1)
        yield Sample(max_pool2d, draw(2, 7, 9, values=(1, -np.inf, 1, 0, np.nan, -np.inf, 2, 2)), (2, 3), 1, 1, (2, 1))
        yield Sample(min_pool1d, draw(2, 3, 11), 3, 2, 1, 2, True)


@dataclass(frozen=True)
class MaxPoolBackward(Pooling, name="max_pool_backward"):
    """Gives each element the gradients of the windows that it won."""

    shape: Shape
    order: Shape
    multilinear = True

    def infer(self, grad: Spec, places: Spec) -> Spec:
        if places.shape != grad.shape or places.dtype not in (UINT8, INT32) or not places.is_dense or places.offset:
            raise ValueError(f"{self.name}: places must be max_pool_places's result for {grad}, not {places}")
        return gradient_spec(self.name, grad, self.shape, self.order, self.windows(self.shape))

    def reference(self, grad: Array, places: Array) -> Array:
        indices, spatial = _plane_indices(self.windows(self.shape)), len(self.kernel)
        result = np.zeros((*self.shape[:-spatial], math.prod(self.shape[-spatial:])))
        won = np.nonzero((places >= 0) & (places < indices.shape[-1]))
        np.add.at(result, (*won[:-spatial], indices[(*won[-spatial:], places[won])]), grad[won])
        return result.reshape(self.shape)

    def terms(self, *inputs: Spec) -> int:
        return math.prod(window.taps(True) for window in self.windows(self.shape))

    def lower(self, on: Lowering, grad: View, places: View, dx: View) -> None:
        if grad.strides != places.strides:  # the kernels find both with one index
            given, grad = grad, on.scratch(Spec(places.shape, places.strides, grad.dtype))
            mapping.copy(on, given, grad)
        lower_planes(on, "route", self.windows(self.shape), True, grad, dx, places)


def max_pool_indices(
    x: Matrix,
    kernel_size: Sequence[int],
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Matrix:
    """Where each maximum lies in its flattened plane. `kernel_size` has an item for each spatial axis."""
    shape = geometry("max_pool_indices", x, len(kernel_size), kernel_size, stride, padding, dilation, ceil_mode)
    return apply(MaxPoolIndices(*shape, False), x)


class MaxPoolIndices(ExtremePooling, name="max_pool_indices"):
    """The index of each window's maximum in its flattened plane, as int64."""

    def infer(self, x: Spec) -> Spec:
        return self.pooled(x).like(dtype=INT64)

    def reference(self, x: Array) -> Array:
        return self.picked(x)[2]

    def lower(self, on: Lowering, x: View, *outputs: View) -> None:
        (y,) = outputs
        _, places = on.run(MaxPoolPlaces(**self.attributes), x)
        down, across = (axes.UNCHANGED, *self.windows(x.shape))[-2:]
        parameters, width = Parameters(), across.inputs
        numbers = {
            "row_step": down.stride * width,
            "column_step": across.stride,
            "row_gap": down.dilation * width,
            "column_gap": across.dilation,
            "corner": down.before * width + across.before,
            "across": across.kernel,
            "taps": down.kernel * across.kernel,
        }
        n = {name: parameters.add(name, value % 2**32) for name, value in numbers.items()}
        index = (
            f"row * {n['row_step']} + column * {n['column_step']} - {n['corner']}"
            f" + uint(place) / {n['across']} * {n['row_gap']} + uint(place) % {n['across']} * {n['column_gap']}"
        )
        last = y.spec.rank - 1
        mapping.map_elements(
            on,
            f"y = to_int64(uint(place) < {n['taps']} ? int({index}) : -1);",
            reads={"place": places},
            writes={"y": y},
            parameters=parameters,
            indices={
                "row": [int(axis == last - 1 and len(self.kernel) == 2) for axis in range(last + 1)],
                "column": [int(axis == last) for axis in range(last + 1)],
            },
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(max_pool_indices, image(2, 4, 9, 8), (3, 2), (2, 1), 1, (1, 2))
        yield Sample(max_pool_indices, draw(3, 11), (3,), 2, 1)


def adaptive_avg_pool2d(x: Matrix, output_size: int | Sequence[int | None]) -> Matrix:
    """Means of windows that are placed to give that height and width. None keeps an axis's size.

    >>> pm.adaptive_avg_pool2d(pm.matrix([[[1.0, 2.0], [3.0, 6.0]]]), 1).tolist()
    [[[3.0]]]
    """
    return _adaptive("adaptive_avg_pool2d", x, output_size, 2)


def adaptive_avg_pool1d(x: Matrix, output_size: int | Sequence[int]) -> Matrix:
    """Means of windows that are placed to give that length."""
    return _adaptive("adaptive_avg_pool1d", x, output_size, 1)


def _adaptive(name: str, x: Matrix, output_size: int | Sequence[int | None], spatial: int) -> Matrix:
    arguments.matrices(name, x=x)
    return apply(_averaging(x._view.spec, name, output_size, spatial), x)


@arguments.remembered
def _averaging(x: Spec, name: str, output_size: int | Sequence[int | None], spatial: int) -> Operator:
    arguments.floats(name, x=x)
    sizes = spatial_sizes(name, x.shape, spatial)
    if isinstance(output_size, Sequence) and len(output_size) == spatial:
        output_size = [n if wanted is None else wanted for wanted, n in zip(output_size, sizes, strict=True)]
    size = arguments.per_axis(name, "output_size", output_size, spatial, 0)
    if all(n == 1 for n in size) and all(sizes):
        return Mean(tuple(range(x.rank - spatial, x.rank)), True)
    return AdaptiveAvgPool(size)


@dataclass(frozen=True)
class AdaptiveAvgPool(Separable, name="adaptive_avg_pool"):
    """Of n inputs and m outputs, output o averages the inputs from floor(o·n/m) up to ceil((o + 1)·n/m)."""

    size: Shape

    def maps(self, shape: Shape) -> list[Resampling]:
        sizes = spatial_sizes(self.name, shape, len(self.size))
        if not all(sizes):
            raise ValueError(f"{self.name}: x {shape} has a spatial size of 0, so there is nothing to average")
        return [
            Resampling(n, m, "box", fraction(n, max(m, 1)), Fraction(0), fraction(n - 1, max(m, 1)))
            for n, m in zip(sizes, self.size, strict=True)
        ]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(adaptive_avg_pool2d, image(2, 8, 10, 7), (4, 9))
        yield Sample(adaptive_avg_pool2d, draw(3, 5, 6), 1)
        yield Sample(adaptive_avg_pool1d, draw(2, 3, 17), 5)
        yield BadSample(ValueError, "output_size must be from 0", adaptive_avg_pool2d, draw(1, 4, 4), -1)
        yield BadSample(ValueError, "nothing to average", adaptive_avg_pool1d, draw(1, 2, 0), 1)


@dataclass(frozen=True)
class AdaptiveAvgPoolBackward(Transposed, AdaptiveAvgPool, name="adaptive_avg_pool_backward"):
    """Gives each element its share of the gradient of every window that covers it."""
