"""Scaled dot-product attention. Its scores never reach memory, forward or backward."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from pumice.engine.ir.contract import finite, widen
from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import BOOL, FLOAT16, FLOAT32, Array, DType, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import attention as kernels
from pumice.ml.kernels.mapping import fill_zero
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops.noise import rand
from pumice.ml.samples import BadSample, Sample, constant, draw

_NAME = "scaled_dot_product_attention"
FILL = -(2.0**100)  # In a mask this replaces the score, so a query that sees no key weighs them all alike.
_SUBNORMAL = 2.0**-14  # below this, float16 rounds as if to that magnitude
_FLUSHED = 2.0**-103  # the magnitude whose rounding error is as large as a weight that float32 flushes to zero
Operand = TypeVar("Operand")


def scaled_dot_product_attention(
    query: Matrix,
    key: Matrix,
    value: Matrix,
    attn_mask: Matrix | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Matrix:
    """softmax(query @ key.T * scale + attn_mask) @ value, in memory that is linear in the lengths.

    Query is [..., heads, L, E], key [..., heads, S, E] and value [..., heads, S, Ev]; the leading axes broadcast.
    `attn_mask` broadcasts to [..., L, S], and is either added or, as bools, true for the keys that a query may see.
    With `is_causal`, query i sees keys 0 to i. A query that sees no key gives zeros. `scale` is 1 / sqrt(E) by default.
    With `enable_gqa`, each head of key and value serves several neighbouring heads of query.

    >>> q, v = pm.zeros((2, 4)), pm.matrix([[1.0], [3.0]])
    >>> pm.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[1.0], [2.0]]
    """
    inputs = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    arguments.matrices(_NAME, query=query, key=key, value=value, attn_mask=inputs[-1])
    specs = query._view.spec, key._view.spec, value._view.spec
    operator = _attention(specs, attn_mask is not None, dropout_p, is_causal, scale, enable_gqa)
    if enable_gqa and query.ndim > 2 and min(key.ndim, value.ndim) > 2 and key.shape[-3] != value.shape[-3]:
        inputs[1:3] = (_repeated(one, query.shape[-3]) for one in (key, value))
    if operator.dropout:
        operator.infer(*(one._spec for one in inputs), Spec.dense((2,), FLOAT32))  # a bad call draws no numbers
        inputs.append(rand(2, engine=query.engine))
    return apply_all(operator, inputs)[0]


@arguments.remembered
def _attention(
    specs: tuple[Spec, Spec, Spec], masked: bool, dropout_p: float, is_causal: bool, scale: float | None, grouped: bool
) -> Attention:
    q, k, v = specs
    _require_rows(q, k, v)
    heads = [one.shape[-3] if one.rank > 2 else 1 for one in specs]
    if grouped and any(n != heads[0] and (not n or heads[0] % n) for n in heads):
        raise ValueError(
            f"{_NAME}: the heads of key {k.shape} and value {v.shape} must divide those of query {q.shape}"
        )
    if not grouped and heads[0] != 1 and any(n not in (1, heads[0]) for n in heads):
        raise ValueError(
            f"{_NAME}: query {q.shape}, key {k.shape} and value {v.shape} differ in their heads, the third axis from "
            "the end. For grouped queries, pass enable_gqa=True."
        )
    scale = (
        1 / math.sqrt(max(int(q.shape[-1]), 1)) if scale is None else arguments.real(_NAME, "scale", scale, -math.inf)
    )
    return Attention(scale, bool(is_causal), masked, arguments.real(_NAME, "dropout_p", dropout_p, 0, 1))


def _require_rows(q: Spec, k: Spec, v: Spec) -> None:
    arguments.floats(_NAME, query=q, key=k, value=v)
    if min(q.rank, k.rank, v.rank) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"{_NAME}: query {q.shape}, key {k.shape} and value {v.shape} must be [..., L, E], [..., S, E] and "
            "[..., S, Ev]"
        )


def _repeated(x: Matrix, heads: int) -> Matrix:
    *batch, own, rows, columns = x.shape
    return x.unsqueeze(-3).expand(*batch, own, heads // own, rows, columns).reshape(*batch, heads, rows, columns)


def _group(q: Shape, k: Shape, v: Shape) -> int:
    """How many heads of q share one of k and v, other than by broadcasting."""
    ours, *theirs = (shape[-3] if len(shape) > 2 else 1 for shape in (q, k, v))
    shared = theirs[0] if theirs[0] != 1 else theirs[1]
    return ours // shared if shared not in (0, 1, ours) and ours > shared and ours % shared == 0 else 1


def _heads(q: Shape, k: Shape, v: Shape) -> Shape:
    """The result's axes before its last two."""
    group = _group(q, k, v)
    theirs = [(*one[:-3], one[-3] * group) if len(one) > 2 and one[-3] != 1 else one[:-2] for one in (k, v)]
    return arguments.broadcast_shape(_NAME, q[:-2], *theirs)


