"""Convolutions in three or more dimensions, and the two contracts that bring them down to two.

`unfold` copies the windows along an axis side by side, and `fold` adds them back, so each is the other's gradient.
With the windows of the depth as further channels, and the depth as part of the batch, a volume is a stack of images.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.spec import Array, Spec, ceil_divide, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply
from pumice.ml.ops import convolution
from pumice.ml.ops.conv_settings import (
    Padding,
    Pads,
    Sizes,
    checked_padding,
    checked_window,
    require_ranks,
    transposed_length,
)
from pumice.ml.samples import BadSample, Sample, draw

_MAX_CPU_TAPS = 16_000  # for each of four lanes: lavapipe silently ends an invocation's loops after 65,535 iterations


def conv3d(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Matrix:
    """As conv2d, of x [N, C, D, H, W] or [C, D, H, W] with w [C_out, C / groups, KD, KH, KW].

    >>> pm.conv3d(pm.ones((1, 2, 4, 8, 8)), pm.ones((6, 2, 3, 3, 3)), padding=1).shape
    (1, 6, 4, 8, 8)
    """
    batched = _batched("conv3d", x, w, bias, groups)
    window = checked_window("conv3d", w.shape[2:], stride, padding, dilation)
    y = convolve(batched, w, bias, *window, groups)
    return y if batched is x else y.squeeze(0)


def conv_transpose3d(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Matrix:
    """As conv_transpose2d, of x [N, C, D, H, W] or [C, D, H, W] with w [C, C_out / groups, KD, KH, KW]."""
    name = "conv_transpose3d"
    batched = _batched(name, x, w, bias, groups)
    strides = arguments.per_axis(name, "stride", stride, 3, 1)
    dilations = arguments.per_axis(name, "dilation", dilation, 3, 1)
    extras = arguments.per_axis(name, "output_padding", output_padding, 3, 0)
    y = convolve_transposed(batched, w, bias, strides, checked_padding(name, padding, 3), extras, groups, dilations)
    return y if batched is x else y.squeeze(0)


def _batched(name: str, x: Matrix, w: Matrix, bias: Matrix | None, groups: int) -> Matrix:
    unbatched = require_ranks(name, 3, x, w, bias)
    arguments.floats(name, x=x._spec, w=w._spec, bias=None if bias is None else bias._spec)
    arguments.whole(name, "groups", groups, 1)
    return x.unsqueeze(0) if unbatched else x


def _require_channels(
    name: str, x: Matrix, w: Matrix, bias: Matrix | None, groups: int, takes: int, gives: int
) -> None:
    if x.ndim != w.ndim or x.shape[1] != takes or w.shape[0] % groups:
        raise ValueError(
            f"{name}: x {x.shape} has {x.shape[1]} channels, but weight {w.shape} with groups={groups} takes {takes}. "
            "They must have as many axes, and groups must divide the weight's first."
        )
    if bias is not None and bias.shape != (gives,):
        raise ValueError(f"{name}: bias has shape {bias.shape}, but must be ({gives},) for weight {w.shape}")


def _channels_second(x: Matrix) -> Matrix:
    return x.permute(0, -1, *range(1, x.ndim - 1))


def _depth_as_channels(w: Matrix) -> Matrix:
    return w.transpose(1, 2).flatten(1, 2)


def convolve(
    x: Matrix, w: Matrix, bias: Matrix | None, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int
) -> Matrix:
    """Convolve a batch with any number of spatial axes."""
    if x.ndim <= 4:
        return (convolution.conv1d if x.ndim == 3 else convolution.conv2d)(x, w, bias, strides, pads, dilations, groups)
    (n, _, _, *plane), name = x.shape, f"conv{x.ndim - 2}d"
    _require_channels(name, x, w, bias, groups, w.shape[1] * groups, w.shape[0])
    for axis in zip(x.shape[2:], w.shape[2:], strides, dilations, pads, strict=True):
        window_count(name, *axis)
    slices = x.permute(channels_last(x.ndim)).reshape(n, *x.shape[2:], groups, w.shape[1])
    if (w.shape[2], strides[0], *pads[0]) != (1, 1, 0, 0):
        slices = unfold(slices, 1, x.ndim, w.shape[2], strides[0], dilations[0], pads[0])
    depth = slices.shape[1]
    images = _channels_second(slices.reshape(n * depth, *plane, x.shape[1] * w.shape[2]))
    y = convolve(images, _depth_as_channels(w), bias, strides[1:], pads[1:], dilations[1:], groups)
    return y.reshape(n, depth, *y.shape[1:]).transpose(1, 2)


def convolve_transposed(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None,
    strides: Sequence[int],
    pads: Pads,
    extras: Sequence[int],
    groups: int,
    dilations: Sequence[int],
) -> Matrix:
    """The transposed convolution of a batch with any number of spatial axes. `extras` is the output padding."""
    if x.ndim <= 4:
        run = convolution.conv_transpose1d if x.ndim == 3 else convolution.conv_transpose2d
        return run(x, w, bias, strides, pads, extras, groups, dilations)
    (n, _, depth, *_), name = x.shape, f"conv_transpose{x.ndim - 2}d"
    _require_channels(name, x, w, bias, groups, w.shape[0], w.shape[1] * groups)
    length = transposed_length(name, 2, x.shape, w.shape[2], strides[0], pads[0], dilations[0], extras[0])
    images, weight = x.transpose(1, 2).flatten(0, 1), _depth_as_channels(w)
    y = convolve_transposed(images, weight, None, strides[1:], pads[1:], extras[1:], groups, dilations[1:])
    slices = y.permute(channels_last(y.ndim)).reshape(n, depth, *y.shape[2:], groups, w.shape[2], w.shape[1])
    y = fold(slices, 1, x.ndim, length, strides[0], dilations[0], pads[0][0]).flatten(-2)
    return _channels_second(y if bias is None else y + bias)


def window_count(name: str, length: int, kernel: int, stride: int, dilation: int, padding: Sequence[int]) -> int:
    span, padded = dilation * (kernel - 1) + 1, length + sum(padding)
    if min(kernel, stride, dilation) < 1 or span > padded:
        raise ValueError(
            f"{name}: a window of {kernel} with stride {stride} and dilation {dilation} does not fit an axis of "
            f"{length} with padding {tuple(padding)}. Use a smaller window or more padding."
        )
    return (padded - span) // stride + 1


def unfold(
    x: Matrix, axis: int, taps_at: int, kernel: int, stride: int = 1, dilation: int = 1, padding: Sequence[int] = (0, 0)
) -> Matrix:
    """`axis` of the result counts the windows, and a new later axis, `taps_at`, the elements of each."""
    count = window_count("unfold", x.shape[axis], kernel, stride, dilation, padding)
    return apply(Unfold(axis, taps_at, kernel, stride, dilation, padding[0], count), x)


def fold(
    x: Matrix, axis: int, taps_at: int, length: int, stride: int = 1, dilation: int = 1, before: int = 0
) -> Matrix:
    """The sum of all that `unfold` would have taken from each element of an axis of that length."""
    return apply(Fold(axis, taps_at, x.shape[taps_at], stride, dilation, before, length), x)


@dataclass(frozen=True)
class Windows(Operator):
    """Tap k of window i lies at i × stride + k × dilation − before. Outside the axis there are zeros."""

    axis: int
    taps_at: int
    kernel: int
    stride: int
    dilation: int
    before: int
    size: int  # of the result along the axis
    multilinear = True

    def shape(self, x: Spec, rank: int) -> list[int]:
        """x's shape with the new size along the axis. `rank` is that of whichever operand has the taps' axis."""
        if not 0 <= self.axis < self.taps_at < rank or min(self.stride, self.dilation) < 1 or self.size < 0:
            raise ValueError(f"{self.name}: {self} does not fit x {x.shape}")
        return [self.size if axis == self.axis else n for axis, n in enumerate(x.shape)]

    def places(self, windows: int, length: int) -> Array:
        """The index along the axis of each [window, tap]. A tap in the padding gets `length`."""
        places = np.arange(windows)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before
        return np.where((places >= 0) & (places < length), places, length)

    def adjoint(self, kind: type[Windows], node: Node) -> list[Matrix]:
        return [apply(kind(**self.attributes | {"size": node.specs[0].shape[self.axis]}), node.grad)]

    def parameters(self, x: View) -> Parameters:
        own = {name: getattr(self, name) % 2**32 for name in ("kernel", "stride", "dilation", "before")}
        return Parameters(count=x.shape[self.axis], step=x.strides[self.axis] % 2**32, **own)


class Unfold(Windows, name="unfold"):
    def infer(self, x: Spec) -> Spec:
        shape = self.shape(x, x.rank + 1)
        shape.insert(self.taps_at, self.kernel)
        return Spec.dense(shape, x.dtype)

    def reference(self, x: Array) -> Array:
        length = x.shape[self.axis]
        taken = np.insert(x, length, 0, self.axis).take(self.places(self.size, length), self.axis)
        return np.moveaxis(taken, self.axis + 1, self.taps_at)

    def backward(self, node: Node) -> list[Matrix]:
        return self.adjoint(Fold, node)

    def lower(self, on: Lowering, x: View, y: View) -> None:
        parameters, steps = self.parameters(x), {self.axis: self.stride, self.taps_at: self.dilation}
        rest = [0 if axis == self.axis else stride for axis, stride in enumerate(x.strides)]
        rest.insert(self.taps_at, 0)
        body = (
            "uint source = place - p.before; y = VALUE(y)(0);"
            f"if (source < p.count) y = x_load(rest + source * p.step{origin(x, 'x', parameters)});"
        )
        indices = {"rest": rest, "place": [steps.get(axis, 0) for axis in range(y.spec.rank)]}
        map_elements(on, body, writes={"y": y}, parameters=parameters, indices=indices, tables={"x": x})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(unfold, draw(2, 11, 4), 1, 2, 4, 2, 1, (1, 2))
        yield Sample(unfold, draw(9, 3, dtype="float32"), 0, 2, 3, 2, 3, (2, 0))
        yield BadSample(ValueError, "does not fit an axis of 3", unfold, draw(3), 0, 1, 4)


# With no dilation, only every stride-th tap can fall on an element.
_FOLD = """
uint target = place + p.before, skip = p.dilation == 1 ? p.stride : 1;
y = VALUE(y)(0);
for (uint tap = target % skip; tap < p.kernel && tap * p.dilation <= target; tap += skip) {{
    uint start = target - tap * p.dilation, window = start / p.stride;
    if (window * p.stride == start && window < p.count)
        y = op_add(y, x_load(rest + window * p.step + tap * p.across{origin}));
}}
"""


class Fold(Windows, name="fold"):
    def infer(self, x: Spec) -> Spec:
        shape = self.shape(x, x.rank)
        if shape.pop(self.taps_at) != self.kernel:
            raise ValueError(f"fold: axis {self.taps_at} of x {x.shape} must have {self.kernel} taps")
        return Spec.dense(shape, arguments.promote([x.dtype]))

    def terms(self, *inputs: Spec) -> int:
        return ceil_divide(self.kernel, self.stride if self.dilation == 1 else 1)

    def reference(self, x: Array) -> Array:
        windows = np.moveaxis(x, (self.axis, self.taps_at), (0, 1))
        y = np.zeros((self.size + 1, *windows.shape[2:]), x.dtype)
        np.add.at(y, self.places(len(windows), self.size), windows)
        return np.moveaxis(y[:-1], 0, self.axis)

    def backward(self, node: Node) -> list[Matrix]:
        return self.adjoint(Unfold, node)

    def lower(self, on: Lowering, x: View, y: View) -> None:
        if on.device.kind == "cpu" and self.terms() > _MAX_CPU_TAPS:
            raise ValueError(f"fold: {self.terms():,} windows overlap, but a CPU driver takes {_MAX_CPU_TAPS:,}")
        parameters = self.parameters(x)
        parameters.add("across", x.strides[self.taps_at] % 2**32)
        rest = [0 if axis == self.axis else stride for axis, stride in enumerate(x.strides) if axis != self.taps_at]
        indices = {"rest": rest, "place": [int(axis == self.axis) for axis in range(y.spec.rank)]}
        body = _FOLD.format(origin=origin(x, "x", parameters)) + "y = to_bool(y);" * (y.dtype.kind == "b")
        map_elements(on, body, writes={"y": y}, parameters=parameters, indices=indices, tables={"x": x})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        full = {"dtype": "float32"}
        yield Sample(conv3d, draw(2, 4, 5, 4, 6), draw(6, 4, 3, 3, 3), draw(6), padding=1)
        yield Sample(conv3d, draw(4, 7, 4, 5, **full), draw(6, 2, 2, 1, 3, **full), None, (2, 1, 2), (2, 0, 1), 2, 2)
        yield Sample(conv3d, draw(1, 2, 3, 4, 5, **full), draw(3, 2, 1, 3, 3, **full), padding="same")
        yield Sample(conv_transpose3d, draw(2, 4, 3, 2, 3), draw(4, 3, 3, 2, 2), draw(6), 2, (1, 0, 1), 1, 2)
        yield BadSample(ValueError, "must have 5 axes", conv3d, draw(1, 2, 4, 4, 4), draw(3, 2, 3, 3))
        yield BadSample(ValueError, "has 2 channels", conv3d, draw(1, 2, 4, 4, 4), draw(3, 4, 3, 3, 3))
        yield BadSample(ValueError, "does not fit an axis of 2", conv3d, draw(1, 2, 4, 2, 4), draw(3, 2, 3, 3, 3))
        yield BadSample(ValueError, "output_padding", conv_transpose3d, *[draw(1, 1, 2, 2, 2)] * 2, output_padding=1)
