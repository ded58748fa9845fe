"""ComputeDispatch: one run of a kernel on one device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pumice.shaders.kernel import KernelVariant


@dataclass(frozen=True)
class BufferBinding:
    name: str
    slot: int  # which of the plan's operands
    offset: int  # bytes from that operand's address; aligned
    size: int
    access: Literal["read", "write"]


@dataclass(frozen=True)
class ComputeDispatch:
    kernel: KernelVariant
    bindings: tuple[BufferBinding, ...]
    push_constants: Mapping[str, Any]
    workgroups: tuple[int, int, int]
