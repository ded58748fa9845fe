"""Squeeze-and-excite as one contract, which a compiled graph puts in place of its mean and its two small layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import Array, Spec, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import excitation, pixel_sums
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.activations import Gelu, Hardsigmoid, Hardswish, Relu, Relu6, Sigmoid, Silu
from pumice.ml.ops.standardize import present
from pumice.ml.samples import BadSample, Sample, constant, draw, image

Activation: TypeAlias = Literal["relu", "relu6", "silu", "gelu", "hardswish"]
ACTIVATIONS = {kind.name: kind for kind in (Relu, Relu6, Silu, Gelu, Hardswish)}
Gate: TypeAlias = Literal["sigmoid", "hardsigmoid"]
GATES = {kind.name: kind for kind in (Sigmoid, Hardsigmoid)}
_STEEPEST = 1.5  # None of them has a greater slope.


def squeeze_excite(
    x: Matrix, activation: Activation, w1: Matrix, b1: Matrix | None, w2: Matrix, b2: Matrix | None
) -> Matrix:
    """Apply SqueezeExcite directly. The samples need this, since only a pass makes it."""
    return apply(SqueezeExcite(activation, b1 is not None, b2 is not None, 2), *present(x, w1, b1, w2, b2))


def gate_by_excitation(x: Matrix, gate: Gate, w1: Matrix, w2: Matrix, b2: Matrix | None) -> Matrix:
    """Apply GatedByExcitation directly, for the same reason."""
    return apply(GatedByExcitation("relu", False, b2 is not None, x.ndim, gate), *present(x, w1, w2, b2))


def _layer(activation: Any, weight: View, bias: View | None = None) -> excitation.Layer:
    return excitation.Layer(weight, bias, activation.glsl.format("value", T="real") if activation else "")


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
        return len(operands) <= pixel_sums.MAX_OPERANDS and can_be_epilogue(output, operands, 1)

    def lower(self, on: Lowering, x: View, *operands: View, epilogue: Epilogue | None = None) -> None:
        *operands, y = operands  # type: ignore[assignment]
        (w1, *b1), (w2, *b2) = self._layers(operands)
        bias = b2[0].restride(y.shape[1:], (*b2[0].strides, *y.strides[2:])) if b2 else None
        store = (epilogue or Epilogue()).with_bias(on, bias).generate(y.spec, 1)
        excitation.excite(on, x, _layer(ACTIVATIONS[self.activation], w1, *b1), _layer(None, w2), y, store)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(
            squeeze_excite, image(2, 72, 19, 17, grad=False), "silu", *_fixed((10, 72), (10,), (72, 10), (72,))
        )
        w1, w2 = _fixed((3, 7), (5, 3))
        yield Sample(squeeze_excite, constant(3, 7, 4), "relu", w1, None, w2, None)
        yield BadSample(ValueError, r"\[hidden, C\]", squeeze_excite, draw(3, 6, 4), "relu", w1, None, w2, None)


@dataclass(frozen=True)
class GatedByExcitation(SqueezeExcite, name="gated_by_excitation"):
    """x times the gate of its SqueezeExcite, in the channels-last layout."""

    gate: Gate

    def infer(self, x: Spec, *operands: Spec) -> Spec:
        if (gates := super().infer(x, *operands)).shape[1] != x.shape[1] or self.rank != x.rank:
            raise ValueError(f"{self.name}: x {x.shape} needs a gate for each channel, but they are {gates.shape}")
        return Spec.dense(x.shape, gates.dtype, channels_last(x.rank))

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] * GATES[self.gate]((None,)).reference(super().reference(*inputs)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.abs(finite(inputs[0])) * (1 + super().magnitudes(inputs, expected)[0] / 4)]  # a gate's slope

    def lower(self, on: Lowering, x: View, *operands: View, epilogue: Epilogue | None = None) -> None:
        (first, second), y = self._layers(operands[:-1]), operands[-1]
        layers = _layer(ACTIVATIONS[self.activation], *first), _layer(GATES[self.gate], *second)
        excitation.excite(on, x, *layers, y, (epilogue or Epilogue()).generate(y.spec, 1))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(
            gate_by_excitation, image(2, 72, 19, 17, grad=False), "sigmoid", *_fixed((10, 72), (72, 10), (72,))
        )
        yield Sample(gate_by_excitation, constant(3, 7, 4), "hardsigmoid", *_fixed((3, 7), (7, 3)), None)
        yield BadSample(
            ValueError, "each channel", gate_by_excitation, draw(3, 7, 4), "sigmoid", *_fixed((3, 7), (5, 3)), None
        )


def _fixed(*shapes: tuple[int, ...]) -> list[Any]:
    return [constant(*shape, low=-1, high=1) for shape in shapes]
