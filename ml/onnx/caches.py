"""Finds a file's key-value caches, so that they can grow in place as ml/transforms/caches.py describes."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from pumice.engine.ir.spec import FLOAT16, FLOAT32, DType
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.subgraphs import MERGE, SWITCH

GROUPED = "com.microsoft::GroupQueryAttention"
# The places of the caches among each node's inputs.
_PASTS = {
    "Attention": (4, 5), "com.microsoft::Attention": (4,), "com.microsoft::MultiHeadAttention": (6, 7),
    GROUPED: (3, 4),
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


def weights_of_steps(graph: OnnxGraph) -> set[str]:
    """A decoder mostly multiplies one row, which is quickest if each column of these weights lies together."""
    if cache_values(graph).isdisjoint(graph.results):
        return set()
    wanted, others = set[str](), set[str]()
    for node in graph.nodes:
        is_product = node.op in ("MatMul", "Gemm") and not node.attributes.get("transB")
        for i, name in enumerate(node.inputs):
            (wanted if is_product and i == 1 else others).add(name)
    return {name for name in (wanted - others) & graph.weights if graph.constants[name].ndim == 2}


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
