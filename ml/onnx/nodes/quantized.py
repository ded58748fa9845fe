"""Nodes of quantized models. Their weights stay on the device as the file packs them."""

from typing import Literal

from pumice.engine.ir.dtypes import info
from pumice.engine.ir.spec import FLOAT32, INT32, UINT8, DType, ceil_divide
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts, is_real
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode, type_name
from pumice.ml.onnx.nodes import windows
from pumice.ml.onnx.nodes.casts import converted
from pumice.ml.onnx.nodes.checks import bad_window
from pumice.ml.ops import arithmetic, creation, padding, quantized
from pumice.ml.ops.integer_products import dynamic_quantize, integer_convolution, integer_matmul

Bits = Literal[4, 8]


def spread(parameter: Matrix, x: Matrix, axis: int, block_size: int) -> Matrix:
    """A scale or zero point for the whole of x, for each place along an axis, or for each block along it."""
    if parameter.size == 1 and (not block_size or parameter.ndim != x.ndim):
        return parameter.reshape(())
    axis = arguments.axis_in("quantization", axis, x.ndim)
    if not block_size:
        if parameter.shape != (x.shape[axis],):
            raise ValueError(
                f"a scale or zero point {parameter.shape} must have a value for each place on axis {axis} of {x.shape}"
            )
        return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if block_size < 0 or parameter.shape != (*before, blocks := ceil_divide(x.shape[axis], block_size), *after):
        raise ValueError(
            f"a scale or zero point {parameter.shape} must have one for each {block_size} on axis {axis} of {x.shape}"
        )
    repeated = parameter.unsqueeze(axis + 1).expand(*before, blocks, block_size, *after).flatten(axis, axis + 1)
    return repeated[(*[slice(None)] * axis, slice(x.shape[axis]))]


def to_codes(steps: Matrix, zero_point: Matrix | int | None, dtype: DType) -> Matrix:
    steps, limits = arithmetic.round(steps), info(dtype)
    return arithmetic.clamp(steps if zero_point is None else steps + zero_point, limits.min, limits.max).astype(dtype)


def _bad_dtype(node: OnnxNode, graph: OnnxGraph) -> str | None:
    dtype = ELEMENT_TYPES.get(given := node.attributes.get("output_dtype", 0))
    is_known = not given or (dtype is not None and is_real(dtype) == (node.op == "DequantizeLinear"))
    return None if is_known else f"with output_dtype={type_name(given)}"


@converts("QuantizeLinear", refuses=_bad_dtype)
def quantize_linear(
    x: Matrix,
    scale: Matrix,
    zero_point: Matrix | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    zero: int | None = None,
) -> Matrix:
    """`zero` is not ONNX's: see ml/onnx/integers.py."""
    dtype = ELEMENT_TYPES.get(output_dtype, UINT8) if zero_point is None else zero_point.dtype
    zeros = None if zero_point is None else spread(zero_point, x, axis, block_size)
    steps = x / spread(scale, x, axis, block_size).astype(x.dtype if is_real(x.dtype) else FLOAT32)
    if dtype.kind == "f":
        codes: Matrix = converted(steps if zeros is None else steps + zeros.astype(steps.dtype), dtype, saturate)
        return codes
    return to_codes(steps, zero if zeros is None else zeros, dtype)


@converts("DequantizeLinear", refuses=_bad_dtype)
def dequantize_linear(
    x: Matrix,
    scale: Matrix,
    zero_point: Matrix | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    zero: int | None = None,
) -> Matrix:
    zeros = zero if zero_point is None else spread(zero_point, x, axis, block_size)
    steps = x if zeros is None else x.astype(FLOAT32 if x.dtype.kind == "f" else INT32) - zeros
    return steps.astype(FLOAT32) * spread(scale, x, axis, block_size)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    codes, scale, zero_point = dynamic_quantize(x if x.size else creation.zeros(1, x.dtype, engine=x.engine))
    return codes if x.size else x.astype(UINT8), scale, zero_point


def _zero_point(given: Matrix | None, x: Matrix) -> Matrix:
    if given is None:
        return creation.zeros((), x.dtype, engine=x.engine)
    return given.reshape(()) if given.size == 1 else given


def _for_rows(x: Matrix) -> Matrix:
    return x.reshape(()) if x.size == 1 else x.unsqueeze(1) if x.ndim == 1 else x


