"""Moves bytes between the host and the device.

They pass through staging blocks that are used again and again. A device that shares the host's memory needs none while
it is idle. While it works, a staged copy takes its turn in the queue, and so needs no wait. A result
that an earlier submission has finished is read beside the later ones, by the GPU's copy engine where it has one.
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
        # Those that no reader holds. Each queue has its own, since an interrupted read may leave copies running.
        self._downloads: dict[bool, list[HostBlock]] = {False: [], True: []}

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

    def download(self, address: int, size: int, out: Array | None = None, made: int = 0) -> Array:
        """Submit the batch, and wait for the bytes without holding the lock. `out` is a flat array of that many.

        `made` is the submission that last wrote them, if that is known. Later work is then not waited for.
        """
        queue, data = self._queue, np.empty(size, np.uint8) if out is None else out
        mapping = queue.mappings.get(address >> 32)
        is_mapped = mapping is not None and mapping.is_cached
        # A small copy in the queue's own order saves a wait. A large one would hold up what other threads submit.
        is_beside = bool(made) and (made < queue.submitted or size > _PIECE)
        if is_mapped or is_beside:
            with queue.lock:
                newest = queue.submit()
            self._wait(made or newest, data if out is None else None)
        if is_mapped:
            with queue.lock:
                queue.require_open()
                if made or queue.is_idle():
                    _move(data, queue.mappings[address >> 32].bytes[address & _OFFSET :][:size])
                    return data
        blocks: list[HostBlock] = []
        try:
            self._borrow(blocks, size, is_beside)
            self._read_staged(address, data, blocks, is_beside, is_new=out is None)
        finally:
            self._downloads[is_beside] += blocks
        return data

    def _read_staged(self, address: int, data: Array, blocks: list[HostBlock], is_beside: bool, is_new: bool) -> None:
        queue, starts, room = self._queue, range(0, len(data), _PIECE), len(blocks) * CHUNK

        def fetch(start: int) -> int:
            target = blocks[start // CHUNK % len(blocks)].address + start % CHUNK
            with queue.lock:
                if is_beside:
                    return queue.read_back(address + start, target, min(len(data) - start, _PIECE))
                queue.copy(address + start, target, min(len(data) - start, _PIECE))
                return queue.submit()

        copies = deque(map(fetch, starts[: room // _PIECE]))
        for start in starts:
            if is_beside:
                queue.wait_for(copies.popleft())
            else:
                self._wait(copies.popleft(), data if is_new and not start else None)
            part = data[start : start + _PIECE]
            with queue.lock:  # Otherwise `close` could unmap the block meanwhile.
                queue.require_open()
                _move(part, blocks[start // CHUNK % len(blocks)].bytes[start % CHUNK :][: len(part)])
            if start + room < len(data):
                copies.append(fetch(start + room))

    def _wait(self, submission: int, new: Array | None) -> None:
        """New memory gets its pages at the first write, which is slower than the copy. Do that while waiting."""
        if new is not None and len(new) > _PAGE * _PAGES_AT_ONCE:
            pages = new[::_PAGE]
            for first in range(0, len(pages), _PAGES_AT_ONCE):
                if self._queue.has_ended(submission):
                    break
                pages[first : first + _PAGES_AT_ONCE] = 0
        self._queue.wait(submission)

    def _borrow(self, blocks: list[HostBlock], size: int, is_beside: bool) -> None:
        """Fill the list. More blocks only save waiting, so only the first must succeed."""
        spare = self._downloads[is_beside]
        with self._queue.lock:
            self._queue.require_open()
            try:
                while not blocks or (len(blocks) * CHUNK < size and len(blocks) < _DOWNLOAD_BLOCKS):
                    blocks.append(spare.pop() if spare else HostBlock(self._queue, CHUNK))
            except OutOfMemoryError:
                if not blocks:
                    raise

    def trim(self) -> None:
        """Free the blocks that large or concurrent reads left behind. The caller holds the lock."""
        for is_beside, blocks in self._downloads.items():
            while len(blocks) > (0 if is_beside else 1):
                self._queue.free_block(blocks.pop().address)
