"""Decides which of a file's constants are weights: those that stay on the device and can be trained.

Every float initializer with an axis is one, but for attention's scale. A Constant node may hold a weight too, but also
a mask, a grid of anchors or an epsilon, so it is judged by how it is used.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.onnx.converters import is_real
from pumice.ml.onnx.node import OnnxNode

_PRODUCTS = {"Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul"}
_LAYERS = _PRODUCTS | {"PRelu", *(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS"))}
_RECURRENT = {"GRU", "LSTM", "RNN"}
_MOVES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_PADDLE_PARAMETER = re.compile(r"\.[wb]_\d+$")
_MASK = 1e4  # the least that exporters subtract from a score to hide it


def can_be_weight(array: Array) -> bool:
    return is_real(array.dtype) and array.ndim > 0 and array.size > 0


def attention_scales(nodes: Sequence[OnnxNode], constants: Mapping[str, Array]) -> set[str]:
    """Single numbers that scale both factors of a product and nothing else, as PyTorch exports 1 / sqrt(width)."""
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    found = set()
    for name, array in constants.items():
        scaled = {node.outputs[0] for node in readers[name] if node.op == "Mul" and array.size == 1}
        products = [node for value in scaled for node in readers[value]]
        is_scale = all(node.op == "MatMul" and scaled.issuperset(node.inputs) for node in products)
        if products and is_scale and len(scaled) == len(readers[name]):
            found.add(name)
    return found


def constant_weights(
    nodes: Sequence[OnnxNode], constants: Mapping[str, Array], initializers: Collection[str], inputs: Collection[str]
) -> set[str]:
    """The weights among the values of Constant nodes. `initializers` are the weights that the file has besides."""
    candidates = {name for name, array in constants.items() if name not in initializers and can_be_weight(array)}
    found = _of_layers(nodes, constants, candidates, inputs, 1 if initializers else 0)
    if found and not initializers:  # the exporter writes every weight so, such as class tokens and spelled-out norms
        for name in candidates - found:
            array = constants[name]
            if _PADDLE_PARAMETER.search(name) or (array.size > 1 and np.abs(array).max() < _MASK):
                found.add(name)
    return found


def _of_layers(
    nodes: Sequence[OnnxNode], constants: Mapping[str, Array], candidates: set[str], inputs: Collection[str], first: int
) -> set[str]:
    """Those that a layer applies to data, the biases added right after, and the tables that an input picks from.

    A layer's inputs count from `first` on. Beside initializers, a left factor is a fixed table, such as rotary rates.
    """
    source = {name: name for name in (*candidates, *inputs)}  # for each value that only shows another
    data, products, found = set(inputs), set[str](), set[str]()
    for node in nodes:
        given = [source.get(name, "") for name in node.inputs]
        if node.op in _MOVES and given and given[0]:
            source.update(dict.fromkeys(node.outputs, given[0]))
        # A shape is no data, so what is computed from shapes alone, such as rotary angles, has no weights.
        if node.op in ("Shape", "Size") or data.isdisjoint(node.inputs[:1] if node.op in _MOVES else node.inputs):
            continue
        data.update(filter(None, node.outputs))
        if node.op in _LAYERS or node.op in _RECURRENT:
            weights = candidates.intersection(given[1:4] if node.op in _RECURRENT else given[first:])
            found |= weights
            products.update(node.outputs if weights and node.op in _PRODUCTS else ())
        elif node.op == "Add" and not products.isdisjoint(node.inputs):
            biases = candidates.intersection(given)
            found.update(name for name in biases if constants[name].size == max(constants[name].shape))
        elif node.op == "Gather" and given[0] in candidates and given[-1] in inputs and constants[given[0]].ndim == 2:
            found.add(given[0])
    return found
