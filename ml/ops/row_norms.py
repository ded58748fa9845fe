"""The contracts of layer norm and RMS norm. Each has one output, since its gradient measures x again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import Array, DType, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import Parameters, glsl_type
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.rows import RowProgram, Stage, can_follow_rows, map_rows
from pumice.ml.operator import apply_all
from pumice.ml.ops.reductions import AlongAxes
from pumice.ml.ops.standardize import StandardizeSums, require_specs, weight_and_bias


@dataclass(frozen=True)
class RowStatistics(AlongAxes):
    """What a norm and its gradient share. A row is the elements along `axes`."""

    eps: float
    centred: ClassVar[bool]  # the mean is subtracted; otherwise it is taken to be zero
    tolerance = 32

    def spread(self, shape: Shape) -> Shape:
        """The shape in which a weight broadcasts against x."""
        return tuple(n if axis in self.axes else 1 for axis, n in enumerate(shape))

    def along_rows(self, operand: View, x: View) -> View:
        strides = iter(operand.strides)
        return operand.restride(
            self.spread(x.shape), [next(strides) if a in self.axes else 0 for a in range(x.spec.rank)]
        )

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean, and 1 / sqrt(variance + eps)."""
        mean = self.mean_of(x) if self.centred else np.zeros_like(self.mean_of(x))
        return mean, 1 / np.sqrt(self.mean_of(np.square(x - mean)) + self.eps)

    def standardized_size(self, x: Array) -> Array:
        """The magnitude of (x - mean) * rstd, with the rounding of the mean."""
        mean, rstd = self.moments(x)
        return np.asarray(np.abs(x - mean) * rstd + self.centred * (1 + np.abs(mean) * rstd / 8))

    def stages(
        self, x: Spec, dtype: DType, parameters: Parameters, terms: dict[str, str], values: dict[str, str]
    ) -> list[Stage]:
        """The reductions that give `mean` and `rstd`. The last also computes the given terms and values.

        Squares are taken about a first estimate of the mean, `pilot`, which then lies `gap` from the mean.
        """
        count = parameters.add("count", self.terms(x), glsl_type(dtype))
        eps = parameters.add("eps", self.eps, glsl_type(dtype))
        if not self.centred:
            own = {"mean": "real(0)", "rstd": f"op_rsqrt(squares / {count} + {eps})"}
            return [Stage("add", {"squares": "real(x) * x", **terms}, own | values)]
        own = {
            "gap": f"op_div(gaps, {count})",
            "mean": "pilot + gap",
            "rstd": f"op_rsqrt(op_max(squares / {count} - gap * gap, real(0)) + {eps})",
        }
        return [
            Stage("add", {"total": "real(x)"}, {"pilot": f"op_div(total, {count})"}),
            Stage("add", {"gaps": "x - pilot", "squares": "(x - pilot) * (x - pilot)", **terms}, own | values),
        ]


