"""Opens the pickled models of release 0.1, which hold the graph as that release had rewritten it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pumice.engine.ir.spec import FLOAT16
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """An OnnxModel's state in today's form."""
    graph, wide, floats = state.pop("_recipe")
    state.pop("_limits")
    constants = {**graph.constants, **state["_parameters"], **state["_buffers"]}
    nodes = [new for node in graph.nodes for new in _plain(node, constants)]
    results = [f"{name}\0old" for name in graph.results]
    nodes += [OnnxNode("Identity", "", [old], [new]) for old, new in zip(graph.results, results, strict=True)]
    made = OnnxGraph(nodes, constants, graph.weights, graph.inputs, graph.outputs, results, graph.opset)
    return {**state, "_graph": made, "_dtype": floats if wide is None else FLOAT16}


def _plain(node: OnnxNode, constants: dict[str, Any]) -> list[OnnxNode]:
    if node.op in ("pumice.Fetch", "pumice.Narrow", "pumice.Output"):
        return [replace(node, op="Identity", attributes={})]
    if node.op == "pumice.Square":
        return [replace(node, op="Mul", inputs=node.inputs * 2)]
    if node.op != "pumice.Normalize":
        return [node]
    (x, *affine), axes, nodes = node.inputs, {"axes": node.attributes["axes"]}, list[OnnxNode]()

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(OnnxNode(op, node.name, list(inputs), [f"{node.outputs[0]}\0{len(nodes)}"], attributes))
        return nodes[-1].outputs[0]

    constants[epsilon := f"{node.outputs[0]}\0epsilon"] = np.asarray(node.attributes["epsilon"], np.float32)
    centred = add("Sub", x, add("ReduceMean", x, **axes))
    y = add("Div", centred, add("Sqrt", add("Add", add("ReduceMean", add("Mul", centred, centred), **axes), epsilon)))
    for op, operand in zip(("Mul", "Add"), affine, strict=False):
        y = add(op, y, operand)
    nodes[-1].outputs = node.outputs
    return nodes