@converts("MatMulInteger")
def matmul_integer(
    a: Matrix, b: Matrix, a_zero_point: Matrix | None = None, b_zero_point: Matrix | None = None
) -> Matrix:
    zeros = _for_rows(_zero_point(a_zero_point, a)), _zero_point(b_zero_point, b)
    y = integer_matmul(a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b, *zeros)
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return y.squeeze(vectors) if vectors else y


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Matrix,
    a_scale: Matrix,
    a_zero_point: Matrix,
    b: Matrix,
    b_scale: Matrix,
    b_zero_point: Matrix,
    y_scale: Matrix,
    y_zero_point: Matrix,
) -> Matrix:
    scale = _for_rows(a_scale) * _zero_point(b_scale, b) / _for_rows(y_scale)
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return to_codes(sums.astype(FLOAT32) * scale, _for_rows(y_zero_point), y_zero_point.dtype)


@converts("ConvInteger", refuses=bad_window)
def conv_integer(
    x: Matrix,
    w: Matrix,
    x_zero_point: Matrix | None = None,
    w_zero_point: Matrix | None = None,
    *,
    attributes: windows.ConvAttributes,
) -> Matrix:
    window, group = attributes.window(x, w), attributes.group
    return integer_convolution(x, w, _zero_point(x_zero_point, x), _zero_point(w_zero_point, w), *window, group)


@converts("QLinearConv", refuses=bad_window)
def qlinear_conv(
    x: Matrix,
    x_scale: Matrix,
    x_zero_point: Matrix,
    w: Matrix,
    w_scale: Matrix,
    w_zero_point: Matrix,
    y_scale: Matrix,
    y_zero_point: Matrix,
    bias: Matrix | None = None,
    *,
    attributes: windows.ConvAttributes,
) -> Matrix:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, attributes=attributes)
    sums = sums if bias is None else sums + spread(bias, sums, 1, 0)
    scale = x_scale.reshape(()) * spread(w_scale, sums, 1, 0) / y_scale.reshape(())
    return to_codes(sums.astype(FLOAT32) * scale, y_zero_point.reshape(()), y_zero_point.dtype)


def _bad_blocks(node: OnnxNode, graph: OnnxGraph) -> str | None:
    size = node.attributes.get("block_size", 128)
    return (
        f"with block_size={size}, which must be a power of two, at least 16" if size < 16 or size & (size - 1) else None
    )


def _bad_product(node: OnnxNode, graph: OnnxGraph) -> str | None:
    return "with g_idx" if any(node.inputs[4:5]) else _bad_blocks(node, graph)


def _for_each_row(x: Matrix | None, rows: int) -> Matrix | None:
    return None if x is None else x.detach().reshape(rows, -1)


@converts("com.microsoft::MatMulNBits", refuses=_bad_product)
def matmul_n_bits(
    x: Matrix,
    codes: Matrix,
    scales: Matrix,
    zero_points: Matrix | None = None,
    g_idx: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Matrix:
    """`accuracy_level` allows x to be rounded, which is not done."""
    if x.shape[-1:] != (K,):
        raise ValueError(f"x {x.shape} must have K={K} features")
    codes = codes.reshape(N, ceil_divide(K, block_size), block_size * bits // 8)
    scales = scales.detach().reshape(N, -1)
    return quantized.quantized_linear(x, codes, scales, _for_each_row(zero_points, N), bias, bits=bits)


def _bad_table(node: OnnxNode, graph: OnnxGraph) -> str | None:
    table = graph.constants.get(node.inputs[0]) if node.inputs else None
    if table is not None:
        axes = node.attributes.get("gather_axis", 0), node.attributes.get("quantize_axis", 1)
        if table.ndim != 2 or (axes[0] % 2, axes[1] % 2) != (0, 1):
            return "unless it gathers rows of a matrix that is quantized along its rows"
    return _bad_blocks(node, graph)


@converts("com.microsoft::GatherBlockQuantized", refuses=_bad_table)
def gather_block_quantized(
    table: Matrix,
    index: Matrix,
    scales: Matrix,
    zero_points: Matrix | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    features: int = 0,
) -> Matrix:
    """`features` is the length of a row whose last block has been padded at load."""
    if table.ndim != 2:
        raise ValueError(f"the table {table.shape} must have two axes")
    (rows, length), block = table.shape, block_size * bits // 8
    codes = (padding.pad(table, (0, -length % block)) if length % block else table).reshape(rows, -1, block)
    scales, zero_points = scales.detach().reshape(rows, -1), _for_each_row(zero_points, rows)
    features = features or length * 8 // bits
    return quantized.quantized_embedding(index, codes, scales, zero_points, bits=bits, features=features)
