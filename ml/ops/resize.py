"""Resizing: nearest, linear, cubic and Lanczos."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, cast, get_args

import numpy as np

from pumice.engine.ir.sizes import are_known, largest
from pumice.engine.ir.spec import MAX_ELEMENTS, Shape, Spec
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.axes import Filter, Resampling, fraction, simple_ratio
from pumice.ml.operator import apply
from pumice.ml.ops import padding, pooling
from pumice.ml.ops.separable import Separable, Transposed, spatial_sizes
from pumice.ml.samples import BadSample, Sample, draw, image

_FILTERS: dict[str, Filter] = {
    "nearest": "nearest_float32",
    "nearest-exact": "nearest_float32",
    "linear": "linear",
    "bilinear": "linear",
    "bicubic": "cubic",
    "lanczos3": "lanczos3",
    "lanczos": "lanczos3",
    "area": "box",
}
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


def upsample2d(x: Matrix, scale_factor: int, mode: str = "nearest") -> Matrix:
    """Enlarge the height and width of [N, C, H, W] or [C, H, W] by a whole factor, "nearest" or "bilinear".

    >>> pm.upsample2d(pm.matrix([[[[1.0, 2.0]]]]), 2).shape
    (1, 1, 2, 4)
    """
    arguments.matrices("upsample2d", x=x)
    arguments.one_of("upsample2d", "mode", mode, ("nearest", "bilinear"))
    factor = arguments.whole("upsample2d", "scale_factor", scale_factor, 1)
    spatial_sizes("upsample2d", x.shape, 2)
    return interpolate(x, None, (factor, factor), mode)


def interpolate(
    x: Matrix,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
    antialias: bool = False,
) -> Matrix:
    """Resize to `size`, or to floor(size × scale_factor).

    `mode` is "nearest", "nearest-exact", "linear" (1-D), "bilinear", "bicubic", "lanczos3" or "area". `antialias`
    widens the filter when shrinking, as Pillow does; "lanczos" is "lanczos3" with it.

    x is [N, C, H, W], [N, C, L] or [C, L]. With three axes it is [C, H, W] if two sizes or factors are given, or if
    the mode is "bilinear" or "bicubic".

    >>> pm.interpolate(pm.matrix([[[0.0, 4.0]]]), 5, mode="linear", align_corners=True).tolist()
    [[[0.0, 1.0, 2.0, 3.0, 4.0]]]
    """
    arguments.matrices("interpolate", x=x)
    how = _resizing(x._view.spec, size, scale_factor, mode, align_corners, antialias)
    if isinstance(how, Resize):
        return apply(how, x)
    return (pooling.adaptive_avg_pool1d if len(how) == 1 else pooling.adaptive_avg_pool2d)(x, how)


def interpolate_to(
    x: Matrix, size: Sequence[int], factors: Sequence[float], mode: str, align_corners: bool, antialias: bool
) -> Matrix:
    """As `interpolate`, with the coordinates that `factors` give, and any `size`. ATen's operators take both."""
    return apply(cast(Resize, _resizing(x._view.spec, size, factors, mode, align_corners, antialias, True)), x)


@arguments.remembered
def _resizing(
    x: Spec,
    size: int | Sequence[int] | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
    takes_both: bool = False,
) -> Resize | Shape:
    """The contract for these settings. The mode "area" is a pooling, so for it this gives just the output's sizes."""
    arguments.one_of("interpolate", "mode", mode, tuple(_FILTERS))
    if (size is None) == (scale_factor is None) and not takes_both:
        raise ValueError(f"interpolate: give one of size and scale_factor, not {size!r} and {scale_factor!r}")
    kind = _FILTERS[mode]
    if kind in ("nearest_float32", "box") and (align_corners or antialias):
        raise ValueError(
            f"interpolate: {'align_corners' if align_corners else 'antialias'} is for the linear, cubic and Lanczos "
            f"modes, not {mode!r}"
        )
    given = scale_factor if size is None else size
    if mode in ("linear", "bilinear", "bicubic"):
        spatial = 1 if mode == "linear" else 2
    else:
        spatial = 2 if x.rank > 3 or (x.rank == 3 and isinstance(given, Sequence) and len(given) == 2) else 1
    inputs = spatial_sizes(f"interpolate with mode {mode!r}", x.shape, spatial)
    factors: Sequence[Any] = [None] * spatial if scale_factor is None else _factors(scale_factor, spatial)
    if size is None:
        size = [_scaled(n, factor) for n, factor in zip(inputs, factors, strict=True)]
    outputs = arguments.per_axis("interpolate", "size", size, spatial, 0)
    if mode == "area":
        return outputs
    antialias = bool(antialias) or mode == "lanczos"
    lines, stretch = zip(
        *(
            _axis(n, m, f, mode, bool(align_corners), antialias)
            for n, m, f in zip(inputs, outputs, factors, strict=True)
        ),
        strict=True,
    )
    clamps = not antialias and kind != "lanczos3"
    return Resize(outputs, kind, lines, stretch, -0.5 if antialias else -0.75, clamps)


