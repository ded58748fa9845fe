"""The one interface through which traces, checkers and gauges watch what a thread launches."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from pumice.engine.ir.dispatch import Origin
from pumice.engine.lowering.plan import Launch, Plan
from pumice.engine.vulkan.queue import Program, Queue

NO_ORIGIN: Origin = (("", 0, "", ""), -1, -1)
# Eager launches, each with its origin, how many programs the batch held with it, its plan and its addresses.
Pending: TypeAlias = list[tuple[Origin, int, Plan, Sequence[int]]]


def origins_of(launch: Launch) -> list[Origin]:
    return [dispatch.origin or NO_ORIGIN for dispatch in launch.semantics]


class GraphPart(NamedTuple):
    """Consecutive launches of a graph that run as one Program.

    The program is either a command buffer from `Queue.record`, or one that holds the launches' dispatches in order.
    Only hooks read `launches`, so a graph with dynamic sizes may leave it empty while `context.hooks` is empty.
    """

    program: Program
    addresses: Sequence[int]  # for the program's slots; a recorded command buffer has none
    launches: Sequence[Launch]


class Hook:
    """Override the methods that you need, and install the hook with `observe`. The engine holds its lock meanwhile."""

    # Whether `before` and `after` are called. Graphs then run one launch at a time, so that every value can be read.
    stepwise = True

    def before(self, launch: Launch) -> None:
        """The launch is about to run, and its inputs hold their values."""

    def after(self, launch: Launch) -> None:
        """The launch's outputs hold their values."""

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin]) -> None:
        """One launch has entered the batch. It has an origin for each SemanticDispatch, and none if it only packs."""

    def launched_eagerly(self, queue: Queue, plan: Plan, addresses: Sequence[int], origin: Origin) -> Pending | None:
        """`launched` for an eager call, of which there are many. Packing has NO_ORIGIN.

        If this returns a list, the engine may append the batch's later launches to that in place of calling this.
        """
        self.launched(queue, plan, addresses, [] if origin is NO_ORIGIN else [origin])
        return None

    def graph_begins(self, queue: Queue, launches: int) -> None:
        """That many launches follow as one run of a graph, either singly or in parts."""

    def ran(self, queue: Queue, part: GraphPart) -> None:
        """A part of a graph has entered the batch."""

    def copied(self, queue: Queue, source: int | None, target: int, size: int) -> None:
        """A copy has entered the batch. Its source is None if the bytes come from the host."""
