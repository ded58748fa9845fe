"""Layers of recent language models: linear attention, and the products of a mixture of experts."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from pumice.engine.ir.sizes import hint
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes.checks import not_positive
from pumice.ml.ops import arithmetic, creation, indexing
from pumice.ml.transforms.recurrence import recur

UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]


def _bad_rule(node: OnnxNode, graph: OnnxGraph) -> str | None:
    rule, (decay, beta) = node.attributes.get("update_rule", "gated_delta"), (*node.inputs[4:], "", "")[:2]
    if bool(decay) != ("gated" in rule) or bool(beta) != ("delta" in rule):
        return f"with update_rule={rule!r}, which its decay and beta do not fit"
    return not_positive("q_num_heads", "kv_num_heads")(node, graph)


def _step(rule: UpdateRule, keeps_states: bool, state: Sequence[Matrix], rows: Sequence[Matrix]) -> list[Matrix]:
    """The state is what the step gives out, and then the memory, [batch, heads, key width, value width]."""
    memory, (q, k, v, *gates) = state[-1], rows
    if "gated" in rule:
        memory = memory * gates[0]
    if "delta" in rule:
        v = (v - (memory * k).sum(-2, True)) * gates[-1]
    memory = memory + k * v
    return [memory] if keeps_states else [q @ memory, memory]


@converts("LinearAttention", keeps_float32=True, refuses=_bad_rule)
def linear_attention(
    query: Matrix,
    key: Matrix,
    value: Matrix,
    past_state: Matrix | None = None,
    decay: Matrix | None = None,
    beta: Matrix | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    context: Context,
) -> Any:
    (batch, length, _), heads = query.shape, v_num_heads or kv_num_heads

    def by_head(x: Matrix, count: int) -> Matrix:
        """[time, batch, heads, width]. Each of fewer heads is repeated for the values' heads that it serves."""
        width = x.shape[2] // count
        parts = x.reshape(batch, length, count, 1, width).expand(batch, length, count, heads // count, width)
        return parts.flatten(2, 3).transpose(0, 1)

    k, v = by_head(key, kv_num_heads).unsqueeze(-1), by_head(value, heads).unsqueeze(-2)
    q, (depth, width) = by_head(query, kv_num_heads), (k.shape[-2], v.shape[-1])
    q = q.reshape(length, batch, heads, q_num_heads // kv_num_heads, depth) * (scale or depth**-0.5)
    gates = [] if decay is None else [arithmetic.exp(by_head(decay, heads)).unsqueeze(-1)]
    gates += [] if beta is None else [by_head(beta, beta.shape[2]).unsqueeze(-1)]
    zeros = functools.partial(creation.zeros, dtype=q.dtype, engine=q.engine)
    memory, keeps_states = (
        zeros((batch, heads, depth, width)) if past_state is None else past_state,
        context.outputs > 2,
    )
    first = [memory] if keeps_states else [zeros((*q.shape[1:-1], width)), memory]
    made, last = recur(functools.partial(_step, update_rule, keeps_states), first, [q, k, v, *gates])
    y = (q @ made if keeps_states else made).transpose(0, 1).flatten(2)
    return (y, last[-1], made.transpose(0, 1))[: context.outputs]


@converts("GroupedMatMul", as_stored=(1,))
def grouped_matmul(
    x: Matrix, weights: Matrix, groups: Matrix, bias: Matrix | None = None, *, transB: int = 0
) -> Matrix:
    """A few rows pick their weights. Many are multiplied by every group's, and pick their results."""
    weights = weights.transpose(1, 2) if transB else weights
    if hint(groups.size) < weights.shape[0]:
        y = (x[:, None, None] @ indexing.index_select(weights, 0, groups)).squeeze(2)
    else:
        y = indexing.gather_nd((x @ weights).transpose(0, 1), groups.unsqueeze(-1), 1)
    return y if bias is None else y + indexing.index_select(bias, 0, groups)
