"""Nodes that look at neighbourhoods: convolutions, resizing and padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.sizes import are_zero, hint
from pumice.engine.ir.spec import FLOAT32, FLOAT64
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts, upload
from pumice.ml.onnx.nodes.checks import bad_window, not_positive
from pumice.ml.ops import activations, arithmetic, convolution, copies, indexing, padding, resize, volumes

Ints = Sequence[int]
Pairs = tuple[tuple[int, int], ...]
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_HALF = Fraction(1, 2)


def _halves(totals: Ints, auto_pad: AutoPad) -> Pairs:
    return tuple((n // 2, n - n // 2) if auto_pad == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals)


def pad_pairs(pads: Ints | None, spatial: int) -> Pairs:
    if pads and len(pads) != 2 * spatial:
        raise ValueError(f"pads {pads} must have two numbers for each of {spatial} axes")
    return tuple(zip(pads[:spatial], pads[spatial:], strict=True)) if pads else ((0, 0),) * spatial


def window(
    x: Matrix, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None, auto_pad: AutoPad
) -> tuple[Ints, Pairs, Ints]:
    """Strides, padding and dilations, with their defaults filled in."""
    if (spatial := x.ndim - 2) < 1:
        raise ValueError(f"x has shape {x.shape}, but must be [N, C] and at least one spatial axis")
    strides, dilations = tuple(strides or [1] * spatial), tuple(dilations or [1] * spatial)
    if auto_pad in ("NOTSET", "VALID"):
        return strides, pad_pairs(pads if auto_pad == "NOTSET" else None, spatial), dilations
    axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
    return strides, _halves(totals, auto_pad), dilations


@dataclass(kw_only=True)
class ConvAttributes:
    """What every kind of convolution has. `kernel_shape` only repeats the weight's shape."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Ints | None = None
    group: int = 1
    kernel_shape: Ints | None = None
    pads: Ints | None = None
    strides: Ints | None = None

    def window(self, x: Matrix, w: Matrix) -> tuple[Ints, Pairs, Ints]:
        return window(x, w.shape[2:], self.strides, self.dilations, self.pads, self.auto_pad)


@converts("Conv", as_stored=(1,), refuses=bad_window)
def conv(x: Matrix, w: Matrix, bias: Matrix | None = None, *, attributes: ConvAttributes) -> Matrix:
    return volumes.convolve(x, w, bias, *attributes.window(x, w), attributes.group)


@converts("ConvTranspose", refuses=bad_window)
def conv_transpose(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    *,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    attributes: ConvAttributes,
) -> Matrix:
    auto_pad, group = attributes.auto_pad, attributes.group
    pads = None if auto_pad == "VALID" else attributes.pads
    strides, pairs, dilations = window(x, (), attributes.strides, attributes.dilations, pads, "NOTSET")
    extras = output_padding or [0] * len(strides)
    if output_shape or auto_pad.startswith("SAME"):
        sizes = x.shape[2:]
        wanted = output_shape[-len(sizes) :] if output_shape else [n * s for n, s in zip(sizes, strides, strict=True)]
        axes = zip(sizes, w.shape[2:], strides, dilations, extras, wanted, strict=True)
        totals = [s * (n - 1) + extra + (k - 1) * d + 1 - m for n, k, s, d, extra, m in axes]
        pairs = _halves(totals, auto_pad)
    run = volumes.convolve_transposed
    # Output padding is negative padding at the end, and ONNX allows more of either than a convolution can add.
    pairs = tuple((before, after - extra) for (before, after), extra in zip(pairs, extras, strict=True))
    limits = zip(pairs, strides, dilations, strict=True)
    extras = [min(max(-after, 0), max(s, d) - 1) for (_, after), s, d in limits]
    cropped = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    rest = [(max(-before, 0), max(-after, 0) - extra) for (before, after), extra in zip(pairs, extras, strict=True)]
    if not any(map(any, rest)):
        return run(x, w, bias, strides, cropped, extras, group, dilations)
    y = padding.pad(run(x, w, None, strides, cropped, extras, group, dilations), [n for p in rest[::-1] for n in p])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(strides))


