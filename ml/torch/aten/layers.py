"""Products, norms, attention, losses and recurrent layers."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from pumice.engine.ir.spec import INT64
from pumice.ml.composites.linalg import determinant
from pumice.ml.composites.reductions import root
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import (
    activations,
    arithmetic,
    attention,
    contraction,
    copies,
    creation,
    indexing,
    losses,
    noise,
    norms,
    parts,
    recurrent,
)
from pumice.ml.ops.logic import where
from pumice.ml.ops.products import linear
from pumice.ml.torch.aten.elementwise import truth
from pumice.ml.torch.table import implements

_REDUCTIONS: Any = "none", "mean", "sum"

implements("matmul mm.default bmm.default mv dot")(contraction.any_matmul)
implements("einsum")(lambda equation, operands, *, path=None: contraction.einsum(equation, *operands))
implements("linalg_det")(determinant)
implements("logdet")(lambda x: arithmetic.log(determinant(x)))
implements("linalg_slogdet slogdet")(
    lambda x: [arithmetic.sign((y := determinant(x)).detach()), arithmetic.log(abs(y))]
)
implements("scaled_dot_product_attention")(attention.scaled_dot_product_attention)
implements("layer_norm")(lambda x, shape, weight, bias, eps, cudnn: norms.layer_norm(x, shape, weight, bias, eps))
implements("group_norm")(lambda x, groups, weight, bias, eps, cudnn: norms.group_norm(x, groups, weight, bias, eps))
implements("rms_norm")(norms.rms_norm)
implements("mse_loss")(lambda x, target, reduction: losses.mse_loss(x, target, _REDUCTIONS[reduction]))
implements("l1_loss")(lambda x, target, reduction: losses.l1_loss(x, target, _REDUCTIONS[reduction]))


@implements("linear")
def dense(x: Matrix, weight: Matrix, bias: Matrix | None) -> Matrix:
    if weight.ndim == 2 and weight.dtype.kind == "f" and (bias is None or bias.shape == weight.shape[:1]):
        return linear(x, weight, bias)
    y = contraction.any_matmul(x, weight.T)
    return y if bias is None else y + bias


@implements("addmm.default baddbmm.default addmv")
def add_product(x: Matrix, a: Matrix, b: Matrix, *, beta: float = 1, alpha: float = 1) -> Matrix:
    if alpha == beta == 1 and b.ndim == 2 and b.dtype.kind == "f":
        return dense(a, b.T, x)
    y = contraction.any_matmul(a, b)
    alpha, beta = (alpha, beta) if y.dtype.kind == "f" else (int(alpha), int(beta))
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (x if beta == 1 else x * beta)


@implements("bilinear")
def bilinear(a: Matrix, b: Matrix, weight: Matrix, bias: Matrix | None) -> Matrix:
    return dense((a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


@implements("addbmm")
def add_products(x: Matrix, a: Matrix, b: Matrix, *, beta: float = 1, alpha: float = 1) -> Matrix:
    return add_product(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@implements("_weight_norm")
def weight_norm(v: Matrix, gain: Matrix, axis: int) -> Matrix:
    others = [i for i in range(v.ndim) if i != axis]
    return v * (gain / root((v * v).sum(others, True)))


@implements("_grouped_mm transformers.grouped_mm_fallback")
def grouped_product(x: Matrix, weights: Matrix, ends: Matrix | None, bias: Matrix | None = None, *rest: Any) -> Matrix:
    """For a mixture of experts: each run of x's rows is multiplied by a matrix of its own."""
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise ValueError("x must have 2 axes and the weights 3, with offsets and no bias")
    cuts = [0, *ends.tolist()]
    runs = [x[start:end] @ weights[i] for i, (start, end) in enumerate(itertools.pairwise(cuts)) if end > start]
    return copies.concat([*runs, creation.zeros((len(x) - cuts[-1], weights.shape[2]), x.dtype)])


