"""What a trace shows once it is read: semantic dispatches, the groups that they ran in, and those groups' kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pumice.engine.traces.records import Binding, DeviceRecord, KernelRecord, Layout, PlanRecord, Source

Stored = tuple[str, int]  # a tensor's memory in the archive, and the byte in it that its layout starts from


@dataclass(frozen=True)
class ComputeRecord:
    """One ComputeDispatch as it ran. Times are seconds on the device, and None where it gave none."""

    kernel: str
    specialization: dict[str, str]
    generated: str  # the GLSL of fused elementwise code
    bindings: tuple[Binding, ...]
    push_constants: dict[str, Any]
    workgroups: tuple[int, int, int]
    barrier: bool | None  # whether it waited for earlier work
    start: float | None  # since the trace began
    seconds: float | None
    packs: bool  # it prepares weights for the operator, and runs again only when they change


@dataclass(eq=False, slots=True, repr=False)
class Group:
    """One launch: a semantic dispatch, or several fused."""

    plan: PlanRecord
    device: DeviceRecord
    kernels: Sequence[KernelRecord]  # of its engine, by number
    run: int | None  # which run of a captured graph it was part of
    start: float
    members: list[Dispatch] = field(default_factory=list)
    packings: tuple[Group, ...] = ()  # the launches that packed its weights just before
    makers: tuple[tuple[Group, ...], ...] = ()  # for each input, the groups that wrote it
    times: tuple[float, ...] | None = None  # of each command
    barriers: str = ""
    measured: bool = False  # if not, any times are those of the last timed run of the same work
    inputs: tuple[Stored, ...] | None = None
    outputs: tuple[Stored, ...] | None = None

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def index(self) -> int:
        """That of its first member."""
        return self.members[0].index

    @property
    def seconds(self) -> float | None:
        return None if self.times is None else sum(self.times) + sum(packing.seconds or 0 for packing in self.packings)

    @property
    def dispatches(self) -> list[ComputeRecord]:
        found = [record for packing in self.packings for record in packing.dispatches]
        start = self.start
        for i, command in enumerate(self.plan.commands):
            kernel, seconds = self.kernels[command.kernel], None if self.times is None else self.times[i]
            found.append(
                ComputeRecord(
                    kernel.name,
                    kernel.specialization,
                    kernel.generated,
                    command.bindings,
                    command.push_constants,
                    command.workgroups,
                    self.barriers[i] == "1" if self.barriers else None,
                    None if seconds is None else start,
                    seconds,
                    not self.plan.parts,
                )
            )
            start += seconds or 0
        return found

    def __repr__(self) -> str:
        return f"Group({self.name!r})"


@dataclass(eq=False, slots=True, repr=False)
class Dispatch:
    """One SemanticDispatch as it ran."""

    index: int
    group: Group
    member: int  # its index among the group's members
    source: Source
    serial: int  # rises in the order of the program's calls on its engine; the same in each run of a graph
    is_backward: bool
    forward: Dispatch | None = None  # for a backward whose forward is in the trace

    @property
    def contract(self) -> str:
        return self.group.plan.parts[self.member].contract

    @property
    def version(self) -> int:
        return self.group.plan.parts[self.member].version

    @property
    def attributes(self) -> dict[str, Any]:
        return self.group.plan.parts[self.member].attributes

    @property
    def module(self) -> str:
        return self.source.module

    @property
    def inputs(self) -> list[Layout]:
        plan = self.group.plan
        values = (*plan.inputs, *plan.between)
        return [values[i] for i in plan.parts[self.member].operands]

    @property
    def outputs(self) -> list[Layout]:
        plan = self.group.plan
        return [plan.between[self.member]] if self.member < len(plan.between) else list(plan.results)

    @property
    def dispatches(self) -> list[ComputeRecord]:
        """The ComputeDispatches, which the members of a fused group share."""
        return self.group.dispatches

    def __repr__(self) -> str:
        return f"Dispatch({self.index}, {self.contract!r})"
