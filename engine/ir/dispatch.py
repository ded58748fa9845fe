"""SemanticDispatch: one use of an operator, the same on every device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from pumice.engine.ir.contract import Contract
from pumice.engine.ir.storage import View

# Plain tuples, since a traced eager call makes one.
SourceLocation: TypeAlias = tuple[str, int, str, str]  # the user's file, line and function, and the module path
Origin: TypeAlias = tuple[SourceLocation, int, int]  # with a serial number, and that of the forward or -1


class Narrowing(Protocol):
    """A front end's leave to run a node in float16, and its way to hear that this went wrong."""

    @property
    def is_wide(self) -> bool:
        """Whether the node must store float32 all the same."""

    def overflowed(self) -> Exception | None:
        """A finite value did not fit a store. Returns the error, if any, that the next read is to raise."""


@dataclass(frozen=True, eq=False)
class SemanticDispatch:
    """One use of a contract. It is the same on every device. An in-place contract's outputs are among its inputs."""

    contract: Contract
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: Origin | None = None  # noted under a capture or a trace
    narrowing: Narrowing | None = None  # if the precision pass may run it in float16
    parts: tuple[SemanticDispatch, ...] = ()  # those that were fused into this one

    @property
    def results(self) -> tuple[View, ...]:
        """The outputs that are new."""
        return () if self.contract.writes else self.outputs

    @property
    def attributes(self) -> dict[str, Any]:
        return self.contract.attributes
