"""Reads an image or a volume at places that a grid of coordinates gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import INT32, Array, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.copies import stack
from pumice.ml.ops.indexing import scatter_into_zeros
from pumice.ml.samples import BadSample, Sample, draw, image

Mode = Literal["nearest", "bilinear", "bicubic"]
Outside = Literal["zeros", "border", "reflection"]
# What -1 and 1 stand for: the centres of the first and last pixel, or their outer edges. Or the grid counts pixels.
Units = Literal["centres", "edges", "pixels"]

# Each tap's weight as a polynomial in the coordinate's fraction, highest power first. The cubic has a = -0.75.
_WEIGHTS: dict[str, Sequence[Sequence[float]]] = {
    "nearest": [[1]],
    "bilinear": [[-1, 1], [1, 0]],
    "bicubic": [[-0.75, 1.5, -0.75, 0], [1.25, -2.25, 0, 1], [-1.25, 1.5, 0.75, 0], [0.75, -0.75, 0, 0]],
}
_MARGIN = 4  # pixels beyond which nothing changes, unless the image is reflected


def grid_sample(
    x: Matrix, grid: Matrix, mode: Mode = "bilinear", padding_mode: Outside = "zeros", align_corners: bool = False
) -> Matrix:
    """x [N, C, H, W] at the places in grid [N, H_out, W_out, 2], or a volume at those in a grid with three coordinates.

    A place is (x, y) or (x, y, z), from -1 to 1. Those are the outer edges of the corner pixels, or with
    `align_corners` their centres. `mode` is "bilinear", "nearest" or "bicubic". `padding_mode` says what lies outside:
    "zeros", "border" or "reflection".

    >>> pm.grid_sample(pm.matrix([[[[1.0, 3.0]]]]), pm.zeros((1, 1, 1, 2))).tolist()
    [[[[2.0]]]]
    """
    arguments.matrices("grid_sample", x=x, grid=grid)
    arguments.one_of("grid_sample", "mode", mode, get_args(Mode))
    arguments.one_of("grid_sample", "padding_mode", padding_mode, get_args(Outside))
    return apply(GridSample(mode, padding_mode, "centres" if align_corners else "edges"), x, grid)


@dataclass(frozen=True)
class Sampling(Operator):
    """Along each axis a place has a few taps with weights. Its taps in the image are all combinations of those."""

    mode: Mode
    outside: Outside
    units: Units

    @property
    def width(self) -> int:
        return len(_WEIGHTS[self.mode])

    def polynomials(self, is_slope: bool) -> list[Array]:
        return [np.polyder([0, *one]) if is_slope else np.array(one) for one in _WEIGHTS[self.mode]]

    def stops_at_edges(self, axis: int, slope: int | None) -> bool:
        """Whether the slope is zero on the first and the last pixel's centre. It is ambiguous there, and PyTorch takes
        zero. An identity grid with `align_corners` has its whole border on those."""
        return slope == axis and self.mode == "bilinear" and self.outside != "zeros"

    def _brought_inside(self, places: Array, n: int) -> Array:
        if self.outside == "reflection":
            low, span = (0, n - 1) if self.units == "centres" else (-0.5, n)
            places = low + span - np.abs((places - low) % max(2 * span, 1) - span)
        return places if self.outside == "zeros" else np.clip(places, 0, n - 1)

    def taps(self, grid: Array, sizes: Shape, slope: int | None = None) -> tuple[Array, Array]:
        """For the references: each tap's index in the flattened image, or the image's size, and its weight."""
        index, weight, inside = np.zeros(1, int), np.ones(1), np.ones(1, bool)
        for axis, n in enumerate(sizes):
            scale = 1 if self.units == "pixels" else (n - (self.units == "centres")) / 2
            place = grid[..., -1 - axis, None] * scale + (0 if self.units == "pixels" else (n - 1) / 2)
            place = place if self.outside == "reflection" else np.clip(place, -_MARGIN, n + _MARGIN)
            first = np.round(self._brought_inside(place, n)) if self.mode == "nearest" else np.floor(place)
            own = self._brought_inside(first + np.arange(self.width) - (self.width - 1) // 2, n)
            shares = np.concatenate([np.polyval(one, place - first) for one in self.polynomials(slope == axis)], -1)
            if self.stops_at_edges(axis, slope):
                shares = shares * ((at := self._brought_inside(place, n)) > 0) * (at < n - 1)
            flat, fits = (*grid.shape[:-1], self.width ** (axis + 1)), (own >= 0) & (own < n)
            index = (index[..., None] * n + np.where(fits, own, 0).astype(int)[..., None, :]).reshape(flat)
            weight = (weight[..., None] * shares[..., None, :] * (scale if slope == axis else 1)).reshape(flat)
            inside = (inside[..., None] & fits[..., None, :]).reshape(flat)
        return np.where(inside, index, math.prod(sizes)), np.where(inside, weight, 0)

    def code(self, grid: View, sizes: Shape, parameters: Parameters, slope: int | None = None) -> str:
        """GLSL that reads the place at `point`, and fills places0, weights0 and so on. A tap outside has place -1."""
        step, start = parameters.add("step", grid.strides[-1] % 2**32), origin(grid, "grid", parameters)
        low, span = ("0", "(n - 1)") if self.units == "centres" else ("-0.5", "n")
        scale, shift = ("1", "0") if self.units == "pixels" else (f"{span} / 2", "(n - 1) / 2")

        def inside(at: str) -> str:
            if self.outside == "reflection":
                at = f"{low} + {span} - abs(op_remainder({at} - {low}, max(2 * {span}, real(1))) - {span})"
            return at if self.outside == "zeros" else f"op_min(op_max({at}, real(0)), n - 1)"

        first = f"op_round({inside('c')})" if self.mode == "nearest" else "floor(c)"
        lines = ["real n, c, first, t, at;"]
        for axis, size in enumerate(sizes):
            weights = [_horner(one) + f" * {scale}" * (slope == axis) for one in self.polynomials(slope == axis)]
            if self.stops_at_edges(axis, slope):
                weights = [f"0 < {inside('c')} && {inside('c')} < n - 1 ? {one} : real(0)" for one in weights]
            lines += [
                f"n = real({parameters.add(f'size{axis}', size)});",
                f"c = real(grid_load(point + {len(sizes) - 1 - axis}u * {step}{start})) * ({scale}) + {shift};",
                f"c = op_min(op_max(c, real(-{_MARGIN})), n + {_MARGIN});" * (self.outside != "reflection"),
                f"first = {first}; t = c - first;",
                f"real weights{axis}[] = {{{', '.join(weights)}}}; int places{axis}[{self.width}];",
                f"UNROLLED(i, {self.width}) {{ at = first + real(i) - {(self.width - 1) // 2}; at = {inside('at')};",
                f"places{axis}[i] = op_less_equal(real(0), at) && at < n ? int(at) : -1; }}",
            ]
        return "\n".join(lines)


def _horner(coefficients: Any) -> str:
    code = f"real({coefficients[0]})"
    for coefficient in coefficients[1:]:
        code = f"({code} * t + real({coefficient}))"
    return code


@dataclass(frozen=True)
class GridSample(Sampling, name="grid_sample"):
    """x at each place of the grid, or with `slope` its derivative by the coordinate along that spatial axis."""

    slope: int | None = None
    saves = (0, 1)

    def infer(self, x: Spec, grid: Spec) -> Spec:
        arguments.floats("grid_sample", x=x, grid=grid)
        if x.rank < 3 or (grid.rank, *grid.shape[:1], *grid.shape[-1:]) != (x.rank, x.shape[0], x.rank - 2):
            raise ValueError(
                f"grid_sample: x {x.shape} and grid {grid.shape} must be [N, C, H, W] and [N, H_out, W_out, 2], "
                "or the like in another number of dimensions"
            )
        if not all(x.shape[2:]):
            raise ValueError(f"grid_sample: x has shape {x.shape}, but its spatial axes must not be empty")
        return x.like((*x.shape[:2], *grid.shape[1:-1]))

    def terms(self, *inputs: Spec) -> int:
        return int(self.width ** (inputs[0].rank - 2))

    def reference(self, x: Array, grid: Array) -> Array:
        index, weight = self.taps(grid, x.shape[2:], self.slope)
        planes = np.pad(x.reshape(*x.shape[:2], math.prod(x.shape[2:])), ((0, 0), (0, 0), (0, 1)))
        batch = np.arange(len(x)).reshape(-1, *[1] * (index.ndim - 1))
        return np.asarray(np.moveaxis((planes[batch, :, index] * weight[..., None]).sum(-2), -1, 1))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        """A coordinate is rounded at the scale of the image's size."""
        reach = max(inputs[0].shape[2:]) ** (1 if self.slope is None else 2)
        return [np.abs(finite(inputs[0])).max(initial=0) * reach]

    def backward(self, node: Node) -> list[Matrix | None]:
        grad, grid, (n, channels, *sizes) = node.grad, node.input(1), node.specs[0].shape
        of_x = of_grid = None
        if node.needs[0]:
            index, weight = apply_all(GridTaps(self.mode, self.outside, self.units, tuple(sizes)), [grid])
            shares = (grad.unsqueeze(-1) * weight.unsqueeze(1)).flatten(2)
            # A tap outside the image has an index out of range, which adds nothing.
            sums = scatter_into_zeros(
                (n, channels, math.prod(sizes)), 2, index.reshape(n, 1, shares.shape[2], 1), shares
            )
            of_x = sums.reshape(node.specs[0].shape)
        if node.needs[1]:
            slopes = (apply(replace(self, slope=axis), node.input(0), grid) for axis in reversed(range(len(sizes))))
            of_grid = stack([(slope * grad).sum(1) for slope in slopes], -1)
        return [of_x, of_grid]

    def lower(self, on: Lowering, x: View, grid: View, y: View) -> None:
        parameters, axes = Parameters(), range(x.spec.rank - 2)
        lines = [self.code(grid, x.shape[2:], parameters, self.slope), "real total = 0;"]
        strides = [parameters.add(f"stride{axis}", x.strides[2 + axis] % 2**32) for axis in axes]
        start = origin(x, "x", parameters)
        for taps in itertools.product(range(self.width), repeat=len(axes)):
            places = [f"places{axis}[{tap}]" for axis, tap in enumerate(taps)]
            weight = " * ".join(f"weights{axis}[{tap}]" for axis, tap in enumerate(taps))
            offset = " + ".join(f"uint({place}) * {stride}" for place, stride in zip(places, strides, strict=True))
            lines.append(f"if (({' | '.join(places)}) >= 0) total += {weight} * x_load(plane + {offset}{start});")
        map_elements(
            on,
            "\n".join([*lines, "y = VALUE(y)(total);"]),
            writes={"y": y},
            parameters=parameters,
            indices={"plane": (*x.strides[:2], *[0] * len(axes)), "point": (grid.strides[0], 0, *grid.strides[1:-1])},
            tables={"x": x, "grid": grid},
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        full = {"dtype": "float32"}
        yield Sample(grid_sample, image(2, 4, 5, 6), draw(2, 3, 7, 2, low=-1.3, high=1.3))
        yield Sample(grid_sample, draw(2, 3, 5, 6, **full), draw(2, 3, 3, 2, **full), "bicubic", "reflection", True)
        yield Sample(grid_sample, draw(1, 3, 5, 6, **full), draw(1, 9, 3, 2, **full), "nearest", "reflection")
        yield Sample(grid_sample, draw(2, 3, 4, 1, 5, **full), draw(2, 3, 2, 3, 3, **full), padding_mode="border")
        yield BadSample(ValueError, r"\[N, H_out, W_out, 2\]", grid_sample, draw(1, 2, 3, 3), draw(1, 3, 3, 3))
        yield BadSample(ValueError, "mode must be one of", grid_sample, draw(1, 2, 3, 3), draw(1, 3, 3, 2), "area")
        yield BadSample(TypeError, "float dtype", grid_sample, draw(1, 2, 3, 3, dtype="int32"), draw(1, 3, 3, 2))


@dataclass(frozen=True)
class GridTaps(Sampling, name="grid_taps"):
    """The index and the weight of each tap of each place, for the gradient of the image."""

    sizes: Shape

    def infer(self, grid: Spec) -> tuple[Spec, Spec]:
        shape = (*grid.shape[:-1], self.width ** len(self.sizes))
        return Spec.dense(shape, INT32), Spec.dense(shape, sum_dtype(grid.dtype))

    def reference(self, grid: Array) -> tuple[Array, Array]:
        return self.taps(grid, self.sizes)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.zeros(()), np.asarray(float(max(self.sizes)))]

    def lower(self, on: Lowering, grid: View, index: View, weight: View) -> None:
        parameters = Parameters()
        lines = [self.code(grid, self.sizes, parameters), "index = 0; weight = 1; bool outside = false; uint own;"]
        for axis, size in enumerate(self.sizes):
            lines += [
                f"own = tap / {self.width ** (len(self.sizes) - 1 - axis)} % {self.width};",
                f"index = index * int({parameters.add(f'length{axis}', size)}) + places{axis}[own];",
                f"weight *= weights{axis}[own]; outside = outside || places{axis}[own] < 0;",
            ]
        lines.append(f"if (outside) {{ index = int({parameters.add('end', math.prod(self.sizes))}); weight = 0; }}")
        map_elements(
            on,
            "\n".join(lines),
            writes={"index": index, "weight": weight},
            parameters=parameters,
            indices={"point": (*grid.strides[:-1], 0), "tap": (*[0] * (grid.spec.rank - 1), 1)},
            tables={"grid": grid},
        )
