"""Rotary embeddings: their arithmetic in the one form that the passes know, and the operator that those make of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pumice.engine.ir.sizes import same
from pumice.engine.ir.spec import FLOAT64, INT32, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.rotary import Operands, rotate
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops import sequences
from pumice.ml.samples import BadSample, Sample, constant, draw

Tensor = TypeVar("Tensor")
SIGNS = sequences.Arange(-1, 2, 2, INT32.name)  # Floats would keep the product from running in float16.


def turn_pairs(pairs: Matrix, cos: Matrix, sin: Matrix, axis: int) -> Matrix:
    """Each pair (a, b) along the axis, which is -1 or -2, becomes (a cos - b sin, b cos + a sin)."""
    (signs,) = apply_all(SIGNS, [], pairs.engine)
    return pairs * cos + pairs.flip(axis) * (sin * (signs if axis == -1 else signs.unsqueeze(1)))


def _threes(inputs: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    return zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)


@dataclass(frozen=True)
class Rotary(Operator, name="rotary"):
    """`turn_pairs` on the first columns of one or two tensors, such as queries and keys. The rest is copied.

    Its inputs are each tensor with its cosines and its sines. Those are [..., 2, pairs], and broadcast against the rows
    that are turned. Only a pass makes this, so it has no gradient.
    """

    is_interleaved: bool  # A pair is two neighbours. Otherwise it has a column in each half.
    axis: int = 0
    skipped: int = 0  # rows at the start of that axis that are not turned, such as a class token's

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        arguments.floats(self.name, **{f"inputs[{i}]": x for i, x in enumerate(inputs)})
        pairs = ((x, table) for x, *tables in _threes(inputs) for table in tables)
        if len(inputs) not in (3, 6) or not all(self._fits(x, table, *inputs[:2]) for x, table in pairs):
            raise ValueError(f"{self.name}: it needs one or two tensors, each with two tables that fit, not {inputs}")
        return tuple(x.like() for x in inputs[::3])

    def _fits(self, x: Spec, table: Spec, first: Spec, cos: Spec) -> bool:
        if not (0 <= self.axis < x.rank - 1 and 2 <= table.rank <= x.rank + 1 and x.shape[-1:] == first.shape[-1:]):
            return False
        rows = [n - self.skipped * (axis == self.axis) for axis, n in enumerate(x.shape[:-1])]
        return (
            table.shape[-2:] == (2, cos.shape[-1])
            and (x.dtype == FLOAT64) == (table.dtype == FLOAT64) == (first.dtype == FLOAT64)
            and 0 < 2 * cos.shape[-1] <= x.shape[-1]
            and 0 <= self.skipped < x.shape[self.axis]
            and all(same(n, 1) or n == m for n, m in zip(table.shape[-3::-1], rows[::-1], strict=False))
        )

    def _turned(self, x: Array, cos: Array, sin: Array, sign: int) -> Array:
        y, half = x.copy(), cos.shape[-1]
        part = np.split(y, [self.skipped], self.axis)[1][..., : 2 * half]
        a, b = (part[..., 0::2], part[..., 1::2]) if self.is_interleaved else (part[..., :half], part[..., half:])
        a[...], b[...] = a * cos[..., 0, :] + sign * b * sin[..., 0, :], b * cos[..., 1, :] + a * sin[..., 1, :]
        return y

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(self._turned(*own, -1) for own in _threes(inputs))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [self._turned(*own, 1) for own in _threes([np.abs(x) for x in inputs])]

    def lower(self, on: Lowering, *operands: View) -> None:
        inputs, ys = operands[: len(operands) // 4 * 3], operands[len(operands) // 4 * 3 :]
        each = [Operands(*own, y) for own, y in zip(_threes(inputs), ys, strict=True)]
        rotate(on, each, self.is_interleaved, self.axis, self.skipped)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        q, k = constant(2, 3, 5, 12, order=(0, 2, 1, 3)), constant(2, 1, 5, 12)
        yield Sample(rotary, [q, k], constant(4, 2, 4), constant(2, 1, 4, 2, 4), False, 2, 1)
        yield Sample(rotary, [q], constant(5, 2, 6, order=(0, 2, 1)), constant(5, 2, 6), True)
        yield Sample(rotary, [k], *[constant(5, 2, 3)] * 2, True)
        yield BadSample(ValueError, "tables that fit", rotary, [q], draw(4, 2, 6), draw(4, 2, 6), False)


def rotary(
    xs: Sequence[Matrix], cos: Matrix, sin: Matrix, is_interleaved: bool, axis: int = 0, skipped: int = 0
) -> list[Matrix]:
    return apply_all(Rotary(is_interleaved, axis, skipped), [one for x in xs for one in (x, cos, sin)])
