"""A planned capture that takes its sizes at launch: commands with holes, and the formulas that fill them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pumice.engine.ir import sizes
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.formulas import compile_formulas
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Storage, View
from pumice.engine.lowering import encoding
from pumice.engine.lowering.plan import Plan
from pumice.engine.runtime.graph import Folded, Packed
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.engine.vulkan.queue import SUBMIT_SECONDS, Program

if TYPE_CHECKING:
    from pumice.engine.runtime.engine import Engine

# The device starts on the first few commands while the host records the next, twice as many each time.
_FIRST_COMMANDS = 24
# Growing the pool takes as long as several runs, so once this many runs have each been the largest yet, with no
# clearly smaller one between them, the pool is made to grow by half ahead of them.
_RISES = 4
_RANGES = {"I": (0, 2**32), "i": (-(2**31), 2**31)}


@dataclass(frozen=True)
class Place:
    """Where a storage lies: so many bytes into the memory that a launch gives under this number."""

    number: int
    offset: int = 0


@dataclass(frozen=True)
class Sized:
    """What a template's formulas give for one set of sizes."""

    numbers: tuple[int, ...]
    seconds: tuple[float, ...]  # a cautious guess for each launch
    wanted: tuple[Any, ...]


class Template:
    """It keeps no activations. Each run takes arenas of just its size from the pool, and gives them back."""

    def __init__(
        self,
        engine: Engine,
        symbols: sizes.Symbols,
        launches: Sequence[tuple[Plan, Sequence[View]]],
        places: Mapping[Storage, Place],
        new: Sequence[int],
        results: Sequence[View],
        written: Set[Storage],
        constants: Sequence[Folded | Packed],
        wanted: Sequence[Any],
    ) -> None:
        """Places are numbered through the inputs, then through `new` memory of these sizes. Storage that has no
        Place has an address. `wanted` are the caller's own formulas.
        """
        self.engine = engine
        self._written, self._constants, self._epoch = written, constants, -1
        self._held = {view.storage for _, views in launches for view in views if view.storage not in places}
        launches = [launch for launch in launches if launch[0].dispatches]
        self._labels = [plan.label for plan, _ in launches]
        self._commands = [0, *itertools.accumulate(len(plan.dispatches) for plan, _ in launches)]
        self._bounds = _growing_runs(self._commands)
        halves: list[Any] = []  # of 64-bit words
        self._starts = [0]
        for plan, views in launches:
            for dispatch in plan.dispatches:
                halves += _command(engine, dispatch, views, places)
            self._starts.append(4 * len(halves))

        table: dict[Any, int] = {}

        def entries(numbers: Sequence[int]) -> list[int]:
            return [table.setdefault(number, len(table)) for number in numbers]

        holes = [i for i, half in enumerate(halves) if type(half) is not int]
        self._holes, self._fillers = np.array(holes, np.intp), np.array(entries([halves[i] for i in holes]), np.intp)
        self._halves = np.array([half & 0xFFFFFFFF if type(half) is int else 0 for half in halves], np.uint32)
        self._new = entries(new)
        self._largest = self._rises = self._reserved = 0
        self._results = [
            (places[view.storage].number, entries(view.shape), entries(view.strides), view.dtype) for view in results
        ]
        seconds = [plan.seconds for plan, _ in launches]
        self.seconds = sum(map(sizes.hint, seconds))  # at the sizes that its kernels were chosen for
        self._ends = len(table), len(table) + len(seconds)
        self._formulas = compile_formulas(symbols, [*table, *seconds, *wanted])

    def sized(self, unknowns: Sequence[int]) -> Sized | None:
        """None if the template does not hold for these."""
        if (values := self._formulas(unknowns)) is None:
            return None
        numbers, seconds = self._ends
        return Sized(values[:numbers], values[numbers:seconds], values[seconds:])

    def run(self, sized: Sized, inputs: Sequence[View]) -> list[View]:
        """The inputs are dense, with no offset, and are read where they lie. No launch may need cutting."""
        engine, queue, numbers = self.engine, self.engine.queue, sized.numbers
        halves = self._halves.copy()
        halves[self._holes] = np.array(numbers, np.int64)[self._fillers]
        words = halves.ctypes.data
        bounds = self._bounds if sum(sized.seconds) <= SUBMIT_SECONDS else range(len(self._labels) + 1)
        with queue.lock:
            if self._epoch != engine.epoch:
                for constant in self._constants:
                    constant.refresh(engine)
                self._epoch = engine.epoch
            self._reserve(max((numbers[i] for i in self._new), default=0))
            new = [engine.allocate(numbers[i]) for i in self._new]
            addresses = [0, *(view.address for view in inputs), *(storage.address for storage in new)]
            try:
                queue.submit()  # barriers cost more in a batch that has copies
                for first, end in itertools.pairwise(bounds):
                    start, stop = self._starts[first], self._starts[end]
                    handle = queue.make(bridge.library().pm_program, words + start, (stop - start) // 8, len(addresses))
                    label = f"a template from {self._labels[first]} to {self._labels[end - 1]}"
                    seconds, commands = sum(sized.seconds[first:end]), self._commands[end] - self._commands[first]
                    queue.launch(Program(queue, handle, label, seconds, commands), addresses)
                    queue.submit()
            finally:
                for storage in self._written:
                    storage.touch()
        at = numbers.__getitem__
        return [
            View(new[number - len(inputs)], Spec(tuple(map(at, shape)), tuple(map(at, strides)), dtype))
            for number, shape, strides, dtype in self._results
        ]

    def _reserve(self, size: int) -> None:
        self._rises = self._rises + 1 if size > self._largest else 0 if size < self._largest * 0.9 else self._rises
        self._largest = max(self._largest, size)
        if self._rises >= _RISES and size > self._reserved:
            self._reserved, pool = self.engine.footprint(size * 3 // 2), self.engine.pool
            with contextlib.suppress(OutOfMemoryError):
                pool.returned.append((pool.take(self._reserved), self._reserved))


def _growing_runs(commands: Sequence[int]) -> list[int]:
    """The launches at which a submit starts, and the end. `commands` counts those before each launch."""
    bounds, wanted = [0], _FIRST_COMMANDS
    for i in range(1, len(commands)):
        if commands[i] - commands[bounds[-1]] >= wanted or i == len(commands) - 1:
            bounds.append(i)
            wanted *= 2
    return bounds


def _command(
    engine: Engine, dispatch: ComputeDispatch, views: Sequence[View], places: Mapping[Storage, Place]
) -> list[Any]:
    """As pm_program takes it, with each word as its low and high half. Slot 0 is at address 0."""

    def locate(slot: int) -> tuple[int, int, int]:
        view = views[slot]
        place = places.get(view.storage)
        block, start = (0, place.offset) if place else divmod(view.storage.address, 1 << 32)
        return place.number + 1 if place else 0, block, start + view.base

    return encoding.command(engine.pipelines, dispatch, locate)
