"""A model as plain Python: nodes that name their values, and the constants' arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pumice.ml.models.feeds import NodeArg as NodeArg
from pumice.ml.onnx.messages import TensorProto
from pumice.ml.onnx.node import OnnxNode as OnnxNode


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
