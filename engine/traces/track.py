"""A device track is one engine's part of a trace. It turns what enters the engine's queue into events."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from pumice.engine.hooks.hook import GraphPart, Pending, origins_of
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
_FIRST_RUNS, _EVERY_RUN = 8, 128

# A launch's offset in its batch is the number of its program, from 1, plus this for each earlier dispatch in that.
PER_DISPATCH = 1 << 32


@dataclasses.dataclass(slots=True)
class _Repeated:
    """Work that the file has already: a recorded command buffer, or consecutive launches."""

    number: int  # of the command buffer's definition, or of the first launch
    is_long: bool
    base: int = 0  # the launches' highest serial
    pattern: object = None  # what launches at the same addresses must have in common with these to repeat them
    offsets: Sequence[int] = ()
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
        self.pending: Pending = []  # The launches that have no event yet. The engine may hold this very list.
        self._ended = 0  # the number of launch and run events in earlier batches
        self._offsets: list[int] = []  # of those in this batch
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
        events = self._launch_events([plan], [self._numbered(origins)], [addresses])
        self._enter(_Repeated(0, True), events, [len(self._queue.programs)])

    def ran(self, part: GraphPart) -> None:
        """The part's program is the batch's last."""
        program, number = part.program, len(self._queue.programs)
        if self.pending:
            self._settle()
        if program.is_recorded:
            if (known := self._known_buffers.get(weakref.ref(program))) is None:
                known = _Repeated(self._define_buffer(part), program.seconds > program.commands * _SHORT_SECONDS)
                self._known_buffers[weakref.ref(program, self._known_buffers.pop)] = known
            self._enter(known, [f'["run",{known.number}]'], [number])
        elif part.launches:  # The program may have been made for this one call, so only its launches are remembered.
            plans = [launch.plan for launch in part.launches]
            addresses = tuple([launch.addresses for launch in part.launches])
            origins = list(map(origins_of, part.launches))
            *starts, commands = itertools.accumulate([len(plan.dispatches) for plan in plans], initial=0)
            offsets = [number + start * PER_DISPATCH for start in starts]
            if not self._repeats(addresses, pattern := (offsets, plans, origins), 0, plans):
                events = self._launch_events(plans, map(self._numbered, origins), addresses)
                self._add_launches(addresses, pattern, 0, offsets, events)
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
        origins, offsets, plans, addresses = zip(*self.pending, strict=True)
        locations, serials, forwards = zip(*origins, strict=True)
        # Serials rise. So if there is no gap, no packing and no backward, the last of them gives all the numbers.
        base, count, numbers = serials[-1], len(plans), None
        if base - serials[0] != count - 1 or -1 in serials or forwards.count(-1) < count:
            base = max(serials)
            numbers = [None if number < 0 else number - base for number in serials + forwards]
        # The batch's bytes stand for the launches' addresses, and are much quicker to compare.
        if not self._repeats(key := self._queue.stream(), pattern := (offsets, plans, locations, numbers), base, plans):
            sources = self._definitions.sources
            numbered = [f"[{sources[at]},{serial},{forward}]" if serial > 0 else "" for at, serial, forward in origins]
            self._add_launches(key, pattern, base, offsets, self._launch_events(plans, numbered, addresses))

    def _repeats(self, key: Hashable, pattern: object, base: int, plans: Iterable[Plan]) -> bool:
        """If earlier launches had the same key and pattern, add the one event that stands for these."""
        if (known := self._known_launches.get(key)) is None or known.pattern != pattern:
            return False
        if known.runs == _FIRST_RUNS:  # Until now they were timed in any case.
            known.is_long = sum([plan.seconds - len(plan.dispatches) * _SHORT_SECONDS for plan in plans]) > 0
        self._enter(known, [f'["again",{known.number},{len(known.offsets)},{base - known.base}]'], known.offsets)
        return True

    def _add_launches(
        self, key: Hashable, pattern: object, base: int, offsets: Sequence[int], events: list[str]
    ) -> None:
        """Add the events of consecutive launches, and remember them for `_repeats`."""
        known = _Repeated(self._ended + len(self._offsets), False, base, pattern, offsets)
        self._enter(known, events, offsets)
        if len(self._known_launches) >= KEPT_BATCHES:
            self._known_launches.clear()
        self._known_launches[key] = known

    def _enter(self, work: _Repeated, events: list[str], offsets: Sequence[int]) -> None:
        """Add the events of some work. Any pending launches are that work, since all other work settles them first."""
        work.runs += 1
        self._wants_times |= work.is_long or work.runs <= _FIRST_RUNS or not work.runs % _EVERY_RUN
        self._offsets += offsets
        self._events += events
        del self.pending[:]

    def _numbered(self, origins: Sequence[Origin]) -> str:
        sources = self._definitions.sources
        return ",".join([f"[{sources[location]},{serial},{forward}]" for location, serial, forward in origins])

    def _launch_events(
        self, plans: Iterable[Plan], origins: Iterable[str], addresses: Iterable[Sequence[int]]
    ) -> list[str]:
        numbers, launches = self._definitions.plans, zip(plans, origins, addresses, strict=True)
        return [f'["launch",{numbers[plan]},[{numbered}],{list(slots)}]' for plan, numbered, slots in launches]

    def end_batch(self) -> tuple[int, list[int]] | None:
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
