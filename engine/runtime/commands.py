"""A region's steps as commands for the bridge, whose sizes and addresses are filled in at each launch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.engine.ir.storage import Storage
from pumice.engine.lowering import encoding
from pumice.engine.passes.schedule import Step
from pumice.engine.runtime.engine import Engine
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.queue import SUBMIT_SECONDS, Program

# An idle device starts on the first few commands while the host prepares the next, _GROWTH times as many each time.
# A submit costs the host as much as a hundred commands, so a busy device gets them all at once.
_FIRST_COMMANDS, _GROWTH = 24, 4


class Location(NamedTuple):
    """Where a Storage lies: `offset` bytes past the address that a launch gives at place `base`."""

    base: int
    offset: int = 0


class Table:
    """Numbers the ints that a launch needs. If they are symbolic, one compiled function computes them all."""

    def __init__(self) -> None:
        self.entries: dict[Any, int] = {}

    def add(self, numbers: Iterable[int]) -> list[int]:
        return [self.entries.setdefault(number, len(self.entries)) for number in numbers]


class Commands:
    """Storage that has no Location has an address of its own."""

    def __init__(self, engine: Engine, steps: Sequence[Step], locations: Mapping[Storage, Location], table: Table):
        self._queue, self._labels = engine.queue, [step.plan.label for step in steps]
        self._counts = [0, *itertools.accumulate(len(step.plan.dispatches) for step in steps)]
        self._cuts = _growing_runs(self._counts)
        halves: list[Any] = []
        self._starts = [0]  # of each step's commands, in bytes
        for step in steps:
            slots = [*((v.storage, v.base) for v in (*step.inputs, *step.outputs)), *((s, 0) for s in step.extras)]
            locate = functools.partial(_locate, slots, locations)
            for dispatch in step.plan.dispatches:
                halves += encoding.command(engine.pipelines, dispatch, locate)
            self._starts.append(4 * len(halves))
        holes = [i for i, half in enumerate(halves) if type(half) is not int]
        self._holes = np.array(holes, np.intp)
        self._fillers = np.array(table.add(halves[i] for i in holes), np.intp)
        self._halves = np.array([half & 0xFFFFFFFF if type(half) is int else 0 for half in halves], np.uint32)
        self._address = self._halves.ctypes.data

    def programs(
        self, numbers: Sequence[int], seconds: Sequence[float], bases: int, is_ahead: bool = False
    ) -> Iterator[tuple[Program, slice]]:
        """A program for each submit, with the steps that it holds. Its addresses are 0, then the bases.

        `is_ahead` says that no one waits for each call. The caller holds the lock until it has taken them all.
        """
        queue = self._queue
        self._halves[self._holes] = np.fromiter(numbers, np.int64, len(numbers))[self._fillers]
        cuts: Sequence[int] = self._cuts
        if sum(seconds) > SUBMIT_SECONDS:
            cuts = range(len(seconds) + 1)
        elif len(cuts) > 2 and (is_ahead or not queue.has_ended(queue.submitted)):
            cuts = 0, len(seconds)
        for first, end in itertools.pairwise(cuts):
            start, words = self._starts[first], (self._starts[end] - self._starts[first]) // 8
            handle = queue.make(bridge.library().pm_program, self._address + start, words, 1 + bases)
            label = f"a graph from {self._labels[first]} to {self._labels[end - 1]}"
            commands = self._counts[end] - self._counts[first]
            yield Program(queue, handle, label, sum(seconds[first:end]), commands), slice(first, end)


def _locate(
    slots: Sequence[tuple[Storage, int]], locations: Mapping[Storage, Location], slot: int
) -> tuple[int, int, int]:
    storage, start = slots[slot]
    if (location := locations.get(storage)) is not None:
        return 1 + location.base, 0, location.offset + start
    return 0, storage.address >> 32, (storage.address & 0xFFFFFFFF) + start


def _growing_runs(counts: Sequence[int]) -> list[int]:
    """The steps at which a submit starts, and the end. `counts` are of the commands before each step."""
    cuts, wanted = [0], _FIRST_COMMANDS
    for i in range(1, len(counts)):
        if counts[i] - counts[cuts[-1]] >= wanted or i == len(counts) - 1:
            cuts.append(i)
            wanted *= _GROWTH
    return cuts
