"""Reads a file's graph, and those inside its nodes, into plain Python."""

from __future__ import annotations

import contextlib
import graphlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.onnx import subgraphs
from pumice.ml.onnx.files import ELEMENT_TYPES, ModelFile
from pumice.ml.onnx.graph import NodeArg, OnnxGraph, OnnxNode, type_name
from pumice.ml.onnx.locations import located
from pumice.ml.onnx.messages import AttributeProto, ValueInfoProto
from pumice.ml.onnx.packing import repacked
from pumice.ml.onnx.rewrites import rewritten
from pumice.ml.onnx.weights import attention_scales, can_be_weight, constant_weights

_CONTAINERS = {"sequence_type": "seq", "optional_type": "optional"}
_PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def read_graph(file: ModelFile) -> OnnxGraph:
    proto = file.proto
    if proto.functions:
        from onnx.inliner import inline_local_functions

        proto = file.proto = inline_local_functions(proto)
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    reader = _Reader(file, opset)
    graph, constants = reader.graph(proto.graph, ChainMap({"": ""}), ""), reader.constants
    if not graph.outputs:
        raise file.error("it has no outputs")
    # Before IR version 4, every initializer had to be listed as an input.
    overridable = [_describe(value) for value in proto.graph.input if value.name in constants and proto.ir_version >= 4]
    graph = repacked(replace(graph, constants=constants, weights=reader.weights, overridable=overridable))
    scales, inputs = attention_scales(graph.nodes, constants), {value.name for value in graph.inputs}
    more = frozenset(constant_weights(graph.nodes, constants, graph.weights, inputs) - scales)
    return replace(graph, weights=(graph.weights | more) - scales, constant_weights=more)


def _describe(value: ValueInfoProto) -> NodeArg:
    inner, containers = value.type, list[str]()
    while (kind := str(inner.WhichOneof("value"))) in _CONTAINERS:
        containers.append(_CONTAINERS[kind])
        inner = getattr(inner, kind).elem_type
    tensor = inner.tensor_type
    shown = f"tensor({type_name(tensor.elem_type)})" if kind == "tensor_type" else kind.removesuffix("_type")
    shown = "(".join([*containers, shown]) + ")" * len(containers)
    shape: list[int | str | None] = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in tensor.shape.dim
    ]
    dtype = ELEMENT_TYPES.get(tensor.elem_type) if "seq" not in containers[:-1] else None
    return NodeArg(value.name, shown, shape, dtype, tensor.HasField("shape"))


def _reads(node: Any) -> Iterator[str]:
    """With what the graphs inside it read."""
    yield from node.input
    for inner in (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH):
        yield from (name for one in inner.node for name in _reads(one))
        yield from (value.name for value in inner.output)


def _in_order(nodes: Sequence[Any]) -> list[tuple[int, Any]]:
    """With their numbers. A node should follow those that it reads, but onnxruntime takes files in any order."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs = {number: {makers[name] for name in _reads(node) if name in makers} for number, node in enumerate(nodes)}
    if any(max(earlier, default=-1) > number for number, earlier in needs.items()):
        with contextlib.suppress(graphlib.CycleError):  # which the reader reports, as a value that nothing has made
            return [(number, nodes[number]) for number in graphlib.TopologicalSorter(needs).static_order()]
    return list(enumerate(nodes))


class _Reader:
    """Keeps the constants of all the graphs. An inner graph's names get a prefix, so that no two values share one."""

    def __init__(self, file: ModelFile, opset: int) -> None:
        self._file, self._opset, self._graphs = file, opset, 0
        self.constants: dict[str, Array] = {}
        self.weights: set[str] = set()

    def graph(self, proto: Any, outer: ChainMap[str, str], prefix: str) -> OnnxGraph:
        """Without its constants. `outer` has the name that each value of the enclosing graphs has been given."""
        own: dict[str, str] = {}
        known, nodes = outer.new_child(own), list[OnnxNode]()
        for tensor in proto.initializer:
            own[tensor.name] = name = prefix + tensor.name
            self.constants[name] = self._file.array(tensor)
            if can_be_weight(self.constants[name]):
                self.weights.add(name)
        given = [value for value in proto.input if value.name not in own]
        own.update({value.name: prefix + value.name for value in given})
        inputs = [replace(_describe(value), name=own[value.name]) for value in given]
        for number, one in _in_order(proto.node):
            node = self._node(one, number, known, prefix)
            if (array := _constant_of(node)) is not None:
                self.constants[node.outputs[0]] = array
            elif node.op in subgraphs.OPERATORS:
                nodes += subgraphs.expanded(node, self._opset, self.constants)
            else:
                nodes += rewritten(node, self._opset)
        outputs = [_describe(value) for value in proto.output]
        if missing := [value.name for value in outputs if not known.get(value.name)]:
            raise self._file.error(f"nothing makes its outputs {missing}")
        return OnnxGraph(nodes, {}, set(), inputs, outputs, [known[value.name] for value in outputs], self._opset)

    def _node(self, given: Any, number: int, known: ChainMap[str, str], prefix: str) -> OnnxNode:
        is_onnx = given.domain in ("", "ai.onnx") and not given.op_type.startswith("pumice.")
        op = given.op_type if is_onnx else f"{given.domain}::{given.op_type}"
        name, own = located(given.name or f"{prefix}{given.op_type}_{number}", given), known.maps[0]
        inputs, outputs = list(given.input), list(given.output)
        for names in (inputs, outputs):
            while names and not names[-1]:
                names.pop()
        try:
            inputs = [own.get(one) or known[one] for one in inputs]
        except KeyError as missing:
            raise self._file.error(f"node {name!r} reads {missing}, which nothing before it makes") from None
        if any(one and one in own for one in outputs):
            raise self._file.error(f"node {name!r} writes {outputs}, but a value may be made only once")
        attributes = {attribute.name: self._attribute(attribute, known) for attribute in given.attribute}
        own.update({one: prefix + one for one in outputs if one})
        return OnnxNode(op, name, inputs, [one and own[one] for one in outputs], attributes)

    def _attribute(self, attribute: AttributeProto, known: ChainMap[str, str]) -> Any:
        """None for the kinds that no supported operator has, such as sparse tensors."""
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOATS:
                return list(attribute.floats)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [one.decode(errors="replace") for one in attribute.strings]
            case AttributeProto.TENSOR:
                return self._file.array(attribute.t)
            case AttributeProto.TYPE_PROTO:
                return str(attribute.tp)
            case AttributeProto.GRAPH:
                self._graphs += 1
                return self.graph(attribute.g, known, f"{attribute.name}#{self._graphs}/")
        return None


def _constant_of(node: OnnxNode) -> Array | None:
    if node.op == "Constant" and node.outputs and len(node.attributes) == 1:
        ((kind, value),) = node.attributes.items()
        if isinstance(value, np.ndarray) if kind == "value" else kind in _PLAIN_CONSTANTS:
            return np.asarray(value, _PLAIN_CONSTANTS.get(kind))
    return None
