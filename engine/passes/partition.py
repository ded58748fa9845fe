"""Cuts a graph at its host steps, into regions. The later passes work on one region at a time."""

from __future__ import annotations

import itertools
from dataclasses import replace

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph, HostStep, Region
from pumice.engine.ir.storage import View


def partition(graph: Graph) -> Graph:
    """Each node of the result is a Region or a HostStep. Values pass between them as whole Storages."""
    runs = [list(run) for _, run in itertools.groupby(graph.nodes, lambda node: isinstance(node.contract, HostStep))]
    whole = {view.storage: view for view in (*graph.inputs, *(y for node in graph.nodes for y in node.results))}
    needed = graph.kept()
    nodes: list[SemanticDispatch] = []
    for run in reversed(runs):
        read = dict.fromkeys(view.storage for node in run for view in node.inputs)
        if isinstance(run[0].contract, HostStep):
            nodes += reversed(run)
        else:
            made = {y.storage: y for node in run for y in node.results}
            inputs = tuple(whole[storage] for storage in read if storage in whole and storage not in made)
            outputs: tuple[View, ...] = tuple(y for storage, y in made.items() if storage in needed)
            if len(runs) == 1:
                inputs = graph.inputs
            nodes.append(SemanticDispatch(Region(Graph(inputs, tuple(run), outputs)), inputs, outputs))
        needed.update(read)
    return replace(graph, nodes=tuple(reversed(nodes)))
