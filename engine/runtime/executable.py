"""Executable: a graph that is ready to run. One with fixed sizes is the case that has no symbols."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from pumice.engine.ir.formulas import compile_formulas, evaluator
from pumice.engine.ir.graph import Extend, Graph, HostStep, Region
from pumice.engine.ir.sizes import Symbols
from pumice.engine.ir.spec import DType, Shape, Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.lowering.plan import Launch
from pumice.engine.runtime.commands import Table
from pumice.engine.runtime.engine import Engine
from pumice.engine.runtime.region import CompiledRegion, Sizes

# A View of the graph: its Storage, the number of its Spec, and that of its base in the Table.
_Place = tuple[Storage, int, int]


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
        self._specs: dict[tuple[Shape, Shape, DType, int], int] = {}  # the distinct ones, as numbers in the Table
        self._inputs = [view.storage for view in graph.inputs]
        self._nodes = [(n, [v.storage for v in n.inputs], [v.storage for v in n.outputs]) for n in graph.nodes]
        self._host_steps = {
            node: ([self._place(v, table) for v in (*node.inputs, *node.outputs)], table.add(node.contract.numbers))
            for node in graph.nodes
            if isinstance(node.contract, HostStep)
        }
        self._outputs = [self._place(view, table) for view in graph.outputs]
        last_uses = {view.storage: node for node in graph.nodes for view in (*node.inputs, *node.outputs)}
        self._frees = {node: list[Storage]() for node in graph.nodes}
        for storage in last_uses.keys() - graph.kept():
            self._frees[last_uses[storage]].append(storage)

        regions = self._regions.values()
        self.work = sum(region.work(None) for region in regions)  # at the sizes that its kernels were chosen for
        self.extends = any(isinstance(n.contract, Extend) for region in regions for n in region.graph.nodes)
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
        at, values = numbers.__getitem__, dict(zip(self._inputs, inputs, strict=True))
        specs = [Spec(tuple(map(at, a)), tuple(map(at, b)), dtype, at(offset)) for a, b, dtype, offset in self._specs]

        def find(places: Sequence[_Place]) -> list[View]:
            return [
                View(storage, specs[spec], numbers[base])
                if (whole := values.get(storage)) is None
                else View(whole.storage, specs[spec], whole.base + numbers[base])
                for storage, spec, base in places
            ]

        for node, given, made in self._nodes:
            if isinstance(step := node.contract, HostStep):
                places, entries = self._host_steps[node]
                views, count = find(places), len(given)
                results = step.run(views[:count], list(map(at, entries)), [view.spec for view in views[count:]])
                if step.is_last:
                    return results
            elif sized is None:
                results = self._regions[node].run([values[storage] for storage in given])
            else:
                results = self._regions[node].run_sized([values[storage] for storage in given], sized)
            values.update(zip(made, results, strict=True))
            for storage in self._frees[node]:
                values.pop(storage, None)
        return find(self._outputs)

    def _place(self, view: View, table: Table) -> _Place:
        shape, strides, (offset, base) = map(table.add, (view.shape, view.strides, (view.spec.offset, view.base)))
        spec = self._specs.setdefault((tuple(shape), tuple(strides), view.dtype, offset), len(self._specs))
        return view.storage, spec, base


def _are_same(first: Sequence[View], second: Sequence[View]) -> bool:
    return len(first) == len(second) and all(map(View.same, first, second))
