"""The nodes on 8-bit codes that onnxruntime's quantizer adds to ONNX's own.

Each turns its inputs into floats and its result into codes, which the compiler fuses with the work between.
"""

from collections.abc import Callable
from typing import Literal

from pumice.engine.ir.spec import FLOAT32
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes import pools, reductions
from pumice.ml.onnx.nodes.checks import bad_window
from pumice.ml.onnx.nodes.quantized import dequantize_linear, dynamic_quantize_linear, matmul_integer, quantize_linear
from pumice.ml.ops import activations, arithmetic, copies, softmax

Flag = Literal[0, 1]


def _binary(op: str, function: Callable[[Matrix, Matrix], Matrix]) -> None:
    @converts(f"com.microsoft::{op}")
    def run(
        a: Matrix,
        a_scale: Matrix,
        a_zero: Matrix,
        b: Matrix,
        b_scale: Matrix,
        b_zero: Matrix,
        scale: Matrix,
        zero: Matrix,
    ) -> Matrix:
        y = function(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
        return quantize_linear(y, scale, zero)


_binary("QLinearAdd", arithmetic.add)
_binary("QLinearMul", arithmetic.mul)


@converts("com.microsoft::QLinearSigmoid")
def sigmoid(x: Matrix, x_scale: Matrix, x_zero: Matrix, scale: Matrix, zero: Matrix) -> Matrix:
    return quantize_linear(activations.sigmoid(dequantize_linear(x, x_scale, x_zero)), scale, zero)


@converts("com.microsoft::QLinearLeakyRelu")
def leaky_relu(
    x: Matrix, x_scale: Matrix, x_zero: Matrix, scale: Matrix, zero: Matrix, *, alpha: float = 0.01
) -> Matrix:
    return quantize_linear(activations.leaky_relu(dequantize_linear(x, x_scale, x_zero), alpha), scale, zero)


@converts("com.microsoft::QLinearSoftmax")
def softmax_of(
    x: Matrix, x_scale: Matrix, x_zero: Matrix, scale: Matrix, zero: Matrix, *, opset: int, axis: int = -1
) -> Matrix:
    real = dequantize_linear(x, x_scale, x_zero)
    y = softmax.softmax(real, axis) if opset >= 13 else softmax.softmax(real.flatten(axis), -1).reshape(x.shape)
    return quantize_linear(y, scale, zero)


@converts("com.microsoft::QLinearGlobalAveragePool")
def global_average_pool(
    x: Matrix, x_scale: Matrix, x_zero: Matrix, scale: Matrix, zero: Matrix, *, channels_last: Literal[0] = 0
) -> Matrix:
    return quantize_linear(reductions.global_average_pool(dequantize_linear(x, x_scale, x_zero)), scale, zero)


@converts("com.microsoft::QLinearAveragePool", refuses=bad_window)
def average_pool(
    x: Matrix,
    x_scale: Matrix,
    x_zero: Matrix,
    scale: Matrix,
    zero: Matrix,
    *,
    channels_last: Literal[0] = 0,
    count_include_pad: int = 0,
    attributes: pools.PoolAttributes,
) -> Matrix:
    real = dequantize_linear(x, x_scale, x_zero)
    y = pools.average_pool(real, count_include_pad=count_include_pad, attributes=attributes)
    return quantize_linear(y, scale, zero)


def _not_in_threes(node: OnnxNode, graph: OnnxGraph) -> str | None:
    return f"with {len(node.inputs)} inputs" if len(node.inputs) < 5 or len(node.inputs) % 3 != 2 else None


@converts("com.microsoft::QLinearConcat", refuses=_not_in_threes)
def concat(scale: Matrix, zero: Matrix, *parts: Matrix, axis: int) -> Matrix:
    real = map(dequantize_linear, parts[::3], parts[1::3], parts[2::3])
    return copies.concat([quantize_linear(x, scale, zero) for x in real], axis)


@converts("com.microsoft::QGemm")
def gemm(
    a: Matrix,
    a_scale: Matrix,
    a_zero: Matrix,
    b: Matrix,
    b_scale: Matrix,
    b_zero: Matrix,
    bias: Matrix | None = None,
    scale: Matrix | None = None,
    zero: Matrix | None = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Matrix:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = (sums if bias is None else sums + bias).astype(FLOAT32) * (a_scale * b_scale * alpha)
    return y if scale is None else quantize_linear(y, scale, zero)


@converts("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Matrix,
    b: Matrix,
    a_scale: Matrix,
    b_scale: Matrix,
    a_zero: Matrix | None = None,
    b_zero: Matrix | None = None,
    bias: Matrix | None = None,
) -> Matrix:
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32) * a_scale * b_scale
    return y if bias is None else y + bias


@converts("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Matrix, b: Matrix, b_scale: Matrix, b_zero: Matrix | None = None, bias: Matrix | None = None
) -> Matrix:
    codes, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("pumice.RecurrentWeight")
def recurrent_weight(codes: Matrix, scale: Matrix, zero: Matrix) -> Matrix:
    """A weight [directions, in, out] of DynamicQuantizeLSTM, as LSTM takes it."""
    scale, zero = (one.reshape(codes.shape[0], 1, -1) for one in (scale, zero))
    return ((codes.astype(FLOAT32) - zero) * scale).transpose(1, 2)
