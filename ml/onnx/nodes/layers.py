"""Products, softmax and normalization."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pumice.ml.composites.linalg import determinant
from pumice.ml.composites.reductions import root, widened
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.ops import arithmetic, contraction, logic, near_zero, norms, parts, products, softmax

converts("MatMul", as_stored=(1,))(contraction.any_matmul)


def _bad_equation(node: OnnxNode, graph: OnnxGraph) -> str | None:
    try:
        contraction.parse(node.attributes.get("equation", "," * (len(node.inputs) - 1)), len(node.inputs))
    except ValueError as error:
        return f"with a wrong equation ({str(error).removeprefix('einsum: ')})"
    return None


@converts("Einsum", refuses=_bad_equation)
def einsum(*operands: Matrix, equation: str) -> Matrix:
    return contraction.einsum(equation, *operands).astype(operands[0].dtype)


converts("Det")(determinant)


@converts("Gemm", as_stored=(1,))
def gemm(
    a: Matrix,
    b: Matrix,
    c: Matrix | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Matrix:
    x, weight = a.transpose(-2, -1) if transA and a.ndim > 1 else a, b if transB else b.T
    if x.dtype.kind != "f":
        scale, share = (int(n) if n == int(n) else n for n in (alpha, beta))
        y = contraction.any_matmul(x, weight.T) * scale
        return (y if c is None else y + c * share).astype(x.dtype)
    if alpha == beta == 1 and c is not None and c.shape == weight.shape[:1]:
        return products.linear(x, weight, c)
    y = products.linear(x, weight)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + c if beta == 1 else arithmetic.multiply_add(c, beta, y)


def _softmax(op: str, function: Callable[[Matrix, int], Matrix]) -> None:
    @converts(op)
    def run(x: Matrix, *, axis: int | None = None, context: Context) -> Matrix:
        if context.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # It used to act on all the axes from this one on.
        first = arguments.axis_in(op, 1 if axis is None else axis, x.ndim)
        return function(x, -1) if first == x.ndim - 1 else function(x.flatten(first), -1).reshape(x.shape)


def precise_log_softmax(x: Matrix, axis: int) -> Matrix:
    """ONNX wants a probability near 1 to keep its distance from 1, which is the sum of the others."""
    y = softmax.log_softmax(widened(x), axis)
    likely = y > -0.5
    others = logic.where(likely, 0, arithmetic.exp(y)).sum(axis, True)
    return logic.where(likely, near_zero.log1p(-arithmetic.clamp(others, max=0.5)), y).astype(x.dtype)


def _hardmax(x: Matrix, axis: int) -> Matrix:
    return (x.argmax(axis, True) == parts.along(x, axis)).astype(x.dtype) if x.size else x


_softmax("Hardmax", _hardmax)
_softmax("Softmax", softmax.softmax)
_softmax("LogSoftmax", precise_log_softmax)


def _old_training(node: OnnxNode, graph: OnnxGraph) -> str | None:
    return "with statistics as outputs" if len(node.outputs) > 1 and not node.attributes.get("training_mode") else None


@converts("BatchNormalization", refuses=_old_training)
def batch_normalization(
    x: Matrix,
    scale: Matrix,
    bias: Matrix,
    mean: Matrix,
    variance: Matrix,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    is_test: int = 1,
    spatial: int = 1,
) -> Any:
    if x.ndim == 1 or (not spatial and mean.ndim > 1):  # one channel, or each place is a channel
        flat = x.reshape(x.shape[0], math.prod(x.shape[1:])), *(one.flatten() for one in (scale, bias, mean, variance))
        y = batch_normalization(*flat, epsilon=epsilon, momentum=momentum, training_mode=training_mode)
        return (y[0].reshape(x.shape), *y[1:]) if training_mode else y.reshape(x.shape)
    if not training_mode:
        return norms.batch_norm(x, mean.detach(), variance.detach(), scale, bias, eps=epsilon).astype(x.dtype)
    others = [axis for axis in range(x.ndim) if axis != 1]
    new_mean, new_variance = (moment.reshape(-1) for moment in _moments(x.detach(), others))
    return (
        norms.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon).astype(x.dtype),
        (mean * momentum + new_mean * (1 - momentum)).astype(mean.dtype),
        (variance * momentum + new_variance * (1 - momentum)).astype(variance.dtype),
    )


def _moments(x: Matrix, axes: Sequence[int]) -> tuple[Matrix, Matrix]:
    mean = (x := widened(x)).mean(axes, True)
    return mean, ((x - mean) ** 2).mean(axes, True)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(x: Matrix, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Matrix:
    mean, variance = _moments(x, [axis for axis in axes if axis < x.ndim] or range(x.ndim))
    return (x - mean) / (root(variance) + epsilon)


@converts("InstanceNormalization")
def instance_normalization(x: Matrix, scale: Matrix, bias: Matrix, *, epsilon: float = 1e-5) -> Matrix:
    return norms.group_norm(x, x.shape[1], scale, bias, epsilon).astype(x.dtype)


@converts("GroupNormalization")
def group_normalization(
    x: Matrix,
    scale: Matrix,
    bias: Matrix,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Matrix:
    if context.opset < 21 and scale.size in (1, num_groups):  # then one for each group
        shape = num_groups, x.shape[1] // num_groups
        scale, bias = (one.reshape(-1, 1).expand(shape).reshape(-1) for one in (scale, bias))
    return norms.group_norm(x, num_groups, scale, bias, epsilon).astype(x.dtype)


@converts("LayerNormalization")
def layer_normalization(
    x: Matrix,
    scale: Matrix,
    shift: Matrix | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Any:
    axes = range(arguments.axis_in("LayerNormalization", axis, x.ndim), x.ndim)
    shape, given = x.shape[axes.start :], [one for one in (scale, shift) if one is not None]
    if all((1,) * (x.ndim - one.ndim) + one.shape == (1,) * axes.start + shape for one in given):
        weight, bias = (one if one is None or one.shape == shape else one.reshape(shape) for one in (scale, shift))
        y = norms.layer_norm(x, shape, weight, bias, epsilon)
    else:  # they broadcast against x in some other way
        y = norms.layer_norm(x, shape, None, None, epsilon) * scale
        y = (y if shift is None else y + shift).astype(x.dtype)
    if context.outputs == 1:
        return y
    mean, variance = _moments(x, axes)
    return y, mean, arithmetic.rsqrt(variance + epsilon)


@converts("RMSNormalization")
def rms_normalization(
    x: Matrix, scale: Matrix, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Matrix:
    wide, axes = widened(x), range(arguments.axis_in("RMSNormalization", axis, x.ndim), x.ndim)
    return (wide * arithmetic.rsqrt((wide * wide).mean(axes, True) + epsilon) * scale).astype(scale.dtype)
