"""Brings a file's quantized weights into the layout that the kernels read, which ml/ops/quantized.py describes.

A product with a weight that a DequantizeLinear has just unpacked becomes one that reads the packed weight.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pumice.engine.ir.spec import Array, ceil_divide
from pumice.ml.onnx.converters import is_real
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.integers import with_integer_products

_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_BLOCK = 128  # codes that share a copy of a scale which the file has for a whole row
_GATHER, _PRODUCT = "com.microsoft::GatherBlockQuantized", "com.microsoft::MatMulNBits"


def repacked(graph: OnnxGraph) -> OnnxGraph:
    """It changes the graph's constants and weights."""
    graph = with_integer_products(graph)
    if not any(node.op in ("DequantizeLinear", _GATHER) for node in graph.nodes):
        return graph
    constants, nodes = graph.constants, list[OnnxNode]()
    unpacking: dict[str, OnnxNode] = {}
    fixed = {"", *constants} - {value.name for value in graph.overridable}
    for node in graph.nodes:
        if node.op == "DequantizeLinear" and node.inputs[1:] and all(node.inputs[:2]) and fixed.issuperset(node.inputs):
            unpacking.update(dict.fromkeys(node.outputs, node))
        elif node.op in ("MatMul", "Gemm") and len(node.inputs) > 1 and node.inputs[1] in unpacking:
            node = _packed_product(node, unpacking, constants) or node
        elif node.op == _GATHER and len(node.inputs) > 2 and fixed.issuperset((node.inputs[0], *node.inputs[3:])):
            node = _packed_table(node, constants) or node
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _codes(numbers: Array, multiple: int = 1) -> Array:
    """Rows of bytes, padded to a multiple of that many codes. Signed codes are moved up to start at zero."""
    bits = _BITS[numbers.dtype.name]
    codes = numbers.astype(np.int8).view(np.uint8) + np.uint8(numbers.dtype.name.startswith("int") << bits - 1)
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % max(multiple, 8 // bits))))
    return np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes)


def _packed_table(node: OnnxNode, constants: dict[str, Array]) -> OnnxNode | None:
    """For a table whose element type has 4 bits. Its zero points are 0 unless it has any."""
    name, index, scales, zeros = (*node.inputs, "")[:4]
    table, block = constants.get(name), node.attributes.get("block_size", 128)
    if table is None or _BITS.get(table.dtype.name) != 4 or table.ndim != 2 or not _is_block(block):
        return None
    shape = len(table), ceil_divide(table.shape[1], block)
    points = constants.get(zeros) if zeros else np.zeros(shape, table.dtype)
    if points is None or (points.shape, points.dtype) != (shape, table.dtype):
        return None
    names = [f"{name}\0{block}", f"{name}\0{block}\0{zeros}"]
    constants.update(zip(names, (_codes(table, block), _codes(points)), strict=True))
    attributes = {**node.attributes, "bits": 4, "features": table.shape[1]}
    return replace(node, inputs=[names[0], index, scales, names[1]], attributes=attributes)


def _is_block(size: object) -> bool:
    return isinstance(size, int) and size >= 16 and not size & (size - 1)


def _packed_product(node: OnnxNode, unpacking: dict[str, OnnxNode], constants: dict[str, Array]) -> OnnxNode | None:
    """None unless each column of the product has its own scales, in blocks that the kernels can take."""
    unpack, given = unpacking[node.inputs[1]], node.attributes
    weight, scales, *rest = (constants[name] for name in unpack.inputs if name)
    zeros = rest[0] if rest else np.zeros(scales.shape, weight.dtype)
    axis, block = unpack.attributes.get("axis", 1), unpack.attributes.get("block_size", 0)
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    fits = weight.ndim == 2 and weight.size and weight.dtype.name in _BITS and is_real(scales.dtype)
    if not (is_plain and fits and axis in (-2, -1, 0, 1) and (zeros.size, zeros.dtype) == (scales.size, weight.dtype)):
        return None
    zeros = zeros.reshape(scales.shape)
    if not given.get("transB"):
        weight, scales, zeros, axis = weight.T, scales.T, zeros.T, 1 - axis
    rows, depth = weight.shape
    if block:
        fits = _is_block(block) and axis % 2 == 1 and scales.shape == (rows, ceil_divide(depth, block))
    else:
        fits = scales.size == 1 or (axis % 2 == 0 and scales.shape == (rows,))
        block = max(min(depth & -depth, _BLOCK), 32)
        scales, zeros = (x.reshape(-1, 1) for x in (scales, zeros))
    bias = node.inputs[2:]
    stored = constants.get(unpacking[bias[0]].inputs[0] if bias[0] in unpacking else bias[0]) if bias else None
    if not fits or (bias and (stored is None or stored.shape != (rows,))) or unpack.attributes.get("output_dtype"):
        return None
    names = [f"{node.inputs[1]}\0{bool(given.get('transB'))}\0{part}" for part in range(3)]
    scales, zeros = (
        np.ascontiguousarray(np.broadcast_to(x, (rows, ceil_divide(depth, block)))) for x in (scales, zeros)
    )
    constants.update(zip(names, (_codes(weight, block), scales, _codes(zeros)), strict=True))
    attributes = {"K": depth, "N": rows, "bits": _BITS[weight.dtype.name], "block_size": block}
    return OnnxNode(
        _PRODUCT, node.name, [node.inputs[0], *names, *(["", *bias] if bias else [])], node.outputs, attributes
    )
