"""A planned capture: command buffers that are kept, and what must be brought up to date before they run."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pumice.engine.hooks.hook import GraphPart
from pumice.engine.ir.storage import Prepacked, Storage, View
from pumice.engine.lowering.plan import Launch, Plan, Prepack
from pumice.engine.passes.fusion import Group
from pumice.engine.runtime.timing import program_of
from pumice.engine.vulkan.queue import SUBMIT_SECONDS

if TYPE_CHECKING:
    from pumice.engine.runtime.engine import Engine


@dataclass(eq=False)
class Folded:
    """Work on constants, which runs outside the graph and again only when one of them is written."""

    plan: Plan
    group: Group
    versions: list[int] | None = field(default=None)

    def refresh(self, engine: Engine) -> None:
        versions = [view.storage.version for view in self.group.inputs]
        if versions != self.versions:
            engine.launch(self.plan, self.group.inputs, self.group.outputs, self.group.semantics)
            for view in self.group.outputs:
                view.storage.touch()
            for view in self.group.inputs:
                view.storage.watched = True
            self.versions = versions


@dataclass(eq=False)
class Packed:
    """A derived tensor that the graph shares with eager calls and with other graphs."""

    prepack: Prepack
    source: View
    prepacked: Prepacked

    def refresh(self, engine: Engine) -> None:
        engine.prepack(self.prepack, self.source, self.prepacked)
        self.source.storage.watched = True


class Graph:
    def __init__(
        self,
        engine: Engine,
        launches: Sequence[Launch],
        slots: Sequence[View],
        results: Sequence[View],
        changed: Set[Storage],
        constants: Sequence[Folded | Packed],
        arenas: Sequence[Storage],
    ) -> None:
        self.engine = engine
        self.launches = tuple(launches)
        self.slots = tuple(slots)
        self.results = tuple(results)
        self.arenas = tuple(arenas)
        self.changed_slots = tuple(i for i, slot in enumerate(slots) if slot.storage in changed)
        # Storage that lives outside the arenas, and that each run writes.
        self.written = frozenset(view.storage for launch in launches for view in launch.outputs if view.storage.pooled)
        self.read = frozenset(view.storage for launch in launches for view in launch.inputs if view.storage.pooled)
        self._constants = tuple(constants)
        self._epoch = -1
        self._specs = [result.spec for result in results]
        self._copies_in, self._copies_out = (
            [(i, view.address, view.spec.extent) for i, view in enumerate(views) if view.spec.extent]
            for views in (slots, results)
        )
        self._copies_back = [copy for copy in self._copies_in if copy[0] in self.changed_slots]
        self._parts = [
            GraphPart(engine.queue.record([(program_of(launch.plan), launch.addresses) for launch in run]), (), run)
            for run in _runs(launches)
        ]

    def run(self, inputs: Sequence[View]) -> list[View]:
        """Copy the inputs, which have the slots' Specs, in; run; copy the results out; and submit.

        All of it enters the batch under the lock, so calls from several threads cannot meet in the arenas.
        """
        engine = self.engine
        queue = engine.queue
        with queue.lock:
            if self._epoch != engine.epoch:
                for constant in self._constants:
                    constant.refresh(engine)
                self._epoch = engine.epoch
            outputs = []
            for spec in self._specs:
                outputs.append(engine.output(spec))
            before, after = [], []
            for i, address, size in self._copies_in:
                before.append((inputs[i].storage.address + inputs[i].base, address, size))
            for i, address, size in self._copies_out:
                after.append((address, outputs[i].storage.address, size))
            for i, address, size in self._copies_back:
                after.append((address, inputs[i].address, size))
            try:
                engine.launch_graph(self._parts, before, after)
                queue.submit()
                return outputs
            finally:  # after Ctrl-C or an error too, since the writes may be in the batch
                for i in self.changed_slots:
                    inputs[i].storage.touch()
                for storage in self.written:
                    storage.touch()


def _runs(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Cut where the work is enough for one submit."""
    runs: list[list[Launch]] = []
    seconds = 0.0
    for launch in launches:
        if not runs or seconds + launch.plan.seconds > SUBMIT_SECONDS:
            runs.append([])
            seconds = 0.0
        runs[-1].append(launch)
        seconds += launch.plan.seconds
    return runs
