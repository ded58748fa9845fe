"""Executable: a graph that is ready to run. One with fixed sizes is the case that has no symbols."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pumice.engine.ir.formulas import compile_formulas, evaluator
from pumice.engine.ir.graph import Graph, HostStep, Region
from pumice.engine.ir.sizes import Symbols
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.lowering.plan import Launch
from pumice.engine.runtime.commands import Table
from pumice.engine.runtime.engine import Engine
from pumice.engine.runtime.region import CompiledRegion, Sizes

# Given the values so far, by the graph's Storage, and the Table's numbers, it gives a View of one of them.
_Finder = Callable[[dict[Storage, View], Sequence[int]], View]


class Executable:
    """Runs a partitioned graph: its regions on the device, and its host steps between them."""

    def __init__(
        self,
        engine: Engine,
        graph: Graph,
        symbols: Symbols | None = None,
        wanted: Sequence[Any] = (),
        direct: Collection[Storage] = (),
        saves_memory: bool = False,
    ) -> None:
        """`wanted` are formulas of the caller's, whose values `sized` gives too.

        Outputs on `direct` Storage are computed in their own memory, which the next call uses again if nothing else
        holds it by then. With `saves_memory`, kernels give up a little speed to keep their scratch memory small.
        """
        self.engine, self.graph, self.is_dynamic = engine, graph, symbols is not None
        self.generation = engine.generation
        table, self._regions = Table(), {}
        for node in graph.nodes:
            if isinstance(node.contract, Region):
                in_place = {i for i, view in enumerate(node.outputs) if view.storage in direct}
                self._regions[node] = CompiledRegion(
                    engine, node.contract.graph, table if symbols else None, in_place, saves_memory
                )
        self._host_steps = {
            node: ([_finder(view, table) for view in (*node.inputs, *node.outputs)], table.add(node.contract.numbers))
            for node in graph.nodes
            if isinstance(node.contract, HostStep)
        }
        self._outputs = [_finder(view, table) for view in graph.outputs]
        last_uses = {view.storage: node for node in graph.nodes for view in (*node.inputs, *node.outputs)}
        self._frees = {node: list[Storage]() for node in graph.nodes}
        for storage in last_uses.keys() - graph.kept():
            self._frees[last_uses[storage]].append(storage)

        regions = self._regions.values()
        self.work = sum(region.work(None) for region in regions)  # at the sizes that its kernels were chosen for
        self.read_state = frozenset(s for region in regions for s in region.read if s.address != NOWHERE)
        self.written_state = frozenset(storage for region in regions for storage in region.written_state)
        written = {node.inputs[i].storage for node, region in self._regions.items() for i in region.written_inputs}
        steps = (node for node in graph.nodes if isinstance(node.contract, HostStep) and not node.contract.is_last)
        written.update(view.storage for node in steps for view in node.inputs)
        self.written_inputs = tuple(i for i, view in enumerate(graph.inputs) if view.storage in written)

        self._numbers: Sequence[int] = tuple(table.entries)
        if symbols is not None:
            self._formulas, self._terms = compile_formulas(symbols, [*table.entries, *wanted]), symbols.terms
        elif len(graph.nodes) == len(regions) == 1 and _are_same(graph.nodes[0].outputs, graph.outputs):
            self.run = self._regions[graph.nodes[0]].run  # type: ignore[method-assign, assignment]

    @property
    def launches(self) -> list[Launch]:
        return [launch for region in self._regions.values() for launch in region.launches()]

    @property
    def arenas(self) -> list[Storage]:
        """The memory that it keeps between calls."""
        return [arena for region in self._regions.values() for arena in region.arenas]

    def sized(self, unknowns: Sequence[int]) -> Sizes | None:
        """Of a dynamic executable, for a call with these values of the unknowns. None if a guard fails."""
        if (values := self._formulas(unknowns)) is None:
            return None
        count = len(self._numbers)
        return Sizes(values[:count], values[count:], functools.partial(evaluator, self._terms, unknowns))

    def work_at(self, sized: Sizes) -> int:
        return sum([region.work(sized) for region in self._regions.values()])

    def run(self, inputs: Sequence[View], sized: Sizes | None = None) -> Any:
        """The outputs' Views, or the result of the host step that ends the graph. A dynamic one needs `sized`."""
        numbers = self._numbers if sized is None else sized.numbers
        values = {view.storage: given for view, given in zip(self.graph.inputs, inputs, strict=True)}
        for node in self.graph.nodes:
            if isinstance(step := node.contract, HostStep):
                finders, entries = self._host_steps[node]
                views, count = [find(values, numbers) for find in finders], len(node.inputs)
                made = step.run(views[:count], [numbers[i] for i in entries], [view.spec for view in views[count:]])
                if step.is_last:
                    return made
            elif sized is None:
                made = self._regions[node].run([values[view.storage] for view in node.inputs])
            else:
                storages = self._regions[node].run_sized([values[view.storage] for view in node.inputs], sized)
                made = [View(storage, view.spec) for storage, view in zip(storages, node.outputs, strict=True)]
            values.update(zip([view.storage for view in node.outputs], made, strict=True))
            for storage in self._frees[node]:
                values.pop(storage, None)
        return [find(values, numbers) for find in self._outputs]


def _are_same(first: Sequence[View], second: Sequence[View]) -> bool:
    return len(first) == len(second) and all(map(View.same, first, second))


def _finder(view: View, table: Table) -> _Finder:
    storage, dtype = view.storage, view.dtype
    shape, strides, (offset, base) = map(table.add, (view.shape, view.strides, (view.spec.offset, view.base)))

    def find(values: dict[Storage, View], numbers: Sequence[int]) -> View:
        at = numbers.__getitem__
        spec = Spec(tuple(map(at, shape)), tuple(map(at, strides)), dtype, at(offset))
        if (whole := values.get(storage)) is None:
            return View(storage, spec, at(base))
        return View(whole.storage, spec, whole.base + at(base))

    return find
