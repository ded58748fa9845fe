"""Writes what a thread launches into a trace, one submit at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
import platform
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from pumice.engine.contract import Contract
from pumice.engine.devices import Device
from pumice.engine.dispatch import Launch, Listener, Observer, Origin, Site
from pumice.engine.fusion import Fused, Part
from pumice.engine.plan import Plan
from pumice.engine.queue import Program, Queue
from pumice.engine.spec import Array, Spec
from pumice.engine.storage import View
from pumice.engine.traces import records
from pumice.engine.traces.archive import ArchiveWriter, encode
from pumice.engine.traces.records import About, Layout
from pumice.engine.traces.schema import plain
from pumice.engine.traces.stopwatch import Stopwatch
from pumice.shaders.kernel import Kernel

_MAX_KNOWN = 2048  # plans, kernels or sites; past that they are forgotten, and described again when they come back
_MAX_WAITING = 1024  # events
# Timestamps between dispatches this short slow a graph down, so after its first runs it is timed only now and then.
_SHORT_SECONDS, _FIRST_RUNS, _TIMED_EVERY = 200e-6, 8, 16
_UNKNOWN: Origin = (("", 0, "", ""), -1, -1)


class Writer(Listener, Observer):
    """Listens always. With data it must observe too, which runs each launch alone."""

    def __init__(self, opener: Callable[[], BinaryIO], data: bool, version: Callable[[], str]) -> None:
        self.data = data
        self.lanes: dict[Queue, Lane] = {}
        self._opener, self._version = opener, version
        self._archive: ArchiveWriter | None = None
        self._lock = threading.RLock()
        self._devices = 0
        self._process = os.getpid()
        self._started = time.perf_counter()
        self._failure: OSError | None = None
        self._closed = self._busy = False
        self._waiting: list[str] = []

    def open(self) -> None:
        """The first launch does this, if nobody has."""
        with self._lock:
            if self._archive is None:
                self._archive = ArchiveWriter(self._opener())
                created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                system = f"{platform.system()} {platform.machine()}"
                about = About(self.data, self._version(), platform.python_version(), system, created)
                self.write(None, [encode(("about", plain(about)))])

    def write(self, device: int | None, events: Sequence[str]) -> None:
        """Events are JSON already: the frequent ones are much quicker to format than to encode."""
        seconds, number = time.perf_counter() - self._started, "null" if device is None else device
        with self._lock:
            self._waiting.append(f'{{"device":{number},"time":{seconds:.6f},"events":[{",".join(events)}]}}')
            # The garbage collector may close an engine, which writes, in the middle of another write.
            while self._waiting and not self._busy:
                self._guarded(ArchiveWriter.add_events, self._waiting.pop(0))

    def _guarded(self, add: Callable[[Any, Any], Any], content: str | Array) -> Any:
        """Nothing may follow a member that was written in part."""
        with self._lock:
            if self._closed:
                return ""
            try:
                self._busy = True
                return add(self._archive, content)
            except OSError as error:  # raised when the trace ends, so as not to stop the program inside a step
                self._closed, self._failure = True, error
                return ""
            except BaseException:
                self._closed = True
                raise
            finally:
                self._busy = False

    def _lane(self, queue: Queue) -> Lane | None:
        if (lane := self.lanes.get(queue)) is None and not self._closed and os.getpid() == self._process:
            with self._lock:
                self.open()
                lane = self.lanes[queue] = Lane(self, queue, self._devices)
                self._devices += 1
                lane.flush()
        return lane

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin | None]) -> None:
        if lane := self.lanes.get(queue) or self._lane(queue):
            if len(origins) == 1 and (origin := origins[0]):
                site, serial, forward = origin
                start = lane.starts.get((plan, site)) or lane.start(plan, origin)
                lane.enter(f"{start},{serial},{forward}]],{list(addresses)}]", True)
            else:
                lane.enter(encode(("launch", lane.plan(plan), lane.origins(origins), addresses)), True)
            if lane.inputs is not None:
                lane.add("inputs", lane.inputs)
                lane.inputs = None

    def graph_begins(self, queue: Queue, launches: int) -> None:
        if lane := self._lane(queue):
            lane.note(f'["graph",{launches}]')

    def ran(self, queue: Queue, baked: Program, launches: Sequence[Launch]) -> None:
        if lane := self._lane(queue):
            number, runs = lane.baked.get(baked) or (lane.describe_baked(launches), 0)
            lane.baked[baked] = number, runs + 1
            is_long = baked.seconds > baked.commands * _SHORT_SECONDS
            lane.enter(f'["run",{number}]', is_long or runs < _FIRST_RUNS or not runs % _TIMED_EVERY)

    def copied(self, queue: Queue, source: int | None, target: int, size: int) -> None:
        if lane := self.lanes.get(queue):
            lane.note(f'["copy",{"null" if source is None else source},{target},{size}]')

    def before(self, launch: Launch) -> None:
        if launch.semantics and not self._closed and (lane := self._lane(_queue_of(launch))):
            lane.inputs = [self._store(view) for view in launch.inputs]

    def after(self, launch: Launch) -> None:
        if launch.semantics and not self._closed and (lane := self._lane(_queue_of(launch))):
            outputs = [self._store(view) for view in launch.outputs]
            lane.add("outputs", outputs)
            lane.flush()

    def _store(self, view: View) -> tuple[str, int]:
        """A view of most of its storage refers to all of it, so that the two are stored once."""
        storage = view.storage
        start, size = (0, storage.nbytes) if 4 * view.spec.extent >= storage.nbytes else (view.base, view.spec.extent)
        memory = storage.engine.transfers.download(storage.address + start, size)
        return self._guarded(ArchiveWriter.add_tensor, memory), view.base - start

    def close(self, error: str | None = None) -> None:
        """`error` is what ended the traced block, if anything did."""
        if os.getpid() != self._process or self._archive is None:
            self._closed = True
            return
        try:
            with contextlib.ExitStack() as lanes:
                for lane in list(self.lanes.values())[::-1]:
                    lanes.callback(lane.close)
            self.write(None, [encode(("end", error))])
            if self._failure is not None:
                raise self._failure
            if not self._closed:
                self._archive.finish()
        finally:
            self._closed = True


def _queue_of(launch: Launch) -> Queue:
    return launch.outputs[0].storage.engine.queue


class Lane:
    """One engine's part of a trace. Callers hold its queue's lock."""

    def __init__(self, writer: Writer, queue: Queue, number: int) -> None:
        self.writer = writer
        self.events = [encode(("device", plain(describe_device(queue.device))))]
        self.count = 0  # of the launch and run events that have been submitted
        self.marks: list[tuple[int, int]] = []  # for each one in the batch, the programs and copies up to it
        self.wants_times = False
        self.inputs: list[tuple[str, int]] | None = None  # of the launch that is about to be made
        self.baked: weakref.WeakKeyDictionary[Program, tuple[int, int]] = weakref.WeakKeyDictionary()
        self.starts: dict[tuple[Plan, Site], str] = {}  # of the events of eager launches
        self._queue, self._number = queue, number
        self._plans: dict[Plan, int] = {}
        self._kernels: dict[Kernel, int] = {}
        self._sites: dict[Site, int] = {}
        self._defined = dict.fromkeys(("plan", "kernel", "source", "baked"), 0)
        self._stopwatch = queue.tap = queue.tap if isinstance(queue.tap, Stopwatch) else Stopwatch(queue)
        self._stopwatch.lanes.append(self)

    def add(self, kind: str, value: Any) -> None:
        self.events.append(encode((kind, value)))

    def start(self, plan: Plan, origin: Origin) -> str:
        if len(self.starts) >= _MAX_KNOWN:
            self.starts.clear()
        start = self.starts[plan, origin[0]] = f'["launch",{self.plan(plan)},[[{self.origins([origin])[0][0]}'
        return start

    def enter(self, event: str, timed: bool) -> None:
        """A launch or a run, which is the batch's last program."""
        events, marks = len(self.events), len(self.marks)
        try:
            self.events.append(event)
            self.marks.append(self._queue.position())
        except KeyboardInterrupt:  # one without the other would give every later time to the wrong launch
            del self.events[events:], self.marks[marks:]
            raise
        self.wants_times |= timed

    def note(self, event: str) -> None:
        self.events.append(event)
        if len(self.events) > _MAX_WAITING:
            self.flush()

    def flush(self) -> None:
        if self.events:
            events, self.events = self.events, []
            self.writer.write(self._number, events)

    def close(self) -> None:
        with self._queue.lock:
            if self.writer.lanes.pop(self._queue, None):
                self._stopwatch.remove(self)

    def _define(self, kind: str, record: Any, known: dict[Any, int] | None = None, key: Any = None) -> int:
        self.add(kind, plain(record))
        number, self._defined[kind] = self._defined[kind], self._defined[kind] + 1
        if known is not None:
            if len(known) >= _MAX_KNOWN:
                known.clear()
            known[key] = number
        return number

    def origins(self, origins: Sequence[Origin | None]) -> list[tuple[int, int, int]]:
        found = []
        for origin in origins:
            site, serial, forward = origin or _UNKNOWN
            if (number := self._sites.get(site)) is None:
                file, line, function, module = site
                source = records.Source(file, line, function, linecache.getline(file, line).strip(), module)
                number = self._define("source", source, self._sites, site)
            found.append((number, serial, forward))
        return found

    def describe_baked(self, launches: Sequence[Launch]) -> int:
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
