"""Attention and rotary embeddings, in ONNX's form and in those of onnxruntime's optimizers.

Heads are split and merged by views, and the scores reach memory only where a node caps them or gives them out.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

from pumice.engine.ir import sizes
from pumice.engine.ir.spec import BOOL, INT32
from pumice.ml.composites.reductions import log_sum_exp
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.operator import apply
from pumice.ml.ops import (
    activations,
    copies,
    creation,
    indexing,
    logic,
    padding,
    products,
    sequences,
    softmax,
)
from pumice.ml.ops.attention import scaled_dot_product_attention
from pumice.ml.ops.rotary import turn_pairs
from pumice.ml.transforms.cache_logs import Log, LoggedCache, log_of

Flag = Literal[0, 1]


def _split_heads(x: Matrix, heads: int) -> Matrix:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{x.shape} must be [batch, length, heads * size], with {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _merge_heads(x: Matrix) -> Matrix:
    return x.transpose(1, 2).flatten(2)


def _places(count: int, like: Matrix) -> Matrix:
    return sequences.arange(0, 1, count, INT32, like.engine)


def _per_batch(x: Matrix) -> Matrix:
    """A number for each entry of the batch, to broadcast against the scores."""
    return x.astype(INT32).reshape(-1, 1, 1, 1)


def _appended(past: Matrix | None, x: Matrix) -> Matrix:
    return x if past is None else copies.concat([past, x], 2)


def _band(q: Matrix, k: Matrix, first: Matrix | int, before: int = -1, after: int = -1) -> Matrix | None:
    """Whether a key lies within so many places of a query. The queries start at place `first`, and -1 is no limit."""
    if before < 0 and (after < 0 or (not isinstance(first, Matrix) and sizes.same(first + 1, k.shape[2]))):
        return None
    ahead = _places(k.shape[2], q) - (_places(q.shape[2], q).unsqueeze(1) + first)
    return ahead <= after if before < 0 else ahead >= -before if after < 0 else (ahead >= -before) & (ahead <= after)


def _joined(*masks: Matrix | None) -> Matrix | None:
    """Each is added to the scores or, as bools, is true for the keys that are seen."""
    seen = added = None
    for mask in masks:
        if mask is not None and mask.dtype == BOOL:
            seen = mask if seen is None else seen & mask
        elif mask is not None:
            added = mask if added is None else added + mask
    return seen if added is None else added if seen is None else logic.where(seen, added, -math.inf)


def _attend(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    masks: Sequence[Matrix | None],
    *,
    scale: float | None,
    first: Matrix | int = 0,
    before: int = -1,
    after: int = -1,
    softcap: float = 0.0,
    with_scores: bool = False,
) -> tuple[Matrix, Sequence[Matrix]]:
    """The result, and if they are asked for the scores: plain, capped, masked, and as probabilities."""
    is_fused = softcap <= 0 and not with_scores
    is_causal = is_fused and (before, after) == (-1, 0) and not isinstance(first, Matrix) and sizes.are_zero(first)
    mask = _joined(*masks, None if is_causal else _band(q, k, first, before, after))
    if is_fused:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True), ()

    def times(x: Matrix, shared: Matrix) -> Matrix:
        batch, heads, rows, columns = x.shape
        grouped = x.reshape(batch, shared.shape[1], heads // shared.shape[1], rows, columns)
        return (grouped @ shared.unsqueeze(2)).flatten(1, 2)

    plain = times(q, k.transpose(2, 3)) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    masked = capped = activations.tanh(plain / softcap) * softcap if softcap > 0 else plain
    if mask is None:
        weights = softmax.softmax(masked)
    else:
        masked = logic.where(mask, capped, -math.inf) if mask.dtype == BOOL else capped + mask
        weights = logic.where(masked.max(-1, True) == -math.inf, 0, softmax.softmax(masked))
    return times(weights, v), (plain, capped, masked, weights)


def _bad_attention(node: OnnxNode, graph: OnnxGraph) -> str | None:
    past_key, past_value, lengths = (*node.inputs, *[""] * 7)[4:7]
    if bool(past_key) != bool(past_value):
        return "with only one of past_key and past_value"
    return "with both a past and nonpad_kv_seqlen" if past_key and lengths else None


@converts("Attention", refuses=_bad_attention)
def attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    attn_mask: Matrix | None = None,
    past_key: Matrix | None = None,
    past_value: Matrix | None = None,
    nonpad_kv_seqlen: Matrix | None = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
    context: Context,
) -> Any:
    if is_merged := q.ndim == 3:
        q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    k, v = _appended(past_key, k), _appended(past_value, v)
    first: Matrix | int = 0 if past_key is None else past_key.shape[2]
    if attn_mask is not None:
        attn_mask = attn_mask if attn_mask.dtype.kind in "bf" else attn_mask.astype(q.dtype)
        if attn_mask.ndim and attn_mask.shape[-1] < k.shape[2]:
            hidden = False if attn_mask.dtype == BOOL else -math.inf
            attn_mask = padding.pad(attn_mask, (0, k.shape[2] - attn_mask.shape[-1]), value=hidden)
    masks = [attn_mask]
    if nonpad_kv_seqlen is not None:
        lengths = _per_batch(nonpad_kv_seqlen)
        first = lengths - q.shape[2]
        masks.append(_places(k.shape[2], q) < lengths)
    y, scores = _attend(
        q, k, v, masks, scale=scale, first=first, before=left_window_size, after=0 if is_causal else right_window_size,
        softcap=softcap, with_scores=context.outputs == 4,
    )  # fmt: skip
    return _merge_heads(y) if is_merged else y, k, v, scores[qk_matmul_output_mode] if scores else None


def _padding_mask(mask: Matrix | None, k: Matrix, hidden: float) -> Matrix | None:
    """From the keys' lengths, their ends and then their starts, or a number for each key that is 0 for padding."""
    if mask is None:
        return None
    if mask.ndim == 1:
        batch, places = k.shape[0], _places(k.shape[2], k)
        seen = places < _per_batch(mask[:batch])
        if mask.size == 2 * batch:
            seen = seen & (places >= _per_batch(mask[batch:]))
    elif mask.ndim in (2, 3):
        seen = (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    else:
        raise ValueError(f"the mask must have 1, 2 or 3 axes, not shape {mask.shape}")
    return logic.where(seen, 0.0, creation.full((), hidden, k.dtype, engine=k.engine))


@converts("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    query: Matrix,
    key: Matrix | None = None,
    value: Matrix | None = None,
    bias: Matrix | None = None,
    key_padding_mask: Matrix | None = None,
    attention_bias: Matrix | None = None,
    past_key: Matrix | None = None,
    past_value: Matrix | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Matrix, Matrix, Matrix]:
    if key is None:  # [batch, length, heads, 3, size]
        query, key, value = (query[:, :, :, i].flatten(2) for i in range(3))
    elif value is None:
        key, value = (key[:, :, :, i].flatten(2) for i in range(2))
    width = query.shape[-1]
    parts = slice(width), slice(width, 2 * width), slice(2 * width, None)
    # Keys and values that come with their heads split have had their bias.
    q, k, v = (
        x if x.ndim == 4 else _split_heads(x if bias is None else x + bias[part], num_heads)
        for x, part in zip((query, key, value), parts, strict=True)
    )
    k, v = _appended(past_key, k), _appended(past_value, v)
    first = 0 if past_key is None else past_key.shape[2]
    y = _heads_attention(q, k, v, key_padding_mask, attention_bias, first, mask_filter_value, scale, unidirectional)
    return y, k, v


def _heads_attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Matrix | None,
    bias: Matrix | None,
    first: int,
    hidden: float,
    scale: float,
    unidirectional: int,
) -> Matrix:
    masks, after = (_padding_mask(mask, k, hidden), bias), 0 if unidirectional and q.shape[2] != 1 else -1
    return _merge_heads(_attend(q, k, v, masks, scale=scale or None, first=first, after=after)[0])


