"""A model as plain Python: nodes that name their values, and the constants' arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pumice.engine.ir.spec import DType
from pumice.ml.onnx.files import ELEMENT_TYPES, ModelFile
from pumice.ml.onnx.messages import AttributeProto, TensorProto, ValueInfoProto

_PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@dataclass(eq=False)
class OnnxNode:
    """An optional input or output that is left out has the name ""."""

    op: str  # with its domain in front, if that is not ONNX's own; the importer's own have "pumice." there
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes it. A size is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: DType | None = field(repr=False)  # None if it is not one of ours
    has_rank: bool = field(repr=False)


@dataclass(eq=False)
class OnnxGraph:
    nodes: list[OnnxNode]
    constants: dict[str, Any]  # arrays; a weight's is a Matrix once the model is loaded
    weights: set[str]  # the constants that stay on the device and can be trained
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    results: list[str]  # the value of each output
    opset: int
    overridable: list[NodeArg] = field(default_factory=list)  # inputs that have a constant as their default


Node, Graph = OnnxNode, OnnxGraph  # as the pickles of release 0.1 name them


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"type {element_type}"


def _describe(value: ValueInfoProto) -> NodeArg:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    shown = f"tensor({type_name(tensor.elem_type)})" if kind == "tensor_type" else str(kind).removesuffix("_type")
    shape: list[int | str | None] = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in tensor.shape.dim
    ]
    return NodeArg(value.name, shown, shape, ELEMENT_TYPES.get(tensor.elem_type), tensor.HasField("shape"))


def _attribute(file: ModelFile, attribute: AttributeProto) -> Any:
    """None for the kinds that no supported operator has, such as graphs."""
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
        case AttributeProto.TENSOR:
            return file.array(attribute.t)
    return None


def read_graph(file: ModelFile) -> OnnxGraph:
    proto = file.proto
    if proto.functions:
        from onnx.inliner import inline_local_functions

        proto = inline_local_functions(proto)
    constants = {tensor.name: file.array(tensor) for tensor in proto.graph.initializer}
    weights = {name for name, array in constants.items() if array.dtype.kind == "f" and array.ndim and array.size}
    inputs = [_describe(value) for value in proto.graph.input if value.name not in constants]
    known, nodes = {"", *constants, *(value.name for value in inputs)}, []
    for number, given in enumerate(proto.graph.node):
        op = given.op_type if given.domain in ("", "ai.onnx") else f"{given.domain}::{given.op_type}"
        attributes = {attribute.name: _attribute(file, attribute) for attribute in given.attribute}
        node = OnnxNode(
            op, given.name or f"{given.op_type}_{number}", list(given.input), list(given.output), attributes
        )
        for names in (node.inputs, node.outputs):
            while names and not names[-1]:
                names.pop()
        if not known.issuperset(node.inputs):
            missing = next(name for name in node.inputs if name not in known)
            raise file.error(f"node {node.name!r} reads {missing!r}, which nothing before it makes")
        if any(name and name in known for name in node.outputs):
            raise file.error(f"node {node.name!r} writes {node.outputs}, but a value may be made only once")
        known.update(node.outputs)
        if op == "Constant" and node.outputs and len(attributes) == 1:
            ((kind, value),) = attributes.items()
            if kind == "value" or kind in _PLAIN_CONSTANTS:
                constants[node.outputs[0]] = np.asarray(value, _PLAIN_CONSTANTS.get(kind))
                continue
        nodes.append(node)
    outputs = [_describe(value) for value in proto.graph.output]
    if not outputs:
        raise file.error("it has no outputs")
    if missing_outputs := [value.name for value in outputs if not value.name or value.name not in known]:
        raise file.error(f"nothing makes its outputs {missing_outputs}")
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    # Before IR version 4, every initializer had to be listed as an input.
    overridable = [_describe(value) for value in proto.graph.input if value.name in constants and proto.ir_version >= 4]
    return OnnxGraph(nodes, constants, weights, inputs, outputs, [value.name for value in outputs], opset, overridable)
