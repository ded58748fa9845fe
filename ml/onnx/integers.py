"""Readies a file's 8-bit products for the integer kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from pumice.engine.ir.spec import FLOAT32, INT8, UINT8, Array
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.messages import TensorProto

_BYTES = {INT8: TensorProto.INT8, UINT8: TensorProto.UINT8}
# The place of the weight among each node's inputs.
_CONVOLUTIONS = {"ConvInteger": 1, "QLinearConv": 3}
_PRODUCTS = {
    "MatMulInteger": 1, "QLinearMatMul": 3, "com.microsoft::QGemm": 3, "com.microsoft::MatMulIntegerToFloat": 1,
    "com.microsoft::DynamicQuantizeMatMul": 1,
}  # fmt: skip


def with_integer_products(graph: OnnxGraph) -> OnnxGraph:
    """It changes the graph's constants."""
    constants, nodes, makers = graph.constants, list[OnnxNode](), dict[str, OnnxNode]()
    fixed = {name: constants[name] for name in constants.keys() - {value.name for value in graph.overridable}}
    for node in graph.nodes:
        if node.op in ("Conv", "MatMul", "Gemm") and len(node.outputs) == 1:
            nodes += _of_codes(node, makers, fixed, constants) or [node]
        else:
            nodes += _scaled_in_turn(node, makers) if node.op == "Mul" and len(node.inputs) == 2 else [node]
        makers.update(dict.fromkeys(node.outputs, node))
    for node in nodes:
        place = _CONVOLUTIONS.get(node.op) or _PRODUCTS.get(node.op)
        if place and node.inputs[place:] and (w := constants.get(node.inputs[place])) is not None and w.ndim > 1:
            depth = -1 if node.attributes.get("transB") else 1 if node.op in _CONVOLUTIONS else -2
            constants[node.inputs[place]] = np.moveaxis(np.ascontiguousarray(np.moveaxis(w, depth, -1)), -1, depth)
    return replace(graph, nodes=list(_with_zero_points_as_numbers(nodes, fixed)))


def _with_zero_points_as_numbers(nodes: Iterable[OnnxNode], fixed: dict[str, Array]) -> Iterator[OnnxNode]:
    """After a convolution, whose kernel then has the bindings to add a residual or apply SiLU as it stores.

    Each value is compiled into a kernel of its own, so the many like products of a transformer keep theirs as tensors.
    """
    convolved = set[str]()
    for node in nodes:
        if node.op == "ConvInteger" or (node.op not in _PRODUCTS and not convolved.isdisjoint(node.inputs)):
            convolved.update(filter(None, node.outputs))
        is_coding = node.op in ("QuantizeLinear", "DequantizeLinear") and len(node.inputs) == 3
        zero = fixed.get(node.inputs[2]) if is_coding and node.inputs[0] in convolved else None
        if zero is not None and zero.size == 1 and zero.dtype in _BYTES:
            dtype = {"output_dtype": _BYTES[zero.dtype]} if node.op == "QuantizeLinear" else {}
            node = replace(node, inputs=node.inputs[:2], attributes={**node.attributes, **dtype, "zero": zero.item()})
        yield node


def _scaled_in_turn(node: OnnxNode, makers: dict[str, OnnxNode]) -> list[OnnxNode]:
    """float(sums) * (a * b) as float(sums) * a * b, which the product's kernel can do with no dispatch for a * b."""
    cast, scales = (makers.get(name) for name in node.inputs)
    product = makers.get(cast.inputs[0]) if cast and cast.op == "Cast" and cast.inputs else None
    if not (product and product.op.endswith("Integer") and scales and scales.op == "Mul" and len(scales.inputs) == 2):
        return [node]
    first = replace(node, inputs=[node.inputs[0], scales.inputs[0]], outputs=[f"{node.outputs}\0scaled"])
    return [first, replace(node, inputs=[*first.outputs, scales.inputs[1]])]


def _parameters(node: OnnxNode | None, fixed: dict[str, Array]) -> tuple[Array, Array] | None:
    """The scale and the zero point of a DequantizeLinear of bytes."""
    if not (node and node.op == "DequantizeLinear" and len(node.inputs) == 3 and node.attributes.keys() <= {"axis"}):
        return None
    scale, zero = map(fixed.get, node.inputs[1:])
    if scale is None or zero is None or scale.dtype != FLOAT32 or zero.dtype not in _BYTES:
        return None
    return (scale, zero) if scale.ndim <= 1 and scale.size == zero.size else None


def _of_codes(
    node: OnnxNode, makers: dict[str, OnnxNode], fixed: dict[str, Array], constants: dict[str, Array]
) -> list[OnnxNode] | None:
    """A product of two values that have just been dequantized, as that of their codes, scaled afterwards."""
    x, w = (*map(makers.get, node.inputs), None, None)[:2]
    of_x, of_w, given = _parameters(x, fixed), _parameters(w, fixed), node.attributes
    if not (x and w and of_x and of_w) or of_x[0].size != 1 or (codes := fixed.get(w.inputs[0])) is None:
        return None
    is_convolution, is_transposed = node.op == "Conv", bool(given.get("transB"))
    axis = 0 if is_convolution or is_transposed else 1  # of the output's channels
    fits = codes.ndim > 2 and codes.shape[1] > 1 if is_convolution else codes.ndim == 2
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    if not (fits and is_plain and (of_w[0].size == 1 or w.attributes.get("axis", 1) % codes.ndim == axis)):
        return None
    nodes, spread = list[OnnxNode](), (-1, *[1] * (codes.ndim - 2))

    def constant(array: Array) -> str:
        constants[name := f"{node.outputs}\0constant {len(nodes)}"] = array
        return name

    def then(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(OnnxNode(op, node.name, list(inputs), [f"{node.outputs}\0{len(nodes)}"], attributes))
        return nodes[-1].outputs[0]

    operands = x.inputs[0], constant(codes.T) if is_transposed else w.inputs[0], x.inputs[2], w.inputs[2]
    sums = then("ConvInteger", *operands, **given) if is_convolution else then("MatMulInteger", *operands)
    y = then("Mul", then("Cast", sums, to=TensorProto.FLOAT), constant((of_x[0] * of_w[0]).reshape(spread)))
    if any(node.inputs[2:3]):
        then(
            "Add", y, then("Reshape", node.inputs[2], constant(np.array(spread))) if is_convolution else node.inputs[2]
        )
    nodes[-1].outputs = node.outputs
    return nodes
