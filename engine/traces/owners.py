"""Who last wrote each run of addresses. This is how a trace without data still knows which result went where."""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import Generic, TypeVar

Owner = TypeVar("Owner")
_MAX_PIECES = 16  # that one read looks at


class Owners(Generic[Owner]):
    def __init__(self) -> None:
        self._runs: list[tuple[int, int, Owner]] = []  # disjoint and sorted

    def _meeting(self, start: int, end: int) -> tuple[int, int]:
        """The place of the first run that ends after `start`, and of the first that starts at `end` or later."""
        return bisect_right(self._runs, start, key=itemgetter(1)), bisect_left(self._runs, end, key=itemgetter(0))

    def _pieces(self, start: int, end: int) -> list[tuple[int, int, Owner]]:
        first, last = self._meeting(start, end)
        return self._runs[first : min(last, first + _MAX_PIECES)] if start < end else []

    def read(self, start: int, end: int) -> tuple[Owner, ...]:
        return tuple({owner: None for _, _, owner in self._pieces(start, end)})

    def write(self, start: int, end: int, owner: Owner | None) -> None:
        if start >= end:
            return
        first, last = self._meeting(start, end)
        runs = [] if owner is None else [(start, end, owner)]
        if first < last and (before := self._runs[first])[0] < start:
            runs.insert(0, (before[0], start, before[2]))
        if first < last and (after := self._runs[last - 1])[1] > end:
            runs.append((end, after[1], after[2]))
        self._runs[first:last] = runs

    def copy(self, source: int | None, target: int, size: int) -> None:
        pieces = [] if source is None else self._pieces(source, source + size)
        self.write(target, target + size, None)
        for start, end, owner in pieces:
            assert source is not None
            self.write(target + max(start - source, 0), target + min(end - source, size), owner)
