"""Tells the precision pass what a file says about float16, and chooses the weights that are stored in it.

Every model is traced in float32. The pass, in ml/transforms/precision.py, then narrows the nodes that are marked.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array
from pumice.ml.models import precision
from pumice.ml.onnx.converters import CONVERTERS
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.transforms.precision import LARGEST, LEAVE_RANGE, Flow

# The contract that an operator mostly becomes, where that is not its name in lower case.
_CONTRACTS = {
    "Conv": "conv2d", "ConvTranspose": "conv_transpose2d", "Gemm": "linear", "Einsum": "matmul",
    "LogSoftmax": "log_softmax", "com.microsoft::MatMulNBits": "quantized_linear",
    "com.microsoft::Attention": "linear", "com.microsoft::FusedConv": "conv2d", "com.microsoft::FusedMatMul": "matmul",
    "Max": "maximum", "Min": "minimum", "Clip": "clamp", "Cast": "convert", "Reciprocal": "pow", "Sum": "add",
    "ReduceSum": "sum", "ReduceMean": "mean", "ReduceL2": "sum", "ReduceSumSquare": "sum", "ReduceProd": "prod",
}  # fmt: skip


def declared_half(graph: OnnxGraph) -> set[OnnxNode]:
    """The nodes that the file has in float16."""
    half = {name for name, array in graph.constants.items() if array.dtype == FLOAT16}
    half.update(value.name for value in graph.inputs if value.dtype == FLOAT16)
    nodes = set()
    for node in graph.nodes:
        given = node.attributes
        dtype = ELEMENT_TYPES.get(given.get("to") or given.get("dtype", 0), getattr(given.get("value"), "dtype", None))
        deciding = node.inputs[1:] if node.op == "CastLike" else node.inputs
        if dtype == FLOAT16 if dtype is not None else not half.isdisjoint(deciding):
            half.update(node.outputs)
        if not half.isdisjoint((*node.inputs, *node.outputs)):
            nodes.add(node)
    return nodes


def narrow_weights(graph: OnnxGraph) -> set[str]:
    """For dtype="float16"."""

    def use(node: OnnxNode) -> precision.Use:
        is_view = CONVERTERS[node.op].is_view
        name = "convert" if is_view else _CONTRACTS.get(node.op, node.op.lower())
        takes_vectors = name not in LEAVE_RANGE and node.op != "BatchNormalization"
        bias = next(iter(node.inputs[5 if name == "quantized_linear" else 2 :]), None)
        return precision.Use(Flow(name, node.inputs, node.outputs), is_view, takes_vectors, bias)

    floats: dict[Hashable, str] = {name: name for name, array in graph.constants.items() if array.dtype == FLOAT32}
    return graph.weights & precision.narrow_weights(list(map(use, graph.nodes)), floats, graph.constants.__getitem__)


def is_too_large(array: Array) -> bool:
    return precision.scale_of(array[np.isfinite(array)]) > LARGEST
