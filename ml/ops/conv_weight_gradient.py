"""The gradient of the weight of a convolution or a transposed convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.spec import Array, DType, Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.kernels import gemm, mapping, winograd
from pumice.ml.kernels.convolving import grouped
from pumice.ml.ops.conv_settings import ConvSettings


@dataclass(frozen=True)
class WeightGradient(ConvSettings, name="conv_weight_gradient"):
    """The weight's gradient, from a convolution's input and its output's gradient, in the weight's dtype and layout."""

    kernel: Shape
    dtype: str
    order: Shape

    def infer(self, x: Spec, grad: Spec) -> Spec:
        arguments.floats(self.name, x=x, grad=grad)
        if (
            not x.rank == grad.rank == len(self.kernel) + 2
            or x.shape[0] != grad.shape[0]
            or x.shape[1] % self.groups
            or grad.shape[1] % self.groups
        ):
            raise ValueError(f"{self.name}: x {x.shape} and grad {grad.shape} do not belong to one convolution")
        dtype: DType = arguments.as_dtype(self.name, self.dtype)
        return Spec.dense((grad.shape[1], x.shape[1] // self.groups, *self.kernel), dtype, self.order)

    def terms(self, *inputs: Spec) -> int:
        return inputs[1].size // inputs[1].shape[1]

    def reference(self, x: Array, grad: Array) -> Array:
        padded, dw = self.padded(x), np.zeros((grad.shape[1], x.shape[1] // self.groups, *self.kernel))
        for tap, under in self.taps(self.kernel, grad.shape[2:]):
            dw[tap] = (self.by_group(grad) @ self.by_group(padded[under]).swapaxes(2, 3)).sum(0).reshape(dw.shape[:2])
        return dw

    def lower(self, on: Lowering, x: View, grad: View, dw: View) -> None:
        from pumice.ml.kernels import depthwise

        if not grad.spec.size:
            mapping.fill_zero(on, dw)
            return
        geometry = self.geometry(self.kernel)
        x, grad, dw = grouped(x, self.groups), grouped(grad, self.groups), grouped(dw, self.groups, 0)
        if depthwise.suits_weight_gradient(dw, geometry):
            depthwise.weight_gradient(on, x, grad, dw, geometry)
        elif winograd.suits_weight_gradient(on, x, grad, dw, geometry):
            winograd.weight_gradient(on, x, grad, dw, geometry)
        else:
            gemm.weight_gradient(on, x, grad, dw, geometry)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        x, grad = inputs
        if not winograd.may_run(self.geometry(self.kernel), self.groups, x.shape[1], grad.shape[1]):
            return super().magnitudes(inputs, expected)
        return [self.reference(winograd.spread(np.abs(x), self.dilation), np.abs(grad)).max((2, 3), keepdims=True)]
