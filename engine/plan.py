"""A Plan is a contract lowered for one signature on one device. Making it is slow, and using it again is fast."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pumice.engine.contract import Contract
from pumice.engine.lowering import Derivation, Lowering, infer
from pumice.engine.pool import footprint
from pumice.engine.queue import Program
from pumice.engine.sizes import smallest
from pumice.engine.spec import Spec

if TYPE_CHECKING:
    from pumice.engine.engine import Engine

# What one unit of a slow device of each kind manages, to keep a submit far below the watchdog's two seconds.
_FLOPS_PER_UNIT = {"discrete": 40e9, "cpu": 2e9}
_FLOPS_PER_BYTE = 16


class Plan:
    """Its slots are the inputs, the new outputs, then `extras`: scratch memory, and tensors derived from inputs."""

    def __init__(self, lowering: Lowering, contract: Contract | None, inputs: int, label: str) -> None:
        specs = tuple(view.spec for view in lowering.operands)
        self.contract = contract  # none for a derivation
        self.label = label
        self.inputs, self.outputs = specs[:inputs], specs[inputs:]
        self.dispatches = tuple(lowering.dispatches)
        self.choices = tuple(lowering.choices)
        self.extras = tuple(
            extra if isinstance(extra, Spec) else Helper(extra, f"{label} (packing)") for extra in lowering.extras
        )
        self.helpers = tuple(extra for extra in self.extras if isinstance(extra, Helper))
        self._slack = lowering.engine.slack
        self.program: Program | None = None  # made by Pipelines.link
        results = self.outputs or tuple(self.inputs[i] for i in (contract.writes if contract else ()))
        self.flops = contract.flops(self.inputs, results) if contract and self.dispatches else 0
        self.bytes = sum(smallest(spec.extent, spec.size * spec.dtype.itemsize) for spec in specs)
        device = lowering.device
        rate = device.units * _FLOPS_PER_UNIT.get(device.kind, 10e9)
        self.seconds = (self.flops + self.bytes * _FLOPS_PER_BYTE) / rate

    @functools.cached_property
    def footprints(self) -> tuple[tuple[Spec, int], ...]:
        """Each output, with the bytes that it takes from the pool."""
        return tuple((spec, footprint(spec.extent, self._slack)) for spec in self.outputs)

    @functools.cached_property
    def scratch(self) -> tuple[int, tuple[int | None, ...]]:
        """With its scratch tensors end to end: their bytes, and where each extra starts, or None for a derived one."""
        size, starts = 0, []
        for extra in self.extras:
            starts.append(size if isinstance(extra, Spec) else None)
            size += footprint(extra.extent, self._slack) if isinstance(extra, Spec) else 0
        return size, tuple(starts)


class Helper:
    """The plan that computes a derived slot."""

    def __init__(self, derivation: Derivation, label: str) -> None:
        self.key, self.source, self.spec = derivation.key, derivation.source, derivation.spec
        self.plan = Plan(derivation.lowering, None, len(derivation.lowering.operands) - 1, label)
        self.is_constant = not self.plan.inputs  # and then `source` means nothing


def check(engine: Engine, contract: Contract, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """The new outputs' Specs, or the error that the inputs deserve."""
    outputs = infer(contract, inputs)
    for spec in outputs:
        engine.require_dtype(spec.dtype)
    return outputs


def make_plan(
    engine: Engine,
    contract: Contract,
    inputs: Sequence[Spec],
    prefer: Mapping[str, str] | None = None,
    room: float = math.inf,
) -> Plan:
    outputs = check(engine, contract, inputs)
    lowering = Lowering(engine, (*inputs, *outputs), len(inputs), prefer or {}, room)
    if any(spec.size for spec in outputs or [inputs[i] for i in contract.writes]):
        contract.lower(lowering, *lowering.operands)
    return Plan(lowering, contract, len(inputs), contract.name)
