"""What a trace implements in order to hear a thread's work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pumice.engine.dispatch import Launch, Origin
    from pumice.engine.plan import Plan
    from pumice.engine.queue import Program, Queue

# The fields of an eager launch: the three of its origin, its plan and addresses, and the batch's programs with it.
SITE, SERIAL, FORWARD, PLAN, ADDRESSES, PLACE, FIELDS = range(7)


class Listener:
    """Hears what its thread has just put in a queue, whose lock is held. It changes nothing about how that runs."""

    # For any queue, the fields of eager launches in a row. A call for each would cost several times as much.
    notes: Mapping[Queue, list[Any]]

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin | None]) -> None:
        """A launch that is not in the notes. There is an origin for each SemanticDispatch."""

    def graph_begins(self, queue: Queue, launches: int) -> None:
        """The next so many launches are one run of a captured graph."""

    def ran(self, queue: Queue, baked: Program, launches: Sequence[Launch], words: list[int], begins: int) -> None:
        """A kept command buffer, with what is in it, and the stream of it and the copies around it.

        Unless `begins` is 0, it is the first part of a graph that has so many launches.
        """

    def copied(self, queue: Queue, source: int | None, target: int, size: int) -> None:
        """Bytes moved on the device, or came from the host."""
