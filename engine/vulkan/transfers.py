"""Moves bytes between the host and the device.

They pass through staging blocks that are used again and again. A device that shares the host's memory needs none while
it is idle. While it works, a staged copy takes its turn in the queue, and so needs no wait.
"""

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
_DOWNLOAD_BLOCKS = 4  # A result that fits in these leaves the device with no wait for the host between its pieces.
_OFFSET = 0xFFFFFFFF  # the part of an address that lies within its block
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
        self.address = queue.allocate_block(size, on_host=True)
        self.bytes = queue.mappings[self.address >> 32].bytes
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
            if (mapping := queue.mappings.get(address >> 32)) is not None and queue.is_idle():
                return _move(mapping.bytes[address & _OFFSET :][: len(data)], np.ascontiguousarray(data))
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

    def download(self, address: int, size: int, out: Array | None = None) -> Array:
        """Submit the batch, and wait for the bytes without holding the lock. `out` is a flat array of that many."""
        queue, data = self._queue, np.empty(size, np.uint8) if out is None else out
        if (mapping := queue.mappings.get(address >> 32)) is not None and mapping.is_cached:
            with queue.lock:
                submission = queue.submit()
            queue.wait(submission)
            with queue.lock:
                queue.require_open()
                if queue.is_idle():
                    _move(data, mapping.bytes[address & _OFFSET :][:size])
                    return data
        blocks, starts = [self._borrow()], range(0, size, _PIECE)

        def fetch(start: int) -> int:
            with queue.lock:
                target = blocks[start // CHUNK % len(blocks)].address + start % CHUNK
                queue.copy(address + start, target, min(size - start, _PIECE))
                return queue.submit()

        try:
            while size > (room := len(blocks) * CHUNK) and len(blocks) < _DOWNLOAD_BLOCKS:
                try:
                    blocks.append(self._borrow())
                except OutOfMemoryError:  # More blocks only save waiting.
                    break
            submissions = deque(map(fetch, starts[: room // _PIECE]))
            if out is None and size > _PAGE * _PAGES_AT_ONCE:
                self._touch(data, submissions[0])
            for start in starts:
                queue.wait(submissions.popleft())
                part = data[start : start + _PIECE]
                with queue.lock:  # Otherwise `close` could unmap the block meanwhile.
                    queue.require_open()
                    _move(part, blocks[start // CHUNK % len(blocks)].bytes[start % CHUNK :][: len(part)])
                if start + room < size:
                    submissions.append(fetch(start + room))
        finally:
            self._downloads += blocks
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
        """Free the blocks that large or concurrent reads left behind. The caller holds the lock."""
        while len(self._downloads) > 1:
            self._queue.free_block(self._downloads.pop().address)