@dataclass(frozen=True)
class RowNorm(RowStatistics):
    """(x - mean) * rstd * weight + bias, in x's dtype and layout.

    A pass records `LayerNorm(axes, eps, weighted, biased)` or `RMSNorm(...)` on x, then the weight and the bias that it
    has. `axes` are any of x's, rising and not negative. Weight and bias have the sizes of just those axes, and any
    float dtype.
    """

    weighted: bool
    biased: bool
    gradient: ClassVar[type[RowNormBackward]]
    fusion, saves = "root", (0, 1)

    def infer(self, x: Spec, *affine: Spec) -> Spec:
        if self.axes != arguments.axes_in(self.name, self.axes, x.rank):
            raise ValueError(f"{self.name}: axes {self.axes} must be rising, and not negative")
        named = zip(["weight"] * self.weighted + ["bias"] * self.biased, affine, strict=True)
        require_specs(self.name, x, tuple(x.shape[axis] for axis in self.axes), *named)
        return x.like()

    def _affine(self, x: Array, given: Sequence[Array]) -> tuple[Array | int, Array | int]:
        return weight_and_bias(self.weighted, self.biased, [one.reshape(self.spread(x.shape)) for one in given])

    def reference(self, x: Array, *affine: Array) -> Array:
        (mean, rstd), (weight, bias) = self.moments(x), self._affine(x, affine)
        return np.asarray((x - mean) * rstd * weight + bias)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        weight, bias = self._affine(inputs[0], inputs[1:])
        return [self.standardized_size(inputs[0]) * np.abs(weight) + np.abs(bias)]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 8 * inputs[0].size

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return can_follow_rows(output, operands)

    def backward(self, node: Node) -> list[Matrix | None]:
        x, weight = node.input(0), [node.input(1)] if self.weighted else []
        dx, mean, rstd = apply_all(self.gradient(self.axes, self.eps), [x, node.grad, *weight])
        if not any(node.needs[1:]):
            return [dx]
        others = tuple(axis for axis in range(x.ndim) if axis not in self.axes)
        plain, moment = apply_all(StandardizeSums(others), [x, node.grad, mean, rstd])
        return [dx, *(total.reshape(node.specs[1].shape) for total in [moment] * self.weighted + [plain] * self.biased)]

    def lower(self, on: Lowering, x: View, *operands: View, epilogue: Epilogue | None = None) -> None:
        map_rows(on, self.program(x, operands[:-1]), operands[-1], epilogue)

    def program(self, x: View, affine: Sequence[View]) -> RowProgram:
        names, parameters = ["weight"] * self.weighted + ["shift"] * self.biased, Parameters()
        reads = {"x": x, **{name: self.along_rows(one, x) for name, one in zip(names, affine, strict=True)}}
        stages = self.stages(x.spec, sum_dtype(*(one.dtype for one in reads.values())), parameters, {}, {})
        result = f"op_mul({'x - mean' if self.centred else 'real(x)'}, rstd)"
        result += " * weight" * self.weighted + " + shift" * self.biased
        return RowProgram(self.axes, stages, f"value = {result};", reads, parameters)


class RowNormBackward(RowStatistics):
    """From x, the result's gradient and the weight if there is one: x's gradient, and the mean and rstd of each row."""

    def infer(self, x: Spec, *others: Spec) -> tuple[Spec, ...]:
        return x.like(), *[self.statistic(x, *others)] * 2

    def _weighted(self, grad: Array, weight: Array | None = None) -> Array:
        return grad if weight is None else grad * weight.reshape(self.spread(grad.shape))

    def reference(self, x: Array, *others: Array) -> tuple[Array, ...]:
        (mean, rstd), grad = self.moments(x), self._weighted(*others)
        unit = (x - mean) * rstd
        return (grad - self.centred * self.mean_of(grad) - unit * self.mean_of(grad * unit)) * rstd, mean, rstd

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        (_, mean, rstd), grad = expected, np.abs(self._weighted(*inputs[1:]))
        unit = self.standardized_size(inputs[0])
        size = (grad + self.mean_of(grad) + unit * self.mean_of(grad * unit)) * rstd
        return [size, self.centred * (np.abs(mean) + finite(1 / rstd)), rstd]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 16 * inputs[0].size

    def lower(self, on: Lowering, x: View, grad: View, *operands: View) -> None:
        *weight, dx, mean, rstd = operands
        reads, parameters = {"x": x, "grad": grad}, Parameters()
        if weight:
            reads["weight"] = self.along_rows(weight[0], x)
        pull = "(real(grad) * weight)" if weight else "real(grad)"
        if self.centred:
            terms = {"pulls": pull, "moments": f"{pull} * (x - pilot)"}
            values = {"level": "pulls / p.count", "slope": "(moments - gap * pulls) / p.count * rstd"}
            result = f"({pull} - level - op_mul(x - mean, rstd) * slope) * rstd"
        else:
            terms, values = {"moments": f"{pull} * x"}, {"slope": "moments / p.count * rstd"}
            result = f"({pull} - op_mul(real(x), rstd) * slope) * rstd"
        stages = self.stages(x.spec, mean.dtype, parameters, terms, values)
        statistics = {"mean": mean, "rstd": rstd}
        map_rows(on, RowProgram(self.axes, stages, f"value = {result};", reads, parameters, statistics), dx)


class LayerNormBackward(RowNormBackward, name="layer_norm_backward"):
    centred = True


class RMSNormBackward(RowNormBackward, name="rms_norm_backward"):
    centred = False
