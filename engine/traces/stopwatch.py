"""Times a queue's batches for the traces that listen to it, and collects the timestamps later, with no wait."""

from __future__ import annotations

import contextlib
import json
from collections import deque
from typing import TYPE_CHECKING

from pumice.engine.hooks.listener import NO_NOTES
from pumice.engine.ir.errors import DeviceLostError
from pumice.engine.vulkan.queue import Queue

if TYPE_CHECKING:
    from pumice.engine.traces.lane import Lane


class Stopwatch:
    """A queue's Tap. Callers hold the queue's lock."""

    def __init__(self, queue: Queue) -> None:
        self.lanes: list[Lane] = []
        self._queue = queue
        self._can_time = bool(queue.device.tick)
        self._is_sending = False  # still, if Ctrl-C came before the lanes heard that their batch had gone
        # For each lane in a timed batch: the ticket, the batch's programs, and the lane's first event and its places.
        self._running: deque[tuple[int, int, Lane, int, list[int]]] = deque()

    def submit(self) -> None:
        queue, timed = self._queue, False
        has_times = self._running and self._running[0][0] <= queue.finished
        if len(self.lanes) == 1 and not has_times and not self._is_sending and self.lanes[0].send_repeat():
            return
        for lane in self.lanes:
            if lane.writer.data:  # a driver that crashes on this batch must not take its inputs with it
                lane.flush()
            if lane.notes != NO_NOTES:
                lane.recall()
            if lane.wants_times:
                timed = self._can_time
        ticket, programs = queue.submitted, len(queue.programs)
        if self._is_sending:  # their places are those of two batches, which no times would fit
            timed = False
        try:
            self._is_sending = True
            queue.send(timed)
        finally:
            # Without data, the events are written while the device works.
            try:
                if queue.submitted != ticket:
                    for lane in self.lanes:
                        first, places = lane.end_batch()
                        if timed and places:
                            self._running.append((queue.submitted, programs, lane, first, places))
                self._is_sending = False
                if self._running:
                    self._collect()
            finally:
                for lane in self.lanes:
                    lane.flush()

    def settle(self) -> None:
        for lane in self.lanes:
            lane.settle()

    def _collect(self) -> None:
        queue, running, known, text = self._queue, self._running, 0, ""
        while running and running[0][0] <= queue.finished and queue.failure is None:
            ticket, programs, lane, first, places = running.popleft()
            if ticket != known:
                known, text = ticket, queue.times(ticket)
            if text:
                starts, _, times = text.partition("\n")
                if len(places) != programs:  # the others are another thread's, or from before the trace began
                    starts = str(list(map([None, *json.loads(starts)].__getitem__, places)))
                lane.events.append(f'["times",{first},{starts},{times}]')

    def remove(self, lane: Lane) -> None:
        """Let the lane's work end, and write the rest of it down."""
        queue = self._queue
        try:
            with contextlib.suppress(RuntimeError, MemoryError):  # the queue keeps its failure for its next user
                queue.wait(queue.submit())
                self._collect()
        finally:
            self.lanes.remove(lane)
            if not self.lanes:
                queue.tap = None
        if isinstance(queue.failure, DeviceLostError):
            lane.add("lost", str(queue.failure))
        lane.flush()

    def close(self) -> None:
        for lane in list(self.lanes):
            lane.close()