def _meant(number: float) -> Fraction:
    """The simple fraction, such as a third, that a float32 stands for."""
    simple = Fraction(number).limit_denominator(1 << 12)
    return simple if np.float32(float(simple)) == np.float32(number) else Fraction(number)


def _line(mode: Coordinates, n: int, m: int, scale: Fraction, roi: Sequence[float]) -> tuple[Fraction, Fraction]:
    """The step and offset that take an output's index, among m, to its coordinate among n inputs."""
    if mode in ("align_corners", "tf_crop_and_resize"):
        n, m = int(n), int(m)
        start, end = (_meant(side) * (n - 1) for side in roi)
        lone = Fraction(0) if mode == "align_corners" else (start + end) / 2
        return ((end - start) / (m - 1), start) if m > 1 else (Fraction(0), lone)
    step = 1 / scale
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and m == 1):
        return step, Fraction(0)
    if mode == "tf_half_pixel_for_nn":
        return step, step / 2
    return step, step / 2 - _HALF + ((int(n) - int(m) * step) / 2 if mode == "half_pixel_symmetric" else 0)


def _scaled(n: int, scale: float) -> int:
    """As float32 arithmetic gives it."""
    top, bottom = float(np.float32(scale)).as_integer_ratio()
    return n * top // bottom if n * top <= 1 << 24 else int(np.float32(scale) * np.float32(n))


def _ratio(m: int, n: int) -> Fraction:
    """Of sizes that may be symbolic, which it ties to each other and not to their values."""
    ratio = Fraction(hint(m), hint(n))
    return ratio if m * ratio.denominator == n * ratio.numerator else Fraction(int(m), int(n))


def _targets(given: Ints, scales: Sequence[float], sizes: Ints, policy: str) -> tuple[Ints, list[Fraction]]:
    """The new sizes, and the scales that coordinates use."""
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(given) or any(n <= 0 for n in scales or sizes):
        raise ValueError(f"either scales {scales} or sizes {sizes} must have a positive number for each of {given}")
    if scales:
        return list(map(_scaled, given, scales)), list(map(_meant, scales))
    ratios = [_ratio(m, max(n, 1)) for m, n in zip(sizes, given, strict=True)]
    if policy == "stretch":
        return sizes, ratios
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(ratio * int(n) + _HALF) for n in given], [ratio] * len(given)


