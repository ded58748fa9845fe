"""Group norm of an image in its own shape, for compiled graphs: whole, or as statistics for each channel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.spec import FLOAT64, Array, Spec, channels_last, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping, moments, pixel_sums
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.norms import LayerNorm
from pumice.ml.ops.standardize import Moments, present, weight_and_bias
from pumice.ml.samples import BadSample, Sample, constant, draw, image


def group_moments(x: Matrix, groups: int, weight: Matrix | None = None) -> list[Matrix]:
    """Apply GroupMoments directly. The samples need this, since only a pass makes it."""
    return apply_all(GroupMoments(groups, 1e-5), present(x, weight))


def whole_group_norm(x: Matrix, groups: int, weight: Matrix | None = None, bias: Matrix | None = None) -> Matrix:
    """Apply GroupNorm directly, for the same reason."""
    return apply(GroupNorm(groups, 1e-5, weight is not None, bias is not None), *present(x, weight, bias))


@dataclass(frozen=True)
class InGroups(Operator):
    """An operator on x, [N, C, ...], and on operands with a value for each channel."""

    groups: int
    eps: float
    tolerance = Moments.tolerance

    def require_operands(self, x: Spec, *affine: Spec) -> None:
        arguments.floats(self.name, x=x, **{f"operand {i}": one for i, one in enumerate(affine, 1)})
        if x.rank < 3 or self.groups < 1 or x.shape[1] % self.groups or any(w.shape != x.shape[1:2] for w in affine):
            raise ValueError(
                f"{self.name}: x {x.shape} must be [N, C, ...], where {self.groups} groups divide C and a weight is [C]"
            )

    def terms(self, *inputs: Spec) -> int:
        return math.prod(inputs[0].shape[1:]) // self.groups

    def by_group(self, view: View) -> View:
        """[N, C, ...] as [N, groups, C / groups, ...]."""
        split = view.reshape((view.shape[0], self.groups, view.shape[1] // self.groups, *view.shape[2:]))
        assert split is not None
        return split

    def rows(self, x: Array) -> Array:
        return x.reshape(len(x), self.groups, math.prod(x.shape[1:]) // self.groups)


def _along_channels(operand: View, x: View) -> View:
    return operand.restride(x.shape, (0, *operand.strides, *[0] * (x.spec.rank - 2)))


@dataclass(frozen=True)
class GroupNorm(InGroups, name="group_norm"):
    """The whole norm, in x's dtype and layout."""

    weighted: bool
    biased: bool
    fusion = "root"

    def infer(self, x: Spec, *affine: Spec) -> Spec:
        self.require_operands(x, *affine)
        return x.like()

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 8 * inputs[0].size

    @property
    def _norm(self) -> LayerNorm:
        return LayerNorm((2,), self.eps, False, False)

    def _scaled(self, rows: Array, x: Array, *affine: Array) -> Array:
        spread = [one.reshape(-1, *[1] * (x.ndim - 2)) for one in affine]
        weight, bias = weight_and_bias(self.weighted, self.biased, spread)
        return np.asarray(rows.reshape(x.shape) * weight + bias)

    def reference(self, x: Array, *affine: Array) -> Array:
        return self._scaled(self._norm.reference(self.rows(x)), x, *affine)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [self._scaled(self._norm.standardized_size(self.rows(inputs[0])), *map(np.abs, inputs))]

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return len(operands) <= pixel_sums.MAX_OPERANDS and can_be_epilogue(output, operands, 1)

    def lower(self, on: Lowering, x: View, *operands: View, epilogue: Epilogue | None = None) -> None:
        (*affine, y), epilogue, each = operands, epilogue or Epilogue(), x.shape[1] // self.groups
        names = ["weight"] * self.weighted + ["shift"] * self.biased
        spread = [_along_channels(mapping.densely(on, one), x) for one in affine]
        reads = dict(zip(names, spread, strict=True)) | epilogue.reads
        body = "value *= real(weight); " * self.weighted + "value += real(shift); " * self.biased + epilogue.body
        if y.spec.is_in_order(channels_last(y.spec.rank)) and (pixels := moments.choose(on, x, 2, each)):
            moments.standardize(on, pixels, each, self.eps, y, Epilogue(body, reads).generate(y.spec, 1))
            return
        mean, rstd = on.run(GroupMoments(self.groups, self.eps), x)
        body = f"real value = op_mul(x - mean, rstd); {body} y = VALUE(y)(value);"
        mapping.map_elements(on, body, reads={"x": x, "mean": mean, "rstd": rstd, **reads}, writes={"y": y})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        weight, bias = constant(24), constant(24)
        yield Sample(whole_group_norm, image(2, 24, 5, 7, grad=False), 3, weight, bias)
        yield Sample(whole_group_norm, constant(2, 24, 9), 4, None, bias)
        yield BadSample(ValueError, "4 groups divide C", whole_group_norm, draw(2, 6, 3), 4)


class GroupMoments(InGroups, name="group_moments"):
    """For each channel of each item of x: its group's mean, and weight / sqrt(variance + eps)."""

    def infer(self, x: Spec, *weight: Spec) -> tuple[Spec, ...]:
        self.require_operands(x, *weight)
        dtype = sum_dtype(*(one.dtype for one in (x, *weight)))
        return (Spec.dense((*x.shape[:2], *[1] * (x.rank - 2)), dtype),) * 2

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 3 * inputs[0].size

    def _moments(self, x: Array) -> list[Array]:
        """The mean, the variance and the reciprocal deviation, for each channel."""
        each, shape = x.shape[1] // self.groups, self.infer(Spec.dense(x.shape, FLOAT64))[0].shape
        found = Moments((2,), self.eps).reference(self.rows(x))
        return [one.repeat(each, 1).reshape(shape) for one in found]

    def reference(self, x: Array, weight: Array | None = None) -> tuple[Array, Array]:
        mean, _, rstd = self._moments(x)
        return mean, rstd if weight is None else rstd * weight.reshape(rstd.shape[1:])

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        mean, variance, _ = self._moments(inputs[0])
        return [np.abs(mean) + np.sqrt(variance), np.abs(expected[1])]

    def lower(self, on: Lowering, x: View, *operands: View) -> None:
        *weight, mean, scale = operands
        each, reads = x.shape[1] // self.groups, {"weight": weight[0]} if weight else {}
        if pixels := moments.choose(on, x, 2, each):
            moments.measure(on, pixels, each, self.eps, reads, {"mean": mean, "scale": scale})
            return
        centre, _, rstd = on.run(Moments(tuple(range(2, x.spec.rank + 1)), self.eps), self.by_group(x))
        reads = {name: self.by_group(_along_channels(w, mean)) for name, w in reads.items()}
        body = "mean = centre; scale = rstd" + " * weight" * len(weight) + ";"
        writes = {"mean": self.by_group(mean), "scale": self.by_group(scale)}
        mapping.map_elements(on, body, reads={"centre": centre, "rstd": rstd, **reads}, writes=writes)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(group_moments, image(2, 24, 5, 7, grad=False), 4, constant(24))
        yield Sample(group_moments, constant(2, 6, 9), 3)
        yield BadSample(ValueError, "4 groups divide C", group_moments, draw(2, 6, 3), 4)
