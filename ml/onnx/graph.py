"""A model as plain Python: nodes that name their values, and the constants' arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pumice.engine.ir.spec import DType
from pumice.ml.onnx.files import ELEMENT_TYPES, ModelFile
from pumice.ml.onnx.messages import AttributeProto, TensorProto, ValueInfoProto
from pumice.ml.onnx.node import OnnxNode as OnnxNode
from pumice.ml.onnx.rewrites import rewritten
from pumice.ml.onnx.weights import attention_scales, can_be_weight, constant_weights

_PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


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
    constant_weights: frozenset[str] = frozenset()  # the weights that the file has in Constant nodes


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
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    constants = {tensor.name: file.array(tensor) for tensor in proto.graph.initializer}
    weights = {name for name, array in constants.items() if can_be_weight(array)}
    inputs = [_describe(value) for value in proto.graph.input if value.name not in constants]
    known, nodes = {"", *constants, *(value.name for value in inputs)}, []
    for number, given in enumerate(proto.graph.node):
        is_onnx = given.domain in ("", "ai.onnx") and not given.op_type.startswith("pumice.")
        op = given.op_type if is_onnx else f"{given.domain}::{given.op_type}"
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
            if isinstance(value, np.ndarray) if kind == "value" else kind in _PLAIN_CONSTANTS:
                constants[node.outputs[0]] = np.asarray(value, _PLAIN_CONSTANTS.get(kind))
                continue
        nodes += rewritten(node, opset)
    outputs = [_describe(value) for value in proto.graph.output]
    if not outputs:
        raise file.error("it has no outputs")
    if missing_outputs := [value.name for value in outputs if not value.name or value.name not in known]:
        raise file.error(f"nothing makes its outputs {missing_outputs}")
    # Before IR version 4, every initializer had to be listed as an input.
    overridable = [_describe(value) for value in proto.graph.input if value.name in constants and proto.ir_version >= 4]
    scales = attention_scales(nodes, constants)
    more = frozenset(constant_weights(nodes, constants, weights, {value.name for value in inputs}) - scales)
    results = [value.name for value in outputs]
    return OnnxGraph(nodes, constants, (weights | more) - scales, inputs, outputs, results, opset, overridable, more)
