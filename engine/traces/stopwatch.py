"""Times a queue's batches for the traces that listen to it, and collects the timestamps later, with no wait."""

from __future__ import annotations

import contextlib
import ctypes as ct
import itertools
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pumice.engine.errors import DeviceLostError
from pumice.engine.queue import Program, Queue
from pumice.engine.transfers import HostBlock

if TYPE_CHECKING:
    from pumice.engine.traces.writer import Lane

_BYTES = 2 << 20


class Stopwatch:
    """A queue's Tap. Callers hold the queue's lock."""

    def __init__(self, queue: Queue) -> None:
        self.lanes: list[Lane] = []
        self._queue = queue
        self._block = HostBlock(queue, _BYTES) if queue.device.tick else None
        self._filled = 0
        # For each timed batch: its ticket, its bytes in the block, its barriers, and where each lane's work is in it.
        self._running: deque[tuple[int, slice, bytes, list[tuple[Lane, int, list[list[int]]]]]] = deque()

    def submit(self, programs: Sequence[Program], copies: int) -> None:
        lanes = [lane for lane in self.lanes if lane.marks]
        if not lanes:
            return self._queue.send(None, 0)
        ticket = self._queue.submitted
        try:
            for lane in lanes:
                if lane.writer.data:  # a driver that crashes on this batch must not take its inputs with it
                    lane.flush()
            if self._block is not None and any(lane.wants_times for lane in lanes):
                self._send_timed(self._block, programs, copies, lanes)
            else:
                self._queue.send(None, 0)
            self._collect()
        finally:
            # Without data, the file is written while the device works.
            for lane in lanes:
                if self._queue.submitted != ticket:
                    lane.count, lane.marks, lane.wants_times = lane.count + len(lane.marks), [], False
                lane.flush()

    def _send_timed(self, block: HostBlock, programs: Sequence[Program], copies: int, lanes: Sequence[Lane]) -> None:
        """The bridge gives a tick before each entry and after each command. A copy is one of each."""
        queue = self._queue
        commands = list(itertools.accumulate([program.commands for program in programs], initial=0))
        entries = list(itertools.accumulate([program.entries for program in programs], initial=0))
        size = 8 * (commands[-1] + entries[-1] + 2 * copies)
        if size > _BYTES:
            return queue.send(None, 0)
        self._collect()
        if self._filled + size > _BYTES:
            queue.wait(queue.submitted)
            self._collect()
        start, barriers = self._filled, (ct.c_uint8 * (commands[-1] + copies + 1))()
        queue.send(barriers, block.address + start)
        self._filled += size
        places = [
            (
                lane,
                lane.count,
                [[commands[n - 1] + entries[n - 1] + 2 * copied, commands[n - 1] + copied] for n, copied in lane.marks],
            )
            for lane in lanes
        ]
        self._running.append((queue.submitted, slice(start, start + size), bytes(barriers)[:-1], places))

    def _collect(self) -> None:
        while self._running and self._running[0][0] <= self._queue.finished:
            assert self._block is not None
            _, span, barriers, places = self._running.popleft()
            ticks = self._block.bytes[span].view(np.int64)
            times = f'{int(ticks[0])},{(ticks - ticks[0]).tolist()},"{barriers.hex()[1::2]}"'
            for lane, first, starts in places:
                lane.events.append(f'["times",{first},{starts},{times}]')
        if not self._running:
            self._filled = 0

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
        if not self.lanes and self._block is not None and queue.failure is None:
            queue.free_block(self._block.address)
        lane.flush()

    def close(self) -> None:
        for lane in list(self.lanes):
            lane.close()
