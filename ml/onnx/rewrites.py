"""Turns the nodes of a file into those that run, where a converter alone cannot do its job.

An operator whose result has a size that depends on data is split around a NonZero, at which the graph is cut.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from pumice.ml.onnx.graph import OnnxGraph
from pumice.ml.onnx.node import OnnxNode
from pumice.ml.ops.noise import Generator

_ONCE_BROADCAST_BY_AXIS = {"Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"}
_PICKING = {"Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Transpose", "Reshape", "Identity", "Cast"}
_ROTARY = {"RotaryEmbedding": (3, 1, 2), "com.microsoft::RotaryEmbedding": (1, 2, 3)}  # the places, and the two tables


def rewritten(node: OnnxNode, opset: int) -> list[OnnxNode]:
    """A node that is not valid stays as it is, to be refused under its own name."""
    attributes, parts = dict(node.attributes), list[OnnxNode]()
    node = replace(node, attributes=attributes)

    def part(op: str, *inputs: str, **given: Any) -> str:
        parts.append(OnnxNode(op, node.name, list(inputs), [f"{node.outputs}\0{len(parts)}"], given))
        return parts[-1].outputs[0]

    if isinstance(attributes.get("seed"), int | float):
        attributes["seed"] = Generator(attributes["seed"])
    if node.op in _ONCE_BROADCAST_BY_AXIS and opset < 7 and len(node.inputs) == 2:
        broadcasts, axis = attributes.pop("broadcast", 0), attributes.pop("axis", None)
        if broadcasts and axis is not None:
            node.inputs = [node.inputs[0], part("pumice.Align", *node.inputs[::-1], axis=axis)]
    elif node.op == "Compress" and len(node.inputs) == 2:
        node.inputs = [node.inputs[0], part("NonZero", node.inputs[1])]
    elif node.op == "Unique" and len(node.inputs) == 1:
        axis = {name: value for name, value in attributes.items() if name == "axis"}
        order = part("pumice.SortSlices", *node.inputs, **axis)
        starts = part("pumice.StartsRun", *node.inputs, order, **axis)
        node.inputs = [*node.inputs, order, starts, part("NonZero", starts)]
    elif node.op in _ROTARY and len(node.inputs) == 4 and all(node.inputs):
        # As nodes of their own, the lookups of all the layers are merged.
        positions, *tables = _ROTARY[node.op]
        lookups = {i: part("pumice.RotaryRows", node.inputs[i], node.inputs[positions]) for i in tables}
        node.inputs = [lookups.get(i, name) for i, name in enumerate(node.inputs)]
    elif node.op == "com.microsoft::DynamicQuantizeLSTM" and len(node.inputs) == 12:
        # Each call unpacks the weights. onnxruntime also rounds each step's inputs to bytes, which is not done.
        weights = [part("pumice.RecurrentWeight", node.inputs[1 + i], *node.inputs[8 + 2 * i :][:2]) for i in range(2)]
        node.op, node.inputs = "LSTM", [node.inputs[0], *weights, *node.inputs[3:8]]
    elif node.op == "NonMaxSuppression" and len(node.outputs) == 1:
        rows = part(node.op, *node.inputs, **attributes)
        places = part("NonZero", part("pumice.IsChosen", rows))
        node = OnnxNode("Compress", node.name, [rows, places], node.outputs, {"axis": 0})
    return [*parts, node]


def with_whole_softmaxes(graph: OnnxGraph) -> OnnxGraph:
    """onnx's version converter puts a Flatten and a Reshape around each Softmax, which would hide an attention."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    reads = Counter([*graph.results, *(name for node in graph.nodes for name in node.inputs)])
    flattens = set()
    for node in graph.nodes:
        softmax, shape = (
            map(makers.get, node.inputs) if node.op == "Reshape" and len(node.inputs) == 2 else (None, None)
        )
        if not (softmax and shape and (softmax.op, softmax.attributes, shape.op) == ("Softmax", {"axis": -1}, "Shape")):
            continue
        flatten = makers.get(softmax.inputs[0])
        is_around = flatten and (flatten.op, flatten.inputs) == ("Flatten", shape.inputs) and not shape.attributes
        if is_around and reads[softmax.inputs[0]] == reads[softmax.outputs[0]] == 1:
            flattens.add(flatten)
    nodes = [replace(node, op="pumice.FlattenFrom") if node in flattens else node for node in graph.nodes]
    return replace(graph, nodes=nodes)


def with_phases_of_zeros(graph: OnnxGraph) -> OnnxGraph:
    """Exporters write a spectrum's phase as Atan(imaginary / real), which is NaN where a frequency is absent.

    Our transform gives exact zeros where onnxruntime's gives rounding errors, so only we would meet that NaN.
    """
    spectra = set[str]()
    for node in graph.nodes:
        if node.op in ("STFT", "DFT") or (node.op in _PICKING and node.inputs[0] in spectra):
            spectra.update(node.outputs)
    tangents = {node.inputs[0] for node in graph.nodes if node.op == "Atan"}
    phases = {n for n in graph.nodes if n.op == "Div" and n.outputs[0] in tangents and spectra.issuperset(n.inputs)}
    return replace(graph, nodes=[replace(n, op="pumice.PhaseTangent") if n in phases else n for n in graph.nodes])
