"""What a trace implements in order to hear a thread's work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from pumice.engine.vulkan.queue import MAX_BATCH

if TYPE_CHECKING:
    from pumice.engine.ir.dispatch import Origin, Site
    from pumice.engine.lowering.plan import Launch, Plan
    from pumice.engine.vulkan.queue import Program, Queue

# What the batch does not tell of an eager launch: its site, and for a backward its serial less that of its forward.
Note: TypeAlias = "Site | tuple[Site, int] | tuple[()]"
HELPER: Note = ()  # a launch that has no SemanticDispatch, such as the packing of a weight
NO_NOTES: list[Note | None] = [None] * (MAX_BATCH + 1)  # a batch's, before its first


class Listener:
    """Hears what its thread has just put in a queue, whose lock is held. It changes nothing about how that runs."""

    def noted(self, queue: Queue, note: Note) -> list[Note | None] | None:
        """An eager launch.

        In place of more calls for that queue, the caller may put notes into the list that this returns, each at the
        number of programs in the batch with it.
        """

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin | None]) -> None:
        """A launch that is not eager, or is observed. There is an origin for each SemanticDispatch."""

    def graph_begins(self, queue: Queue, launches: int) -> None:
        """The next so many launches are one run of a captured graph."""

    def ran(self, queue: Queue, baked: Program, launches: Sequence[Launch], words: list[int], begins: int) -> None:
        """A kept command buffer, with what is in it, and the stream of it and the copies around it.

        Unless `begins` is 0, it is the first part of a graph that has so many launches.
        """

    def copied(self, queue: Queue, source: int | None, target: int, size: int) -> None:
        """Bytes moved on the device, or came from the host."""


class Observer:
    """Sees each launch that its thread makes. While one is present, captured graphs run a launch at a time."""

    def before(self, launch: Launch) -> None:
        """The inputs hold their values."""

    def after(self, launch: Launch) -> None:
        """The outputs hold theirs."""
