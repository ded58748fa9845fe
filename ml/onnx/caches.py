"""Finds a file's key-value caches, so that they can grow in place as ml/transforms/caches.py describes.

GroupQueryAttention writes each row of a batch at a place that is data. It only appends if no row has padding, so the
host works that out before each call.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, DType
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import CONVERTERS, Context
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.folding import SHAPE_READERS
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.subgraphs import MERGE, SWITCH

_GROUPED = "com.microsoft::GroupQueryAttention"
# The places of the caches among each node's inputs.
_PASTS = {
    "Attention": (4, 5), "com.microsoft::Attention": (4,), "com.microsoft::MultiHeadAttention": (6, 7),
    _GROUPED: (3, 4),
}  # fmt: skip


def cache_values(graph: OnnxGraph) -> set[str]:
    """The values that may be an input with something appended. They keep the layout in which they can grow."""
    inputs, caches = {value.name for value in graph.inputs}, set[str]()
    for node in graph.nodes:
        if node.op in (SWITCH, MERGE, "Cast", "Concat"):
            sources = node.inputs[:1] if node.op == SWITCH else node.inputs
            is_cache = not caches.isdisjoint(sources) or (node.op == "Concat" and not inputs.isdisjoint(sources))
            caches.update(node.outputs if is_cache else ())
            inputs.update(() if inputs.isdisjoint(sources) else node.outputs)
        elif node.op in _PASTS:
            caches.update(node.outputs[1:3])
    return caches


def without_cache_casts(graph: OnnxGraph) -> OnnxGraph:
    """A float16 file with float32 inputs and outputs casts its cache twice in a step. Here it stays in float32."""
    wide = {value.name for value in graph.inputs if value.dtype == FLOAT32}
    casts = [node for node in graph.nodes if node.op == "Cast"]
    narrowed = {node.outputs[0]: node.inputs[0] for node in casts if node.inputs[0] in wide and _gives(node, FLOAT16)}
    returned = {node.inputs[0] for node in casts if node.outputs[0] in graph.results and _gives(node, FLOAT32)}

    def uncast(node: OnnxNode) -> OnnxNode:
        if node.op == "Concat" and node.outputs[0] in returned:
            pasts: Container[int] = (0,)
        else:
            pasts = () if returned.isdisjoint(node.outputs[1:3]) else _PASTS.get(node.op, ())
        return replace(node, inputs=[narrowed.get(x, x) if i in pasts else x for i, x in enumerate(node.inputs)])

    return replace(graph, nodes=list(map(uncast, graph.nodes))) if narrowed and returned else graph


def _gives(cast: OnnxNode, dtype: DType) -> bool:
    return ELEMENT_TYPES.get(cast.attributes["to"]) == dtype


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