def _mergeable(x: Spec, shape: Shape, dtype: DType) -> Spec:
    """The result's Spec: dense, with columns last and the other axes in x's order. From four axes on, rows come before
    heads, so that merging the heads is a view."""
    rank, strides = len(shape), hint(x.broadcast_strides(shape))
    order = list(range(rank - 1))
    if all(strides[:-1]):
        order.sort(key=lambda axis: -abs(strides[axis]))
    if rank > 3 and order.index(rank - 2) > order.index(rank - 3):
        order.remove(rank - 2)
        order.insert(order.index(rank - 3), rank - 2)
    return Spec.dense(shape, dtype, [*order, rank - 1])


def _scrambled(h: Array) -> Array:
    h = (h ^ h >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return np.asarray(h ^ h >> np.uint32(16))


def survivals(seed: Array, shape: Shape, p: float) -> Array:
    """What dropout multiplies weights of that shape by."""
    first, second = (seed * 2**24).astype(np.uint32)
    queries = np.arange(math.prod(shape[:-1]), dtype=np.uint32).reshape(*shape[:-1], 1)
    by_key = _scrambled(_scrambled(~np.arange(shape[-1], dtype=np.uint32)) + second)
    bits = _scrambled(_scrambled(_scrambled(queries) + first) ^ by_key) >> np.uint32(8)
    return np.asarray((bits >= kernels.dropout_threshold(p)) * kernels.dropout_boost(p))


@dataclass
class _Softmax:
    """What the references share. Rows are broadcast to all heads."""

    q: Array
    k: Array
    v: Array
    weights: Array
    kept: Array | float  # by dropout
    looseness: Array  # the relative error of each weight, in units of the error of one operation


@dataclass(frozen=True)
class Attending(Operator):
    """What the forward and the gradient share. The mask and dropout's seed, float32[2], come last, in that order."""

    scale: float
    causal: bool = False
    masked: bool = False
    dropout: float = 0.0
    tolerance = 16

    def optional(self, given: Sequence[Operand]) -> tuple[Operand | None, Operand | None]:
        if len(given) != self.masked + bool(self.dropout):
            raise ValueError(
                f"{self.name}: {self} takes {self.masked + bool(self.dropout)} more inputs, not {len(given)}"
            )
        return given[0] if self.masked else None, given[-1] if self.dropout else None

    def result(self, q: Spec, k: Spec, v: Spec, *optional: Spec) -> Spec:
        _require_rows(q, k, v)
        (mask, seed), heads = self.optional(optional), _heads(q.shape, k.shape, v.shape)
        if mask is not None:
            scores = (*heads, q.shape[-2], k.shape[-2])
            if mask.dtype != BOOL and mask.dtype.kind != "f":
                raise TypeError(
                    f"{_NAME}: attn_mask must be bool or float, not {mask.dtype}. Convert with astype(...)."
                )
            if mask.rank > len(scores) or any(
                n not in (1, full) for n, full in zip(mask.shape[::-1], scores[::-1], strict=False)
            ):
                raise ValueError(f"{_NAME}: attn_mask {mask.shape} must broadcast to the scores, {scores}")
        if seed is not None and (seed.shape, seed.strides, seed.dtype) != ((2,), (1,), FLOAT32):
            raise ValueError(f"{self.name}: the seed must be float32[2], not {seed}")
        return _mergeable(q, (*heads, q.shape[-2], v.shape[-1]), arguments.promote([q.dtype, k.dtype, v.dtype]))

    def terms(self, *inputs: Spec) -> int:
        return inputs[1].shape[-2] + inputs[1].shape[-1]

    def pairs(self, inputs: Sequence[Spec]) -> int:
        """The number of query-key pairs, including the masked ones."""
        q, k, v = (one.shape for one in inputs[:3])
        return math.prod(_heads(q, k, v)) * q[-2] * k[-2]

    def softmax(self, q: Array, k: Array, v: Array, *optional: Array) -> _Softmax:
        (mask, seed), heads = self.optional(optional), _heads(q.shape, k.shape, v.shape)
        if (group := _group(q.shape, k.shape, v.shape)) > 1:
            k, v = (np.repeat(one, group, -3) if one.ndim > 2 and one.shape[-3] > 1 else one for one in (k, v))
        q, k, v = (np.broadcast_to(one, (*heads, *one.shape[-2:])) for one in (q, k, v))
        bias = np.zeros(()) if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask
        if self.causal:
            bias = np.where(np.tri(q.shape[-2], k.shape[-2], dtype=bool), bias, -np.inf)
        scores = np.where((bias == -np.inf) | (bias == FILL), bias, q @ k.swapaxes(-1, -2) * self.scale + bias)
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
        whole = powers.sum(-1, keepdims=True)
        weights = powers / np.where(whole == 0, 1, whole)
        # An error in a score is a relative error in its weight, and in the sum that divides all the weights.
        sizes = np.minimum(finite(np.abs(q) @ np.abs(k).swapaxes(-1, -2) * abs(self.scale) + np.abs(bias)) / 8, 1e20)
        looseness = 1 + sizes + (weights * sizes).sum(-1, keepdims=True)
        return _Softmax(
            q, k, v, weights, 1.0 if seed is None else survivals(seed, weights.shape, self.dropout), looseness
        )

    def sizes(self, inputs: Sequence[Array], in_float16: bool) -> Sequence[Array]:
        """The outputs' magnitudes, either for errors in the scores or for the rounding of weights to float16."""
        raise NotImplementedError

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return self.sizes(inputs, False)

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """Cooperative matrices take the weights, and their gradients, as float16."""
        allowed = super().allowed_errors(specs, inputs, expected, dtypes)
        if any(spec.dtype != FLOAT16 for spec in specs[:3]):
            return allowed
        with np.errstate(all="ignore"):
            sizes = self.sizes([widen(x) for x in inputs], True)
        return [room + 2.0**-10 * finite(size) for room, size in zip(allowed, sizes, strict=True)]

    def problem(
        self, q: View, k: View, v: View, optional: Sequence[View], *more: View
    ) -> tuple[kernels.Problem, list[View]]:
        """The kernels' Problem and the views `more`, broadcast to the same heads. With grouped queries, the heads are
        [..., key's heads, group]."""
        (mask, seed), heads = self.optional(optional), _heads(q.shape, k.shape, v.shape)
        group = _group(q.shape, k.shape, v.shape)
        outer = (*heads[:-1], heads[-1] // group) if group != 1 else heads

        def spread(x: View, rows: Shape, is_shared: bool = False) -> View:
            *strides, row, column = x.spec.broadcast_strides((*heads, *rows))
            if group != 1:
                strides[-1:] = (strides[-1], 0) if is_shared else (strides[-1] * group, strides[-1])
            return x.restride((*outer, *[group] * (group != 1), *rows), (*strides, row, column))

        rows = [spread(one, one.shape[-2:], i > 0) for i, one in enumerate((q, k, v))]
        mask = mask and spread(mask, (q.shape[-2], k.shape[-2]))
        problem = kernels.Problem(rows[0], rows[1], rows[2], mask, seed, self.scale, self.causal, self.dropout)
        return problem, [spread(one, one.shape[-2:]) for one in more]


@dataclass(frozen=True)
class Attention(Attending, name="attention"):
    """softmax(q @ k.T * scale + mask) @ v, in the widest dtype of the three.

    A pass records `Attention(scale)` on (q, k, v), or `Attention(scale, masked=True)` on (q, k, v, mask). q is
    [..., L, E], k is [..., S, E], not transposed, and v is [..., S, Ev], all with any strides. Their leading axes
    broadcast, and k and v may have a divisor of q's heads on the third axis from the end. The mask broadcasts to
    [..., L, S], and is a float of any dtype or a bool that is true where a key is seen. A row of nothing but
    minus infinity gives zeros. Scores are computed again for every 128 columns of v, so
    heads wider than 256 are faster as two products, if their scores fit in memory.

    From four axes on, the result lies in memory as [..., L, heads, Ev], so that merging its heads is a view.
    """

    nan_if_all_hidden: bool = False  # as the spelled-out softmax gives; for a pass, and so with no gradient
    saves, saves_outputs = (0, 1, 2, 3, 4), True

    def infer(self, q: Spec, k: Spec, v: Spec, *optional: Spec) -> Spec:
        return self.result(q, k, v, *optional)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * self.pairs(inputs) * (inputs[1].shape[-1] + inputs[2].shape[-1])

    def reference(self, *inputs: Array) -> Array:
        s = self.softmax(*inputs)
        is_empty = self.nan_if_all_hidden & ~s.weights.any(-1, keepdims=True)
        return np.where(is_empty, np.nan, (s.weights * s.kept) @ s.v)

    def sizes(self, inputs: Sequence[Array], in_float16: bool) -> Sequence[Array]:
        s = self.softmax(*inputs)
        weights = (
            s.weights + _SUBNORMAL * s.weights.max(-1, keepdims=True, initial=0)
            if in_float16
            else s.weights * s.looseness + _FLUSHED
        )
        return [(weights * s.kept) @ np.abs(s.v)]

    def backward(self, node: Node) -> list[Matrix | None]:
        q, k, v, *optional = (node.input(i) for i in range(len(node.specs)))
        gradient = AttentionBackward(self.scale, self.causal, self.masked, self.dropout, self.masked and node.needs[3])
        grads: list[Any] = apply_all(gradient, [q, k, v, node.output(), node.grad, *optional])
        if (group := _group(q.shape, k.shape, v.shape)) != 1:
            for i in (1, 2):
                *batch, heads, rows, columns = grads[i].shape
                grads[i] = (
                    grads[i].reshape(*batch, heads // group, group, rows, columns).sum(-3) if node.needs[i] else None
                )
        return grads

    def lower(self, on: Lowering, q: View, k: View, v: View, *operands: View) -> None:
        *optional, y = operands
        if not k.shape[-2]:
            fill_zero(on, y)
            return
        problem, (y,) = self.problem(q, k, v, optional, y)
        kernels.forward(on, replace(problem, nan_if_all_hidden=self.nan_if_all_hidden), y)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        attend, split = scaled_dot_product_attention, {"order": (0, 2, 1, 3)}
        yield Sample(attend, draw(2, 3, 37, 16, **split), draw(2, 3, 70, 16, **split), draw(2, 3, 70, 16, **split))
        yield Sample(attend, draw(4, 9, 8), draw(2, 9, 8), draw(2, 9, 5), is_causal=True, scale=0.3, enable_gqa=True)
        yield Sample(attend, draw(2, 1, 8), draw(150, 8), draw(150, 8), draw(2, 1, 150, dtype="bool"))
        yield Sample(
            attend_with_seed,
            *[draw(2, 6, 4)] * 3,
            draw(6, 6),
            constant(2, dtype="float32", low=0, high=1),
            0.25,
        )
        yield Sample(attend, draw(3, 4), draw(0, 4), draw(0, 2))
        rows = [draw(2, 3, 4)] * 3
        yield BadSample(ValueError, r"must be \[..., L, E\]", attend, draw(3, 4), draw(3, 5), draw(3, 5))
        yield BadSample(ValueError, "pass enable_gqa=True", attend, draw(4, 3, 4), *rows[1:])
        yield BadSample(ValueError, "must divide those of query", attend, draw(3, 3, 4), *rows[1:], enable_gqa=True)
        yield BadSample(ValueError, "must broadcast to the scores", attend, *rows, draw(3, 4), 0.5)
        yield BadSample(TypeError, "must be bool or float", attend, *rows, draw(3, 3, dtype="int32"))
        yield BadSample(ValueError, "dropout_p must be from 0 to 1", attend, *rows, None, 1.5)
        yield BadSample(TypeError, "float dtype", attend, draw(2, 3, 4, dtype="int32"), *rows[1:])


def attend_with_seed(q: Matrix, k: Matrix, v: Matrix, mask: Matrix, seed: Matrix, p: float) -> Matrix:
    """Attention whose dropout comes from `seed`, two numbers from 0 to 1, and not from the generator."""
    return apply_all(Attention(1 / math.sqrt(q.shape[-1]), False, True, p), [q, k, v, mask, seed])[0]


@dataclass(frozen=True)
class AttentionBackward(Attending, name="attention_backward"):
    """From q, k, v, the result and its gradient: the gradients of q, k and v for each of the result's heads.

    It finds the softmax's maxima and sums again, on its way to q's gradient, so the forward need not keep them.
    """

    for_mask: bool = False  # the gradient of the scores is a fourth output

    def infer(self, q: Spec, k: Spec, v: Spec, y: Spec, grad: Spec, *optional: Spec) -> tuple[Spec, ...]:
        result = self.result(q, k, v, *optional)
        if any((one.shape, one.dtype) != (result.shape, result.dtype) for one in (y, grad)):
            raise ValueError(f"{self.name}: the result {y} and its gradient {grad} must be like {result}")
        heads = result.shape[:-2]
        grads = [x.like() if x.shape[:-2] == heads else Spec.dense((*heads, *x.shape[-2:]), x.dtype) for x in (q, k, v)]
        if self.for_mask:
            dtype = sum_dtype(result.dtype, *(one.dtype for one in optional))
            grads.append(Spec.dense((*heads, q.shape[-2], k.shape[-2]), dtype))
        return tuple(grads)

    def terms(self, *inputs: Spec) -> int:
        return super().terms(*inputs) + inputs[0].shape[-2] + inputs[2].shape[-1]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * self.pairs(inputs) * (4 * inputs[1].shape[-1] + 3 * inputs[2].shape[-1])

    def reference(self, q: Array, k: Array, v: Array, y: Array, grad: Array, *optional: Array) -> tuple[Array, ...]:
        s = self.softmax(q, k, v, *optional)
        slopes = s.weights * (grad @ s.v.swapaxes(-1, -2) * s.kept - (grad * y).sum(-1, keepdims=True))
        for_v = (s.weights * s.kept).swapaxes(-1, -2) @ grad
        return (slopes @ s.k * self.scale, slopes.swapaxes(-1, -2) @ s.q * self.scale, for_v, slopes)[
            : 3 + self.for_mask
        ]

    def sizes(self, inputs: Sequence[Array], in_float16: bool) -> Sequence[Array]:
        s, y, grad = self.softmax(*inputs[:3], *inputs[5:]), np.abs(inputs[3]), np.abs(inputs[4])
        weights, floor = (s.weights, _SUBNORMAL) if in_float16 else (s.weights * s.looseness + _FLUSHED, 0)
        slopes = weights * (grad @ np.abs(s.v).swapaxes(-1, -2) * s.kept + (grad * y).sum(-1, keepdims=True)) + floor
        for_q, for_k = slopes @ np.abs(s.k), slopes.swapaxes(-1, -2) @ np.abs(s.q)
        for_v = (weights * s.kept + floor).swapaxes(-1, -2) @ grad
        return [for_q * abs(self.scale), for_k * abs(self.scale), for_v, slopes * (not in_float16)][: 3 + self.for_mask]

    def lower(self, on: Lowering, q: View, k: View, v: View, y: View, grad: View, *operands: View) -> None:
        optional, grads = operands[: -3 - self.for_mask], operands[-3 - self.for_mask :]
        is_empty = not y.spec.size or not k.shape[-2]
        for one in grads if is_empty else grads[3:] if self.causal else ():
            fill_zero(on, one)
        if not is_empty:
            problem, (y, grad, dq, dk, dv, *slopes) = self.problem(q, k, v, optional, y, grad, *grads)
            kernels.backward(on, problem, y, grad, dq, dk, dv, slopes[0] if slopes else None)