@converts("Resize", sizes=(1, 2, 3))
def resize_axes(
    x: Matrix,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    context: Context,
) -> Matrix:
    if context.opset < 11:  # when the second input was the scales
        return upsample(x, roi, mode=mode, context=context)
    axes = [arguments.axis_in("Resize", axis, x.ndim) for axis in axes or range(x.ndim)]
    sizes, ratios = _targets([x.shape[axis] for axis in axes], scales or (), sizes or (), keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    changes = {}
    for i, (axis, m, ratio) in enumerate(zip(axes, sizes, ratios, strict=True)):
        region = tuple(roi[i :: len(axes)]) if crops and roi else (0, 1)
        if m != x.shape[axis] or ratio != 1 or region != (0, 1):
            line = _line(coordinate_transformation_mode, x.shape[axis], m, ratio, region)
            changes[axis] = m, *line, float(1 / ratio) if antialias else 1.0
    y = x if x.dtype.kind == "f" else x.astype(FLOAT32 if x.dtype.itemsize == 1 else FLOAT64)
    options: dict[str, Any] = {"rounding": nearest_mode, "cubic": cubic_coeff_a}
    options |= {"exclude_outside": bool(exclude_outside), "extrapolation": extrapolation_value if crops else None}

    def resampled(image: Matrix, along: Ints) -> Matrix:
        lines = [changes.get(axis, (y.shape[axis], 1, 0, 1.0)) for axis in along]
        size, steps, offsets, stretch = zip(*lines, strict=True)
        return resize.resample(image, size, steps, offsets, mode, stretch=stretch, **options)

    if y.ndim in (3, 4) and changes and min(changes) >= 2:
        y = resampled(y, range(2, y.ndim))
    elif y.ndim == 4 and changes and changes.keys() <= {1, 2}:  # channels last
        y = resampled(y.permute(0, 3, 1, 2), (1, 2)).permute(0, 2, 3, 1)
    else:
        for axis in changes:
            before, after = y.shape[:axis], y.shape[axis + 1 :]
            lines = y.reshape(math.prod(before), y.shape[axis], math.prod(after)).transpose(1, 2)
            y = resampled(lines, [axis]).transpose(1, 2).reshape(*before, changes[axis][0], *after)
    if x.dtype.kind != "f" and mode != "nearest":
        y = arithmetic.clamp(arithmetic.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


@converts("Upsample", sizes=(1,))
def upsample(
    x: Matrix,
    scales: Sequence[float] | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic"] = "nearest",
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    context: Context,
) -> Matrix:
    """Resize before opset 11. As in onnxruntime, "nearest" rounds down where it enlarges and up where it shrinks."""
    scales = scales or [1, 1, height_scale, width_scale]
    how: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "context": replace(context, opset=11)}
    if mode != "nearest":
        return resize_axes(x, None, scales, mode="linear" if mode == "bilinear" else mode, **how)
    x = resize_axes(x, None, [min(scale, 1) for scale in scales], nearest_mode="ceil", **how)
    return resize_axes(x, None, [max(scale, 1) for scale in scales], nearest_mode="floor", **how)


@converts("Pad", sizes=(1, 2, 3))
def pad(
    x: Matrix,
    pads: Ints,
    constant_value: float | list[float] | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Matrix:
    """`value` is the attribute that opset 11 made an input."""
    named = range(x.ndim) if axes is None else [arguments.axis_in("Pad", axis, x.ndim) for axis in axes]
    pairs = dict(zip(named, pad_pairs(pads, len(named)), strict=True))
    amounts = [n for axis in reversed(range(x.ndim)) for n in pairs.get(axis, (0, 0))]
    if are_zero(*amounts):
        return x
    crops = any(n < 0 for n in amounts)
    if mode == "constant":
        if constant_value is not None:
            value = next(iter(constant_value), 0) if isinstance(constant_value, list) else constant_value
        if crops and any(n > 0 for n in amounts):  # a crop may reach into what the other side adds
            x = padding.pad(x, [max(n, 0) for n in amounts], value=value)
            amounts = [min(n, 0) for n in amounts]
        return padding.pad(x, amounts, value=value)
    if crops:  # ONNX crops first
        x = padding.pad(x, [min(n, 0) for n in amounts])
        amounts = [max(n, 0) for n in amounts]
    if mode == "edge":
        return padding.pad(x, amounts, "replicate")
    for axis, (before, after) in pairs.items():
        # The operator goes round an axis only once.
        if any(n > x.shape[axis] - (mode == "reflect") for n in (before, after)):
            places = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode)
            x = indexing.index_select(x, axis, upload(x.engine, places))
            amounts[2 * (x.ndim - 1 - axis) : 2 * (x.ndim - axis)] = 0, 0
    return padding.pad(x, amounts, "reflect" if mode == "reflect" else "circular")


@converts("CenterCropPad", sizes=(1,))
def center_crop_pad(x: Matrix, shape: Ints, *, axes: Ints | None = None) -> Matrix:
    named = range(x.ndim) if axes is None else [arguments.axis_in("CenterCropPad", axis, x.ndim) for axis in axes]
    totals = [n - x.shape[axis] for axis, n in zip(named, shape, strict=True)]
    before = [total // 2 if total > 0 else -(-total // 2) for total in totals]
    return pad(x, [*before, *(total - n for total, n in zip(totals, before, strict=True))], None, named)


@converts("CausalConvWithState", refuses=not_positive("dilation"))
def causal_conv(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    past: Matrix | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Matrix, Matrix]:
    history, length = (w.shape[-1] - 1) * dilation, x.shape[-1]
    joined = padding.pad(x, (history, 0)) if past is None else copies.concat([past, x], 2)
    y = convolution.conv1d(joined, w, bias, dilation=dilation, groups=x.shape[1]) if length else x
    return y if activation == "none" else activations.silu(y), joined[:, :, length:]
