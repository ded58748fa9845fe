"""Finds a file's key-value caches, so that they can grow in place as ml/transforms/caches.py describes.

GroupQueryAttention writes each row of a batch at a place that is data. It only appends if no row has padding, so a
small graph of its own tells the host that before each call.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.engine.ir.spec import INT32
from pumice.ml.models.feeds import NodeArg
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


def padding_check(graph: OnnxGraph) -> OnnxGraph | None:
    """A graph whose results are all ones if no row has padding. None if there is no cheap one, or no need of it."""
    pairs = {
        (n.inputs[6], n.inputs[5]) for n in graph.nodes if n.op == _GROUPED and n.inputs[6:] and all(n.inputs[3:7])
    }
    nodes = [OnnxNode("Sub", "padding", list(pair), [f"padding\0{i}"]) for i, pair in enumerate(pairs)]
    results, needed = [node.outputs[0] for node in nodes], {name for pair in pairs for name in pair}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(filter(None, node.inputs))
    if not pairs or not needed.isdisjoint(graph.weights) or any(node.op.startswith("pumice.") for node in nodes):
        return None
    return replace(
        graph,
        nodes=nodes[::-1],
        constants={name: x for name, x in graph.constants.items() if name in needed},
        weights=set(),
        outputs=[NodeArg(name, "tensor(int32)", [], INT32, False) for name in results],
        results=results,
    )


def without_padding(graph: OnnxGraph) -> OnnxGraph:
    """For the calls that pass the `padding_check`."""
    nodes = [replace(n, attributes={**n.attributes, "is_padded": 0}) if n.op == _GROUPED else n for n in graph.nodes]
    return replace(graph, nodes=nodes)
