"""Multi-head attention, and the transformer layer that is made of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from pumice.engine.ir.spec import BOOL, DType, Shape
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.autograd import mode
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn import init
from pumice.ml.nn.activations import Dropout
from pumice.ml.nn.module import Layer
from pumice.ml.nn.norms import LayerNorm
from pumice.ml.nn.parameter import Parameter
from pumice.ml.nn.weighted import Linear
from pumice.ml.ops.activations import gelu, relu
from pumice.ml.ops.attention import scaled_dot_product_attention
from pumice.ml.ops.copies import concat
from pumice.ml.ops.creation import zeros
from pumice.ml.ops.logic import where
from pumice.ml.ops.noise import dropout
from pumice.ml.ops.products import linear
from pumice.ml.ops.sequences import arange
from pumice.ml.ops.softmax import softmax

__all__ = ["MultiheadAttention", "TransformerEncoderLayer"]

_NAME = "MultiheadAttention"


class MultiheadAttention(Layer):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result.

    A call gives the result and the attention weights. With `need_weights=False` the weights are None and never reach
    memory, which is much faster. A bool mask is true where attention is NOT allowed, and a float mask is added.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = width = arguments.whole(_NAME, "embed_dim", embed_dim, 1)
        self.num_heads = arguments.whole(_NAME, "num_heads", num_heads, 1)
        if width % self.num_heads:
            raise ValueError(f"{_NAME}: num_heads ({num_heads}) must divide embed_dim ({embed_dim})")
        self.head_dim, self.dropout = width // self.num_heads, arguments.real(_NAME, "dropout", dropout, 0, 1)
        self.kdim = width if kdim is None else arguments.whole(_NAME, "kdim", kdim, 1)
        self.vdim = width if vdim is None else arguments.whole(_NAME, "vdim", vdim, 1)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def register(name: str, shape: Shape, is_present: bool) -> None:
            self.register_parameter(name, Parameter(zeros(shape, dtype, engine=engine)) if is_present else None)

        is_packed = self.kdim == self.vdim == width
        register("in_proj_weight", (3 * width, width), is_packed)
        for letter, columns in zip("qkv", (width, self.kdim, self.vdim), strict=True):
            register(f"{letter}_proj_weight", (width, columns), not is_packed)
        register("in_proj_bias", (3 * width,), bias)
        register("bias_k", (1, 1, width), add_bias_kv)
        register("bias_v", (1, 1, width), add_bias_kv)
        self.out_proj = Linear(width, width, bias, dtype=dtype, engine=engine)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """PyTorch's default: Xavier's rule, with biases of zero. The output's weight is as a Linear leaves it."""
        for name, parameter in self.named_parameters():
            if name.endswith("_weight"):
                bound = math.sqrt(6 / sum(parameter.shape))
                init.uniform_(parameter, -bound, bound)
            elif name.startswith("bias_"):
                init.normal_(parameter, 0, 1 / math.sqrt(self.embed_dim))
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Matrix,
        key: Matrix,
        value: Matrix,
        key_padding_mask: Matrix | None = None,
        need_weights: bool = True,
        attn_mask: Matrix | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Matrix, Matrix | None]:
        self._check(query, key, value)
        q, k, v = map(self._split_heads, self._projected(query, key, value))
        batch, _, queries, _ = q.shape
        shapes = [(queries, k.shape[2]), (batch * self.num_heads, queries, k.shape[2])]
        _check_mask("attn_mask", attn_mask, shapes)
        _check_mask("key_padding_mask", key_padding_mask, [(batch, k.shape[2])[3 - query.ndim :]])
        # As in PyTorch, is_causal promises that attn_mask is the causal mask, which then need not be read.
        is_causal = is_causal and (attn_mask is None or (key_padding_mask is None and not need_weights))
        mask = self._joined_masks(None if is_causal else attn_mask, key_padding_mask, batch, q.dtype)
        k, v, mask = self._with_extra_keys(k, v, mask)
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = dropout(_weights(q, k, mask, is_causal), p)
            y, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
            weights = weights if query.ndim == 3 else weights[0]
        else:
            y = scaled_dot_product_attention(q, k, v, mask, p, is_causal)
        y = y.permute((0, 2, 1, 3) if self.batch_first or query.ndim == 2 else (2, 0, 1, 3))
        return self.out_proj(y.reshape(query.shape)), weights

    def _check(self, query: Matrix, key: Matrix, value: Matrix) -> None:
        arguments.matrices(_NAME, query=query, key=key, value=value)
        batch_axis = 0 if self.batch_first else 1
        if not (
            2 <= query.ndim == key.ndim <= 3
            and key.shape[:-1] == value.shape[:-1]
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
        ):
            first, second = ("N, L", "N, S") if self.batch_first else ("L, N", "S, N")
            raise ValueError(
                f"{_NAME}: query {query.shape}, key {key.shape} and value {value.shape} must be "
                f"[{first}, {self.embed_dim}], [{second}, {self.kdim}] and [{second}, {self.vdim}], or all without N"
            )

    def _projected(self, query: Matrix, key: Matrix, value: Matrix) -> list[Matrix]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        thirds = [slice(i * self.embed_dim, (i + 1) * self.embed_dim) for i in range(3)]
        if packed is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key is value and not (mode.enabled and (packed.requires_grad or query.requires_grad)):
            # One product, unless its gradient would have to be put together from three.
            all_three = linear(query, packed, bias)
            return [all_three[..., third] for third in thirds]
        else:
            weights = [packed[third] for third in thirds]
        operands = zip((query, key, value), weights, thirds, strict=True)
        return [linear(x, weight, None if bias is None else bias[third]) for x, weight, third in operands]

    def _split_heads(self, x: Matrix) -> Matrix:
        """View x as [batch, heads, tokens, head_dim]."""
        x = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        if x.ndim == 3:
            return x.transpose(0, 1).unsqueeze(0)
        return x.permute((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def _joined_masks(self, mask: Matrix | None, padding: Matrix | None, batch: int, dtype: DType) -> Matrix | None:
        """Combine the attention mask and the padding mask into one that is added to the scores."""
        if mask is not None:
            mask = _added(mask.reshape(batch, self.num_heads, *mask.shape[1:]) if mask.ndim == 3 else mask, dtype)
        if padding is None:
            return mask
        padding = _added(padding.reshape(batch, 1, 1, padding.shape[-1]), dtype)
        return padding if mask is None else mask + padding

    def _with_extra_keys(self, k: Matrix, v: Matrix, mask: Matrix | None) -> tuple[Matrix, Matrix, Matrix | None]:
        """Append the keys and values of add_bias_kv and add_zero_attn, which no mask hides."""
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            extras.append((zeros(self.embed_dim, k.dtype, engine=k.engine),) * 2)
        shape = (k.shape[0], self.num_heads, 1, self.head_dim)
        for pair in extras:
            extra_k, extra_v = (one.reshape(shape[1:]).expand(shape) for one in pair)
            k, v = concat([k, extra_k], 2), concat([v, extra_v], 2)
        if extras and mask is not None:
            mask = concat([mask, zeros((*mask.shape[:-1], len(extras)), mask.dtype, engine=k.engine)], -1)
        return k, v, mask


def _check_mask(argument: str, mask: Matrix | None, shapes: list[Shape]) -> None:
    if mask is not None:
        arguments.matrices(_NAME, **{argument: mask})
        if mask.dtype.kind not in "bf":
            raise TypeError(f"{_NAME}: {argument} must be bool or float, not {mask.dtype}. Convert with astype(...).")
        if mask.shape not in shapes:
            raise ValueError(f"{_NAME}: {argument} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}")


def _added(mask: Matrix, dtype: DType) -> Matrix:
    return where(mask, -math.inf, zeros((), dtype, engine=mask.engine)) if mask.dtype == BOOL else mask


def _weights(q: Matrix, k: Matrix, mask: Matrix | None, is_causal: bool) -> Matrix:
    scores = (q / math.sqrt(q.shape[-1])) @ k.transpose(-1, -2)
    if is_causal:
        queries, keys = (arange(0, 1, n, "int32", q.engine) for n in scores.shape[-2:])
        scores = where(keys > queries.unsqueeze(1), -math.inf, scores)
    return softmax(scores if mask is None else scores + mask).astype(q.dtype)


class TransformerEncoderLayer(Layer):
    """Self-attention and a feed-forward network, each with a residual connection and a layer norm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Matrix], Matrix] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        if not callable(activation):
            arguments.one_of("TransformerEncoderLayer", "activation", activation, ("relu", "gelu"))
            activation = relu if activation == "relu" else gelu
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype, engine=engine
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype, engine=engine)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype, engine=engine)
        self.norm_first = norm_first
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype, engine=engine)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype, engine=engine)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}"

    def forward(
        self,
        src: Matrix,
        src_mask: Matrix | None = None,
        src_key_padding_mask: Matrix | None = None,
        is_causal: bool = False,
    ) -> Matrix:
        def attend(x: Matrix) -> Any:
            y, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            return self.dropout1(y)

        def feed_forward(x: Matrix) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = src
        for norm, block in ((self.norm1, attend), (self.norm2, feed_forward)):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x
