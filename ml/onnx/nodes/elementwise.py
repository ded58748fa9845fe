"""Nodes that compute each element from the matching elements of their inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.spec import FLOAT64, Array
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, Function, Operand, converts, upload
from pumice.ml.ops import activations, arithmetic, creation, logic, near_zero, trigonometry


def broadcast_size(*arrays: Array | None) -> int:
    given = [array for array in arrays if array is not None]
    most = math.prod(array.size for array in given)
    return most if most <= 1024 else math.prod(np.broadcast_shapes(*(array.shape for array in given)))


def _elementwise(
    op: str, fold: Callable[..., Any], numbers_from: int | None = 0, **details: Any
) -> Callable[[Function], Function]:
    return converts(op, fold=fold, work=broadcast_size, numbers_from=numbers_from, **details)


def _unary(op: str, run: Callable[[Matrix], Matrix], fold: Callable[..., Any] | None = None, **details: Any) -> None:
    if fold is not None:
        details |= {"fold": lambda x: fold(x), "work": broadcast_size}
    converts(op, **details)(lambda x: run(x))


def _binary(op: str, run: Callable[[Operand, Operand], Matrix], fold: Callable[..., Any]) -> None:
    _elementwise(op, lambda a, b: fold(a, b))(lambda a, b: run(a, b))


def _variadic(op: str, run: Callable[[Any, Any], Matrix], fold: Callable[..., Any]) -> None:
    def reduce(*operands: Operand) -> Operand:
        return functools.reduce(run, sorted(operands, key=lambda x: not isinstance(x, Matrix)))

    _elementwise(op, lambda *arrays: functools.reduce(fold, arrays))(reduce)


_unary("Abs", arithmetic.abs, np.abs)
_unary("Neg", arithmetic.neg, np.negative)
_unary("Floor", arithmetic.floor, np.floor)
_unary("Ceil", arithmetic.ceil, np.ceil)
_unary("Round", arithmetic.round, np.round)
_unary("Sign", lambda x: logic.where(x == x, arithmetic.sign(x), x), np.sign)
_unary("Sqrt", arithmetic.sqrt, np.sqrt)
_unary("Reciprocal", lambda x: 1 / x, np.reciprocal)
_unary("Exp", arithmetic.exp, np.exp)
_unary("Log", arithmetic.log, np.log)
_unary("Log1p", near_zero.log1p)
_unary("Expm1", near_zero.expm1)
_unary("Sin", arithmetic.sin)
_unary("Cos", arithmetic.cos)
_unary("Tan", trigonometry.tan)
_unary("Asin", trigonometry.asin)
_unary("Acos", trigonometry.acos)
_unary("Atan", trigonometry.atan)
_unary("Sinh", trigonometry.sinh)
_unary("Cosh", trigonometry.cosh)
_unary("Asinh", trigonometry.asinh)
_unary("Acosh", trigonometry.acosh)
_unary("Atanh", trigonometry.atanh)
_unary("Erf", arithmetic.erf)
_unary("Not", logic.bitwise_not, np.logical_not)
_unary("BitwiseNot", logic.bitwise_not, np.invert)
_unary("IsNaN", logic.isnan)
_unary("Relu", activations.relu)
_unary("Sigmoid", activations.sigmoid)
_unary("Tanh", activations.tanh)
_unary("Softplus", activations.softplus)
_unary("Softsign", lambda x: x / (abs(x) + 1))
_unary("HardSwish", activations.hardswish)
_unary("Mish", lambda x: x * activations.tanh(activations.softplus(x)))
_binary("Add", arithmetic.add, np.add)
_binary("Sub", arithmetic.sub, np.subtract)
_binary("Mul", arithmetic.mul, np.multiply)
_binary("Equal", logic.eq, np.equal)
_binary("Less", logic.lt, np.less)
_binary("LessOrEqual", logic.le, np.less_equal)
_binary("Greater", logic.gt, np.greater)
_binary("GreaterOrEqual", logic.ge, np.greater_equal)
_binary("And", logic.bitwise_and, np.logical_and)
_binary("Or", logic.bitwise_or, np.logical_or)
_binary("Xor", logic.bitwise_xor, np.logical_xor)
_binary("BitwiseAnd", logic.bitwise_and, np.bitwise_and)
_binary("BitwiseOr", logic.bitwise_or, np.bitwise_or)
_binary("BitwiseXor", logic.bitwise_xor, np.bitwise_xor)
_variadic("Sum", arithmetic.add, np.add)
_variadic("Max", arithmetic.maximum, np.maximum)
_variadic("Min", arithmetic.minimum, np.minimum)


@converts("pumice.Align")
def align(x: Matrix, other: Matrix, *, axis: int) -> Matrix:
    """Broadcasting before opset 7: the axes of x meet those of the other operand from `axis` on."""
    return x.reshape(*x.shape, *[1] * (other.ndim - x.ndim - arguments.axis_in("broadcast", axis, other.ndim)))


@converts("Mean")
def mean(*matrices: Matrix) -> Matrix:
    return functools.reduce(arithmetic.add, matrices) / len(matrices)


def _is_float(*operands: Operand) -> bool:
    return any(isinstance(x, Matrix) and x.dtype.kind == "f" for x in operands)


def _divided(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@_elementwise("Div", _divided)
def div(a: Operand, b: Operand) -> Matrix:
    if _is_float(a, b):
        return arithmetic.div(a, b)
    a, b = _both_matrices(a, b)
    return a // b + ((a % b != 0) & ((a < 0) ^ (b < 0)))  # rounded toward zero


def _both_matrices(a: Any, b: Any) -> tuple[Matrix, Matrix]:
    like = a if isinstance(a, Matrix) else b
    a, b = (x if isinstance(x, Matrix) else creation.full((), x, like.dtype, engine=like.engine) for x in (a, b))
    return a, b


@_elementwise("Mod", lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b))
def mod(a: Operand, b: Operand, *, fmod: Literal[0, 1] = 0) -> Matrix:
    """The result has the sign of b, or with `fmod` that of a. So has a zero."""
    a, b = _both_matrices(a, b)
    if not _is_float(a):
        return a - div(a, b) * b if fmod else a % b
    if not fmod:
        return logic.where((rest := a % b) == 0, logic.where(b < 0, -0.0, 0.0), rest)
    size = abs(a) % abs(b)
    return logic.where(size == 0, a * 0, logic.where(a < 0, -size, size))


@_elementwise("Pow", lambda a, b: np.power(a, b, dtype=FLOAT64 if (b < 0).any() else None).astype(a.dtype), 1)
def power(x: Matrix, exponent: Operand) -> Matrix:
    if not isinstance(exponent, Matrix) and exponent in (2, 0.5):
        return x * x if exponent == 2 else arithmetic.sqrt(x)
    result = arithmetic.pow(x, exponent)
    if x.dtype.kind != "f" and result.dtype.kind == "f":
        # A whole power must not be truncated from just below.
        nearest = arithmetic.round(result)
        result = logic.where(abs(result - nearest) <= abs(nearest) * 2**-20, nearest, result)
    return result.astype(x.dtype)


@converts("BitShift")
def bit_shift(x: Matrix, count: Matrix, *, direction: Literal["LEFT", "RIGHT"]) -> Matrix:
    """In two halves, so that each power of two fits the dtype. A count out of range shifts every bit out."""
    bits = 8 * x.dtype.itemsize
    count = logic.where((count < 0) | (count > bits), bits, count)
    first, second = 2 ** (count // 2), 2 ** (count - count // 2)
    return x * first * second if direction == "LEFT" else x // first // second


def _clipped(x: Array, min: Array | None = None, max: Array | None = None) -> Any:
    return x if min is None and max is None else np.clip(x, min, max)


@_elementwise("Clip", _clipped, 1)
def clip(x: Matrix, min: Operand | None = None, max: Operand | None = None) -> Matrix:
    return x if min is None and max is None else arithmetic.clamp(x, min, max)


_elementwise("Where", lambda condition, a, b: np.where(condition, a, b), 1)(logic.where)


@converts("IsInf")
def is_inf(x: Matrix, *, detect_negative: int = 1, detect_positive: int = 1) -> Matrix:
    if detect_negative and detect_positive:
        return logic.isinf(x)
    return x == (math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@converts("LeakyRelu")
def leaky_relu(x: Matrix, *, alpha: float = 0.01) -> Matrix:
    return activations.leaky_relu(x, alpha)


@converts("PRelu", numbers_from=1)
def prelu(x: Matrix, slope: Operand, *, context: Context) -> Matrix:
    # Before opset 7 a vector had a slope for each channel, and onnx.version_converter leaves it so.
    if isinstance(slope, Matrix) and slope.ndim == 1 and x.ndim > 2:
        by_channel = context.opset < 7 or slope.size not in (1, x.shape[-1])
        slope = align(slope, x, axis=1) if by_channel else slope
    return activations.LeakyRelu.call(x, slope) if _is_float(x) else logic.where(x < 0, x * slope, x)


@converts("Elu")
def elu(x: Matrix, *, alpha: float = 1.0) -> Matrix:
    return activations.elu(x, alpha)


@converts("Selu")
def selu(x: Matrix, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Matrix:
    return activations.elu(x, alpha) * gamma


@converts("HardSigmoid")
def hard_sigmoid(x: Matrix, *, alpha: float = 0.2, beta: float = 0.5) -> Matrix:
    if beta == 0.5 and math.isclose(alpha, 1 / 6, rel_tol=1e-6):
        return activations.hardsigmoid(x)
    return arithmetic.clamp(arithmetic.multiply_add(x, alpha, beta), 0, 1)


@converts("Swish")
def swish(x: Matrix, *, alpha: float = 1.0) -> Matrix:
    return activations.silu(x) if alpha == 1 else x * activations.sigmoid(x * alpha)


@converts("Gelu")
def gelu(x: Matrix, *, approximate: Literal["none", "tanh"] = "none") -> Matrix:
    return activations.gelu(x, approximate)


@converts("Celu", refuses=lambda node, graph: None if node.attributes.get("alpha", 1) else "with alpha=0")
def celu(x: Matrix, *, alpha: float = 1.0) -> Matrix:
    return logic.where(x > 0, x, near_zero.expm1(arithmetic.clamp(x, max=0) / alpha) * alpha)


@converts("ThresholdedRelu")
def thresholded_relu(x: Matrix, *, alpha: float = 1.0) -> Matrix:
    return logic.where(x > alpha, x, 0)


@converts("Shrink")
def shrink(x: Matrix, *, bias: float = 0.0, lambd: float = 0.5) -> Matrix:
    return logic.where(x < -lambd, x + bias, logic.where(x > lambd, x - bias, 0)).astype(x.dtype)


@converts("SwiGLU")
def swiglu(gate: Matrix, x: Matrix, *, alpha: float = 1.0) -> Matrix:
    return swish(gate, alpha=alpha) * x


@converts("GeGLU")
def geglu(gate: Matrix, x: Matrix, *, approximate: Literal["none", "tanh"] = "none") -> Matrix:
    return activations.gelu(gate, approximate) * x


# These two were experimental in ONNX's first opsets. Old models have them, and onnxruntime still runs them.
@converts("Affine")
def affine(x: Matrix, *, alpha: float = 1.0, beta: float = 0.0) -> Matrix:
    return arithmetic.multiply_add(x, alpha, beta)


@converts("ImageScaler")
def image_scaler(x: Matrix, *, bias: list[float], scale: float = 1.0) -> Matrix:
    return arithmetic.multiply_add(x, scale, upload(x.engine, np.array(bias, x.dtype).reshape(-1, 1, 1)))
