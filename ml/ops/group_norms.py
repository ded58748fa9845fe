"""Group norm's statistics for each channel, with which a compiled graph standardizes an image in its own shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.spec import FLOAT64, Array, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import moments
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops.standardize import Moments, present
from pumice.ml.samples import BadSample, Sample, draw, image


def group_moments(x: Matrix, groups: int, weight: Matrix | None = None) -> list[Matrix]:
    """Apply GroupMoments directly. The samples need this, since only a pass makes it."""
    return apply_all(GroupMoments(groups, 1e-5), present(x, weight))


@dataclass(frozen=True)
class GroupMoments(Operator, name="group_moments"):
    """For each channel of each item of x, [N, C, ...]: its group's mean, and weight / sqrt(variance + eps)."""

    groups: int
    eps: float
    tolerance = Moments.tolerance

    def infer(self, x: Spec, *weight: Spec) -> tuple[Spec, ...]:
        arguments.floats(self.name, x=x, weight=weight[0] if weight else None)
        if x.rank < 3 or self.groups < 1 or x.shape[1] % self.groups or any(w.shape != x.shape[1:2] for w in weight):
            raise ValueError(
                f"{self.name}: x {x.shape} must be [N, C, ...], where {self.groups} groups divide C and a weight is [C]"
            )
        dtype = sum_dtype(*(one.dtype for one in (x, *weight)))
        return (Spec.dense((*x.shape[:2], *[1] * (x.rank - 2)), dtype),) * 2

    def terms(self, *inputs: Spec) -> int:
        return math.prod(inputs[0].shape[1:]) // self.groups

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 3 * inputs[0].size

    def _moments(self, x: Array) -> list[Array]:
        """The mean, the variance and the reciprocal deviation, for each channel."""
        each, shape = x.shape[1] // self.groups, self.infer(Spec.dense(x.shape, FLOAT64))[0].shape
        found = Moments((2,), self.eps).reference(x.reshape(len(x), self.groups, each * math.prod(x.shape[2:])))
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

        def by_group(view: View, axis: int = 1) -> View:
            split = view.reshape((*view.shape[:axis], self.groups, each, *view.shape[axis + 1 :]))
            assert split is not None
            return split

        centre, _, rstd = on.run(Moments(tuple(range(2, x.spec.rank + 1)), self.eps), by_group(x))
        reads = {
            name: by_group(w.restride(mean.shape[1:], (*w.strides, *mean.strides[2:])), 0) for name, w in reads.items()
        }
        body = "mean = centre; scale = rstd" + " * weight" * len(weight) + ";"
        writes = {"mean": by_group(mean), "scale": by_group(scale)}
        map_elements(on, body, reads={"centre": centre, "rstd": rstd, **reads}, writes=writes)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(group_moments, image(2, 24, 5, 7, grad=False), 4, draw(24, grad=False))
        yield Sample(group_moments, draw(2, 6, 9, grad=False), 3)
        yield BadSample(ValueError, "4 groups divide C", group_moments, draw(2, 6, 3), 4)