@converts("com.microsoft::Attention")
def projected_attention(
    x: Matrix,
    weights: Matrix,
    bias: Matrix | None = None,
    mask_index: Matrix | None = None,
    past: Matrix | None = None,
    attention_bias: Matrix | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    context: Context,
) -> Any:
    all_three = products.linear(x, weights.T, bias)
    q, k, _ = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    parts = slice(q), slice(q, q + k), slice(q + k, None)
    query, key, value = (_split_heads(all_three[..., part], num_heads) for part in parts)
    present = None
    if past is not None or context.outputs > 1:
        present = copies.stack([key, value])
        key, value = present = present if past is None else copies.concat([past, present], 3)
    first = 0 if past is None else past.shape[3]
    y = _heads_attention(query, key, value, mask_index, attention_bias, first, mask_filter_value, scale, unidirectional)
    return y, present


def _started_log(past: Matrix | None, x: Matrix, first: Matrix | int, most: int) -> Log:
    """A row of zeros, which stands at every empty place, then the past's rows before `first`, which is `most` or less.

    The past's other rows may hold anything, and a mask would not hide a NaN.
    """
    past = past[:, :, :most] if past is not None and isinstance(first, Matrix) else x[:, :, :0]
    rows = padding.pad(logic.where(_places(past.shape[2], x).unsqueeze(1) < first, past, 0), (0, 0, 1, 0))
    return Log(rows, _places(rows.shape[2], x)[1:, None].expand(x.shape[0], 1, -1, 1))


