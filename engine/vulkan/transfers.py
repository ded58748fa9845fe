"""Moves bytes between the host and the device, through mapped blocks that are used again and again."""

import ctypes as ct
import os
from collections import deque

import numpy as np

from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import ALIGNMENT, Array, round_up
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.queue import Queue

CHUNK = 8 << 20
_PIECE = 4 << 20  # The device copies one piece while the host copies the next.
_UPLOAD_BLOCKS = 3
_PAGE, _PAGES_AT_ONCE = 4096, 128
_BYTES_PER_THREAD = 256 << 10  # Copying this much takes longer than waking a thread.
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MAX_THREADS = min(_CORES // 2, 8)


def _move(target: Array, source: Array) -> None:
    """Copy one flat, dense array of bytes to another, with several threads if it is large."""
    if len(source) < 4 * _BYTES_PER_THREAD or _MAX_THREADS < 2:
        target[:] = source
    else:
        threads = min(len(source) // _BYTES_PER_THREAD, _MAX_THREADS)
        bridge.library().pm_move(target.ctypes.data, source.ctypes.data, len(source), threads)


class HostBlock:
    def __init__(self, queue: Queue, size: int) -> None:
        mapping = ct.c_void_p()
        self.address = queue.allocate_block(size, mapping)
        self.bytes: Array = np.ctypeslib.as_array((ct.c_uint8 * size).from_address(mapping.value or 0))
        self.submission = 0  # the id of the last submission that may use it


class Transfers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._uploads: deque[HostBlock] = deque()  # the last one is being filled
        self._filled = CHUNK
        self._downloads: list[HostBlock] = []  # those that no reader holds

    def upload(self, address: int, data: Array) -> None:
        """Put a copy in the batch. `data` is a flat array of bytes, free to change once this returns."""
        queue = self._queue
        with queue.lock:
            queue.require_open()
            for start in range(0, len(data), _PIECE):
                if start:
                    queue.submit()
                part = data[start : start + _PIECE]
                block = self._block_with_room(len(part))
                _move(block.bytes[self._filled : self._filled + len(part)], np.ascontiguousarray(part))
                queue.copy(block.address + self._filled, address + start, len(part))
                block.submission = queue.submitted + 1
                self._filled += round_up(len(part), ALIGNMENT)

    def _block_with_room(self, size: int) -> HostBlock:
        queue = self._queue
        if self._uploads and self._uploads[-1].submission <= queue.finished:
            self._filled = 0
        elif self._filled + size > CHUNK:
            queue.submit()
            if not self._add_block():
                queue.wait(self._uploads[0].submission)
                self._uploads.rotate(-1)
            self._filled = 0
        return self._uploads[-1]

    def _add_block(self) -> bool:
        """Returns whether a block was added. More blocks only save waiting, so only the first must succeed."""
        if len(self._uploads) == _UPLOAD_BLOCKS:
            return False
        try:
            self._uploads.append(HostBlock(self._queue, CHUNK))
        except OutOfMemoryError:
            if not self._uploads:
                raise
            return False
        return True

    def download(self, address: int, size: int) -> Array:
        """Submit the batch, and wait for the bytes without holding the lock."""
        queue, data = self._queue, np.empty(size, np.uint8)
        block, starts = self._borrow(), range(0, size, _PIECE)

        def fetch(start: int) -> int:
            with queue.lock:
                queue.copy(address + start, block.address + start % CHUNK, min(size - start, _PIECE))
                return queue.submit()

        try:
            submissions = deque(map(fetch, starts[: CHUNK // _PIECE]))
            if size > _PAGE * _PAGES_AT_ONCE:
                self._touch(data, submissions[0])
            for start in starts:
                queue.wait(submissions.popleft())
                part = data[start : start + _PIECE]
                with queue.lock:  # Otherwise `close` could unmap the block meanwhile.
                    queue.require_open()
                    _move(part, block.bytes[start % CHUNK :][: len(part)])
                if start + CHUNK < size:
                    submissions.append(fetch(start + CHUNK))
        finally:
            self._downloads.append(block)
        return data

    def _touch(self, data: Array, submission: int) -> None:
        """New memory gets its pages at the first write, which is slower than the copy. Do that while waiting."""
        pages = data[::_PAGE]
        for first in range(0, len(pages), _PAGES_AT_ONCE):
            if self._queue.has_ended(submission):
                break
            pages[first : first + _PAGES_AT_ONCE] = 0

    def _borrow(self) -> HostBlock:
        with self._queue.lock:
            self._queue.require_open()
            return self._downloads.pop() if self._downloads else HostBlock(self._queue, CHUNK)

    def trim(self) -> None:
        """Free the blocks that concurrent readers left behind. The caller holds the lock."""
        while len(self._downloads) > 1:
            self._queue.free_block(self._downloads.pop().address)
