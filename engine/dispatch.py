"""The two records of work: what an operator means, and the kernels that do it on one device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pumice.engine.contract import Contract
from pumice.engine.storage import View
from pumice.shaders.kernel import Kernel

if TYPE_CHECKING:
    from pumice.engine.plan import Plan

# Plain tuples, since a traced eager call makes one.
Site: TypeAlias = tuple[str, int, str, str]  # the user's file, line and function, and the module path
Origin: TypeAlias = tuple[Site, int, int]  # with a serial number, and that of the forward or -1


@dataclass(frozen=True, eq=False)
class SemanticDispatch:
    """One use of a contract. It is the same on every device. An in-place contract's outputs are among its inputs."""

    contract: Contract
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: Origin | None = None  # noted under a capture or a trace

    @property
    def attributes(self) -> dict[str, Any]:
        return self.contract.attributes


@dataclass(frozen=True)
class BufferBinding:
    name: str
    slot: int  # which of the plan's operands
    offset: int  # bytes from that operand's address; aligned
    size: int
    access: Literal["read", "write"]


@dataclass(frozen=True)
class ComputeDispatch:
    kernel: Kernel
    bindings: tuple[BufferBinding, ...]
    push_constants: Mapping[str, Any]
    workgroups: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Launch:
    """A plan with its operands: what the queue runs, and what an Observer sees."""

    plan: Plan
    semantics: tuple[SemanticDispatch, ...]  # several when fused; none for a helper that packs weights
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    addresses: tuple[int, ...]  # one for each slot


class Observer:
    """Sees each launch that its thread makes. While one is present, captured graphs run a launch at a time."""

    def before(self, launch: Launch) -> None:
        """The inputs hold their values."""

    def after(self, launch: Launch) -> None:
        """The outputs hold theirs."""
