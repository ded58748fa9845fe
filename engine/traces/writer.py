"""Writes what a thread launches into a trace, one submit at a time."""

from __future__ import annotations

import contextlib
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from pumice.engine.hooks.listener import Listener, Note, Observer
from pumice.engine.ir.dispatch import Origin
from pumice.engine.ir.spec import Array
from pumice.engine.ir.storage import View
from pumice.engine.lowering.plan import Launch, Plan
from pumice.engine.traces import log
from pumice.engine.traces.archive import ArchiveWriter, encode
from pumice.engine.traces.lane import Lane
from pumice.engine.traces.records import About
from pumice.engine.traces.schema import plain
from pumice.engine.vulkan.queue import Program, Queue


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
        self._started = time.perf_counter_ns()
        self._failure: OSError | None = None
        self._closed = self._busy = False
        self._waiting: list[bytes] = []

    def open(self) -> None:
        """The first launch does this, if nobody has."""
        with self._lock:
            if self._archive is None:
                self._archive = ArchiveWriter(self._opener())
                created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                system = f"{platform.system()} {platform.machine()}"
                about = About(self.data, self._version(), platform.python_version(), system, created)
                self.write(None, [encode(("about", plain(about)))])

    def write(self, device: int | None, events: list[str]) -> None:
        line = log.line(device, time.perf_counter_ns() - self._started, events)
        if not self._waiting and self._archive is not None and self._archive.log.add(line):
            return
        with self._lock:
            self._waiting.append(line[: -log.TAIL])
            # The garbage collector may close an engine, which writes, in the middle of another write.
            while self._waiting and not self._busy:
                self._guarded(ArchiveWriter.add_events, self._waiting.pop(0))

    def _guarded(self, add: Callable[[Any, Any], Any], content: bytes | Array) -> Any:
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

    def noted(self, queue: Queue, note: Note) -> list[Note | None] | None:
        if (lane := self._lane(queue)) is None:
            return None
        lane.notes[len(queue.programs)] = note
        return lane.notes

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin | None]) -> None:
        if lane := self._lane(queue):
            lane.enter(encode(("launch", lane.plan(plan), lane.origins(origins), addresses)), True)
            if lane.inputs is not None:
                lane.add("inputs", lane.inputs)
                lane.inputs = None

    def graph_begins(self, queue: Queue, launches: int) -> None:
        if lane := self._lane(queue):
            lane.note(f'["graph",{launches}]')

    def ran(self, queue: Queue, baked: Program, launches: Sequence[Launch], words: list[int], begins: int) -> None:
        if lane := self.lanes.get(queue) or self._lane(queue):
            lane.ran(baked, launches, words, begins)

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
            self._archive.log.close()


def _queue_of(launch: Launch) -> Queue:
    queue: Queue = launch.outputs[0].storage.engine.queue
    return queue
