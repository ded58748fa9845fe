"""One engine's part of a trace: puts what it ran into events, and defines what those refer to."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pumice.engine.hooks.listener import NO_NOTES, Note
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import Origin, Site
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.spec import Spec
from pumice.engine.lowering.plan import Launch, Plan
from pumice.engine.traces import records
from pumice.engine.traces.archive import encode
from pumice.engine.traces.records import Layout
from pumice.engine.traces.schema import plain
from pumice.engine.traces.stopwatch import Stopwatch
from pumice.engine.vulkan.bridge import COPY
from pumice.engine.vulkan.devices import Device
from pumice.engine.vulkan.queue import KEPT_BATCHES, Program, Queue
from pumice.shaders.kernel import Kernel

if TYPE_CHECKING:
    from pumice.engine.traces.writer import Writer

_MAX_KNOWN = 2048  # plans, kernels or sites; past that they are forgotten, and described again when they come back
_MAX_WAITING = 1024  # events
# Timestamps between dispatches this short slow them down, so after its first runs a graph, or a batch that comes again,
# is timed only now and then.
_SHORT_SECONDS = 2e-3  # by the cautious guess, which a fast GPU beats tenfold or more
_FIRST_RUNS, _EVERY_RUN = 8, 16
_FIRST_GAPS, _LATER_GAP = (1, 29), 255  # repeats between those that are timed
_UNKNOWN: Origin = (("", 0, "", ""), -1, -1)


@dataclasses.dataclass(slots=True)
class _Baked:
    number: int
    is_long: bool
    runs: int = 0
    words: Sequence[int] = ()  # of its last run, which the next one mostly repeats
    events: str = ""


@dataclasses.dataclass(slots=True)
class _Batch:
    """Eager launches that ended a batch, as a loop will make them again."""

    first: int  # the number of their first event
    serial: int  # the queue's
    programs: list[Program]  # kept alive, so that the same stream means the same plans
    notes: list[Note | None]
    places: list[int]  # that have one
    gaps: Iterator[int]  # how many repeats go untimed after each one that is timed
    untimed: int  # of the next repeats
    head: str = ""

    def __post_init__(self) -> None:
        self.head = f'["again",{self.first},{len(self.places)},'

    def again(self, serial: int) -> str:
        return f"{self.head}{serial - self.serial}]"


class _Heads(dict[tuple[Plan, Site], str]):
    """How the event of an eager launch starts."""

    def __init__(self, make: Callable[[Plan, Site], str]) -> None:
        self._make = make

    def __missing__(self, key: tuple[Plan, Site]) -> str:
        if len(self) >= _MAX_KNOWN:
            self.clear()
        head = self[key] = self._make(*key)
        return head


class Lane:
    """Callers hold the queue's lock."""

    def __init__(self, writer: Writer, queue: Queue, number: int) -> None:
        self.writer = writer
        self.events = [encode(("device", plain(describe_device(queue.device))))]
        self.notes = list(NO_NOTES)  # by place; they come after the events
        self.wants_times = False
        self.inputs: list[tuple[str, int]] | None = None  # of the launch that is about to be made
        self._queue, self._number = queue, number
        self._count = 0  # of the launch and run events that have been submitted
        self._places: list[int] = []  # for each one in the batch, how many programs that held with it
        self._baked: weakref.WeakKeyDictionary[Program, _Baked] = weakref.WeakKeyDictionary()
        self._heads = _Heads(self._head)
        self._batches: dict[bytes, _Batch] = {}  # by their streams
        self._plans: dict[Plan, int] = {}
        self._kernels: dict[Kernel, int] = {}
        self._sites: dict[Site, int] = {}
        self._defined = dict.fromkeys(("plan", "kernel", "source", "baked"), 0)
        self._stopwatch = queue.tap = queue.tap if isinstance(queue.tap, Stopwatch) else Stopwatch(queue)
        self._stopwatch.lanes.append(self)

    def add(self, kind: str, value: Any) -> None:
        self.note(encode((kind, value)))

    def note(self, event: str) -> None:
        if self.notes != NO_NOTES:
            self.settle()
        self.events.append(event)
        if len(self.events) > _MAX_WAITING:
            self.flush()

    def enter(self, event: str, timed: bool) -> None:
        """A launch or a run, which is the batch's last program."""
        if self.notes != NO_NOTES:
            self.settle()
        place = len(self._queue.programs)
        # With no call between them, where Ctrl-C could come and give every later time to the wrong launch.
        self.events += (event,)
        self._places += (place,)
        self.wants_times |= timed

    def ran(self, baked: Program, launches: Sequence[Launch], words: list[int], begins: int) -> None:
        if (known := self._baked.get(baked)) is None:
            is_long = baked.seconds > baked.commands * _SHORT_SECONDS
            known = self._baked[baked] = _Baked(self._describe_baked(launches), is_long)
        if words != known.words:
            events, at = [f'["graph",{begins}]'] * bool(begins), 0
            while at < len(words):
                is_copy = words[at] == COPY
                events.append(f'["copy",{str(words[at + 1 : at + 4])[1:]}' if is_copy else f'["run",{known.number}]')
                at += 4 if is_copy else 1
            known.words, known.events = words, ",".join(events)
        self.enter(known.events, known.is_long or known.runs < _FIRST_RUNS or not known.runs % _EVERY_RUN)
        known.runs += 1

    def _earlier(self, stream: bytes) -> _Batch | None:
        """A batch that has been sent, with this stream and the present notes."""
        known = self._batches.get(stream)
        return known if known is not None and self.notes == known.notes and known.first < self._count else None

    def send_repeat(self) -> bool:
        """The short way for a loop: if the batch is just one that `recall` would refer to and not time, send it."""
        queue = self._queue
        if self._places or (known := self._earlier(queue.stream())) is None or not known.untimed:
            return False
        count = len(known.places)
        self.events += (known.again(queue.serial),)
        self._count += count
        self.notes[:] = NO_NOTES
        known.untimed -= 1
        try:
            queue.send()
        finally:
            events, self.events = self.events, []
            self.writer.write(self._number, events)
        return True

    def recall(self) -> None:
        """The batch is about to be sent. If its notes are those of an earlier one, refer to that."""
        queue, notes = self._queue, self.notes
        if (known := self._earlier(stream := queue.stream())) is not None:
            self.events += (known.again(queue.serial),)
            self._places += known.places
            notes[:] = NO_NOTES
            self.wants_times |= not known.untimed
            known.untimed = known.untimed - 1 if known.untimed else next(known.gaps, _LATER_GAP)
            return
        if len(self._batches) >= KEPT_BATCHES:
            self._batches.clear()
        is_long = sum([one.seconds - one.commands * _SHORT_SECONDS for one in queue.programs]) > 0
        gaps = itertools.repeat(0) if is_long else iter(_FIRST_GAPS)
        before, kept = len(self._places), list(notes)
        self.settle()
        self._batches[stream] = _Batch(
            self._count + before, queue.serial, list(queue.programs), kept, self._places[before:], gaps, next(gaps)
        )

    def settle(self) -> None:
        """Turn the notes into events, which needs the batch."""
        if notes := {place: note for place, note in enumerate(self.notes) if note is not None}:
            queue, heads, events = self._queue, self._heads, []
            addresses = queue.addresses()
            for place, note in notes.items():
                serial, plan = queue.serial + place, queue.programs[place - 1].plan
                assert plan is not None
                if len(note) == 0:
                    events.append(f'["launch",{self.plan(plan)},[],{addresses[place - 1]}]')
                    continue
                site, forward = (note[0], serial - note[1]) if len(note) == 2 else (note, -1)
                events.append(f"{heads[plan, site]}{serial},{forward}]],{addresses[place - 1]}]")
            self._places += notes
            self.events += events
            self.wants_times = True
            self.notes[:] = NO_NOTES

    def _head(self, plan: Plan, site: Site) -> str:
        return f'["launch",{self.plan(plan)},[[{self._source(site)},'

    def end_batch(self) -> tuple[int, list[int]]:
        """It has been sent. Returns the number of its first launch or run event, and the place of each."""
        first, places = self._count, self._places
        self._count, self._places, self.wants_times = first + len(places), [], False
        return first, places

    def flush(self) -> None:
        if self.notes != NO_NOTES:
            self.settle()
        if self.events:
            events, self.events = self.events, []
            self.writer.write(self._number, events)

    def close(self) -> None:
        with self._queue.lock:
            if self.writer.lanes.pop(self._queue, None):
                self._stopwatch.remove(self)

    def _define(self, kind: str, record: Any, known: dict[Any, int] | None = None, key: Any = None) -> int:
        self.events.append(encode((kind, plain(record))))
        number, self._defined[kind] = self._defined[kind], self._defined[kind] + 1
        if known is not None:
            if len(known) >= _MAX_KNOWN:
                known.clear()
            known[key] = number
        return number

    def origins(self, origins: Sequence[Origin | None]) -> list[tuple[int, int, int]]:
        return [(self._source(site), serial, forward) for site, serial, forward in (o or _UNKNOWN for o in origins)]

    def _source(self, site: Site) -> int:
        if (number := self._sites.get(site)) is None:
            file, line, function, module = site
            source = records.Source(file, line, function, linecache.getline(file, line).strip(), module)
            number = self._define("source", source, self._sites, site)
        return number

    def _describe_baked(self, launches: Sequence[Launch]) -> int:
        described = [
            (self.plan(launch.plan), self.origins([one.origin for one in launch.semantics]), launch.addresses)
            for launch in launches
        ]
        return self._define("baked", described)

    def kernel(self, kernel: Kernel) -> int:
        if (number := self._kernels.get(kernel)) is None:
            record = records.KernelRecord(kernel.name, dict(kernel.defines), kernel.generated, kernel.subgroup)
            number = self._define("kernel", record, self._kernels, kernel)
        return number

    def plan(self, plan: Plan) -> int:
        if (number := self._plans.get(plan)) is None:
            number = self._define("plan", self._describe(plan), self._plans, plan)
        return number

    def _describe(self, plan: Plan) -> records.PlanRecord:
        contract, count = plan.contract, len(plan.inputs)
        parts = _parts(contract, count)
        between = contract.specs(plan.inputs)[count : count + len(parts) - 1] if isinstance(contract, Fused) else ()
        return records.PlanRecord(
            parts=tuple(
                records.PartRecord(part.contract.name, part.contract.version, part.contract.attributes, part.operands)
                for part in parts
            ),
            inputs=tuple(map(Layout.of, plan.inputs)),
            between=tuple(map(Layout.of, between)),
            outputs=tuple(map(Layout.of, plan.outputs)),
            writes=contract.writes if contract else (),
            extras=tuple(Layout.of(extra if isinstance(extra, Spec) else extra.spec) for extra in plan.extras),
            commands=tuple(
                records.Command(
                    self.kernel(dispatch.kernel),
                    tuple(records.Binding(b.name, b.slot, b.offset, b.size, b.access) for b in dispatch.bindings),
                    dict(dispatch.push_constants),
                    dispatch.workgroups,
                )
                for dispatch in plan.dispatches
            ),
            tuning=tuple(records.Tuned(c.family, c.key, c.variants, c.chosen) for c in plan.choices),
            flops=plan.flops,
            bytes=plan.bytes,
        )


def _parts(contract: Contract | None, inputs: int) -> tuple[Part, ...]:
    if contract is None:
        return ()
    return contract.parts if isinstance(contract, Fused) else (Part(contract, tuple(range(inputs))),)


def describe_device(device: Device) -> records.DeviceRecord:
    limits = dataclasses.asdict(device.limits) | {"units": device.units, "subgroup": device.subgroup}
    features = tuple(sorted(device.features))
    return records.DeviceRecord(
        device.name, device.vendor, device.kind, device.driver, device.memory, features, limits, device.tick
    )
