"""Reads each shape from the earliest value that is sure to have it.

A size that waits for less lets more host reads share one wait. A spline in a speech model, for one, takes the shapes of
its results to index its next step, and would otherwise need a stage for each.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.ml.onnx.graph import OnnxGraph
from pumice.ml.onnx.node import OnnxNode

_KEEP_SHAPE = {"Cast", "Neg", "Not", "Relu", "Exp", "Softplus", "Softmax", "CumSum", "ScatterND", "ScatterElements"}
_BROADCAST = {"Add", "Sub", "Mul", "Div", "And", "Or", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def share_shapes(graph: OnnxGraph) -> OnnxGraph | None:
    """None if there is nothing to change. Nodes that give a value the shape it has already become identities."""
    like: dict[str, str] = {}  # for a value, the earliest one with its shape
    shapes: dict[str, str] = {}  # for a whole shape, the earliest value that has it
    zeros: set[str] = set()
    nodes = []
    for node in graph.nodes:
        firsts = [like.get(name, name) for name in node.inputs]
        if node.op == "Shape":
            node = replace(node, inputs=firsts) if firsts != node.inputs else node
            shapes.update({} if node.attributes else {node.outputs[0]: firsts[0]})
        elif node.op == "ConstantOfShape" and node.inputs[0] in shapes:
            like[node.outputs[0]] = shapes[node.inputs[0]]
            zeros.update([] if node.attributes.get("value", 0) else node.outputs)
        elif node.op in ("Expand", "Reshape") and shapes.get(node.inputs[-1]) == firsts[0]:
            node = _identity(node, node.inputs[0])
        elif node.op == "Add" and firsts[0] == firsts[1] and not zeros.isdisjoint(node.inputs):
            node = _identity(node, node.inputs[node.inputs[0] in zeros])
        operands = node.inputs[:1] if node.op in _KEEP_SHAPE or node.op == "Identity" else node.inputs
        sources = {like.get(name, name) for name in operands if getattr(graph.constants.get(name), "ndim", 1)}
        if len(sources) == 1 and (node.op in _KEEP_SHAPE or node.op in _BROADCAST or node.op == "Identity"):
            like[node.outputs[0]] = sources.pop()
        nodes.append(node)
    return None if nodes == graph.nodes else replace(graph, nodes=nodes)


def _identity(node: OnnxNode, source: str) -> OnnxNode:
    return replace(node, op="Identity", inputs=[source], attributes={})
