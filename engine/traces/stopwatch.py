"""Times a queue's batches for the traces that watch it, and collects the timestamps later, without waiting."""

import contextlib
import json
from collections import deque

from pumice.engine.ir.errors import DeviceLostError
from pumice.engine.traces.archive import encode
from pumice.engine.traces.track import PER_DISPATCH, DeviceTrack
from pumice.engine.vulkan.queue import Queue


class Stopwatch:
    """The Tap that all traces of one queue share. Callers hold the queue's lock."""

    def __init__(self, queue: Queue) -> None:
        self.tracks: list[DeviceTrack] = []
        self._queue = queue
        self._can_time = bool(queue.device.tick)
        # The timed submissions that have not been collected, each with the events that its times belong to.
        self._running: deque[tuple[int, list[tuple[DeviceTrack, int, list[int]]]]] = deque()

    def submit(self) -> None:
        queue, timed = self._queue, []
        for track in self.tracks:
            if (events := track.end_batch()) and self._can_time:
                timed.append((track, *events))
            if track.has_data:  # If the driver crashes on this batch, the file must already hold its inputs.
                track.flush()
        try:
            queue.send(bool(timed))
            if timed:
                self._running.append((queue.submitted, timed))
            if self._running:
                self._collect()
        finally:
            for track in self.tracks:  # Without data, the file is written while the device works.
                track.flush()

    def _collect(self) -> None:
        queue, running = self._queue, self._running
        while running and running[0][0] <= queue.finished and queue.failure is None:
            submission, timed = running.popleft()
            if text := queue.times(submission):
                programs, _, times = text.partition("\n")
                for track, first, offsets in timed:
                    track.add(f'["times",{first},{_starts_at(offsets, programs)},{times}]')

    def remove(self, track: DeviceTrack) -> None:
        """Wait for the track's work, and write the rest of its events."""
        queue = self._queue
        if track not in self.tracks:  # The engine was closed first.
            return
        try:
            with contextlib.suppress(RuntimeError, MemoryError):  # The queue keeps its failure for its next user.
                queue.wait(queue.submit())
                self._collect()
        finally:
            self.tracks.remove(track)
            if not self.tracks:
                queue.tap = None
        if isinstance(queue.failure, DeviceLostError):
            track.add(encode(("lost", str(queue.failure))))
        track.flush()

    def close(self) -> None:
        for track in list(self.tracks):
            self.remove(track)


def _starts_at(offsets: list[int], programs: str) -> str:
    """The tick and the command at each offset, as JSON, given those at which each program starts."""
    if offsets == list(range(1, programs.count("["))):  # Each program is one launch or run, as in eager work.
        return programs
    starts, places = json.loads(programs), [divmod(offset, PER_DISPATCH) for offset in offsets]
    return encode([(starts[i - 1][0] + skipped, starts[i - 1][1] + skipped) for skipped, i in places])
