"""Places tensors whose lifetimes are known, so that those that are never live together share memory."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pumice.engine.ir.sizes import largest

MAX_ARENA = 1 << 30  # a larger tensor has an arena to itself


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


def place(lifetimes: Sequence[Lifetime], limit: int = MAX_ARENA) -> tuple[list[int], list[tuple[int, int]]]:
    """The size of each arena, and each tensor's arena and offset. Largest first, each in the lowest gap that fits."""
    sizes: list[int] = []
    tenants: list[dict[int, list[tuple[int, int]]]] = []  # for each arena, the bytes taken at each time
    places = [(0, 0)] * len(lifetimes)
    for i in sorted(range(len(lifetimes)), key=lambda i: (-lifetimes[i].size, lifetimes[i].first)):
        size, times = lifetimes[i].size, range(lifetimes[i].first, lifetimes[i].last + 1)
        for arena in range(len(sizes) + 1):
            if arena == len(sizes):
                sizes.append(size)
                tenants.append({})
            offset = 0
            for start, end in sorted({taken for time in times for taken in tenants[arena].get(time, ())}):
                if start - offset >= size:
                    break
                offset = max(offset, end)
            if offset + size <= max(limit, sizes[arena]):
                break
        sizes[arena] = max(sizes[arena], offset + size)
        places[i] = arena, offset
        for time in times:
            tenants[arena].setdefault(time, []).append((offset, offset + size))
    return sizes, places


def squeeze(lifetimes: Sequence[Lifetime], room: int) -> tuple[list[int], list[tuple[int, int]]] | None:
    """As `place`, in one arena of at most `room` bytes, or None.

    Those that take the most for longest come first, and keep to the two ends, so that what is free stays in one piece.
    """
    tenants: dict[int, list[tuple[int, int]]] = {}
    places = [(0, 0)] * len(lifetimes)
    spans = [range(one.first, one.last + 1) for one in lifetimes]
    for i in sorted(range(len(lifetimes)), key=lambda i: (-lifetimes[i].size * len(spans[i]), spans[i].start)):
        size, free, offsets = lifetimes[i].size, 0, list[int]()
        for start, end in [*sorted({taken for time in spans[i] for taken in tenants.get(time, ())}), (room, room)]:
            offsets += (free, start - size) if start - free >= size else ()
            free = max(free, end)
        if not offsets:
            return None
        offset = offsets[0] if offsets[0] <= room - size - offsets[-1] else offsets[-1]
        places[i] = 0, offset
        for time in spans[i]:
            tenants.setdefault(time, []).append((offset, offset + size))
    return restack(lifetimes, places)


def restack(
    lifetimes: Sequence[Lifetime], places: Sequence[tuple[int, int]]
) -> tuple[list[int], list[tuple[int, int]]]:
    """As `place`, for other sizes than gave `places`. Each tensor rests on those that lay under it there."""
    tops: dict[int, dict[int, int]] = {}  # for each arena, the end of the highest tensor at each time
    stacked = list(places)
    for i in sorted(range(len(places)), key=places.__getitem__):
        arena, times = places[i][0], range(lifetimes[i].first, lifetimes[i].last + 1)
        top = tops.setdefault(arena, {})
        offset = largest(*dict.fromkeys(top[time] for time in times if time in top) or [0])
        top.update(dict.fromkeys(times, offset + lifetimes[i].size))
        stacked[i] = arena, offset
    return [largest(*dict.fromkeys(top.values())) for top in tops.values()], stacked