@implements("_transformer_encoder_layer_fwd")
def encoder_layer(x: Matrix, width: int, heads: int, *rest: Any) -> Matrix:
    """nn.TransformerEncoderLayer calls this in eval mode. Whatever is not zero in the mask is hidden."""
    packed, projection, (uses_gelu, norm_first, eps) = rest[:2], rest[2:4], rest[4:7]
    scales, expansion, reduction, (mask, mask_kind) = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]
    if mask is not None:
        mask = ~truth(mask[:, None, None] if mask_kind == 1 else mask)

    def attend(y: Matrix) -> Matrix:
        q, k, v = linear(y, *packed).reshape(*y.shape[:2], 3, heads, width // heads).permute(2, 0, 3, 1, 4)
        return linear(attention.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), *projection)

    def feed_forward(y: Matrix) -> Matrix:
        return linear((activations.gelu if uses_gelu else activations.relu)(linear(y, *expansion)), *reduction)

    for block, (weight, bias) in zip((attend, feed_forward), scales, strict=True):
        norm = functools.partial(norms.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


@implements("batch_norm")
def batch_norm(x: Matrix, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Matrix:
    """The settings are `training`, `momentum`, `eps` and one for cuDNN."""
    if x.shape == (0,):
        return x
    return norms.batch_norm(x, *_detached(mean, variance), weight, bias, *settings[:3])


@implements("instance_norm")
def instance_norm(x: Matrix, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Matrix:
    return norms.instance_norm(x, *_detached(mean, variance), weight, bias, *settings[:3])


def _detached(mean: Any, variance: Any) -> tuple[Any, Any]:
    return (None, None) if mean is None else (mean.detach(), variance.detach())


@implements("cross_entropy_loss")
def cross_entropy(x: Matrix, target: Matrix, weight: Any, reduction: int, ignored: int, smoothing: float) -> Matrix:
    how = _REDUCTIONS[reduction]
    return losses.cross_entropy(x, target, weight, ignore_index=ignored, reduction=how, label_smoothing=smoothing)


@implements("nll_loss_nd nll_loss nll_loss2d")
def nll_loss(x: Matrix, target: Matrix, weight: Matrix | None, reduction: int, ignored: int) -> Matrix:
    axis, counts = min(x.ndim - 1, 1), target != ignored
    target = where(counts, target, 0).astype(INT64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    counts = counts.reshape(target.shape)
    shares = counts.astype(x.dtype) if weight is None else where(counts, indexing.index_select(weight, 0, target), 0)
    each = where(counts, -indexing.gather(x, axis, target.unsqueeze(axis)).squeeze(axis) * shares, 0)
    return each if reduction == 0 else each.sum() / shares.sum() if reduction == 1 else each.sum()


def _cell(kind: str, from_input: Matrix, from_hidden: Matrix, state: Sequence[Matrix]) -> Sequence[Matrix]:
    if kind == "lstm":
        return recurrent.lstm_cell(from_input, from_hidden, state[1])
    if kind == "gru":
        return [recurrent.gru_cell(from_input, from_hidden, state[0])]
    return [(activations.tanh if kind == "rnn_tanh" else activations.relu)(from_input + from_hidden)]


@implements("pumice.recurrent")
def recurrent_layers(
    kind: str,
    x: Matrix,
    initial: Sequence[Matrix],
    weights: Sequence[Matrix],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Matrix]:
    """torch.lstm, gru, rnn_tanh or rnn_relu: the outputs, then each part of the last states."""
    directions, last = 1 + bidirectional, []
    each, x = len(weights) // (layers * directions), x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, sides = noise.dropout(x, dropout, train and layer > 0), []
        for number in range(layer * directions, (layer + 1) * directions):
            for_input, for_hidden, *rest = weights[number * each :][:each]
            biases, projection = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)
            state, outputs, step = [part[number] for part in initial], [], -1 if number % directions else 1
            for from_input in parts.split(linear(x, for_input, biases[0]), 1)[::step]:
                state = list(_cell(kind, from_input[0], linear(state[0], for_hidden, biases[1]), state))
                state[0] = linear(state[0], projection[0]) if projection else state[0]
                outputs.append(state[0])
            sides.append(copies.stack(outputs[::step]))
            last.append(state)
        x = copies.concat(sides, -1) if bidirectional else sides[0]
    return [x.transpose(0, 1) if batch_first else x, *(copies.stack(part) for part in zip(*last, strict=True))]
