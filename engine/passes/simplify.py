"""Merges the nodes that compute the same thing, and drops those whose results nothing reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.storage import Storage, View


def simplify(graph: Graph) -> Graph:
    return _drop_dead_code(_merge_common(graph))


def _merge_common(graph: Graph) -> Graph:
    """A result that is written in place keeps memory of its own, and so does each of the graph's outputs."""
    written, kept = graph.written(), graph.kept()
    writes: Counter[Storage] = Counter()  # so far
    same: dict[Storage, Storage] = {}
    first: dict[Hashable, SemanticDispatch] = {}
    nodes = []
    for node in graph.nodes:
        if any(view.storage in same for view in node.inputs):
            inputs = tuple(View(same.get(view.storage, view.storage), view.spec, view.base) for view in node.inputs)
            node = replace(node, inputs=inputs)
        results = [view.storage for view in node.outputs]
        if node.contract.writes:
            writes.update(results)
        elif written.isdisjoint(results):
            operands = [(view.storage, view.spec, view.base, writes[view.storage]) for view in node.inputs]
            earlier = first.setdefault((node.contract, node.narrowing is None, *operands), node)
            if earlier is not node and kept.isdisjoint(results):
                same.update(zip(results, [view.storage for view in earlier.outputs], strict=True))
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _drop_dead_code(graph: Graph) -> Graph:
    made = {view.storage for node in graph.nodes for view in node.results}
    needed, live = graph.kept(), []
    for node in reversed(graph.nodes):
        # A write to an input or a weight is seen after the graph has run.
        if any(view.storage in needed or view.storage not in made for view in node.outputs):
            needed.update(view.storage for view in node.inputs)
            live.append(node)
    return replace(graph, nodes=tuple(reversed(live)))