def _written(log: Log, x: Matrix, first: Matrix | int, count: int) -> Log:
    """With `count` places: those before `first` as they were, then x, then empty ones."""
    ahead, table = _places(count, x).unsqueeze(1) - first, padding.pad(log.table, (0, 0, 0, count - log.shape[2]))
    later = logic.where(ahead < x.shape[2], ahead + log.rows.shape[2], 0)
    return Log(_appended(log.rows, x), logic.where(ahead < 0, table, later))


def _mask_of_rows(log: Log, mask: Matrix) -> Matrix:
    """From a mask of places. Rows that stand at none are hidden, and the zeros count once for each empty place."""
    mask = logic.where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask
    rows = log.table[:, :, : mask.shape[3]].transpose(2, 3).expand(-1, *mask.shape[1:])
    mask = logic.where(rows == 0, log_sum_exp(logic.where(rows == 0, mask, -math.inf), (3,), True), mask)
    hidden = creation.full((*rows.shape[:3], log.rows.shape[2]), -math.inf, mask.dtype, engine=mask.engine)
    # With no record for indices out of range, the nodes of all layers are equal, and become one.
    return apply(indexing.Scatter(3, "none"), hidden, rows.unsqueeze(-1), mask)


def _logs_to_continue(pasts: Sequence[Matrix | None], total: int) -> tuple[Log, Log] | None:
    """Not those in which most rows have been replaced, since a new log drops them."""
    keys, values = map(log_of, pasts)
    if keys is None or values is None or keys.table is not values.table:
        return None
    return (keys, values) if keys.rows.shape[2] <= 2 * total + 64 else None


def _lacks_angles(node: OnnxNode, graph: OnnxGraph) -> str | None:
    has_angles = len(node.inputs) > 8 and all(node.inputs[7:9])
    return (
        "with do_rotary but no cos_cache and sin_cache" if node.attributes.get("do_rotary") and not has_angles else None
    )


