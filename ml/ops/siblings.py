"""Linear layers that read the same input, such as attention's three projections, as one operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pumice.engine.ir.contract import Contract, infer
from pumice.engine.ir.spec import Array, DType, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.matmul import MOST_SIBLINGS, multiply_siblings
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops.products import Linear
from pumice.ml.ops.quantized import QuantizedLinear
from pumice.ml.samples import BadSample, Sample, draw

Operand = TypeVar("Operand")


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

    def lower(self, on: Lowering, *operands: View) -> None:
        layers, ys = list(self._each(operands)), operands[-len(self.biased) :]
        biases = [own[-1] if biased else None for own, biased in zip(layers, self.biased, strict=True)]
        if not multiply_siblings(on, operands[0], [own[1 : 1 + self.parts] for own in layers], biases, ys):
            for own, y in zip(layers, ys, strict=True):
                if y.spec.size:
                    self.layer.lower(on, *own, y)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, wide, narrow, odd = (draw(*shape, grad=False) for shape in ((2, 3, 16), (24, 16), (8, 16), (5, 16)))
        yield Sample(linears, x, [wide, narrow, narrow], [draw(24, grad=False), None, draw(8, grad=False)])
        yield Sample(linears, x, [wide, odd], [None, None])
        yield BadSample(ValueError, "2 to 3 layers", linears, x, [wide], [None])


def linears(x: Matrix, weights: Sequence[Matrix], biases: Sequence[Matrix | None]) -> list[Matrix]:
    operands = (one for pair in zip(weights, biases, strict=True) for one in pair if one is not None)
    return list(apply_all(SiblingLinears(1, tuple(bias is not None for bias in biases)), [x, *operands]))
