"""Padding and cropping, and moving elements between channels and space."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args

import numpy as np

from pumice.engine.ir.dtypes import info
from pumice.engine.ir.sizes import are_zero, smallest
from pumice.engine.ir.spec import Array, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping
from pumice.ml.kernels.codegen import Parameters, glsl_type
from pumice.ml.kernels.reducing import MAX_SERIAL_TERMS, add_up
from pumice.ml.operator import Operator, apply
from pumice.ml.samples import BadSample, Sample, draw, image

Mode: TypeAlias = Literal["constant", "reflect", "replicate", "circular"]
MODES = get_args(Mode)


def pad(x: Matrix, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Matrix:
    """Add elements at the ends of axes. `pad` is (before, after) for the last axis, then the one before it, and so on.

    A negative amount crops. `mode` is "constant" (with `value`, or zero), "reflect", "replicate" or "circular".

    >>> pm.pad(pm.matrix([[1, 2, 3]]), (2, -1), "reflect").tolist()
    [[3, 2, 1, 2]]
    """
    arguments.matrices("pad", x=x)
    arguments.one_of("pad", "mode", mode, MODES)
    if not isinstance(pad, Sequence):
        raise TypeError(f"pad: pad must be a sequence of whole numbers, two for each padded axis, not {pad!r}")
    amounts = [arguments.whole("pad", "each of pad", n) for n in pad]
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(f"pad: pad {tuple(pad)} must hold two numbers each for at most the {x.ndim} axes of {x.shape}")
    if value is not None and not isinstance(value, int | float | np.integer | np.floating | np.bool_):
        raise TypeError(f"pad: value must be a number, not {value!r}")
    if value and mode != "constant":
        raise ValueError(f"pad: value={value!r} is only for mode 'constant', not {mode!r}")
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    return apply(Pad(tuple(pairs), cast(Mode, mode), _fill(0 if value is None else value, x._spec)), x)


def _fill(value: float, x: Spec) -> float:
    if x.dtype.kind == "f":
        return float(value)
    if x.dtype.kind == "b":
        return int(bool(value))
    limits = info(x.dtype)
    if not limits.min <= value <= limits.max:
        raise ValueError(f"pad: value {value!r} does not fit {x.dtype}, which holds {limits.min} to {limits.max}")
    return int(value)


@dataclass(frozen=True)
class Padding(Operator):
    amounts: tuple[Shape, ...]  # before and after, for every axis
    mode: Mode

    def padded(self, shape: Shape) -> Shape:
        arguments.one_of("pad", "mode", self.mode, MODES)
        for axis, (n, (before, after)) in enumerate(zip(shape, self.amounts, strict=True)):
            kept = n + smallest(before, 0) + smallest(after, 0)
            if n + before + after < 0 or (kept < 0 and self.mode in ("constant", "circular")):
                raise ValueError(
                    f"pad: amounts ({before}, {after}) crop {n - kept} elements from axis {axis} of {shape}, "
                    f"which has {n}"
                )
            most = {"reflect": n - 1, "replicate": math.inf if n else 0, "circular": kept}.get(self.mode, math.inf)
            if any(amount > max(most, 0) for amount in (before, after)):
                raise ValueError(
                    f"pad: mode {self.mode!r} can add at most {max(most, 0)} to each end of axis {axis} of {shape}, "
                    f"which has {n} elements, not ({before}, {after})"
                )
        return tuple(n + before + after for n, (before, after) in zip(shape, self.amounts, strict=True))

    def sources(self, shape: Shape) -> Iterator[tuple[int, Array]]:
        """For each padded axis, yield the input index that each output shows. It is out of range for the constant."""
        for axis, (before, after) in self.changed():
            n = shape[axis]
            i = np.arange(-before, n + after)
            if self.mode == "reflect":
                i = n - 1 - np.abs(n - 1 - np.abs(i))
            elif self.mode == "replicate":
                i = i.clip(0, n - 1)
            elif self.mode == "circular":
                first, kept = max(-before, 0), n + min(before, 0) + min(after, 0)
                i = first + (i - first) % max(kept, 1)
            yield axis, i

    def changed(self) -> list[tuple[int, Shape]]:
        return [(axis, pair) for axis, pair in enumerate(self.amounts) if not are_zero(*pair)]

    def indices(self, source: View) -> dict[str, Sequence[int]]:
        """The indices for map_elements: the coordinate along each padded axis, and the source's offset along the
        others."""
        rank, changed = source.spec.rank, dict(self.changed())
        coordinates = {f"at{axis}": [int(axis == other) for other in range(rank)] for axis in changed}
        return {"base": [0 if axis in changed else s for axis, s in enumerate(source.strides)], **coordinates}


@dataclass(frozen=True)
class Pad(Padding, name="pad"):
    """Extends or crops any axes."""

    value: int | float
    exact, tolerance = True, 1

    def infer(self, x: Spec) -> Spec:
        return x.like(self.padded(x.shape))

    def reference(self, x: Array) -> Array:
        for axis, i in self.sources(x.shape):
            n = x.shape[axis]
            filler = np.full([1 if a == axis else m for a, m in enumerate(x.shape)], self.value, x.dtype)
            x = np.concatenate([x, filler], axis).take(np.where((i < 0) | (i >= n), n, i), axis)
        return x

    def backward(self, node: Node) -> list[Matrix]:
        x = node.specs[0]
        return [apply(PadBackward(self.amounts, self.mode, x.shape, x.order()), node.grad)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        p = Parameters()
        lines = [f"uint from = base + {p.add('origin', x.spec.offset - x.spec.low)}; bool inside = true; int i;"]
        for axis, (before, after) in self.changed():
            cropped = min(before, 0) + min(after, 0) if self.mode == "circular" else 0
            n = p.add(f"size{axis}", x.shape[axis] + cropped, "int")
            shift = max(before, 0) if self.mode == "circular" else before
            lines.append(f"i = int(at{axis}) - {p.add(f'before{axis}', shift, 'int')};")
            lines.append(
                {
                    "constant": f"inside = inside && uint(i) < uint({n});",
                    "reflect": f"i = {n} - 1 - abs({n} - 1 - abs(i));",
                    "replicate": f"i = clamp(i, 0, {n} - 1);",
                    "circular": f"i += (i < 0 ? {n} : i >= {n} ? -{n} : 0) + {shift - before};",
                }[self.mode]
            )
            lines.append(f"from += uint(i) * {p.add(f'stride{axis}', x.strides[axis] % 2**32)};")
        lines.append(f"y = {p.add('fill', self.value, glsl_type(x.dtype))}; if (inside) y = x_load(from);")
        mapping.map_elements(
            on, "\n".join(lines), writes={"y": y}, parameters=p, indices=self.indices(x), tables={"x": x}
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(pad, image(2, 4, 5, 6), (1, 2, -1, 3, 0, 4), value=1.5)
        yield Sample(pad, draw(2, 3, 5, 6), (3, -1, 4, 2), "reflect")
        yield Sample(pad, image(2, 4, 3, 2), (4, 0, -1, 3), "replicate")
        yield Sample(pad, draw(2, 3, 5), (4, 2), "circular")
        yield Sample(pad, draw(2, 0, dtype="int64"), (1, 2), value=2**40)
        yield BadSample(ValueError, "at most 3 to each end", pad, draw(1, 2, 4), (4, 0), "reflect")
        yield BadSample(ValueError, "crop 5 elements", pad, draw(2, 4), (-2, -3))
        yield BadSample(ValueError, "two numbers", pad, draw(2, 4), (1, 1, 1))
        yield BadSample(ValueError, "only for mode 'constant'", pad, draw(1, 2, 4), (1, 1), "reflect", 2.0)
        yield BadSample(ValueError, "does not fit uint8", pad, draw(2, dtype="uint8"), (1, 1), value=-1)


@dataclass(frozen=True)
class PadBackward(Padding, name="pad_backward"):
    """Gives each element the gradients of all its copies."""

    shape: Shape
    order: Shape
    multilinear = True

    def infer(self, grad: Spec) -> Spec:
        if grad.shape != self.padded(self.shape):
            raise ValueError(f"{self.name}: grad has shape {grad.shape}, not {self.padded(self.shape)}")
        return Spec.dense(self.shape, arguments.floats(self.name, grad=grad), self.order)

    def reference(self, grad: Array) -> Array:
        for axis, i in self.sources(self.shape):
            grad, inside = np.moveaxis(grad, axis, 0), (i >= 0) & (i < self.shape[axis])
            total = np.zeros((self.shape[axis], *grad.shape[1:]))
            np.add.at(total, i[inside], grad[inside])
            grad = np.moveaxis(total, 0, axis)
        return grad

    def terms(self, *inputs: Spec) -> int:
        if self.mode == "replicate":
            return math.prod(1 + max(before, 0) + max(after, 0) for before, after in self.amounts)
        return 1 if self.mode == "constant" else 3 ** len(self.changed())

    def lower(self, on: Lowering, grad: View, dx: View) -> None:
        if not grad.spec.size:
            mapping.fill_zero(on, dx)
        elif self.mode == "replicate" and self.terms() > MAX_SERIAL_TERMS:
            self._fold_edges(on, grad, dx)
        else:
            self._gather(on, grad, dx)

    def _gather(self, on: Lowering, grad: View, dx: View) -> None:
        p = Parameters()
        lines = [f"real total = 0; uint from = base + {p.add('origin', grad.spec.offset - grad.spec.low)};"]
        for axis, (before, after) in self.changed():
            n, m = p.add(f"size{axis}", self.shape[axis], "int"), p.add(f"padded{axis}", grad.shape[axis], "int")
            b, i, o, k = p.add(f"before{axis}", before, "int"), f"int(at{axis})", f"o{axis}", f"k{axis}"
            # Each mode opens a block in which o is one of the outputs that show this input.
            if self.mode == "constant":
                lines.append(f"{{ int {o} = {i} + {b}; bool shows = true;")
            elif self.mode == "replicate":
                first, last = f"({i} == 0 ? 0 : {i} + {b})", f"({i} == {n} - 1 ? {m} - 1 : {i} + {b})"
                lines.append(f"for (int {o} = {first}; {o} <= {last}; {o}++) {{ bool shows = true;")
            elif self.mode == "reflect":
                lines.append(
                    f"UNROLLED({k}, 3) {{ int {o} = {b} + ({k} == 0 ? {i} : {k} == 1 ? -{i} : 2 * ({n} - 1) - {i});"
                    f"bool shows = {k} == 0 || {i} != ({k} == 1 ? 0 : {n} - 1);"
                )
            else:
                start, cropped = max(-before, 0), max(-before, 0) + max(-after, 0)
                lines.append(
                    f"UNROLLED({k}, 3) {{ int {o} = {i} + {b} + (int({k}) - 1) * ({n} - {cropped});"
                    f"bool shows = uint({i} - {start}) < uint({n} - {cropped});"
                )
            stride = p.add(f"stride{axis}", grad.strides[axis] % 2**32)
            lines.append(f"if (shows && uint({o}) < uint({m})) {{ uint from = from + uint({o}) * {stride};")
        lines += ["total += grad_load(from);", "} }" * len(self.changed()), "dx = total;"]
        mapping.map_elements(
            on,
            "\n".join(lines),
            writes={"dx": dx},
            parameters=p,
            indices=self.indices(grad),
            tables={"grad": grad},
        )

    def _fold_edges(self, on: Lowering, grad: View, dx: View) -> None:
        """Sum replicated edges that are too long for one invocation: one axis at a time, with a reduction for each
        edge."""
        dtype = sum_dtype(grad.dtype)
        for axis, (before, _) in self.changed():
            n, m = self.shape[axis], grad.shape[axis]
            folded = on.scratch(grad.spec.like([n if a == axis else k for a, k in enumerate(grad.shape)], dtype))
            mapping.fill_zero(on, folded)
            if (count := min(n, m - before) - (first := max(-before, 0))) > 0:
                mapping.copy(on, grad.narrow(axis, first + before, count), folded.narrow(axis, first, count))
            for i in dict.fromkeys((0, n - 1)):
                start, end = 0 if i == 0 else max(i + before, 0), m if i == n - 1 else min(before + 1, m)
                if end > start:
                    add_up(on, grad.narrow(axis, start, end - start), axis, folded.narrow(axis, i, 1))
            grad = folded
        mapping.copy(on, grad, dx)


def pixel_shuffle(x: Matrix, upscale_factor: int) -> Matrix:
    """[..., C·r², H, W] to [..., C, H·r, W·r]: each pixel's channels become an r×r block.

    >>> pm.pixel_shuffle(pm.matrix([[[1]], [[2]], [[3]], [[4]]]), 2).tolist()
    [[[1, 2], [3, 4]]]
    """
    arguments.matrices("pixel_shuffle", x=x)
    return apply(
        PixelShuffle(arguments.whole("pixel_shuffle", "upscale_factor", upscale_factor, 1), x._spec.order()), x
    )


def pixel_unshuffle(x: Matrix, downscale_factor: int) -> Matrix:
    """[..., C, H·r, W·r] to [..., C·r², H, W]: the inverse of pixel_shuffle."""
    arguments.matrices("pixel_unshuffle", x=x)
    factor = arguments.whole("pixel_unshuffle", "downscale_factor", downscale_factor, 1)
    return apply(PixelUnshuffle(factor, x._spec.order()), x)


@dataclass(frozen=True)
class Shuffle(Operator):
    factor: int
    # The order of the output's axes in memory. A gradient has that of the forward's input, whatever the incoming one
    # has.
    order: Shape
    exact, tolerance = True, 0

    def planes(self, x: Spec) -> Shape:
        if x.rank < 3:
            raise ValueError(f"{self.name}: x must be [..., C, H, W], but has shape {x.shape}")
        return x.shape[-3:]

    def blocks(self, deep: View, wide: View) -> tuple[View, View]:
        """View both tensors as [..., C, H, r, W, r]."""
        r, (c, h, w), (sc, sh, sw) = self.factor, deep.shape[-3:], deep.strides[-3:]
        shape, (tc, th, tw) = (*deep.shape[:-3], c // r**2, h, r, w, r), wide.strides[-3:]
        return (
            deep.restride(shape, (*deep.strides[:-3], sc * r * r, sh, sc * r, sw, sc)),
            wide.restride(shape, (*wide.strides[:-3], tc, th * r, th, tw * r, tw)),
        )


class PixelShuffle(Shuffle, name="pixel_shuffle"):
    """Channels become blocks of pixels."""

    def infer(self, x: Spec) -> Spec:
        (c, h, w), r = self.planes(x), self.factor
        if c % r**2:
            raise ValueError(f"pixel_shuffle: the {c} channels of x {x.shape} must be a multiple of {r}×{r} = {r * r}")
        return Spec.dense((*x.shape[:-3], c // r**2, h * r, w * r), x.dtype, self.order)

    def reference(self, x: Array) -> Array:
        (*batch, c, h, w), r = x.shape, self.factor
        blocks = np.moveaxis(x.reshape(*batch, c // r**2, r, r, h, w), (-4, -3), (-3, -1))
        return blocks.reshape(*batch, c // r**2, h * r, w * r)

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(PixelUnshuffle(self.factor, node.specs[0].order()), node.grad)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        mapping.copy(on, *self.blocks(x, y))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(pixel_shuffle, image(2, 12, 3, 5), 2)
        yield Sample(pixel_shuffle, draw(9, 2, 3, dtype="uint8"), 3)
        yield BadSample(ValueError, "multiple of 2×2 = 4", pixel_shuffle, draw(1, 6, 2, 2), 2)
        yield BadSample(ValueError, r"\[..., C, H, W\]", pixel_shuffle, draw(4, 4), 2)


class PixelUnshuffle(Shuffle, name="pixel_unshuffle"):
    """Blocks of pixels become channels."""

    def infer(self, x: Spec) -> Spec:
        (c, h, w), r = self.planes(x), self.factor
        if h % r or w % r:
            raise ValueError(f"pixel_unshuffle: the height {h} and width {w} of x {x.shape} must be multiples of {r}")
        return Spec.dense((*x.shape[:-3], c * r * r, h // r, w // r), x.dtype, self.order)

    def reference(self, x: Array) -> Array:
        (*batch, c, h, w), r = x.shape, self.factor
        blocks = np.moveaxis(x.reshape(*batch, c, h // r, r, w // r, r), (-3, -1), (-4, -3))
        return blocks.reshape(*batch, c * r * r, h // r, w // r)

    def backward(self, node: Node) -> list[Matrix]:
        return [apply(PixelShuffle(self.factor, node.specs[0].order()), node.grad)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        mapping.copy(on, *self.blocks(y, x)[::-1])

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(pixel_unshuffle, draw(2, 3, 6, 9), 3)
        yield BadSample(ValueError, "multiples of 2", pixel_unshuffle, draw(1, 1, 4, 5), 2)
