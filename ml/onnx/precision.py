"""Tells the precision pass what a file says about float16, and chooses the weights that are stored in it.

Every model is traced in float32. The pass, in ml/transforms/precision.py, then narrows the nodes that are marked.
"""

from __future__ import annotations

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array
from pumice.ml.onnx.converters import CONVERTERS
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.transforms.precision import LARGEST, LEAVE_RANGE, PRODUCTS, Flow, fits, need_precision

# The contract that an operator mostly becomes, where that is not its name in lower case.
_CONTRACTS = {
    "Conv": "conv2d", "ConvTranspose": "conv_transpose2d", "Gemm": "linear", "Einsum": "matmul",
    "LogSoftmax": "log_softmax",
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
    """For dtype="float16": those of products whose values fit, and vectors with a value for each channel."""
    names = ["convert" if CONVERTERS[n.op].is_view else _CONTRACTS.get(n.op, n.op.lower()) for n in graph.nodes]
    precise = need_precision([Flow(name, n.inputs, n.outputs) for name, n in zip(names, graph.nodes, strict=True)])
    source = {name: name for name, array in graph.constants.items() if array.dtype == FLOAT32}
    scales, wide = {name: _scale(graph.constants[name]) for name in source}, set()
    for place, (name, node) in enumerate(zip(names, graph.nodes, strict=True)):
        constants = [source[one] for one in node.inputs if one in source]
        if CONVERTERS[node.op].is_view and node.inputs[0] in source:
            source.update(dict.fromkeys(node.outputs, constants[0]))
        elif place in precise or name in LEAVE_RANGE or node.op == "BatchNormalization":
            wide.update(constants)
        elif name in PRODUCTS:
            # A bias that vanishes beside the products does no harm.
            factors = [source[one] for one in node.inputs[:2] if one in source]
            if not all(fits(scales[one]) for one in factors) or any(scales[one] > LARGEST for one in constants):
                wide.update(constants)
        else:
            is_vector = (sum(n > 1 for n in graph.constants[one].shape) <= 1 for one in constants)
            wide.update(one for one, flat in zip(constants, is_vector, strict=True) if not (flat and fits(scales[one])))
    return (graph.weights & scales.keys()) - wide


def is_too_large(array: Array) -> bool:
    return _scale(array[np.isfinite(array)]) > LARGEST


def _scale(array: Array) -> float:
    return max(float(np.max(array, initial=0)), -float(np.min(array, initial=0)))
