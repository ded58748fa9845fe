"""Linear layers that read the same input, such as attention's three projections or a gated pair, as one operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from pumice.engine.ir.contract import Contract, finite, infer
from pumice.engine.ir.dtypes import info
from pumice.engine.ir.spec import Array, DType, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.kernels.matmul import MOST_SIBLINGS, multiply_gated, multiply_siblings
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.activations import Gelu, GeluTanh, Relu, Sigmoid, Silu
from pumice.ml.ops.products import Linear
from pumice.ml.ops.quantized import QuantizedLinear
from pumice.ml.samples import BadSample, Sample, constant, draw

Operand = TypeVar("Operand")
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]
ACTIVATIONS: dict[str, Any] = {kind.name: kind for kind in (Silu, Gelu, GeluTanh, Relu, Sigmoid)}
_STEEPEST = 1.2  # the largest slope of any of them


@dataclass(frozen=True)
class SiblingLinears(Operator, name="sibling_linears"):
    """Its inputs are x, and then for each layer the parts of its weight and its bias, if it has one.

    The weights stay where they are. Only a pass makes this, so it has no gradient.
    """

    parts: int  # of a weight: 1, or for quantized ones 2, or 3 with zero points
    biased: tuple[bool, ...]

    @property
    def layer(self) -> Contract:
        return Linear() if self.parts == 1 else QuantizedLinear(self.parts == 3)

    def _each(self, inputs: Sequence[Operand]) -> Iterator[list[Operand]]:
        """The inputs of each layer."""
        rest = iter(inputs[1:])
        return ([inputs[0], *(next(rest) for _ in range(self.parts + biased))] for biased in self.biased)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        count = len(self.biased)
        if not (1 <= self.parts <= 3 and 2 <= count <= MOST_SIBLINGS):
            raise ValueError(f"{self.name}: {self} must have 2 to {MOST_SIBLINGS} layers, and weights of 1 to 3 parts")
        if len(inputs) != (wanted := 1 + count * self.parts + sum(self.biased)):
            raise ValueError(f"{self.name}: {self} takes {wanted} inputs, not {len(inputs)}")
        return tuple(infer(self.layer, own)[0] for own in self._each(inputs))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self.layer.flops(inputs, outputs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(self.layer.expected([], own)[0] for own in self._each(inputs))

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        each = zip(self._each(specs), self._each(inputs), expected, dtypes, strict=True)
        return [self.layer.allowed_errors(own, arrays, [y], [dtype])[0] for own, arrays, y, dtype in each]

    def _weights_and_biases(self, operands: Sequence[View]) -> tuple[list[list[View]], list[View | None]]:
        layers = list(self._each(operands))
        biases = [own[-1] if biased else None for own, biased in zip(layers, self.biased, strict=True)]
        return [own[1 : 1 + self.parts] for own in layers], biases

    def lower(self, on: Lowering, *operands: View) -> None:
        ys = operands[-len(self.biased) :]
        if not multiply_siblings(on, operands[0], *self._weights_and_biases(operands), ys):
            for own, y in zip(self._each(operands), ys, strict=True):
                if y.spec.size:
                    self.layer.lower(on, *own, y)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, wide, narrow, odd = (constant(*shape) for shape in ((2, 3, 16), (24, 16), (8, 16), (5, 16)))
        yield Sample(linears, x, [wide, narrow, narrow], [constant(24), None, constant(8)])
        yield Sample(linears, x, [wide, odd], [None, None])
        yield BadSample(ValueError, "2 to 3 layers", linears, x, [wide], [None])


@dataclass(frozen=True)
class GatedLinear(SiblingLinears, name="gated_linear"):
    """The first of two layers times the activation of the second, as in SwiGLU."""

    activation: Activation

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        arguments.one_of(self.name, "activation", self.activation, tuple(ACTIVATIONS))
        first, *others = super().infer(*inputs)
        if others != [first]:
            raise ValueError(f"{self.name}: it needs two layers with like results, not {[first, *others]}")
        return (first,)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * super().flops(inputs, outputs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        value, gate = super().reference(*inputs)
        return (value * ACTIVATIONS[self.activation].numpy(gate),)

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """Each layer's allowed error times the other's largest value, which also covers the last rounding."""
        both = super().reference(*inputs)
        value, gate = (np.abs(finite(one)) for one in both)
        in_value, in_gate = super().allowed_errors(specs, inputs, both, [*dtypes] * 2)
        activated = gate + (self.activation == "sigmoid") + in_gate
        return [2 * (in_value * activated + _STEEPEST * in_gate * value) + float(info(dtypes[0]).tiny)]

    def lower(self, on: Lowering, *operands: View) -> None:
        *inputs, y = operands
        activation = ACTIVATIONS[self.activation].glsl
        if not multiply_gated(on, inputs[0], *self._weights_and_biases(inputs), y, activation):
            both = {name: on.scratch(y.spec) for name in ("value", "gate")}
            super().lower(on, *inputs, *both.values())
            body = f"y = value * {activation.format('gate', T='real')};"
            map_elements(on, body, reads=both, writes={"y": y})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, bias = constant(2, 5, 16), constant(24)
        weights = [constant(24, 16), constant(24, 16, low=-1, high=1)]
        yield Sample(gated_linear, x, weights, [None, bias], "silu")
        yield BadSample(ValueError, "like results", gated_linear, x, [weights[0], draw(8, 16)], [None, None], "gelu")


def _interleaved(weights: Sequence[Matrix], biases: Sequence[Matrix | None]) -> list[Matrix]:
    return [one for pair in zip(weights, biases, strict=True) for one in pair if one is not None]


def linears(x: Matrix, weights: Sequence[Matrix], biases: Sequence[Matrix | None]) -> list[Matrix]:
    return apply_all(SiblingLinears(1, tuple(bias is not None for bias in biases)), [x, *_interleaved(weights, biases)])


def gated_linear(
    x: Matrix, weights: Sequence[Matrix], biases: Sequence[Matrix | None], activation: Activation
) -> Matrix:
    contract = GatedLinear(1, tuple(bias is not None for bias in biases), activation)
    return apply(contract, x, *_interleaved(weights, biases))
