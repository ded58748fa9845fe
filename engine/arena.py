"""Places tensors whose lifetimes are known, so that those that are never live together share memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from pumice.engine.sizes import largest

MAX_ARENA = 1 << 30  # a larger tensor has an arena to itself


@dataclass(frozen=True)
class Lifetime:
    size: int
    first: int
    last: int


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
