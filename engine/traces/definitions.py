"""Writes the plans, kernels and source locations of one engine into a trace, once each, and numbers them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pumice.engine.hooks.locations import line_text
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.spec import Spec
from pumice.engine.lowering.plan import Plan
from pumice.engine.traces import records
from pumice.engine.traces.archive import encode
from pumice.engine.traces.privacy import relative_path, without_home
from pumice.engine.traces.records import Layout
from pumice.engine.traces.schema import plain
from pumice.engine.vulkan.devices import Device
from pumice.shaders.kernel import KernelVariant

_MAX_KNOWN = 2048  # of each kind. Past that all are forgotten, and defined again under new numbers when they come back.


class _Numbers(dict[Any, int]):
    """Maps things to their numbers in the trace. Looking up an unknown thing defines it."""

    def __init__(self, define: Callable[[Any], int]) -> None:
        self._define = define

    def __missing__(self, key: Any) -> int:
        if len(self) >= _MAX_KNOWN:
            self.clear()
        number = self[key] = self._define(key)
        return number


class Definitions:
    def __init__(self, events: list[str]) -> None:
        self.plans = _Numbers(lambda plan: self.define("plan", self._describe(plan)))
        self.sources = _Numbers(lambda location: self.define("source", _describe_source(location)))
        self._kernels = _Numbers(lambda kernel: self.define("kernel", _describe_kernel(kernel)))
        self._events = events
        self._counts = dict.fromkeys(("plan", "source", "kernel", "baked"), 0)

    def define(self, kind: str, record: Any) -> int:
        """Add a definition to the events, and return its number."""
        event, number = encode((kind, plain(record))), self._counts[kind]
        self._events += (event,)  # Not `append`: Ctrl-C is raised after calls, and must not separate these two lines.
        self._counts[kind] += 1
        return number

    def _describe(self, plan: Plan) -> records.PlanRecord:
        contract, count = plan.contract, len(plan.inputs)
        parts = _parts(contract, count)
        between = contract.specs(plan.inputs)[count : count + len(parts) - 1] if isinstance(contract, Fused) else ()
        return records.PlanRecord(
            parts=tuple(
                records.PartRecord(part.contract.name, part.contract.version, part.contract.attributes, part.operands)
                for part in parts
            ),
            inputs=tuple(map(Layout.of, plan.inputs)),
            between=tuple(map(Layout.of, between)),
            outputs=tuple(map(Layout.of, plan.outputs)),
            writes=contract.writes if contract else (),
            extras=tuple(Layout.of(extra if isinstance(extra, Spec) else extra.spec) for extra in plan.extras),
            commands=tuple(
                records.Command(
                    self._kernels[dispatch.kernel],
                    tuple(records.Binding(b.name, b.slot, b.offset, b.size, b.access) for b in dispatch.bindings),
                    dict(dispatch.push_constants),
                    dispatch.workgroups,
                )
                for dispatch in plan.dispatches
            ),
            tuning=tuple(records.Tuned(c.family, c.key, c.variants, c.chosen) for c in plan.choices),
            flops=plan.flops,
            bytes=plan.bytes,
        )


def _parts(contract: Contract | None, inputs: int) -> tuple[Part, ...]:
    if contract is None:
        return ()
    return contract.parts if isinstance(contract, Fused) else (Part(contract, tuple(range(inputs))),)


def describe_device(device: Device) -> records.DeviceRecord:
    limits = dataclasses.asdict(device.limits) | {"units": device.units, "subgroup": device.subgroup}
    features = tuple(sorted(device.features))
    return records.DeviceRecord(
        device.name, device.vendor, device.kind, device.driver, device.memory, features, limits, device.tick
    )


def _describe_kernel(kernel: KernelVariant) -> records.KernelRecord:
    return records.KernelRecord(kernel.name, dict(kernel.defines), kernel.generated, kernel.subgroup)


def _describe_source(location: SourceLocation) -> records.Source:
    file, line, function, module = location
    text = without_home(line_text(file, line))
    return records.Source(relative_path(file), line, function, text, module)
