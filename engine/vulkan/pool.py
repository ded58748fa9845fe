"""Carves storage out of large blocks, since drivers allow few allocations and make them slowly."""

import bisect
from collections import deque
from dataclasses import dataclass

from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import ALIGNMENT, round_up
from pumice.engine.vulkan.queue import Queue

SMALLEST_BLOCK, LARGEST_SHARED_BLOCK = 4 << 20, 256 << 20


def footprint(nbytes: int, red_zone: int) -> int:
    """The bytes that a tensor takes from the pool. An empty one takes some too, so that it can still be bound."""
    return ((nbytes or 1) + red_zone + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@dataclass(frozen=True)
class Memory:
    """Bytes of device memory."""

    used: int  # by live Matrices, packed weights and captured graphs
    reserved: int  # taken from the driver
    peak: int  # the most that was reserved


class Pool:
    """Best fit with merging, behind a list of just-freed runs by size. Callers hold the engine's lock."""

    def __init__(self, queue: Queue, limit: int | None) -> None:
        self.returned: deque[tuple[int, int]] = deque()  # address and size; any thread appends, without the lock
        self._queue = queue
        self._limit = limit
        self._blocks: dict[int, int] = {}  # size by address
        self._recent: dict[int, list[int]] = {}  # addresses by size
        self._gaps: list[tuple[int, int]] = []  # size and address, sorted
        self._gap_sizes: dict[int, int] = {}  # by start
        self._gap_starts: dict[int, int] = {}  # by end
        self._peak = 0

    def take(self, size: int) -> int:
        """The address of `size` bytes, a multiple of the alignment."""
        while self.returned:
            address, freed = self.returned.pop()
            if freed == size:
                return address
            self._recent.setdefault(freed, []).append(address)
        if recent := self._recent.get(size):
            return recent.pop()
        if self._recent:
            self._merge()
        if not self._gaps or self._gaps[-1][0] < size:
            self._grow(size)
        room, address = self._gaps[bisect.bisect_left(self._gaps, (size, 0))]
        self._remove_gap(address)
        if room > size:
            self._add_gap(address + size, room - size)
        return address

    def lend(self, size: int) -> int | None:
        """The address of `size` free bytes, for one launch that enters the batch before the next `take`."""
        at = bisect.bisect_left(self._gaps, (size, 0))
        return self._gaps[at][1] if at < len(self._gaps) else None

    def trim(self) -> None:
        """Give every empty block back to the driver."""
        self._merge()
        for address in [address for address, size in self._blocks.items() if self._gap_sizes.get(address) == size]:
            self._queue.wait(self._queue.submit())  # First, so that a failure or Ctrl-C leaves the block usable.
            self._remove_gap(address)
            del self._blocks[address]
            self._queue.free_block(address)

    def memory(self) -> Memory:
        self._merge()
        reserved = sum(self._blocks.values())
        return Memory(reserved - sum(self._gap_sizes.values()), reserved, self._peak)

    def _grow(self, size: int) -> None:
        self.trim()  # Any empty block is too small, and would only add to the peak.
        reserved = sum(self._blocks.values())
        room = self._queue.device.limits.allocation
        if self._limit is not None:
            room = min(room, self._limit - reserved)
        if size > room:
            raise OutOfMemoryError(f"a new block can hold {max(room, 0):,} bytes")
        roomy = max(size, SMALLEST_BLOCK, min(round_up(reserved // 4, SMALLEST_BLOCK), LARGEST_SHARED_BLOCK))
        block = min(roomy, room // ALIGNMENT * ALIGNMENT)
        try:
            address = self._queue.allocate_block(block)
        except OutOfMemoryError:
            if block == size:
                raise
            block, address = size, self._queue.allocate_block(size)
        self._blocks[address] = block
        self._add_gap(address, block)
        self._peak = max(self._peak, reserved + block)

    def _merge(self) -> None:
        freed = [(address, size) for size, addresses in self._recent.items() for address in addresses]
        self._recent.clear()
        while self.returned:
            freed.append(self.returned.popleft())
        for address, size in freed:
            start, end = self._gap_starts.get(address, address), address + size
            if start != address:
                self._remove_gap(start)
            if end in self._gap_sizes:
                end += self._remove_gap(end)
            self._add_gap(start, end - start)

    def _add_gap(self, address: int, size: int) -> None:
        # Python raises KeyboardInterrupt only at calls and loops, so here and below the tables change all at once.
        at = bisect.bisect_left(self._gaps, (size, address))
        self._gaps[at:at] = [(size, address)]
        self._gap_sizes[address], self._gap_starts[address + size] = size, address

    def _remove_gap(self, address: int) -> int:
        size = self._gap_sizes[address]
        at = bisect.bisect_left(self._gaps, (size, address))
        del self._gap_sizes[address], self._gap_starts[address + size], self._gaps[at]
        return size
