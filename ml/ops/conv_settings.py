"""The settings of a convolution in any number of dimensions, and the checks of its arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array, Shape
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.convolving import Geometry
from pumice.ml.operator import Operator

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]
Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class ConvSettings(Operator):
    """The settings that a convolution and its gradients share: how a kernel slides over a padded image."""

    stride: Shape
    padding: Pads
    dilation: Shape
    groups: int
    multilinear = True

    def geometry(self, kernel: Shape, transposed: bool = False) -> Geometry:
        def pair(values: Sequence[int], filler: int) -> tuple[int, int]:
            return (values[0], values[1]) if len(values) == 2 else (filler, values[0])

        before = [before for before, _ in self.padding]
        return Geometry(pair(kernel, 1), pair(self.stride, 1), pair(self.dilation, 1), pair(before, 0), transposed)

    def taps(self, kernel: Shape, outputs: Shape) -> Iterator[tuple[Any, Any]]:
        """Yield the index of each tap, and the slice of the padded image that it meets. The references use this."""
        for tap in itertools.product(*map(range, kernel)):
            axes = zip(tap, self.dilation, self.stride, outputs, strict=True)
            yield (..., *tap), (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes))

    def padded(self, x: Array) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *((before, max(after, 0)) for before, after in self.padding)])

    def by_group(self, x: Array) -> Array:
        """Reshape [N, C, ...] to [N, groups, C / groups, pixels]."""
        return x.reshape(len(x), self.groups, x.shape[1] // self.groups, math.prod(x.shape[2:]))


@arguments.remembered
def checked_window(
    name: str, kernel: Shape, stride: Sizes, padding: Padding | str, dilation: Sizes
) -> tuple[Shape, Pads, Shape]:
    """The stride, the padding before and after, and the dilation, for each axis of the kernel."""
    strides = arguments.per_axis(name, "stride", stride, len(kernel), 1)
    dilations = arguments.per_axis(name, "dilation", dilation, len(kernel), 1)
    if isinstance(padding, str):
        arguments.one_of(name, "padding", padding, ("same", "valid"))
        if padding == "same" and max(strides) > 1:
            raise ValueError(f"{name}: padding='same' needs stride 1, not {stride}. Give the padding as numbers.")
        totals = [d * max(k - 1, 0) * (padding == "same") for d, k in zip(dilations, kernel, strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    return strides, checked_padding(name, padding, len(kernel)), dilations


def require_ranks(name: str, axes: int, x: Matrix, w: Matrix, bias: Matrix | None) -> bool:
    """Check the operands' types and ranks, and return whether x is unbatched."""
    if not (isinstance(x, Matrix) and isinstance(w, Matrix) and (bias is None or isinstance(bias, Matrix))):
        arguments.matrices(name, x=x, w=w, bias=bias)
    rank = axes + 2
    if len(x._view.spec.shape) == len(w._view.spec.shape) == rank:
        return False
    if x.ndim not in (rank, rank - 1):
        raise ValueError(f"{name}: x has shape {x.shape}, but must have {rank} axes, or {rank - 1} without a batch")
    if w.ndim != rank:
        raise ValueError(f"{name}: weight has shape {w.shape}, but must have {rank} axes")
    return True


def transposed_length(
    name: str, axis: int, shape: Shape, k: int, s: int, pads: Sequence[int], d: int, extra: int
) -> int:
    """A transposed convolution's output length along an axis. `extra` is the output padding."""
    n, (before, after) = shape[axis], pads
    if extra >= max(s, d):
        raise ValueError(f"{name}: output_padding {extra} must be less than stride {s} or dilation {d}")
    if (length := (n - 1) * s - before - after + d * (k - 1) + extra + 1) < min(shape[0], 1):
        raise ValueError(
            f"{name}: along axis {axis} the output would have ({n} - 1) × {s} - {before} - {after} + "
            f"{d} × ({k} - 1) + {extra} + 1 = {length} elements. Use less padding."
        )
    return length


def checked_padding(name: str, padding: Any, axes: int) -> Pads:
    """The padding before and after each axis."""
    given = list(padding) if isinstance(padding, Sequence) and not isinstance(padding, str) else [padding]
    if len(given) not in (1, axes):
        raise ValueError(
            f"{name}: padding must be a number, or {axes} of them, each of which may be a (before, after) pair; "
            f"not {padding!r}"
        )
    pairs = [arguments.per_axis(name, "padding", one, 2, 0) for one in given] * (axes // len(given))
    return tuple((before, after) for before, after in pairs)
