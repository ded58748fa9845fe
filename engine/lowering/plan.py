"""A Plan is a contract lowered for one signature on one device. Making it is slow, and using it again is fast."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.engine.ir.contract import Contract, infer
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.formulas import substitute
from pumice.engine.ir.sizes import smallest
from pumice.engine.ir.spec import INT32, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering, PackingRecipe, Target
from pumice.engine.vulkan.devices import Device
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.engine.vulkan.pool import footprint
from pumice.engine.vulkan.queue import Program
from pumice.shaders.kernel import KernelVariant

# What one compute unit of a slow device of each kind does in a second. Estimates made with it keep a submit far below
# the two seconds after which a driver's watchdog resets the device.
_FLOPS_PER_UNIT = {"discrete": 40e9, "cpu": 2e9}
_FLOPS_PER_BYTE = 16


class Plan:
    """The dispatches of one contract. Its slots are the inputs, the new outputs, then `extras`, which are scratch
    and prepacked tensors."""

    def __init__(self, lowering: Lowering, contract: Contract | None, inputs: int, label: str) -> None:
        specs = tuple(view.spec for view in lowering.operands)
        self.contract = contract  # None if the plan packs a weight
        self.label = label
        self.watches_overflow = lowering.overflow is not None
        self.inputs, self.outputs = specs[:inputs], specs[inputs:]
        self.dispatches = tuple(lowering.dispatches)
        self.choices = tuple(lowering.choices)
        self.extras = tuple(
            extra if isinstance(extra, Spec) else Prepack(extra, f"{label} (packing)") for extra in lowering.extras
        )
        self.prepacks = tuple(extra for extra in self.extras if isinstance(extra, Prepack))
        self._red_zone = lowering.red_zone
        self.program: Program | None = None  # made by encoding.link
        results = self.outputs or tuple(self.inputs[i] for i in (contract.writes if contract else ()))
        self.flops = contract.flops(self.inputs, results) if contract and self.dispatches else 0
        self.bytes = sum(smallest(spec.extent, spec.size * spec.dtype.itemsize) for spec in specs)
        self.work = self.flops + self.bytes * _FLOPS_PER_BYTE
        self._rate = self.rate(lowering.device)

    @staticmethod
    def rate(device: Device) -> float:
        """A low estimate of the work that the device does in a second."""
        return device.units * _FLOPS_PER_UNIT.get(device.kind, 10e9)

    @property
    def seconds(self) -> float:
        return self.work / self._rate

    def optional_paths(self) -> list[str]:
        """The optional GLSL paths that the plan's built-in kernels take. See KernelVariant.optional_path."""
        kernels = [one.kernel for one in self.dispatches if type(one.kernel) is KernelVariant]
        return [path for kernel in kernels if (path := kernel.optional_path())]

    def specialized(self, value_of: Callable[[Any], Any]) -> Plan:
        """Copy the plan with a value for each symbolic size. The copy has the same kernels, and is not linked."""
        plan = copy.copy(self)
        for name in ("contract", "inputs", "outputs", "extras", "flops", "bytes", "work"):
            setattr(plan, name, substitute(getattr(self, name), value_of))
        plan.dispatches = tuple(
            ComputeDispatch(one.kernel, *substitute((one.bindings, one.push_constants, one.workgroups), value_of))
            for one in self.dispatches
        )
        plan.extras = tuple(one if isinstance(one, Spec) else one.specialized(value_of) for one in plan.extras)
        plan.prepacks, plan.program = tuple(one for one in plan.extras if isinstance(one, Prepack)), None
        return plan

    @functools.cached_property
    def footprints(self) -> tuple[tuple[Spec, int], ...]:
        """Each output, with the bytes that it takes from the pool."""
        return tuple((spec, footprint(spec.extent, self._red_zone)) for spec in self.outputs)

    @functools.cached_property
    def scratch(self) -> tuple[int, tuple[int | None, ...]]:
        """The total bytes of the scratch tensors, and the offset of each extra in them (None for a prepacked one)."""
        size, starts = 0, []
        for extra in self.extras:
            starts.append(size if isinstance(extra, Spec) else None)
            size += footprint(extra.extent, self._red_zone) if isinstance(extra, Spec) else 0
        return size, tuple(starts)


class Prepack:
    """The plan that packs a weight, or fills a table of constants."""

    def __init__(self, recipe: PackingRecipe, label: str) -> None:
        self.key, self.source, self.spec = recipe.key, recipe.source, recipe.spec
        self.plan = Plan(recipe.lowering, None, len(recipe.lowering.operands) - 1, label)
        self.is_constant = not self.plan.inputs  # if so, `source` is unused

    def specialized(self, value_of: Callable[[Any], Any]) -> Prepack:
        prepack = copy.copy(self)
        prepack.spec, prepack.plan = substitute(self.spec, value_of), self.plan.specialized(value_of)
        return prepack


@dataclass(frozen=True, eq=False)
class Launch:
    """A plan with its operands: what the queue runs, and what a Hook sees."""

    plan: Plan
    semantics: tuple[SemanticDispatch, ...]  # several when fused; none for the packing of a weight
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    addresses: tuple[int, ...]  # one for each slot


def check(target: Target, contract: Contract, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """Check the inputs and the device's dtypes, and return the Specs of the new outputs."""
    outputs = infer(contract, inputs)
    for spec in outputs:
        target.require_dtype(spec.dtype)
    return outputs


def make_plan(
    target: Target,
    contract: Contract,
    inputs: Sequence[Spec],
    prefer: Mapping[str, str] | None = None,
    workspace_limit: float = math.inf,
    watches_overflow: bool = False,
) -> Plan:
    """Lower a contract. With `watches_overflow`, the plan's first extra is an error record, not scratch memory."""
    outputs = check(target, contract, inputs)
    lowering = Lowering(target, (*inputs, *outputs), len(inputs), prefer or {}, workspace_limit)
    if watches_overflow:
        lowering.overflow = lowering.scratch(Spec.dense((4,), INT32))
    if any(spec.size for spec in outputs or [inputs[i] for i in contract.writes]):
        contract.lower(lowering, *lowering.operands)
    plan = Plan(lowering, contract, len(inputs), contract.name)
    target.check_driver(plan)
    if target.device.features != lowering.device.features:  # The driver got one of them wrong.
        return make_plan(target, contract, inputs, prefer, workspace_limit, watches_overflow)
    return plan
