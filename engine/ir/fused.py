"""Fused: several contracts that one kernel computes, as a contract of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.contract import Contract, finite, infer, widen
from pumice.engine.ir.sizes import all_same
from pumice.engine.ir.spec import Array, DType, Spec
from pumice.engine.ir.storage import Storage, View

MAX_PARTS = 32


@dataclass(frozen=True)
class Part:
    contract: Contract
    operands: tuple[int, ...]  # indices into the Fused's inputs followed by the results of the earlier parts


class Deferred(Storage):
    """Stands for the result of a prologue, which is `contract` of `inputs`. It cannot be bound."""

    __slots__ = ("contract", "inputs")

    def __init__(self, nbytes: int, contract: Contract, inputs: Sequence[View]) -> None:
        super().__init__(None, nbytes)
        self.contract, self.inputs = contract, inputs


@dataclass(frozen=True)
class Fused(Contract):
    """A chain of pointwise contracts, perhaps after a root. Before the root there may be a join, or more pointwise
    contracts. Only the last result is stored."""

    parts: tuple[Part, ...]
    target: Spec | None = None  # the result's Spec, if it is stored in a slice of a larger tensor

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
        return (self.target,) if self.target else tuple(self.specs(inputs)[len(inputs) + len(self.parts) - 1 :])

    @property
    def _root(self) -> int | None:
        return next((i for i, part in enumerate(self.parts) if part.contract.fusion == "root"), None)

    def _prologue(self, inputs: int) -> tuple[Contract, Sequence[int]]:
        """The parts before the root as one contract, and which of the inputs it reads."""
        parts = self.parts[: self._root]
        if parts[0].contract.fusion == "join":
            return parts[0].contract, parts[0].operands
        read = sorted({i for part in parts for i in part.operands if i < inputs})
        values = [*read, *range(inputs, inputs + len(parts))]
        return Fused(tuple(Part(part.contract, tuple(map(values.index, part.operands))) for part in parts)), read

    def lower(self, on: object, *operands: View) -> None:
        last, (*inputs, y) = self.parts[-1], operands
        if root := self._root:
            contract, read = self._prologue(len(inputs))
            (made,) = infer(contract, [inputs[i].spec for i in read])
            deferred = View(Deferred(made.extent, contract, [inputs[i] for i in read]), made)
            Fused(self.parts[root:]).lower(on, *inputs, *[deferred] * root, y)
        elif last.contract.fusion == "pointwise":
            last.contract.lower_fused(on, self, *operands)
        else:
            last.contract.lower(on, *(inputs[i] for i in last.operands), y)

    def is_possible(self, inputs: Sequence[Spec]) -> bool:
        """Whether the `fuse` pass could have made this chain. One that was read from a trace may hold anything."""
        root, count = self._root or 0, len(inputs)
        before, parts = self.parts[:root], self.parts[root:]
        is_join = [part.contract.fusion for part in before] == ["join"]
        pointwise = (*before[is_join:], *parts[self._root is not None :])
        if root > MAX_PARTS or len(parts) > MAX_PARTS + 1 or any(p.contract.fusion != "pointwise" for p in pointwise):
            return False
        specs = self.specs(inputs)
        if before:
            first, *others = (i for part in parts for i in part.operands)
            if first != count + root - 1 or any(count <= i < count + root for i in others):
                return False
            takes = parts[0].contract.takes_prologue if is_join else parts[0].contract.takes_pointwise_prologue
            if not takes([specs[i] for i in self._prologue(count)[1]], *(specs[i] for i in parts[0].operands)):
                return False
        results = [*specs[count:], *(specs[i] for i in self.writes)]
        return all(all_same(one.shape, some[0].shape) for some in (results[:root], results[root:]) for one in some)

    def is_lowerable(self, inputs: Sequence[Spec]) -> bool:
        """Whether a chain that the `fuse` pass made can run with other strides for its inputs and its target."""
        storer = self.parts[-1 if self._root is None else self._root].contract
        if self.target and not storer.can_store(self.target):
            return False
        if self._root is None:
            return True
        read = {i for part in self.parts[self._root + 1 :] for i in part.operands if i < len(inputs)}
        (y,) = self.infer(*inputs)
        return self.is_possible(inputs) and (not read or storer.takes_epilogue(y, [inputs[i] for i in read]))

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
                if (error := errors[operand]) is None or not error.any():
                    continue
                if part.contract.fusion == "root":  # It is linear in a prologue's result, whose errors may not cancel.
                    sizes = [np.abs(finite(one)) for one in own]
                    low, high = (part.contract.reference(x, *sizes[1:]) for x in (sizes[0], sizes[0] + error))
                    allowed[0] = allowed[0] + (np.asarray(high) - low)
                else:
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
