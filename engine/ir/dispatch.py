"""SemanticDispatch: one use of an operator, the same on every device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from pumice.engine.ir.contract import Contract
from pumice.engine.ir.storage import View

# These are plain tuples for speed, since every traced eager call makes one.
SourceLocation: TypeAlias = tuple[str, int, str, str]  # the user's file, line and function, and the module path
# Adds the dispatch's serial number, and that of its forward dispatch or -1.
Origin: TypeAlias = tuple[SourceLocation, int, int]


class Narrowing(Protocol):
    """A front end's permission to run a node in float16, through which it also hears of an overflow."""

    @property
    def is_wide(self) -> bool:
        """Whether the node must store float32 despite the permission."""

    def overflowed(self) -> Exception | None:
        """Report that a finite value overflowed a store. Returns the error, if any, that the next read must raise."""


@dataclass(frozen=True, eq=False)
class SemanticDispatch:
    """One use of a contract. It is the same on every device. An in-place contract's outputs are among its inputs."""

    contract: Contract
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: Origin | None = None  # set only under a capture or a trace
    narrowing: Narrowing | None = None  # set if the precision pass may run it in float16
    parts: tuple[SemanticDispatch, ...] = ()  # the dispatches that were fused into this one

    @property
    def results(self) -> tuple[View, ...]:
        """The outputs that are new."""
        return () if self.contract.writes else self.outputs
