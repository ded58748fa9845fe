"""Who last wrote each run of addresses. This is how a trace without data still knows which result went where."""

import bisect
from typing import Generic, TypeVar

Owner = TypeVar("Owner")
_MAX_PIECES = 16  # that one read looks at


class Owners(Generic[Owner]):
    def __init__(self) -> None:
        self._ends: list[int] = []
        self._runs: list[tuple[int, int, Owner]] = []  # disjoint and sorted

    def _pieces(self, start: int, end: int) -> list[tuple[int, int, Owner]]:
        first = last = bisect.bisect_right(self._ends, start)
        while last < min(len(self._runs), first + _MAX_PIECES) and self._runs[last][0] < end and start < end:
            last += 1
        return self._runs[first:last]

    def read(self, start: int, end: int) -> tuple[Owner, ...]:
        return tuple({owner: None for _, _, owner in self._pieces(start, end)})

    def write(self, start: int, end: int, owner: Owner | None) -> None:
        if start >= end:
            return
        first = last = bisect.bisect_right(self._ends, start)
        while last < len(self._runs) and self._runs[last][0] < end:
            last += 1
        runs = [] if owner is None else [(start, end, owner)]
        if first < last and (before := self._runs[first])[0] < start:
            runs.insert(0, (before[0], start, before[2]))
        if first < last and (after := self._runs[last - 1])[1] > end:
            runs.append((end, after[1], after[2]))
        self._runs[first:last], self._ends[first:last] = runs, [run[1] for run in runs]

    def copy(self, source: int | None, target: int, size: int) -> None:
        pieces = [] if source is None else self._pieces(source, source + size)
        self.write(target, target + size, None)
        for start, end, owner in pieces:
            assert source is not None
            self.write(target + max(start - source, 0), target + min(end - source, size), owner)
