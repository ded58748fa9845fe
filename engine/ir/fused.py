"""Fused: several contracts that one kernel computes, as a contract of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.contract import Contract, finite, infer, widen
from pumice.engine.ir.spec import Array, DType, Spec
from pumice.engine.ir.storage import Storage, View

MAX_PARTS = 32


@dataclass(frozen=True)
class Part:
    contract: Contract
    operands: tuple[int, ...]  # indices into the Fused's inputs followed by the results of the earlier parts


class Unjoined(Storage):
    """Stands for the result of a join that was fused into a root. It cannot be bound."""

    __slots__ = ("contract", "pieces")

    def __init__(self, nbytes: int, contract: Contract, pieces: Sequence[View]) -> None:
        super().__init__(None, nbytes)
        self.contract, self.pieces = contract, pieces


@dataclass(frozen=True)
class Fused(Contract):
    """A chain of an optional join, an optional root, and pointwise contracts. Only the last result is stored."""

    parts: tuple[Part, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(part.contract.name for part in self.parts)

    @property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.parts[-1].operands[i] for i in self.parts[-1].contract.writes)

    def specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        """The Specs of the inputs, followed by those of each part's results."""
        specs = list(inputs)
        for part in self.parts:
            specs += infer(part.contract, [specs[i] for i in part.operands])
        return specs

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(self.specs(inputs)[len(inputs) + len(self.parts) - 1 :])

    def lower(self, on: object, *operands: View) -> None:
        first, *rest = self.parts
        if first.contract.fusion != "join":
            return self.parts[-1].contract.lower_fused(on, self, *operands)
        *inputs, y = operands
        pieces = [inputs[i] for i in first.operands]
        (whole,) = infer(first.contract, [piece.spec for piece in pieces])
        inputs.append(View(Unjoined(whole.extent, first.contract, pieces), whole))
        if len(rest) > 1:
            return Fused(tuple(rest)).lower(on, *inputs, y)
        return rest[0].contract.lower(on, *(inputs[i] for i in rest[0].operands), y)

    def is_possible(self, inputs: Sequence[Spec]) -> bool:
        """Whether the `fuse` pass could have made this chain. One that was read from a trace may hold anything."""
        roles = [part.contract.fusion for part in self.parts]
        joins = int(roles[:2] == ["join", "root"])
        parts, pointwise = self.parts[joins:], roles[joins + (roles[joins] == "root") :]
        if len(parts) > MAX_PARTS + 1 or any(role != "pointwise" for role in pointwise):
            return False
        specs = self.specs(inputs)
        if joins:
            pieces, given = ([specs[i] for i in part.operands] for part in self.parts[:2])
            first, *others = (i for part in parts for i in part.operands)
            if first != len(inputs) or first in others or not parts[0].contract.takes_prologue(pieces, *given):
                return False
        results = [*specs[len(inputs) + joins :], *(specs[i] for i in self.writes)]
        return len({result.shape for result in results[: len(parts)]}) == 1

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        specs = self.specs(inputs)
        return sum(part.contract.flops([specs[i] for i in part.operands], outputs[:1]) for part in self.parts)

    def expected(self, specs: Sequence[Spec], inputs: Sequence[Array]) -> tuple[Array, ...]:
        specs, values = self.specs(specs), list(inputs)
        for part in self.parts:
            results = part.contract.expected([specs[i] for i in part.operands], [values[i] for i in part.operands])
            values += results
        return results

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """Add to each part's own error bound how far the errors of the earlier parts can move its result."""
        specs, values = self.specs(specs), list(inputs)
        errors: list[Array | None] = [None] * len(inputs)
        for part in self.parts:
            own_specs, own = [specs[i] for i in part.operands], [values[i] for i in part.operands]
            results = part.contract.expected(own_specs, own)
            own_dtypes = dtypes if part is self.parts[-1] else [specs[len(values)].dtype]
            allowed = part.contract.allowed_errors(own_specs, own, results, own_dtypes)
            for place, operand in enumerate(part.operands):
                if (error := errors[operand]) is not None and error.any():
                    moved = [
                        part.contract.expected(own_specs, [*own[:place], nudged, *own[place + 1 :]])
                        for nudged in _nudged(own[place], error)
                    ]
                    for k, result in enumerate(results):
                        allowed[k] = allowed[k] + np.maximum(*(np.abs(finite(m[k]) - finite(result)) for m in moved))
            values += results
            errors += [None] if part.contract.fusion == "join" else allowed
        return allowed


def _nudged(value: Array, error: Array) -> tuple[Array, Array]:
    if value.dtype == bool:
        return value ^ (error > 0), value
    error = error.astype(widen(value).dtype)
    return value + error, value - error
