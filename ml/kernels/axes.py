"""Axis maps: how pooling and resizing take inputs to outputs along one axis. Each is a sparse matrix of weights.

A tap is one input that an output reads, with its weight.
"""

from __future__ import annotations

import bisect
import functools
import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import numpy as np

from pumice.engine.ir.sizes import apply, are_known, hint, smallest
from pumice.engine.ir.spec import Array, ceil_divide

Filter: TypeAlias = Literal["box", "nearest_float32", "linear", "cubic", "lanczos3"]
Entries: TypeAlias = tuple[Array, Array, Array]  # the output, the input and the weight of each entry

MAX_PERIOD = 8  # kernels compile weights in only if they repeat within this many inputs and outputs
_RADII = {"linear": 1, "cubic": 2, "lanczos3": 3}


@dataclass(frozen=True)
class Window:
    """A sliding window along one axis. Its matrix of weights averages the window."""

    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    counts_padding: bool = True

    @property
    def period(self) -> tuple[int, int] | None:
        """Away from the edges, the weights repeat after this many outputs and inputs.

        Kernels compile such weights in, so there is no period where the window or its padding follows symbolic sizes.
        """
        is_fixed = are_known((self.kernel, self.stride, self.dilation, self.before, self.after))
        return (1, self.stride) if is_fixed else None

    @property
    def width(self) -> int:
        """The distance from the first input that an output reads to the last, counting both."""
        return (self.kernel - 1) * self.dilation + 1

    def taps(self, transposed: bool, tile: int = 1) -> int:
        """The most inputs that an output reads; if transposed, the most windows that span an input."""
        if transposed:
            return smallest(ceil_divide(self.width, self.stride), self.outputs)
        return smallest(self.kernel, ceil_divide(self.inputs, self.dilation))

    def sources(self) -> Array:
        """The input that each tap reads, as [output, tap]. Taps in the padding are out of range."""
        return np.arange(self.outputs)[:, None] * self.stride - self.before + np.arange(self.kernel) * self.dilation

    def entries(self) -> Entries:
        sources = self.sources()
        inside = (sources >= 0) & (sources < self.inputs)
        counted = sources < self.inputs + self.after if self.counts_padding else inside
        return _entries(sources, inside / np.maximum(counted.sum(1, keepdims=True), 1))


@dataclass(frozen=True)
class Resampling:
    """Output o is a filter's average of the inputs around the coordinate scale * o + offset.

    "box" averages from the floor of the coordinate to the floor of the coordinate plus `extent`.
    "nearest_float32" takes input floor(float32(scale) * (o + offset / scale)), rounded as float32 arithmetic is.
    Where a resize follows symbolic sizes, its fractions and its stretch are symbolic too.
    """

    inputs: int
    outputs: int
    filter: Filter
    scale: Fraction
    offset: Fraction
    extent: Fraction = Fraction(0)
    stretch: float = 1.0  # widens the filter
    cubic: float = -0.75
    clamps: bool = True  # taps outside the image read its edge; otherwise they are dropped

    @property
    def radius(self) -> int:
        return math.ceil(_RADII.get(self.filter, 0) * self.stretch)

    @property
    def width(self) -> int:
        if self.radius:
            return 2 * self.radius
        return apply(_box_width, self.scale, self.extent)

    @property
    def period(self) -> tuple[int, int] | None:
        if not are_known((self.scale, self.offset, self.extent, self.stretch)):
            return None
        if not self.scale or max(self.scale.as_integer_ratio()) > MAX_PERIOD:
            return None
        if self.filter == "nearest_float32":
            # Rounding spoils the pattern only on very long axes, and for a few factors.
            if self.inputs > 1 << 20 or self.outputs > 1 << 20:
                return None
            if not apply(_rounds_exactly, self.scale, self.offset, self.outputs):
                return None
        return self.scale.denominator, self.scale.numerator

    def taps(self, transposed: bool, tile: int = 1) -> int:
        """The most inputs that a tile of outputs reads; if transposed, the most outputs that read a tile of inputs."""
        numbers = self.inputs, self.outputs, self.filter, self.scale, self.offset, self.extent, self.stretch
        return apply(_resampling_taps, transposed, tile, *numbers)

    def _count_taps(self, transposed: bool, tile: int) -> int:
        # float32 coordinates can differ from the exact ones, by more on a longer axis.
        strays = self.filter == "nearest_float32"
        if not transposed:
            margin = 1 + (self.inputs >> 21) if strays and tile > 1 else 0
            return min(math.ceil((tile - 1) * self.scale) + self.width + margin, self.inputs)
        if not self.scale:
            return self.outputs
        most = math.ceil((tile - 1 + self.width) / self.scale) + (1 + (self.outputs >> 21) if strays else 0)
        return min(max(most, self._edge_readers(tile)), self.outputs)

    def _edge_readers(self, tile: int) -> int:
        """The outputs that read the first or the last tile of inputs, which may be many where taps are clamped."""
        every = range(self.outputs)
        first = bisect.bisect_left(every, tile, key=lambda o: self.reach(o)[0])
        return max(first, self.outputs - bisect.bisect_left(every, self.inputs - tile, key=lambda o: self.reach(o)[1]))

    def reach(self, o: int) -> tuple[int, int]:
        if self.filter == "nearest_float32":
            first = last = int(self._float32_sources(np.asarray(o)))
        else:
            centre = self.scale * o + self.offset
            first, last = math.floor(centre) - max(self.radius - 1, 0), math.floor(centre + self.extent) + self.radius
        return min(max(first, 0), self.inputs - 1), min(max(last, 0), self.inputs - 1)

    @property
    def float32_terms(self) -> tuple[float, float]:
        """The scale, and the shift that is added to an output's index before scaling, each rounded to float32."""
        return apply(_as_float32, self.scale), apply(_as_float32, self.offset, self.scale)

    def _float32_sources(self, o: Array) -> Array:
        scale, shift = map(np.float32, self.float32_terms)
        return np.asarray((o.astype(np.float32) + shift) * scale).astype(np.int64)

    def _coordinates(self, offset: Fraction) -> tuple[Array, Array]:
        """Each output's coordinate, as columns of whole parts and of fractions. Python's integers keep them exact."""
        denominator = math.lcm(self.scale.denominator, offset.denominator)
        tops = np.arange(self.outputs).astype(object) * int(self.scale * denominator) + int(offset * denominator)
        return (tops // denominator).astype(np.int64)[:, None], (tops % denominator / denominator).astype(float)[
            :, None
        ]

    def entries(self) -> Entries:
        if self.filter == "nearest_float32":
            sources = self._float32_sources(np.arange(self.outputs))[:, None]
            weights = np.ones(sources.shape)
        elif self.filter == "box":
            sources = self._coordinates(self.offset)[0] + np.arange(self.width)
            weights = (sources <= self._coordinates(self.offset + self.extent)[0]).astype(float)
        else:
            whole, fraction = self._coordinates(self.offset)
            taps = np.arange(1 - self.radius, self.radius + 1)
            sources, weights = whole + taps, self._filter(np.abs(taps - fraction) / self.stretch)
        if not self.clamps:
            weights = weights * ((sources >= 0) & (sources < self.inputs))
        totals = weights.sum(1, keepdims=True)
        return _entries(sources.clip(0, self.inputs - 1), weights / np.where(totals == 0, np.inf, totals))

    def _filter(self, t: Array) -> Array:
        if self.filter == "linear":
            return np.asarray(np.maximum(1 - t, 0))
        if self.filter == "cubic":
            a = self.cubic
            return np.where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, (t < 2) * a * (t - 1) * (t - 2) ** 2)
        return np.where((t < 3) & ((t == 0) | (t % 1 != 0)), np.sinc(t) * np.sinc(t / 3), 0)


