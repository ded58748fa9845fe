"""Reads a trace that anyone may have written: every value is checked, and memory is counted before it is taken."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pumice.engine.ir.spec import BOOL, Array, Spec
from pumice.engine.traces.archive import MEMORY_LIMIT, ArchiveReader, TraceError
from pumice.engine.traces.owners import Owners
from pumice.engine.traces.privacy import without_usual_homes
from pumice.engine.traces.records import About, DeviceRecord, KernelRecord, Layout, PlanRecord, Source, VerdictRecord
from pumice.engine.traces.schema import build, typed
from pumice.engine.traces.work import Dispatch, Group, Stored

# The most bytes of Python objects that a byte of JSON may take, and that a launch, member, operand or command may.
_PER_JSON_BYTE, _PER_ITEM = 40, 256
_MAX_SECONDS = 1e9

Item = TypeVar("Item")


class LimitError(TraceError):
    """Going on would take more memory than the caller allowed."""


class Contents:
    """All of a trace but its tensors, which are read when asked for."""

    def __init__(self, path: str | os.PathLike[str], memory_limit: int = MEMORY_LIMIT) -> None:
        if isinstance(memory_limit, bool) or not isinstance(memory_limit, int) or memory_limit <= 0:
            raise ValueError(f"memory_limit must be a positive whole number of bytes, not {memory_limit!r}")
        self.path = Path(path).absolute()
        self.memory_limit = memory_limit
        self.archive = ArchiveReader(self.path)
        self.version = self.archive.read_version()
        self.devices: list[DeviceRecord] = []
        self.verdicts: list[tuple[DeviceRecord, VerdictRecord]] = []
        self.groups: list[Group] = []
        self.dispatches: list[Dispatch] = []
        self.complete = False  # the writer closed it
        self.lost: str | None = None  # what the engine said of a lost device
        self.error: str | None = None  # the exception that ended the traced block
        self.runs = 0  # of captured graphs
        self._kept = 0
        try:
            self.about = self._read()
        except LimitError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            problem = error if isinstance(error, TraceError) else f"an event is malformed ({str(error)[:200]})"
            raise TraceError(f"{self.path} is damaged: {problem}") from None

    def require(self, size: int, purpose: str) -> None:
        if self._kept + size > self.memory_limit:
            raise LimitError(
                f"{self.path}: {purpose} may need {self._kept + size:,} bytes of memory, and the limit is "
                f"{self.memory_limit:,}. If you trust the file, raise memory_limit (--memory-limit)."
            )

    def keep(self, size: int) -> None:
        self.require(size, "reading it")
        self._kept += size

    def _read(self) -> About:
        about: About | None = None
        tracks: list[_TrackReader] = []
        tensors = 0
        for at, content in self.archive.events(lambda size: self.require(size * _PER_JSON_BYTE, "reading it")):
            self.keep(_PER_ITEM * (len(self.archive.tensors) - tensors))
            tensors = len(self.archive.tensors)
            member = json.loads(content)
            now = _seconds(typed(member["time"], float, "time"))
            for kind, *values in member["events"]:
                if self.complete or (about is None) != (kind == "about"):
                    raise TraceError(f"an event at byte {at:,} is out of order")
                if kind in ("about", "device", "verdict", "kernel", "source", "plan", "baked", "lost"):
                    self.keep(len(json.dumps(values)) * _PER_JSON_BYTE // 2)
                if kind == "about":
                    about = build(About, values[0], "about")
                elif kind == "end":
                    error = typed(values[0], str | None, kind)
                    self.complete, self.error = True, error and without_usual_homes(error)
                elif kind == "lost":
                    self.lost = typed(values[0], str, kind)
                elif kind == "verdict":
                    self.verdicts.append((_pick(self.devices, member["device"]), build(VerdictRecord, values[0], kind)))
                elif kind == "device" and member["device"] == len(tracks):
                    self.devices.append(build(DeviceRecord, values[0], "device"))
                    tracks.append(_TrackReader(self, self.devices[-1]))
                else:
                    _pick(tracks, member["device"]).read(kind, values, now)
        if about is None:
            raise TraceError("it ends before its first event")
        for track in tracks:
            track.finish()
        return about

    def values(self, layouts: Sequence[Layout], stored: Sequence[Stored]) -> list[Array]:
        """Read-only, with the strides that they had on the device."""
        specs = [layout.spec() for layout in layouts]
        return [spec.as_array(memory) for spec, memory in zip(specs, self.memories(specs, stored), strict=True)]

    def memories(self, specs: Sequence[Spec], stored: Sequence[Stored]) -> list[Array]:
        self.require(sum(self.archive.tensors[name][1] for name, _ in stored) * 2, "a dispatch's tensors")
        found = []
        for spec, (name, start) in zip(specs, stored, strict=True):
            memory = np.frombuffer(self.archive.tensor(name), np.uint8)[start : start + spec.extent]
            found.append(np.minimum(memory, 1) if spec.dtype == BOOL else memory)
        return found


def _pick(items: Sequence[Item], number: Any) -> Item:
    if type(number) is not int or not 0 <= number < len(items):
        raise TraceError(f"an event refers to number {ascii(number)[:40]} of something that has {len(items)}")
    return items[number]


def _whole(numbers: Any) -> list[int]:
    if type(numbers) is not list or not all(type(n) is int and -(2**64) < n < 2**64 for n in numbers):
        raise TraceError(f"expected whole numbers, not {ascii(numbers)[:80]}")
    return numbers


def _seconds(value: float) -> float:
    if not 0 <= value < _MAX_SECONDS:
        raise TraceError(f"{value} is not a time")
    return value


class _Plan(NamedTuple):
    record: PlanRecord
    spans: list[tuple[int, int]]  # the bytes that each slot covers, from its address


class _Launch(NamedTuple):
    plan: _Plan
    origins: list[tuple[Source, int, int]]
    addresses: list[int]


class _Entry(NamedTuple):
    """A launch or a run."""

    work: _Launch | int  # for a run, the number of its recorded command buffer
    groups: list[Group]
    kin: Hashable  # equal for entries that did the same work


class _TrackReader:
    """Reads the events of one engine."""

    def __init__(self, contents: Contents, device: DeviceRecord) -> None:
        self.contents, self.device = contents, device
        _seconds(device.tick)
        self.kernels: list[KernelRecord] = []
        self.sources: list[Source] = []
        self.plans: list[_Plan] = []
        self.recorded: list[list[_Launch]] = []
        self.entries: list[_Entry] = []
        self.owners: Owners[Group] = Owners()
        self.packings: dict[int, Group] = {}  # by the address that they wrote, until an operator reads it
        self.serials: dict[int, Dispatch] = {}
        self.backwards: list[tuple[Dispatch, int]] = []
        self.run, self.left = 0, 0  # the run of a graph, and its launches that are still to come
        self.zero: tuple[int, float] | None = None  # a tick, and the time on the host near it

    def read(self, kind: Any, values: list[Any], now: float) -> None:
        match kind, values:
            case "launch", _:
                self.enter(self.launch(values), len(self.entries), now)
            case "again", [_, _, _]:
                self.again(now, *_whole(values))
            case "run", [number]:
                groups = [self.add(launch, now) for launch in _pick(self.recorded, number)]
                self.entries.append(_Entry(number, groups, ("run", number)))
                self.contents.keep(_PER_ITEM)
            case "times", [first, starts, base, ticks, str(barriers)]:
                self.time(first, starts, _whole([base])[0], _whole(ticks), barriers)
            case "copy", [source, target, size]:
                self.contents.keep(_PER_ITEM)
                self.owners.copy(source and _whole([source])[0], *_whole([target, size]))
            case "graph", [count]:
                self.link()
                self.run, self.left = self.contents.runs, _whole([count])[0]
                self.contents.runs += 1
            case "inputs", [stored]:
                group = self.entries[-1].groups[-1]
                group.inputs = self.stored(stored, group.plan.inputs)
            case "outputs", [stored]:
                group = self.entries[-1].groups[-1]
                group.outputs = self.stored(stored, group.plan.results)
            case "kernel", [record]:
                self.kernels.append(build(KernelRecord, record, "kernel"))
            case "source", [record]:
                source = build(Source, record, "source")  # Earlier writers kept absolute paths.
                file, text = without_usual_homes(source.file), without_usual_homes(source.text)
                self.sources.append(dataclasses.replace(source, file=file, text=text))
            case "plan", [record]:
                self.plans.append(self.plan(build(PlanRecord, record, "plan")))
            case "baked", [launches]:
                self.recorded.append([self.launch(launch) for launch in launches])
            case _:
                raise TraceError(f"{ascii(kind)[:40]} with {len(values)} values is not an event")

    def plan(self, plan: PlanRecord) -> _Plan:
        specs = [layout.spec() for layout in (*plan.inputs, *plan.outputs, *plan.extras)]
        for layout in plan.between:
            layout.spec()
        if len(plan.between) != max(len(plan.parts) - 1, 0) or not plan.results:
            raise TraceError("a plan's results do not match its parts")
        for i, part in enumerate(plan.parts):
            for operand in part.operands:
                _pick(range(len(plan.inputs) + i), operand)
        for written in plan.writes:
            _pick(plan.inputs, written)
        for command in plan.commands:
            _pick(self.kernels, command.kernel)
            for binding in command.bindings:
                _pick(specs, binding.slot)
        return _Plan(plan, [(spec.low * spec.dtype.itemsize, spec.extent) for spec in specs])

    def launch(self, values: Any) -> _Launch:
        number, origins, addresses = values
        plan = _pick(self.plans, number)
        if len(origins) != len(plan.record.parts) or len(_whole(addresses)) != len(plan.spans):
            raise TraceError("a launch does not match its plan")
        sources = [(_pick(self.sources, source), serial, forward) for source, serial, forward in map(_whole, origins)]
        return _Launch(plan, sources, addresses)

    def enter(self, launch: _Launch, kin: Hashable, now: float) -> None:
        self.contents.keep(_PER_ITEM * (1 + len(launch.origins)))
        self.entries.append(_Entry(launch, [self.add(launch, now)], kin))

    def again(self, now: float, first: int, count: int, shift: int) -> None:
        if not 0 <= first < first + count <= len(self.entries):
            raise TraceError("launches are repeated that were not made")
        for launch, _, kin in self.entries[first : first + count]:
            if isinstance(launch, int):
                raise TraceError("a run is repeated as a launch")
            origins = [
                (source, serial + shift, forward if forward < 0 else forward + shift)
                for source, serial, forward in launch.origins
            ]
            self.enter(launch._replace(origins=origins), kin, now)

    def add(self, launch: _Launch, now: float) -> Group:
        (plan, spans), contents = launch.plan, self.contents
        contents.keep(_PER_ITEM * (2 + len(plan.parts) + len(plan.commands) + len(spans)))
        if self.left <= 0:
            self.link()
        group = Group(plan, self.device, self.kernels, self.run if self.left > 0 else None, now)
        self.left -= 1
        inputs, operands = len(plan.inputs), len(plan.inputs) + len(plan.outputs)
        if not plan.parts:
            self.packings[launch.addresses[operands - 1]] = group
            return group
        ranges = [(at + low, at + high) for at, (low, high) in zip(launch.addresses, spans, strict=True)]
        group.makers = tuple([self.owners.read(*one) for one in ranges[:inputs]])
        for slot in (*range(inputs, operands), *plan.writes):
            self.owners.write(*ranges[slot], group)
        if self.packings:
            group.packings = tuple(h for at in launch.addresses[operands:] if (h := self.packings.pop(at, None)))
        for member, (source, serial, forward) in enumerate(launch.origins):
            self.serials[serial] = dispatch = Dispatch(
                len(contents.dispatches), group, member, source, serial, forward >= 0
            )
            contents.dispatches.append(dispatch)
            group.members.append(dispatch)
            if forward >= 0:
                self.backwards.append((dispatch, forward))
        contents.groups.append(group)
        return group

    def link(self) -> None:
        """Find each backward's forward. In a graph that must wait for the run's end, since either may come first."""
        for dispatch, forward in self.backwards:
            dispatch.forward = self.serials.get(forward)
        self.backwards.clear()

    def stored(self, given: Any, layouts: Sequence[Layout]) -> tuple[Stored, ...]:
        self.contents.keep(_PER_ITEM * len(layouts))
        stored: tuple[Stored, ...] = typed(given, tuple[tuple[str, int], ...], "a tensor")
        for (name, start), layout in zip(stored, layouts, strict=True):
            _, size = self.contents.archive.tensors.get(name, (0, -1))
            if not 0 <= start <= size - layout.spec().extent:
                raise TraceError(f"the values of a {layout} tensor are missing")
        return stored

    def time(self, first: Any, starts: Any, base: int, ticks: list[int], barriers: str) -> None:
        tick = self.device.tick
        for number, (stamp, command) in enumerate(map(_whole, starts), first):
            groups = _pick(self.entries, number).groups
            for group in groups:
                count = len(group.plan.commands)
                own, flags = ticks[stamp : stamp + count + 1], barriers[command : command + count]
                if group.measured or min(stamp, command) < 0 or len(own) != count + 1 or len(flags) != count:
                    raise TraceError("timestamps do not match their dispatches")
                self.zero = self.zero or (base + own[0], group.start)
                # Each command buffer ends with a barrier, which the first dispatch of the next has waited for.
                if count and group is groups[0] and (command == 0 or isinstance(self.entries[number].work, int)):
                    flags = "1" + flags[1:]
                group.start = self.zero[1] + (base + own[0] - self.zero[0]) * tick
                group.times = tuple([max(own[i + 1] - own[i], 0) * tick for i in range(count)])
                group.barriers, group.measured = flags, True
                stamp, command = stamp + count + 1, command + count

    def finish(self) -> None:
        """Give work that was not timed the times of its latest timed run."""
        self.link()
        timed: dict[Hashable, list[Group]] = {}
        end = 0.0
        for _, groups, kin in self.entries:
            if groups and groups[0].measured:
                timed[kin] = groups
            elif kin in timed:
                for group, model in zip(groups, timed[kin], strict=True):
                    group.times, group.barriers = model.times, model.barriers
            for group in groups:
                group.start = max(group.start, end)
                end = group.start + sum(group.times or ())
