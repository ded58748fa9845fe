"""Finds a file's key-value caches, so that they can grow in place as ml/transforms/caches.py describes.

GroupQueryAttention writes each row of a batch at a place that is data. It only appends if no row has padding, so the
host works that out before each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import CONVERTERS, Context
from pumice.ml.onnx.folding import SHAPE_READERS
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.subgraphs import MERGE, SWITCH

_GROUPED = "com.microsoft::GroupQueryAttention"


def cache_values(graph: OnnxGraph) -> set[str]:
    """The values that may be an input with something appended. They keep the layout in which they can grow."""
    inputs, caches = {value.name for value in graph.inputs}, set[str]()
    for node in graph.nodes:
        if node.op in (SWITCH, MERGE, "Cast", "Concat"):
            sources = node.inputs[:1] if node.op == SWITCH else node.inputs
            is_cache = not caches.isdisjoint(sources) or (node.op == "Concat" and not inputs.isdisjoint(sources))
            caches.update(node.outputs if is_cache else ())
            inputs.update(() if inputs.isdisjoint(sources) else node.outputs)
        elif node.op.endswith("Attention"):
            caches.update(node.outputs[1:3])
    return caches


class PaddingCheck:
    """The few nodes that give GroupQueryAttention its lengths, on the host."""

    def __init__(self, graph: OnnxGraph, context: Context) -> None:
        grouped = [node for node in graph.nodes if node.op == _GROUPED]
        self._lengths = {
            (node.inputs[5], node.inputs[6]) for node in grouped if node.inputs[6:] and all(node.inputs[3:7])
        }
        needed, nodes = {name for pair in self._lengths for name in pair}, list[OnnxNode]()
        for node in reversed(graph.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.insert(0, node)
                needed.update(node.inputs)
        self._known = {name: x for name, x in graph.constants.items() if name in needed} | {"": None}
        self._inputs = {value.name: i for i, value in enumerate(graph.inputs) if value.name in needed}
        self._steps: list[tuple[OnnxNode, Callable[..., Any]]] = []
        for node in nodes:
            converter = CONVERTERS[node.op]
            if converter.fold is None or len(node.outputs) > 1 or node.op.startswith("pumice."):
                self._lengths.clear()
                return
            self._steps.append((node, converter.bound(converter.fold, node, context)))

    def passes(self, inputs: Sequence[Any]) -> bool:
        """Whether it is sure that no row has padding. This waits for any Matrix whose values it needs."""
        if not self._lengths:
            return False
        values = self._known | {name: inputs[i] for name, i in self._inputs.items()}

        def read(name: str) -> Any:
            values[name] = x = x.numpy() if isinstance(x := values[name], Matrix) else x
            return x

        for node, fold in self._steps:
            given = [values[name] if node.op in SHAPE_READERS else read(name) for name in node.inputs]
            values[node.outputs[0]] = np.asarray(fold(*CONVERTERS[node.op].with_lists(given)))
        return all((read(lasts) + 1 == read(total)).all() for lasts, total in self._lengths)


def without_padding(graph: OnnxGraph) -> OnnxGraph:
    """For the calls that pass the PaddingCheck."""
    nodes = [replace(n, attributes={**n.attributes, "is_padded": 0}) if n.op == _GROUPED else n for n in graph.nodes]
    return replace(graph, nodes=nodes)
