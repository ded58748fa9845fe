"""Recognizes softmax(q @ k.T * scale + mask) @ v, so that its scores never reach memory."""

from __future__ import annotations

import math

from pumice.engine.ir.sizes import all_same, are_known, are_zero
from pumice.engine.ir.spec import Shape, sum_dtype
from pumice.ml.core.matrix import Matrix
from pumice.ml.operator import apply
from pumice.ml.ops.attention import FILL, Attention
from pumice.ml.ops.logic import where
from pumice.ml.transforms.matcher import Match, Pattern

_WIDEST_HEAD = 256  # past this, the products and the softmax are faster apart
_HIDING = -1e9  # a score this low stands for minus infinity


def _cast(pattern: Pattern) -> Pattern:
    """Perhaps with a cast or a copy after it, as around a softmax in float32, or where dropout was."""
    return [("convert", pattern), ("convert", ("convert", pattern)), pattern]


# The more specific come first. Windows and heads may be split from the batch just to add a mask. The guard against NaN
# is how PyTorch exports its own attention.
_PRODUCT = "matmul:product", [("mul", "q", "#q"), ("div", "q", "#by"), "q"], [("mul", "keys", "#k"), "keys"]
_SCORES = [("mul", _PRODUCT, "#factor"), ("div", _PRODUCT, "#divisor"), _PRODUCT]
_BIASED = [("add", _SCORES, "bias"), *_SCORES]
_MASKED = [
    ("reshaped", ("add:masking", ("reshaped", _BIASED), "mask")),
    ("where", "seen", _BIASED, "#fill"),
    ("where", "hidden", "#fill", _BIASED),
    *_SCORES,
]
_WEIGHTS = "softmax:softmax", _cast(_MASKED)
SPELLING = "matmul:result", _cast([("where:guard", ("isnan", _WEIGHTS), 0.0, _WEIGHTS), _WEIGHTS]), "v"


def attention(match: Match) -> Matrix | None:
    q, k, v = match["q"], match["keys"].transpose(-1, -2), match["v"]
    numbers = [match.get(name, 1.0) for name in ("#q", "#k", "#factor", "#by", "#divisor")]
    (masked,), fill, scores = match.operands("softmax"), match.get("#fill", _HIDING), match.shape("product")
    bias, mask, seen, hidden = map(match.get, ("bias", "mask", "seen", "hidden"))
    split = match.shape("masking") if match.has("masking") else scores
    is_usual = (
        are_known([*numbers, fill, q.shape[-1], v.shape[-1]])
        and all(math.isfinite(n) and n for n in numbers)
        and fill <= _HIDING
        and all_same(masked.shape, scores)
        and match.contract("softmax").axis == len(scores) - 1
        and 0 < max(q.shape[-1], v.shape[-1]) <= _WIDEST_HEAD
        and q.dtype == k.dtype == v.dtype
        and masked.dtype in (q.dtype, sum_dtype(q.dtype))
        and all(one.dtype.kind == "f" for one in (bias, mask) if one is not None)
    )
    if not (is_usual and masked.size and v.size and all_same(split[-2:], scores[-2:])):
        return None
    if not all_same(split, scores):
        q, k, v = (_with_batch(one, scores[:-2], split[:-2]) for one in (q, k, v))
        if bias is not None:
            bias = _with_batch(bias, scores[:-2], split[:-2])
            bias = bias[tuple(slice(1 if are_zero(stride) else None) for stride in bias._view.strides)]
    if mask is not None:
        bias = mask if bias is None else bias + mask
    if seen is not None or hidden is not None:
        low, rest = (
            -math.inf if fill == -math.inf else FILL,
            0.0 if bias is None else bias.astype(sum_dtype(bias.dtype)),
        )
        bias = where(hidden, low, rest) if seen is None else where(seen, rest, low)
    scale = math.prod(numbers[:3]) / math.prod(numbers[3:])
    operator = Attention(float(scale), masked=bias is not None, nan_if_all_hidden=not match.has("guard"))
    y = apply(operator, q, k, v, *(() if bias is None else (bias,)))
    return y if all_same(split, scores) else y.reshape(match.shape("result"))


def _with_batch(x: Matrix, old: Shape, new: Shape) -> Matrix:
    """x, whose axes before the last two broadcast to `old`, with those reshaped to `new`."""
    rows = (1, 1, *x.shape)[-2:]
    return x.expand(*old, *rows).reshape(*new, *rows)
