"""Writes what a thread launches into a trace, one submit at a time."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from pumice.engine.hooks.hook import GraphPart, Hook, Pending
from pumice.engine.ir.dispatch import Origin
from pumice.engine.ir.spec import Array
from pumice.engine.ir.storage import View
from pumice.engine.lowering.plan import Launch, Plan
from pumice.engine.traces.archive import ArchiveWriter, encode
from pumice.engine.traces.privacy import without_folders
from pumice.engine.traces.records import About
from pumice.engine.traces.schema import plain
from pumice.engine.traces.stopwatch import Stopwatch
from pumice.engine.traces.track import DeviceTrack
from pumice.engine.vulkan.queue import Queue


class Writer(Hook):
    """The hook of a trace without data."""

    stepwise = False

    def __init__(self, opener: Callable[[], ArchiveWriter], version: str) -> None:
        self._tracks: dict[Queue, DeviceTrack] = {}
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
        """Start the file. Otherwise the first launch starts it."""
        with self._lock:
            if self._archive is None:
                self._archive = self._opener()
                created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                system = f"{platform.system()} {platform.machine()}"
                about = About(self.stepwise, self._version, platform.python_version(), system, created)
                self._write(None, [encode(("about", plain(about)))])

    def _write(self, device: int | None, events: list[str]) -> None:
        """Move the events, each of which is JSON already, from the list to the file."""
        number, micros = "null" if device is None else device, (time.perf_counter_ns() - self._started) // 1000
        content = f'{{"device":{number},"time":{micros}e-6,"events":[{",".join(events)}]}}'.encode()
        with self._lock:
            self._waiting += (content,)  # Not `append`, after which Ctrl-C could skip the next line.
            del events[:]
            # The garbage collector may close an engine, which writes, in the middle of another write.
            while self._waiting and not self._busy:
                self._guarded(ArchiveWriter.add_events, self._waiting[0])
                del self._waiting[0]  # Only now, so that the next write makes up for one that Ctrl-C stops.

    def _guarded(self, add: Callable[[Any, Any], Any], content: bytes | Array) -> Any:
        """A failed write ends the trace, but not the program. The caller holds the lock."""
        if self._closed:
            return ""
        try:
            self._busy = True
            return add(self._archive, content)
        except OSError as error:  # It is raised when the trace ends, so that the program can finish its step.
            self._closed, self._failure = True, error
            return ""
        finally:
            self._busy = False

    def _track(self, queue: Queue) -> DeviceTrack | None:
        """The queue's track, which starts at its first launch. None if the trace has stopped before that."""
        if (track := self._tracks.get(queue)) is None and not self._closed and os.getpid() == self._process:
            with self._lock:
                self.open()
                track = DeviceTrack(queue, self.stepwise, functools.partial(self._write, self._devices))
                self._devices += 1
                track.flush()
                stopwatch = queue.tap = queue.tap if isinstance(queue.tap, Stopwatch) else Stopwatch(queue)
                stopwatch.tracks.append(track)
                # Closed engines have no tap any more. Dropping them keeps a long trace from holding every one.
                self._tracks = {one: kept for one, kept in self._tracks.items() if one.tap} | {queue: track}
        return track

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin]) -> None:
        if track := self._track(queue):
            track.launched(plan, addresses, origins)

    def launched_eagerly(self, queue: Queue, plan: Plan, addresses: Sequence[int], origin: Origin) -> Pending | None:
        if track := self._tracks.get(queue) or self._track(queue):
            track.pending.append((origin, len(queue.programs), plan, addresses))
        return track.pending if track else None

    def graph_begins(self, queue: Queue, launches: int) -> None:
        if track := self._track(queue):
            track.add(f'["graph",{launches}]')

    def ran(self, queue: Queue, part: GraphPart) -> None:
        if track := self._tracks.get(queue):
            track.ran(part)

    def copied(self, queue: Queue, source: int | None, target: int, size: int) -> None:
        if track := self._tracks.get(queue):
            track.add(f'["copy",{"null" if source is None else source},{target},{size}]')

    def close(self, error: str | None = None) -> None:
        """`error` is what ended the traced block, if anything did."""
        if os.getpid() != self._process or self._archive is None:
            self._closed = True
            return
        try:
            with contextlib.ExitStack() as endings:
                for queue, track in list(self._tracks.items())[::-1]:
                    endings.callback(_end_track, queue, track)
            self._write(None, [encode(("end", error and without_folders(error)))])
            if self._failure is not None:
                raise self._failure
            if not self._closed:
                self._archive.finish()
        finally:
            self._closed = True
            self._tracks.clear()


class DataWriter(Writer):
    """The hook of a trace with data, which also stores each launch's inputs and results."""

    stepwise = True

    def __init__(self, opener: Callable[[], ArchiveWriter], version: str) -> None:
        super().__init__(opener, version)
        self._inputs: dict[Queue, list[tuple[str, int]]] = {}  # of the launch that is about to be made

    def launched(self, queue: Queue, plan: Plan, addresses: Sequence[int], origins: Sequence[Origin]) -> None:
        super().launched(queue, plan, addresses, origins)
        if (inputs := self._inputs.pop(queue, None)) is not None and origins:
            self._tracks[queue].add(encode(("inputs", inputs)))

    def before(self, launch: Launch) -> None:
        if launch.semantics and not self._closed and self._track(queue := _queue_of(launch)):
            self._inputs[queue] = [self._store(view) for view in launch.inputs]

    def after(self, launch: Launch) -> None:
        if launch.semantics and not self._closed and (track := self._track(_queue_of(launch))):
            track.add(encode(("outputs", [self._store(view) for view in launch.outputs])))
            track.flush()

    def _store(self, view: View) -> tuple[str, int]:
        """A large view is stored as its whole storage, so that other views of the same bytes share one copy."""
        storage = view.storage
        start, size = (0, storage.nbytes) if 4 * view.spec.extent >= storage.nbytes else (view.base, view.spec.extent)
        memory = storage.engine.transfers.download(storage.address + start, size)
        with self._lock:
            return self._guarded(ArchiveWriter.add_tensor, memory), view.base - start


def _end_track(queue: Queue, track: DeviceTrack) -> None:
    with queue.lock:
        if isinstance(queue.tap, Stopwatch):
            queue.tap.remove(track)


def _queue_of(launch: Launch) -> Queue:
    queue: Queue = launch.outputs[0].storage.engine.queue
    return queue