# The functions below take plain numbers. With symbolic sizes, `apply` calls them again at each launch.


@functools.lru_cache(1024)
def _resampling_taps(transposed: bool, tile: int, *fields: Any) -> int:
    return Resampling(*fields)._count_taps(transposed, tile)


@functools.lru_cache(256)
def _rounds_exactly(scale: Fraction, offset: Fraction, outputs: int) -> bool:
    """Whether "nearest_float32" picks the inputs that exact arithmetic would."""
    o, (p, q) = np.arange(outputs), scale.as_integer_ratio()
    exact = (2 * o + (offset != 0)) * p // (2 * q)
    return np.array_equal(Resampling(0, outputs, "nearest_float32", scale, offset)._float32_sources(o), exact)


def _box_width(scale: Fraction, extent: Fraction) -> int:
    return math.floor(extent) + 1 if scale.denominator == 1 else math.ceil(extent) + 1


def _as_float32(top: Fraction, bottom: Fraction | int = 1) -> float:
    return float(np.float32(top / bottom if bottom else 0))


def fraction(top: int, bottom: int) -> Fraction:
    """top / bottom, which is symbolic if either size is."""
    return apply(Fraction, top, bottom)


def simple_ratio(top: int, bottom: int) -> tuple[int, int]:
    """Reduce a ratio of symbolic sizes to plain ints, if it is one that has fast kernels, such as 1 to 2.

    That adds a guard on the ratio, but none on the sizes.
    """
    if are_known((top, bottom)):
        return top, bottom
    p, q = Fraction(hint(top), hint(bottom)).as_integer_ratio()
    is_simple = max(p, q) <= MAX_PERIOD and not are_known([top]) and not are_known([bottom])
    return (p, q) if is_simple and top * q == bottom * p else (top, bottom)


AxisMap: TypeAlias = Window | Resampling
UNCHANGED = Window(1, 1)  # the map along the height of a 1-D operator


def _entries(sources: Array, weights: Array) -> Entries:
    outputs, taps = np.nonzero(weights)
    return outputs, sources[outputs, taps], weights[outputs, taps]


def resized(axis: AxisMap, periods: int) -> AxisMap:
    """The same map on an axis that is that many periods longer."""
    outputs, inputs = axis.period or (0, 0)
    return replace(axis, inputs=axis.inputs + periods * inputs, outputs=axis.outputs + periods * outputs)


def multiply(x: Array, along: int, axis: AxisMap, transposed: bool, bound: bool = False) -> Array:
    """Apply the map, or its transpose, in NumPy. `bound` is for error bounds: each weight is then replaced by its
    magnitude plus the mean weight of its output."""
    size = axis.inputs if transposed else axis.outputs
    result = np.zeros((size, *np.moveaxis(x, along, 0).shape[1:]))
    if x.size and size:
        targets, sources, weights = axis.entries()
        if bound:
            weights = np.abs(weights) + 1 / np.bincount(targets)[targets]
        else:
            # Taps that are clamped to one input act as one weight, so an infinity there is not subtracted from itself.
            _, firsts, pair = np.unique(targets * axis.inputs + sources, return_index=True, return_inverse=True)
            targets, sources, weights = targets[firsts], sources[firsts], np.bincount(pair, weights)
        if transposed:
            order = np.argsort(sources, kind="stable")
            targets, sources, weights = sources[order], targets[order], weights[order]
        reached, starts = np.unique(targets, return_index=True)
        terms = np.take(np.moveaxis(x, along, -1), sources, -1) * weights
        result[reached] = np.moveaxis(np.add.reduceat(terms, starts, -1), -1, 0)
    return np.moveaxis(result, 0, along)
