"""Operators that are one matrix of weights down the rows and another across the columns, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pumice.engine.ir.spec import Array, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import axes, windows
from pumice.ml.kernels.axes import AxisMap
from pumice.ml.kernels.planes import Operation, WindowWork, as_planes
from pumice.ml.operator import Operator, apply


def spatial_sizes(name: str, shape: Shape, spatial: int) -> Shape:
    """The sizes of the last axes, after checking that the others are channels and, perhaps, a batch."""
    if spatial not in (1, 2) or len(shape) - spatial not in (1, 2):
        names = "L" if spatial == 1 else "H, W"
        raise ValueError(f"{name}: x must be [N, C, {names}] or [C, {names}], but has shape {shape}")
    return shape[-spatial:]


def lower_planes(
    on: Lowering,
    operation: Operation,
    maps: Sequence[AxisMap],
    transposed: bool,
    x: View,
    y: View,
    places: View | None = None,
) -> None:
    rows, columns = (axes.UNCHANGED, *maps)[-2:]
    x, y, places = as_planes(x, len(maps)), as_planes(y, len(maps)), places and as_planes(places, len(maps))
    windows.lower(on, WindowWork(operation, rows, columns, transposed, x, y, places))


def gradient_spec(name: str, grad: Spec, shape: Shape, order: Shape, maps: Sequence[AxisMap]) -> Spec:
    """The Spec of the input's gradient, after checking that `grad` has the output's shape."""
    if grad.shape != (wanted := (*shape[: -len(maps)], *(axis.outputs for axis in maps))):
        raise ValueError(f"{name}: grad has shape {grad.shape}, but an input of {shape} gives {wanted}")
    return Spec.dense(shape, arguments.floats(name, grad=grad), order)


class Separable(Operator):
    """A subclass gives `maps`. Its gradient is a subclass of Transposed and of it, in that order."""

    multilinear = True
    transposed: ClassVar[bool] = False
    gradient: ClassVar[Any]

    def maps(self, shape: Shape) -> Sequence[AxisMap]:
        """The map of each spatial axis, for an input of that shape. Raises if the geometry is impossible."""
        raise NotImplementedError

    def maps_for(self, shape: Shape) -> Sequence[AxisMap]:
        """The maps, given the shape of this contract's own operand, which for a gradient is not the forward's input."""
        return self.maps(shape)

    def infer(self, x: Spec) -> Spec:
        maps = self.maps(x.shape)
        return x.like((*x.shape[: -len(maps)], *(axis.outputs for axis in maps)), arguments.floats(self.name, x=x))

    def reference(self, x: Array, bound: bool = False) -> Array:
        maps = self.maps_for(x.shape)
        for along, axis in enumerate(maps, -len(maps)):
            x = axes.multiply(x, along, axis, self.transposed, bound)
        return x

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        # A weight's error is a fraction of the typical weight, however small the weight itself is.
        return [self.reference(np.abs(inputs[0]), bound=True)]

    def terms(self, *inputs: Spec) -> int:
        return math.prod(axis.taps(self.transposed) for axis in self.maps_for(inputs[0].shape)) if inputs[0].size else 0

    def can_store(self, output: Spec) -> bool:
        return True

    def backward(self, node: Node) -> list[Matrix]:
        x = node.specs[0]
        return [apply(self.gradient(**self.attributes, shape=x.shape, order=x.order()), node.grad)]

    def lower(self, on: Lowering, x: View, y: View) -> None:
        lower_planes(on, "sum", self.maps_for(x.shape), self.transposed, x, y)


@dataclass(frozen=True)
class Transposed(Separable):
    shape: Shape  # the shape of the forward's input
    order: Shape  # the order of that input's axes in memory
    transposed = True

    def __init_subclass__(cls, name: str, version: int = 1) -> None:
        super().__init_subclass__(name, version)
        cls.__bases__[-1].gradient = cls  # type: ignore[attr-defined]

    def maps_for(self, shape: Shape) -> Sequence[AxisMap]:
        return self.maps(self.shape)

    def infer(self, x: Spec) -> Spec:
        return gradient_spec(self.name, x, self.shape, self.order, self.maps(self.shape))