def _factors(given: object, spatial: int) -> list[float]:
    values: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"interpolate: scale_factor must be a number, or one for each spatial axis, not {given!r}")
    if len(values) not in (1, spatial) or not all(0 < value < math.inf for value in values):
        raise ValueError(f"interpolate: scale_factor must be a positive, finite number or {spatial}, not {given!r}")
    return [float(value) for value in values] * (spatial // len(values))


def _scaled(size: int, factor: float) -> int:
    if size * factor > MAX_ELEMENTS:
        raise ValueError(f"interpolate: {size} × scale_factor {factor} is more than the largest size, {MAX_ELEMENTS:,}")
    return math.floor(size * factor)


def _axis(n: int, m: int, factor: float | None, mode: str, corners: bool, antialias: bool) -> tuple[Shape, float]:
    """PyTorch's source coordinates along one axis, and how much wider the filter gets."""
    if not m or not n or (m == n and (antialias or mode in ("nearest", "linear", "bilinear"))):
        return _line(2, mode == "nearest-exact", 2), 1.0
    if corners:
        top, bottom = (n - 1, m - 1) if m > 1 else (0, 1)
    elif factor is None or (mode == "nearest" and m == 2 * n):
        top, bottom = n, m
    else:
        bottom, top = factor.as_integer_ratio()
    top, bottom = simple_ratio(top, bottom)
    if mode == "nearest":
        return _line(top, 0, bottom), 1.0
    if mode == "nearest-exact":
        return _line(2 * top, top, 2 * bottom), 1.0
    stretch = largest(top, bottom) / bottom if antialias else 1.0
    # With antialias, PyTorch's linear and cubic modes take only their scale from align_corners.
    if corners and not (antialias and mode in ("linear", "bilinear", "bicubic")):
        return _line(top, 0, bottom), stretch
    return _line(2 * top, top - bottom, 2 * bottom), stretch


def _line(a: int, b: int, d: int) -> Shape:
    common = math.gcd(a, b, d) if are_known((a, b, d)) else 1
    return a // common, b // common, d // common


def resample(
    x: Matrix,
    size: Sequence[int],
    scales: Sequence[Fraction | float],
    offsets: Sequence[Fraction | float],
    mode: str,
    *,
    rounding: str = "floor",
    stretch: Sequence[float] | None = None,
    cubic: float = -0.75,
    exclude_outside: bool = False,
    extrapolation: float | None = None,
) -> Matrix:
    """Resize the last one or two axes, with output o taken at the source coordinate scale × o + offset, exactly.

    `mode` is "nearest", with one of ROUNDINGS, "linear", "cubic" or "lanczos3". `stretch` widens the filter along
    each axis. Taps outside the image read its edge, or with `exclude_outside` are dropped. With `extrapolation`,
    outputs whose coordinate lies outside the image take that value.
    """
    arguments.matrices("resample", x=x)
    arguments.one_of("resample", "mode", mode, ("nearest", "linear", "cubic", "lanczos3"))
    arguments.one_of("resample", "rounding", rounding, ROUNDINGS)
    inputs = spatial_sizes("resample", x.shape, len(size))
    sizes, lines, flips = [], [], []
    amounts: list[int] = []
    for axis, (n, m, given_scale, given_offset) in enumerate(
        zip(inputs, size, scales, offsets, strict=True), -len(size)
    ):
        scale, offset = Fraction(given_scale), Fraction(given_offset)
        if scale < 0:
            scale, offset = -scale, offset + scale * (m - 1)
            flips.append(axis)
        first, end = 0, m
        if extrapolation is not None and scale:
            first = min(max(math.ceil(-offset / scale), 0), m)
            end = max(min(math.floor((n - 1 - offset) / scale) + 1, m), first)
        elif extrapolation is not None and not 0 <= offset <= n - 1:
            end = 0
        offset += scale * first
        d = 2 * math.lcm(scale.denominator, offset.denominator)
        lift = dict(zip(ROUNDINGS, (0, d - 1, d // 2 - 1, d // 2), strict=True))[rounding] if mode == "nearest" else 0
        lines.append(_line(int(scale * d), int(offset * d) + lift, d))
        sizes.append(end - first)
        amounts[:0] = first, m - end
    near = mode == "nearest"
    widths = tuple(1.0 if near else max(float(s), 1.0) for s in stretch or [1.0] * len(size))
    kind = cast(Filter, "box" if near else mode)
    y = apply(Resize(tuple(sizes), kind, tuple(lines), widths, float(cubic), near or not exclude_outside), x)
    if any(amounts):
        y = padding.pad(y, amounts, value=extrapolation)
    return y.flip(flips) if flips else y


@dataclass(frozen=True)
class Resize(Separable, name="resize"):
    """A filter's average around a source coordinate that is an affine map of the output's, along one or two axes."""

    size: Shape
    filter: Filter  # "box" floors the exact coordinate, and "nearest_float32" rounds it first as PyTorch does
    coordinates: tuple[Shape, ...]  # (a, b, d) puts output o at (a·o + b) / d
    stretch: tuple[float, ...]
    cubic: float  # the coefficient of Keys's kernel
    clamps: bool  # taps outside the image read its edge; otherwise they are dropped and the rest renormalised

    def maps(self, shape: Shape) -> list[Resampling]:
        arguments.one_of(self.name, "filter", self.filter, get_args(Filter))
        inputs, found = spatial_sizes(self.name, shape, len(self.size)), []
        if not all(inputs) and all(self.size):
            raise ValueError(f"{self.name}: x {shape} has a spatial size of 0, so it cannot be resized to {self.size}")
        for n, m, (a, b, d), stretch in zip(inputs, self.size, self.coordinates, self.stretch, strict=True):
            if m < 0 or d < 1 or not 1 <= stretch < math.inf:
                raise ValueError(f"{self.name}: {self} has a negative size, or a denominator or stretch below 1")
            axis = Resampling(
                n, m, self.filter, fraction(a, d), fraction(b, d), Fraction(0), stretch, self.cubic, self.clamps
            )
            last = a * max(m - 1, 0) + b
            furthest = largest(b, -b, last, -last) // d + axis.radius
            if a < 0 or largest(furthest, axis.width) >= MAX_ELEMENTS:
                raise ValueError(
                    f"{self.name}: source coordinates ({a}·o + {b}) / {d} ± {axis.radius} for {m} outputs must not "
                    f"fall, and must stay within ±{MAX_ELEMENTS:,}"
                )
            found.append(axis)
        return found

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(upsample2d, image(2, 8, 5, 6), 2)
        yield Sample(upsample2d, draw(3, 6, 8), 2, "bilinear")
        yield Sample(interpolate, draw(1, 2, 26, 14), (22, 46))
        yield Sample(interpolate, draw(2, 3, 11), None, 1.7, "linear", True)
        yield Sample(interpolate, image(1, 8, 7, 9), (11, 5), mode="bicubic")
        yield Sample(interpolate, draw(1, 3, 17, 9), (5, 13), mode="lanczos3", antialias=True)
        yield Sample(interpolate, draw(0, 3, 4, 4), 6, mode="bilinear")
        yield BadSample(ValueError, "one of size and scale_factor", interpolate, draw(1, 1, 4, 4), 2, 2.0)
        yield BadSample(ValueError, "positive, finite", interpolate, draw(1, 1, 4, 4), None, np.nan)
        yield BadSample(ValueError, "align_corners is for", interpolate, draw(1, 1, 4, 4), 2, align_corners=True)
        yield BadSample(ValueError, r"\[N, C, L\]", interpolate, draw(1, 1, 4, 4), 2, mode="linear")
        yield BadSample(ValueError, "spatial size of 0", interpolate, draw(1, 1, 0, 4), 2)
        yield BadSample(ValueError, "at most", upsample2d, draw(1, 1, 4, 4), 20_000)
        yield BadSample(TypeError, "whole number", upsample2d, draw(1, 1, 4, 4), 1.5)
        yield BadSample(TypeError, "float dtype", upsample2d, draw(1, 1, 4, 4, dtype="uint8"), 2)


@dataclass(frozen=True)
class ResizeBackward(Transposed, Resize, name="resize_backward"):
    """Gives each element the gradients of the outputs that read it, by the weights that they read it with."""
