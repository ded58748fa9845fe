"""Squeeze-and-excite as one contract, which a compiled graph puts in place of its mean and its two small layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import excitation
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.activations import Gelu, Hardswish, Relu, Relu6, Silu
from pumice.ml.ops.standardize import present
from pumice.ml.samples import BadSample, Sample, draw, image

Activation: TypeAlias = Literal["relu", "relu6", "silu", "gelu", "hardswish"]
ACTIVATIONS = {kind.name: kind for kind in (Relu, Relu6, Silu, Gelu, Hardswish)}
_STEEPEST = 1.5  # None of them has a greater slope.


def squeeze_excite(
    x: Matrix, activation: Activation, w1: Matrix, b1: Matrix | None, w2: Matrix, b2: Matrix | None
) -> Matrix:
    """Apply SqueezeExcite directly. The samples need this, since only a pass makes it."""
    return apply(SqueezeExcite(activation, b1 is not None, b2 is not None, 2), *present(x, w1, b1, w2, b2))


@dataclass(frozen=True)
class SqueezeExcite(Operator, name="squeeze_excite"):
    """linear(activation(linear(the mean of x's pixels))). Each layer has a weight [out, in], and perhaps a bias."""

    activation: Activation
    first_biased: bool
    second_biased: bool
    rank: int  # of the result, which is [N, out, 1, ...]
    fusion, tolerance = "root", 16

    def _layers(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return operands[: 1 + self.first_biased], operands[1 + self.first_biased :]

    def infer(self, x: Spec, *operands: Spec) -> Spec:
        dtype = arguments.floats(self.name, x=x, **{f"operand {i}": one for i, one in enumerate(operands, 1)})
        (w1, *b1), (w2, *b2) = self._layers(operands)
        shapes = [one.shape for one in operands]
        fits = x.rank > 2 and w1.rank == w2.rank == 2 and 2 <= self.rank <= 5 and 0 not in (*x.shape[1:], *w2.shape)
        if not fits or (w1.shape[1], w2.shape[1]) != (x.shape[1], w1.shape[0]) or w1.shape[0] > excitation.MAX_HIDDEN:
            raise ValueError(
                f"{self.name}: x {x.shape} must be [N, C, ...], and the weights among {shapes} [hidden, C] and "
                f"[out, hidden], with hidden from 1 to {excitation.MAX_HIDDEN}"
            )
        if any(b.shape != w.shape[:1] for w, biases in ((w1, b1), (w2, b2)) for b in biases):
            raise ValueError(f"{self.name}: among {shapes}, each bias must have a value for each row of its weight")
        return Spec.dense((x.shape[0], w2.shape[0], *[1] * (self.rank - 2)), dtype)

    def terms(self, *inputs: Spec) -> int:
        return math.prod(inputs[0].shape[2:]) + sum(inputs[1].shape)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return inputs[0].size + 2 * inputs[0].shape[0] * sum(one.size for one in inputs[1:])

    def _network(self, activation: Any, x: Array, *operands: Array) -> Array:
        (w1, *b1), (w2, *b2) = self._layers(operands)
        y = activation(x.mean(tuple(range(2, x.ndim))) @ w1.T + sum(b1)) @ w2.T + sum(b2)
        return np.asarray(y.reshape(*y.shape, *[1] * (self.rank - 2)))

    def reference(self, *inputs: Array) -> Array:
        return self._network(ACTIVATIONS[self.activation]((None,)).reference, *inputs)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [self._network(lambda hidden: _STEEPEST * hidden, *(np.abs(finite(one)) for one in inputs))]

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return can_be_epilogue(output, operands, 1)

    def lower(self, on: Lowering, x: View, *operands: View, epilogue: Epilogue | None = None) -> None:
        *operands, y = operands  # type: ignore[assignment]
        (w1, *b1), (w2, *b2) = self._layers(operands)
        bias = b2[0].restride(y.shape[1:], (*b2[0].strides, *y.strides[2:])) if b2 else None
        store = (epilogue or Epilogue()).with_bias(on, bias).generate(y.spec, 1)
        activation = ACTIVATIONS[self.activation].glsl.format("value", T="real")
        excitation.excite(on, x, w1, b1[0] if b1 else None, activation, w2, y, store)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        def fixed(*shapes: tuple[int, ...]) -> list[Any]:
            return [draw(*shape, grad=False, low=-1, high=1) for shape in shapes]

        yield Sample(squeeze_excite, image(2, 72, 19, 17, grad=False), "silu", *fixed((10, 72), (10,), (72, 10), (72,)))
        w1, w2 = fixed((3, 7), (5, 3))
        yield Sample(squeeze_excite, draw(3, 7, 4, grad=False), "relu", w1, None, w2, None)
        yield BadSample(ValueError, r"\[hidden, C\]", squeeze_excite, draw(3, 6, 4), "relu", w1, None, w2, None)