@converts("com.microsoft::GroupQueryAttention", sizes=(6,), refuses=_lacks_angles)
def group_query_attention(
    query: Matrix,
    key: Matrix | None = None,
    value: Matrix | None = None,
    past_key: Matrix | None = None,
    past_value: Matrix | None = None,
    seqlens_k: Matrix | None = None,
    total_sequence_length: int | list[int] = 0,
    cos_cache: Matrix | None = None,
    sin_cache: Matrix | None = None,
    position_ids: Matrix | None = None,
    attention_bias: Matrix | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    cache: Literal["copy", "append", "log"] = "copy",
    causal: Literal[1] = 1,
    do_rotary: Flag = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
) -> tuple[Matrix, Matrix, Matrix]:
    """`cache` is not onnxruntime's: see ml/onnx/padded_rows.py."""
    if seqlens_k is None or total_sequence_length is None:
        raise ValueError("seqlens_k and total_sequence_length must be given")
    if key is None or value is None:
        heads, middle = _split_heads(query, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        q, k, v = heads[:, :num_heads], heads[:, num_heads:middle], heads[:, middle:]
    else:
        q, k, v = _split_heads(query, num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if (shapes := [None if x is None else x.shape[:3] for x in (past_key, past_value)])[0] != shapes[1]:
        raise ValueError(f"past_key and past_value must agree in batch, heads and length, but have {shapes}")
    length, kept = q.shape[2], 0 if past_key is None else past_key.shape[2]
    total = total_sequence_length[0] if isinstance(total_sequence_length, list) else total_sequence_length
    # A prompt is padded at its end, where causality hides the padding. Later tokens follow their own row's last one.
    appends = cache == "append" and past_key is not None and kept + length == total
    first = total - length if appends else 0 if length == total else _per_batch(seqlens_k) + (1 - length)
    if do_rotary and cos_cache is not None and sin_cache is not None:
        if position_ids is not None and length == total:  # A prompt's positions count up from the very first.
            position_ids = position_ids[:1, :1] + _places(length, q)
        if position_ids is None and not isinstance(first, Matrix) and total <= cos_cache.shape[0]:
            angles = cos_cache[None, first : first + length], sin_cache[None, first : first + length]
        else:
            places = _places(length, q).reshape(1, 1, 1, length) + first
            angles = _rows(cos_cache, sin_cache, places[:, 0, 0] if position_ids is None else position_ids)
        q, k = (_rotated(x, *angles, 2 * cos_cache.shape[1], rotary_interleaved) for x in (q, k))
    bias = None if attention_bias is None else attention_bias[..., :total]
    attend, before = functools.partial(_attend, q, scale=scale or None, softcap=softcap), max(local_window_size - 1, -1)
    if appends:
        k, v = _appended(past_key, k), _appended(past_value, v)
    else:
        logs = _logs_to_continue((past_key, past_value), total) if cache != "copy" and length != total else None
        old = logs or [_started_log(past, x, first, total - length) for past, x in ((past_key, k), (past_value, v))]
        keys = _written(old[0], k, first, sizes.largest(kept, total))
        values = Log(_appended(old[1].rows, v), keys.table)
        k, v = (log.in_order() if cache == "copy" else LoggedCache(log) for log in (keys, values))
        if logs:
            mask = _joined(bias, _band(q, k[:, :, :total], first, before, 0))
            assert mask is not None
            return _merge_heads(attend(keys.rows, values.rows, [_mask_of_rows(keys, mask)])[0]), k, v
    y, _ = attend(k[:, :, :total], v[:, :, :total], [bias], first=first, before=before, after=0)
    return _merge_heads(y), k, v


def _rows(cos: Matrix, sin: Matrix, places: Matrix) -> tuple[Matrix, Matrix]:
    return rotary_rows(cos, places), rotary_rows(sin, places)


@converts("pumice.RotaryRows")
def rotary_rows(table: Matrix, places: Matrix) -> Matrix:
    """The angles of these places, unless the table has just those already, or only the first place is given."""
    return indexing.index_select(table, 0, places) if table.ndim == places.ndim == 2 else table


def _rotated(x: Matrix, cos: Matrix, sin: Matrix, width: int, interleaved: int) -> Matrix:
    """Turns pairs of the first `width` features of x [batch, heads, length, size] by angles [batch, length, pair]."""
    half, axis = width // 2, -1 if interleaved else -2
    pairs = x[..., :width].reshape(*x.shape[:3], *((half, 2) if interleaved else (2, half)))
    cos, sin = (one[:, None, :, :half].unsqueeze(axis) for one in (cos, sin))
    turned = turn_pairs(pairs, cos, sin, axis).flatten(3)
    return turned if width == x.shape[3] else copies.concat([turned, x[..., width:]], 3)


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Matrix,
    cos_cache: Matrix,
    sin_cache: Matrix,
    position_ids: Matrix | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Matrix:
    heads = x if x.ndim == 4 else _split_heads(x, num_heads)
    cos, sin = (cos_cache, sin_cache) if position_ids is None else _rows(cos_cache, sin_cache, position_ids)
    y = _rotated(heads, cos, sin, rotary_embedding_dim or heads.shape[3], interleaved)
    return y if x.ndim == 4 else _merge_heads(y)


@converts("com.microsoft::RotaryEmbedding")
def microsoft_rotary_embedding(
    x: Matrix,
    position_ids: Matrix,
    cos_cache: Matrix,
    sin_cache: Matrix,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Matrix:
    """`scale` has no effect in onnxruntime either."""
    if position_ids.ndim < 2:  # the place of the first token
        position_ids = _places(x.shape[-2], x).unsqueeze(0) + position_ids
    return rotary_embedding(
        x, cos_cache, sin_cache, position_ids, interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim,
        num_heads=num_heads or x.shape[-1] // (2 * cos_cache.shape[-1]),
    )  # fmt: skip


@converts("pumice.FlattenFrom")
def flatten_from(x: Matrix, *, axis: int = 1) -> Matrix:
    """As Flatten, but the axes before `axis` stay apart."""
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
