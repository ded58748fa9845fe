"""A device track is one engine's part of a trace. It turns what enters the engine's queue into events."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from pumice.engine.hooks.hook import GraphPart
from pumice.engine.ir.dispatch import Origin
from pumice.engine.lowering.plan import Plan
from pumice.engine.traces.archive import encode
from pumice.engine.traces.definitions import Definitions, describe_device
from pumice.engine.traces.schema import plain
from pumice.engine.vulkan.queue import KEPT_BATCHES, Queue

_MAX_WAITING = 1024  # events that are not yet in the file
# Timestamps slow down dispatches whose estimated time is below this. A fast GPU beats the estimate tenfold or more.
_SHORT_SECONDS = 2e-3
# So short work that repeats is timed on its first runs, and then once in so many.
_FIRST_RUNS, _EVERY_RUN = 8, 16
_UNKNOWN: Origin = (("", 0, "", ""), -1, -1)

# Where a launch is in its batch: the index of its program, and how many dispatches come before it in that program.
Offset = tuple[int, int]
# A launch that has no event yet: its offset, plan and addresses, and its origins with serials relative to a base.
_Pending = tuple[Offset, Plan, tuple[int, ...], tuple[Any, ...]]


@dataclasses.dataclass(slots=True)
class _Repeated:
    """Work that the file has already: a recorded command buffer, or consecutive launches."""

    number: int  # of the command buffer's definition, or of the first launch
    is_long: bool
    base: int = 0
    offsets: Sequence[Offset] = ()
    runs: int = 0

    def count_run(self) -> bool:
        """Returns whether this run should be timed."""
        self.runs += 1
        return self.is_long or self.runs <= _FIRST_RUNS or not self.runs % _EVERY_RUN


class DeviceTrack:
    """Callers hold the queue's lock.

    Python raises KeyboardInterrupt only at calls and loops. Lists that must stay in step therefore grow by `+=` on
    adjacent lines, or else Ctrl-C could give every later time to the wrong launch.
    """

    def __init__(self, queue: Queue, has_data: bool, write: Callable[[list[str]], None]) -> None:
        self.has_data = has_data
        self._queue, self._write = queue, write
        self._events = [encode(("device", plain(describe_device(queue.device))))]
        self._definitions = Definitions(self._events)
        self._pending: list[_Pending] = []
        self._base: int | None = None  # the first serial in `_pending`
        self._ended = 0  # the number of launch and run events in earlier batches
        self._offsets: list[Offset] = []  # of those in this batch
        self._wants_times = False
        self._known_launches: dict[tuple[_Pending, ...], _Repeated] = {}
        self._known_buffers: dict[object, _Repeated] = {}  # by weak references, which remove their own entries

    def add(self, event: str) -> None:
        """Add an event that is neither a launch nor a run. Frequent ones are formatted, which beats encoding them."""
        if self._pending:
            self._settle()
        self._events.append(event)
        if len(self._events) > _MAX_WAITING:
            self.flush()

    def launched(self, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin | None], start: int = 0) -> None:
        """The launch is in the batch's last program, after `start` other dispatches."""
        relative: tuple[Any, ...] = ()
        for origin in origins:
            location, serial, forward = origin or _UNKNOWN
            if (base := self._base) is None:
                base = self._base = serial
            relative += ((location, serial - base, None if forward < 0 else forward - base),)
        self._pending.append(((len(self._queue.programs) - 1, start), plan, tuple(addresses), relative))

    def ran(self, part: GraphPart) -> None:
        """The part's program is the batch's last."""
        program, _, launches = part
        if not program.is_recorded:  # It may have been made for this one call, so nothing is kept about it.
            start = 0
            for launch in launches:
                self.launched(launch.plan, launch.addresses, [one.origin for one in launch.semantics], start)
                start += len(launch.plan.dispatches)
            if start != program.commands:  # The timestamps would not match the plans, so these launches get none.
                self._settle()
                self._ended, self._offsets = self._ended + len(self._offsets), []
            return
        if self._pending:
            self._settle()
        if (known := self._known_buffers.get(weakref.ref(program))) is None:
            known = _Repeated(self._define_buffer(part), program.seconds > program.commands * _SHORT_SECONDS)
            self._known_buffers[weakref.ref(program, self._known_buffers.pop)] = known
        self._wants_times |= known.count_run()
        self._offsets += ((len(self._queue.programs) - 1, 0),)
        self._events += (f'["run",{known.number}]',)

    def _define_buffer(self, part: GraphPart) -> int:
        plans, sources, described = self._definitions.plans, self._definitions.sources, []
        for launch in part.launches:
            origins = [one.origin or _UNKNOWN for one in launch.semantics]
            numbered = [(sources[location], serial, forward) for location, serial, forward in origins]
            described.append((plans[launch.plan], numbered, launch.addresses))
        return self._definitions.define("baked", described)

    def _settle(self) -> None:
        """Turn the pending launches into events. A loop makes the same ones again, and those take a single event."""
        launches, base = tuple(self._pending), self._base or 0
        if (known := self._known_launches.get(launches)) is not None:
            events = [f'["again",{known.number},{len(launches)},{base - known.base}]']
        else:
            events = [self._launch_event(launch, base) for launch in launches]
            excess = sum([plan.seconds - len(plan.dispatches) * _SHORT_SECONDS for _, plan, _, _ in launches])
            offsets = [launch[0] for launch in launches]
            known = _Repeated(self._ended + len(self._offsets), self.has_data or excess > 0, base, offsets)
        self._wants_times |= known.count_run()
        self._offsets += known.offsets
        self._events += events
        self._pending, self._base = [], None
        if known.runs == 1 and launches and not self.has_data:
            if len(self._known_launches) >= KEPT_BATCHES:
                self._known_launches.clear()
            self._known_launches[launches] = known

    def _launch_event(self, launch: _Pending, base: int) -> str:
        _, plan, addresses, relative = launch
        sources, origins = self._definitions.sources, []
        for location, serial, forward in relative:
            origins.append(f"[{sources[location]},{base + serial},{-1 if forward is None else base + forward}]")
        return f'["launch",{self._definitions.plans[plan]},[{",".join(origins)}],{list(addresses)}]'

    def end_batch(self) -> tuple[int, list[Offset]] | None:
        """The batch is about to be sent. If it should be timed, returns its first event's number and their offsets."""
        if self._pending:
            self._settle()
        first, offsets, wants_times = self._ended, self._offsets, self._wants_times
        self._ended, self._offsets, self._wants_times = first + len(offsets), [], False
        return (first, offsets) if wants_times else None

    def flush(self) -> None:
        """Write the events to the file."""
        if self._pending:
            self._settle()
        if self._events:
            events = self._events[:]
            del self._events[:]  # in place, since the definitions share the list
            self._write(events)
