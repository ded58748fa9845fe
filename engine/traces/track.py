"""A device track is one engine's part of a trace. It turns what enters the engine's queue into events."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pumice.engine.hooks.hook import GraphPart, origins_of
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

# Where a launch is in its batch: the number of its program, from 1, and the dispatches before it in that program.
Offset = tuple[int, int]


@dataclasses.dataclass(slots=True)
class _Repeated:
    """Work that the file has already: a recorded command buffer, or consecutive launches."""

    number: int  # of the command buffer's definition, or of the first launch
    is_long: bool
    base: int = 0  # the first launch's serial
    pattern: tuple[Any, ...] = ()  # what launches at the same addresses must have in common with these to repeat them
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
        # Four items for each launch that has no event yet: how many programs the batch held with it, its plan, its
        # addresses and its origins. The writer adds them directly, which saves a call for each launch.
        self.pending: list[Any] = []
        self._ended = 0  # the number of launch and run events in earlier batches
        self._offsets: list[Offset] = []  # of those in this batch
        self._wants_times = False
        self._known_launches: dict[Hashable, _Repeated] = {}  # by their addresses
        self._known_buffers: dict[object, _Repeated] = {}  # by weak references, which remove their own entries

    def add(self, event: str) -> None:
        """Add an event that is neither a launch nor a run. Frequent ones are formatted, which beats encoding them."""
        if self.pending:
            self._settle()
        self._events.append(event)
        if len(self._events) > _MAX_WAITING:
            self.flush()

    def ran(self, part: GraphPart) -> None:
        """The part's program is the batch's last."""
        program = part.program
        if self.pending:
            self._settle()
        if not program.is_recorded:
            self._ran_unrecorded(part)
            return
        if (known := self._known_buffers.get(weakref.ref(program))) is None:
            known = _Repeated(self._define_buffer(part), program.seconds > program.commands * _SHORT_SECONDS)
            self._known_buffers[weakref.ref(program, self._known_buffers.pop)] = known
        self._wants_times |= known.count_run()
        self._offsets += ((len(self._queue.programs), 0),)
        self._events += (f'["run",{known.number}]',)

    def _ran_unrecorded(self, part: GraphPart) -> None:
        """The program may have been made for this one call, so only its launches are written and remembered."""
        program, _, launches = part
        pending: list[Any] = []
        for launch in launches:
            pending += len(self._queue.programs), launch.plan, launch.addresses, origins_of(launch)
        *starts, commands = itertools.accumulate([len(launch.plan.dispatches) for launch in launches], initial=0)
        if pending:
            self._add_launches(pending, tuple(pending[2::4]), starts)
        if commands != program.commands:  # The timestamps would not match the plans, so none are taken so far.
            self._ended, self._offsets = self._ended + len(self._offsets), []

    def _define_buffer(self, part: GraphPart) -> int:
        plans, sources, described = self._definitions.plans, self._definitions.sources, []
        for launch in part.launches:
            numbered = [(sources[location], serial, forward) for location, serial, forward in origins_of(launch)]
            described.append((plans[launch.plan], numbered, launch.addresses))
        return self._definitions.define("baked", described)

    def _settle(self) -> None:
        """Turn the pending launches into events. The batch holds their addresses, and is quick to compare."""
        self._add_launches(self.pending, self._queue.stream())

    def _add_launches(self, pending: list[Any], key: Hashable, starts: Sequence[int] = ()) -> None:
        """Empties `pending`. A loop makes the same launches again, and those then take a single event."""
        programs, plans, origins = pending[0::4], pending[1::4], pending[3::4]
        flat = list(itertools.chain(*origins))
        base = flat[0][1] if flat else 0
        relative = [(at, serial - base, None if forward < 0 else forward - base) for at, serial, forward in flat]
        pattern = programs, plans, relative
        if (known := self._known_launches.get(key)) is not None and known.pattern == pattern:
            events = [f'["again",{known.number},{len(plans)},{base - known.base}]']
        else:
            events = list(map(self._launch_event, plans, pending[2::4], origins))
            excess = sum([plan.seconds - len(plan.dispatches) * _SHORT_SECONDS for plan in plans])
            offsets = list(zip(programs, starts or itertools.repeat(0), strict=False))
            known = _Repeated(self._ended + len(self._offsets), self.has_data or excess > 0, base, pattern, offsets)
        self._wants_times |= known.count_run()
        self._offsets += known.offsets
        self._events += events
        del pending[:]
        if known.runs == 1 and not self.has_data:
            if len(self._known_launches) >= KEPT_BATCHES:
                self._known_launches.clear()
            self._known_launches[key] = known

    def _launch_event(self, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin]) -> str:
        sources, numbered = self._definitions.sources, []
        for location, serial, forward in origins:
            numbered.append(f"[{sources[location]},{serial},{forward}]")
        return f'["launch",{self._definitions.plans[plan]},[{",".join(numbered)}],{list(addresses)}]'

    def end_batch(self) -> tuple[int, list[Offset]] | None:
        """The batch is about to be sent. If it should be timed, returns its first event's number and their offsets."""
        if self.pending:
            self._settle()
        first, offsets, wants_times = self._ended, self._offsets, self._wants_times
        self._ended, self._offsets, self._wants_times = first + len(offsets), [], False
        return (first, offsets) if wants_times else None

    def flush(self) -> None:
        """Write the events to the file."""
        if self.pending:
            self._settle()
        if self._events:
            events = self._events[:]
            del self._events[:]  # in place, since the definitions share the list
            self._write(events)
