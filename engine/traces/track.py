"""A device track is one engine's part of a trace. It turns what enters the engine's queue into events."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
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
_FIRST_RUNS, _EVERY_RUN = 8, 32

# Where a launch is in its batch: the number of its program, from 1, and the dispatches before it in that program.
Offset = tuple[int, int]
_Launch = tuple[Offset, Plan, Sequence[int], Sequence[Origin]]


@dataclasses.dataclass(slots=True)
class _Repeated:
    """Work that the file has already: a recorded command buffer, or consecutive launches."""

    number: int  # of the command buffer's definition, or of the first launch
    is_long: bool
    base: int = 0  # the launches' highest serial
    pattern: object = None  # what launches at the same addresses must have in common with these to repeat them
    offsets: Sequence[Offset] = ()
    runs: int = 0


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
        self._verdicts: Mapping[str, object] = {}  # those that are in the events
        # Four items for each eager launch that has no event yet: how many programs the batch held with it, its plan,
        # its addresses, and its Origin or None. A flat list is the quickest to fill and to compare.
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

    def launched(self, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin]) -> None:
        """The launch is the batch's last program. It is always timed."""
        if self.pending:
            self._settle()
        event = self._launch_event(plan, addresses, origins)
        self._enter(_Repeated(0, True), [event], [(len(self._queue.programs), 0)])

    def ran(self, part: GraphPart) -> None:
        """The part's program is the batch's last."""
        program, number = part.program, len(self._queue.programs)
        if self.pending:
            self._settle()
        if program.is_recorded:
            if (known := self._known_buffers.get(weakref.ref(program))) is None:
                known = _Repeated(self._define_buffer(part), program.seconds > program.commands * _SHORT_SECONDS)
                self._known_buffers[weakref.ref(program, self._known_buffers.pop)] = known
            self._enter(known, [f'["run",{known.number}]'], [(number, 0)])
        elif part.launches:  # The program may have been made for this one call, so only its launches are remembered.
            plans = [launch.plan for launch in part.launches]
            addresses = tuple([launch.addresses for launch in part.launches])
            origins = list(map(origins_of, part.launches))
            *starts, commands = itertools.accumulate([len(plan.dispatches) for plan in plans], initial=0)
            offsets = [(number, start) for start in starts]
            self._repeat(addresses, (offsets, plans, origins), 0, zip(offsets, plans, addresses, origins, strict=True))
            if commands != program.commands:  # The timestamps would not match the plans, so none are taken.
                self._ended, self._offsets = self._ended + len(self._offsets), []

    def _define_buffer(self, part: GraphPart) -> int:
        plans, sources, described = self._definitions.plans, self._definitions.sources, []
        for launch in part.launches:
            numbered = [(sources[location], serial, forward) for location, serial, forward in origins_of(launch)]
            described.append((plans[launch.plan], numbered, launch.addresses))
        return self._definitions.define("baked", described)

    def _settle(self) -> None:
        """Turn the pending launches into events."""
        pending = self.pending
        locations, serials, forwards = zip(*[origin or (None, 0, -1) for origin in pending[3::4]], strict=True)
        base = max(serials)
        backwards = max(forwards) >= 0 and [None if forward < 0 else forward - base for forward in forwards]
        order = [serial - base if serial else None for serial in serials]
        pattern = pending[0::4], pending[1::4], locations, order, backwards
        # The batch's bytes stand for the launches' addresses, and are much quicker to compare.
        self._repeat(self._queue.stream(), pattern, base, _unflatten(pending))

    def _repeat(self, key: Hashable, pattern: object, base: int, launches: Iterable[_Launch]) -> None:
        """Add consecutive launches. If earlier ones had the same key and pattern, these take a single event."""
        if (known := self._known_launches.get(key)) is not None and known.pattern == pattern:
            event = f'["again",{known.number},{len(known.offsets)},{base - known.base}]'
            self._enter(known, [event], known.offsets)
            return
        offsets, plans, addresses, origins = zip(*launches, strict=True)
        excess = sum([plan.seconds - len(plan.dispatches) * _SHORT_SECONDS for plan in plans])
        known = _Repeated(self._ended + len(self._offsets), excess > 0, base, pattern, offsets)
        self._enter(known, list(map(self._launch_event, plans, addresses, origins)), offsets)
        if len(self._known_launches) >= KEPT_BATCHES:
            self._known_launches.clear()
        self._known_launches[key] = known

    def _enter(self, work: _Repeated, events: list[str], offsets: Sequence[Offset]) -> None:
        """Add the events of some work. Any pending launches are that work, since all other work settles them first."""
        work.runs += 1
        self._wants_times |= work.is_long or work.runs <= _FIRST_RUNS or not work.runs % _EVERY_RUN
        self._offsets += offsets
        self._events += events
        self.pending = []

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
        if (verdicts := self._queue.device.verdicts) is not self._verdicts:
            new = [one for path, one in verdicts.items() if one.feature and path not in self._verdicts]
            self._events += [encode(("verdict", plain(one))) for one in new]
            self._verdicts = verdicts
        if self._events:
            self._write(self._events)  # which empties the list


def _unflatten(pending: list[Any]) -> Iterator[_Launch]:
    for at in range(0, len(pending), 4):
        program, plan, addresses, origin = pending[at : at + 4]
        yield (program, 0), plan, addresses, [origin] if origin else []
