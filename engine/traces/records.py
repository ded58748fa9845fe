"""What a trace says once and then refers to by number. These classes are the format: a change needs a new version."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pumice.engine.ir.dtypes import UINT4X2, name_of, named
from pumice.engine.ir.spec import ALIGNMENT, STORED_DTYPES, Spec
from pumice.engine.traces.archive import TraceError

_MAX_RANK = 32


@dataclass(frozen=True)
class About:
    data: bool
    pumice: str
    python: str
    system: str
    created: str


@dataclass(frozen=True)
class DeviceRecord:
    name: str
    vendor: str
    kind: str
    driver: str
    memory: int
    features: tuple[str, ...]
    limits: dict[str, int]
    tick: float  # seconds in one timestamp unit; 0 without timestamps


if TYPE_CHECKING:
    DTypeName = str
else:
    DTypeName = Literal[tuple(map(name_of, (*STORED_DTYPES, UINT4X2)))]


@dataclass(frozen=True)
class VerdictRecord:
    """What the self-check found when it tried one of a driver's optional features."""

    feature: str
    path: str
    outcome: Literal["passed", "unsure", "wrong", "failed", "slow", "crashed"]
    detail: str


@dataclass(frozen=True)
class Layout:
    """A tensor without its values. Strides and the offset count elements."""

    dtype: DTypeName
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(spec: Spec) -> Layout:
        return Layout(name_of(spec.dtype), spec.shape, spec.strides, spec.offset)

    def spec(self) -> Spec:
        if not len(self.shape) == len(self.strides) <= _MAX_RANK or min(self.shape, default=0) < 0:
            raise TraceError("a tensor's shape and strides do not describe an array")
        spec = Spec(self.shape, self.strides, named(self.dtype), self.offset)
        if not 0 <= spec.low * spec.dtype.itemsize < ALIGNMENT:
            raise TraceError("a tensor starts outside its memory")
        return spec

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Source:
    """A line of the user's program, and the module or node that was running."""

    file: str
    line: int
    function: str
    text: str
    module: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class KernelRecord:
    name: str
    specialization: dict[str, str]
    generated: str
    subgroup: int


@dataclass(frozen=True)
class Binding:
    name: str
    slot: int
    offset: int
    size: int
    access: Literal["read", "write"]


@dataclass(frozen=True)
class Command:
    kernel: int
    bindings: tuple[Binding, ...]
    push_constants: dict[str, Any]
    workgroups: tuple[int, int, int]


@dataclass(frozen=True)
class Tuned:
    family: str
    key: str
    variants: tuple[str, ...]
    chosen: str

    @property
    def name(self) -> str:
        """As PUMICE_DISABLE takes it."""
        return f"{self.family}/{self.chosen}"


@dataclass(frozen=True)
class PartRecord:
    contract: str
    version: int
    attributes: dict[str, Any]
    operands: tuple[int, ...]  # counted through the plan's inputs, then through `between`


@dataclass(frozen=True, eq=False)
class PlanRecord:
    """One contract, or several fused, lowered for one signature. A plan that packs weights has no parts."""

    parts: tuple[PartRecord, ...]
    inputs: tuple[Layout, ...]
    between: tuple[Layout, ...]  # the result of each part but the last; these never reach memory
    outputs: tuple[Layout, ...]  # the new ones
    writes: tuple[int, ...]  # the inputs that are written in place
    extras: tuple[Layout, ...]  # scratch memory and packed weights
    commands: tuple[Command, ...]
    tuning: tuple[Tuned, ...]
    flops: int
    bytes: int

    @property
    def name(self) -> str:
        return "+".join(part.contract for part in self.parts)

    @property
    def results(self) -> tuple[Layout, ...]:
        return (*self.outputs, *(self.inputs[i] for i in self.writes))
