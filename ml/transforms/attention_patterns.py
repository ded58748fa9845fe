"""Recognizes softmax(q @ k.T * scale + mask) @ v, so that its scores never reach memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pumice.engine.ir.sizes import all_same, are_known
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.operator import apply
from pumice.ml.ops.attention import FILL, Attention
from pumice.ml.ops.logic import where
from pumice.ml.transforms.matcher import Match, Pattern

_WIDEST_HEAD = 256  # past this, the products and the softmax are faster apart
_HIDING = -1e9  # a score this low stands for minus infinity


def spellings() -> Iterator[Pattern]:
    """The more specific come first. The guard against NaN is how PyTorch exports its own attention."""
    for q, keys in ((("mul", "q", "#q"), ("mul", "keys", "#k")), (("mul", "q", "#q"), "keys"), ("q", "keys")):
        product = ("matmul:product", q, keys)
        for scores in (("mul", product, "#factor"), ("div", product, "#divisor"), product):
            filled = ("where", "seen", scores, "#fill"), ("where", "hidden", "#fill", scores)
            for masked in (("add", scores, "bias"), *filled, scores):
                weights = ("softmax:softmax", masked)
                yield ("matmul", ("where:guard", ("isnan", weights), 0.0, weights), "v")
                yield ("matmul", weights, "v")


def attention(match: Match) -> Matrix | None:
    q, k, v = match["q"], match["keys"].transpose(-1, -2), match["v"]
    numbers = [match.get(name, 1.0) for name in ("#q", "#k", "#factor", "#divisor")]
    scores = (*arguments.broadcast_shape("attention", q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    (masked,), fill = match.operands("softmax"), match.get("#fill", _HIDING)
    is_usual = (
        are_known([*numbers, fill, q.shape[-1], v.shape[-1]])
        and all(math.isfinite(n) and n for n in numbers)
        and fill <= _HIDING
        and all_same(masked.shape, scores)
        and match.contract("softmax").axis == len(scores) - 1
        and 0 < max(q.shape[-1], v.shape[-1]) <= _WIDEST_HEAD
        and q.dtype == k.dtype == v.dtype == masked.dtype
    )
    bias, seen, hidden = map(match.get, ("bias", "seen", "hidden"))
    if not is_usual or (bias is not None and bias.dtype.kind != "f") or not (masked.size and v.size):
        return None
    if seen is not None or hidden is not None:
        low = -math.inf if fill == -math.inf else FILL
        bias = where(hidden, low, 0.0) if seen is None else where(seen, 0.0, low)
    scale = numbers[0] * numbers[1] * numbers[2] / numbers[3]
    operator = Attention(float(scale), masked=bias is not None, nan_if_all_hidden=not match.has("guard"))
    return apply(operator, q, k, v, *(() if bias is None else (bias,)))
