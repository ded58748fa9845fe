"""Places tensors whose lifetimes are known, so that those that are never live together share memory."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pumice.engine.ir.sizes import largest

MAX_ARENA = 1 << 30  # a larger tensor has an arena to itself

Placement: TypeAlias = tuple[list[int], list[tuple[int, int]]]  # each arena's size, and each tensor's arena and offset


@dataclass(frozen=True)
class Lifetime:
    size: int
    first: int
    last: int


def live(lifetimes: Collection[Lifetime]) -> list[int]:
    """The bytes that are live at each time."""
    changes = [0] * (2 + max((lifetime.last for lifetime in lifetimes), default=0))
    for lifetime in lifetimes:
        changes[lifetime.first] += lifetime.size
        changes[lifetime.last + 1] -= lifetime.size
    return list(itertools.accumulate(changes))


class _Occupancy:
    """Which bytes of one arena are taken at which times.

    It is a segment tree over time, whose nodes hold merged byte ranges as flat lists of starts and ends. So a question
    reads a few short lists, however many tensors are live, as they all are in the middle of a training step.
    """

    def __init__(self, times: int) -> None:
        self._leaves = 1 << times.bit_length()
        self._throughout: dict[int, list[int]] = defaultdict(list)  # taken for all of the node's times
        self._ever: dict[int, list[int]] = defaultdict(list)  # taken by a tensor that is kept at or below the node

    def _nodes(self, lifetime: Lifetime) -> tuple[list[int], set[int]]:
        """The nodes that together are the lifetime, and those above them."""
        low, high, parts = lifetime.first + self._leaves, lifetime.last + 1 + self._leaves, []
        while low < high:
            parts += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) >> 1, high >> 1
        above: set[int] = set()
        for node in parts:
            while (node := node >> 1) and node not in above:
                above.add(node)
        return parts, above

    def take(self, lifetime: Lifetime, offset: int) -> None:
        parts, above = self._nodes(lifetime)
        end = offset + lifetime.size
        for bounds in (*(self._throughout[node] for node in parts), *(self._ever[node] for node in (*parts, *above))):
            i, j = bisect.bisect_left(bounds, offset), bisect.bisect_right(bounds, end)
            bounds[i:j] = [offset][i & 1 :] + [end][j & 1 :]

    def gaps(self, lifetime: Lifetime, top: int) -> Iterator[tuple[int, int]]:
        """The ranges below `top` that are free for the whole lifetime and large enough, lowest first."""
        parts, above = self._nodes(lifetime)
        lists = [*(self._ever.get(node) for node in parts), *(self._throughout.get(node) for node in above)]
        taken = sorted(pair for bounds in lists if bounds for pair in zip(bounds[::2], bounds[1::2], strict=True))
        free = 0
        for start, end in (*taken, (top, top)):
            if start - free >= lifetime.size:
                yield free, start
            free = max(free, end)


def _times(lifetimes: Sequence[Lifetime]) -> int:
    return 1 + max((lifetime.last for lifetime in lifetimes), default=0)


def place(lifetimes: Sequence[Lifetime], limit: int = MAX_ARENA) -> Placement:
    """Largest first, each in the lowest gap that fits, in arenas of up to `limit` bytes."""
    sizes: list[int] = []
    arenas: list[_Occupancy] = []
    places, times = [(0, 0)] * len(lifetimes), _times(lifetimes)
    for i in sorted(range(len(lifetimes)), key=lambda i: (-lifetimes[i].size, lifetimes[i].first)):
        one = lifetimes[i]
        fits = ((k, gap[0]) for k, arena in enumerate(arenas) for gap in arena.gaps(one, max(limit, sizes[k])))
        which, offset = places[i] = next(fits, (len(arenas), 0))
        if which == len(arenas):
            arenas.append(_Occupancy(times))
            sizes.append(0)
        arenas[which].take(one, offset)
        sizes[which] = max(sizes[which], offset + one.size)
    return sizes, places


def squeeze(lifetimes: Sequence[Lifetime], budget: int) -> Placement | None:
    """As `place`, in one arena of at most `budget` bytes, or None.

    Those that take the most for longest come first, and keep to the two ends, so that what is free stays in one piece.
    """
    arena, places = _Occupancy(_times(lifetimes)), [(0, 0)] * len(lifetimes)
    areas = [one.size * (one.last + 1 - one.first) for one in lifetimes]
    for i in sorted(range(len(lifetimes)), key=lambda i: (-areas[i], lifetimes[i].first)):
        if not (gaps := list(arena.gaps(one := lifetimes[i], budget))):
            return None
        lowest, highest = gaps[0][0], gaps[-1][1]
        places[i] = 0, lowest if lowest <= budget - highest else highest - one.size
        arena.take(one, places[i][1])
    return restack(lifetimes, places)


def restack(lifetimes: Sequence[Lifetime], places: Sequence[tuple[int, int]]) -> Placement:
    """Keep the order of `places` for other sizes, perhaps symbolic: each tensor rests on those that lay under it."""
    # An arena's skyline: the times at which its height changes, and the height from each of them on.
    skylines: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([0], [0]))
    stacked = list(places)
    for i in sorted(range(len(places)), key=places.__getitem__):
        one, (times, heights) = lifetimes[i], skylines[places[i][0]]
        first, end = bisect.bisect_right(times, one.first) - 1, bisect.bisect_right(times, one.last)
        offset = _highest(heights[first:end])
        before, after = times[first] < one.first, times[end : end + 1] != [one.last + 1]
        times[first + before : end] = [one.first, *[one.last + 1] * after]
        heights[first + before : end] = [offset + one.size, *[heights[end - 1]] * after]
        stacked[i] = places[i][0], offset
    return [_highest(heights) for _, heights in skylines.values()], stacked


def _highest(heights: Sequence[int]) -> int:
    return largest(*[height for height in dict.fromkeys(heights) if type(height) is not int or height] or [0])
