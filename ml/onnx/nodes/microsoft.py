"""The fused layers that onnxruntime's optimizers write. Each is spelled out here, and the compiler fuses it again."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pumice.engine.ir.spec import INT32
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes import elementwise, windows
from pumice.ml.ops import activations, arithmetic, creation, indexing, norms

_ACTIVATIONS: dict[str, Callable[..., Matrix]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "Tanh": activations.tanh,
    "Sigmoid": activations.sigmoid,
    "LeakyRelu": activations.leaky_relu,
    "Clip": arithmetic.clamp,
    "HardSigmoid": lambda x, alpha, beta: elementwise.hard_sigmoid(x, alpha=alpha, beta=beta),
}
_PARAMETERS = {"LeakyRelu": 1, "Clip": 2, "HardSigmoid": 2}


def _plus(x: Matrix, other: Matrix | None) -> Matrix:
    return x if other is None else x + other


@converts("com.microsoft::Gelu")
def gelu(x: Matrix) -> Matrix:
    return activations.gelu(x)


@converts("com.microsoft::BiasGelu")
def bias_gelu(x: Matrix, bias: Matrix) -> Matrix:
    return activations.gelu(x + bias)


@converts("com.microsoft::FastGelu")
def fast_gelu(x: Matrix, bias: Matrix | None = None) -> Matrix:
    return activations.gelu(_plus(x, bias), "tanh")


@converts("com.microsoft::QuickGelu")
def quick_gelu(x: Matrix, *, alpha: float = 1.702) -> Matrix:
    return elementwise.swish(x, alpha=alpha)


def _bad_activation(node: OnnxNode, graph: OnnxGraph) -> str | None:
    name, given = node.attributes.get("activation", ""), node.attributes.get("activation_params", [])
    is_known = name in _ACTIVATIONS and len(given) >= _PARAMETERS.get(name, 0)
    return None if is_known else f"with activation={name!r} and activation_params={given}"


@converts("com.microsoft::FusedConv", refuses=_bad_activation)
def fused_conv(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    residual: Matrix | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    attributes: windows.ConvAttributes,
) -> Matrix:
    y = windows.conv(x, w, bias, attributes=attributes)
    return _ACTIVATIONS[activation](_plus(y, residual), *activation_params[: _PARAMETERS.get(activation, 0)])


@converts("com.microsoft::FusedMatMul")
def fused_matmul(
    a: Matrix,
    b: Matrix,
    *,
    alpha: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
    transBatchA: Literal[0, 1] = 0,
    transBatchB: Literal[0, 1] = 0,
) -> Matrix:
    def arranged(x: Matrix, rows_come_first: int, is_transposed: int) -> Matrix:
        x = x.permute(*range(1, x.ndim - 1), 0, x.ndim - 1) if rows_come_first and x.ndim > 2 else x
        return x.transpose(-2, -1) if is_transposed and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


@converts("SimplifiedLayerNormalization")
@converts("com.microsoft::SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Matrix, scale: Matrix, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, context: Context
) -> Any:
    axis = arguments.axis_in("SimplifiedLayerNormalization", axis, x.ndim)
    shape = x.shape[axis:]
    y = (
        norms.rms_norm(x, shape, scale, epsilon)
        if scale.shape == shape
        else norms.rms_norm(x, shape, None, epsilon) * scale
    )
    return y if context.outputs == 1 else (y, arithmetic.rsqrt((x * x).mean(range(axis, x.ndim), True) + epsilon))


def _statistics(x: Matrix, is_centred: bool, epsilon: float, context: Context) -> tuple[Matrix | None, Matrix | None]:
    """The mean that a norm subtracts and the factor that follows, if the node gives either as an output."""
    if context.omitted.issuperset(range(1, min(context.outputs, 3))):
        return None, None
    mean = x.mean(-1, True) if is_centred else creation.zeros_like(x[..., :1])
    return mean, arithmetic.rsqrt(((x - mean) ** 2).mean(-1, True) + epsilon)


@converts("com.microsoft::SkipLayerNormalization")
def skip_layer_normalization(
    x: Matrix,
    skip: Matrix,
    gamma: Matrix,
    beta: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    epsilon: float = 1e-12,
    context: Context,
) -> tuple[Matrix | None, ...]:
    total = _plus(x, bias) + skip
    y = norms.layer_norm(total, total.shape[-1], gamma, beta, epsilon)
    return y, *_statistics(total, True, epsilon, context), total


@converts("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Matrix, skip: Matrix, gamma: Matrix, bias: Matrix | None = None, *, epsilon: float = 1e-12, context: Context
) -> tuple[Matrix | None, ...]:
    total = _plus(x, bias) + skip
    return norms.rms_norm(total, total.shape[-1], gamma, epsilon), *_statistics(total, False, epsilon, context), total


@converts("com.microsoft::EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Matrix,
    segment_ids: Matrix | None = None,
    word_embedding: Matrix | None = None,
    position_embedding: Matrix | None = None,
    segment_embedding: Matrix | None = None,
    gamma: Matrix | None = None,
    beta: Matrix | None = None,
    mask: Matrix | None = None,
    position_ids: Matrix | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Matrix, Matrix, Matrix]:
    if word_embedding is None or position_embedding is None:
        raise ValueError("word_embedding and position_embedding must be given")
    batch, length = input_ids.shape
    total = indexing.index_select(word_embedding, 0, input_ids)
    if position_ids is not None:
        total = total + indexing.index_select(position_embedding, 0, position_ids)
    elif length > position_embedding.shape[0]:
        raise ValueError(f"there are {length} tokens, but only {position_embedding.shape[0]} positions")
    else:
        total = total + position_embedding[:length]
    if segment_ids is not None and segment_embedding is not None:
        total = total + indexing.index_select(segment_embedding, 0, segment_ids)
    lengths = creation.zeros(batch, INT32, engine=total.engine) if mask is None else (mask == 1).sum(1).astype(INT32)
    return norms.layer_norm(total, total.shape[-1], gamma, beta, epsilon), lengths, total
