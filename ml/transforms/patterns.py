"""Recognizes operators that a program or an exporter has spelled out, and makes each of them one node again.

One kernel is faster than several, and keeps its intermediate values in float32. A match is rewritten only if nothing
else reads its intermediate values, as a backward pass may.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known
from pumice.ml.core.matrix import Matrix
from pumice.ml.operator import apply
from pumice.ml.ops import activations, norms, row_norms
from pumice.ml.transforms import attention_patterns
from pumice.ml.transforms.matcher import Match, Pattern, Rules

_rules = Rules()
_rules.add(attention_patterns.SPELLING)(attention_patterns.attention)


def match_patterns(graph: Graph) -> Graph:
    return _rules.rewrite(graph)


def _halved(gate: Pattern) -> Iterator[Pattern]:
    """x * (1 + gate) / 2, in each order."""
    rest = ("add", gate, 1.0)
    yield from (("mul", ("mul", a, b), c) for a, b, c in (("x", rest, 0.5), ("x", 0.5, rest), (rest, 0.5, "x")))
    yield from (("div", ("mul", "x", rest), 2.0), ("mul", ("div", "x", 2.0), rest), ("mul", ("div", rest, 2.0), "x"))


def _squares(x: Pattern) -> list[Pattern]:
    return [("mul", x, x), ("pow", x, 2.0)]


@_rules.add(*_halved(("erf", ("div", "x", 2**0.5))), *_halved(("erf", ("mul", "x", 0.5**0.5))))
def _gelu(match: Match) -> Matrix:
    return activations.gelu(match["x"])


_CUBES = ("pow", "x", 3.0), *(("mul", "x", square) for square in _squares("x"))
_CUBIC_TERMS = *(("mul", cube, 0.044715) for cube in _CUBES), ("mul", ("mul", ("mul", "x", 0.044715), "x"), "x")


@_rules.add(
    *(one for term in _CUBIC_TERMS for one in _halved(("tanh", ("mul", ("add", "x", term), (2 / math.pi) ** 0.5))))
)
def _gelu_tanh(match: Match) -> Matrix:
    return activations.gelu(match["x"], "tanh")


@_rules.add(("mul", "x", ("sigmoid", "x")))
def _silu(match: Match) -> Matrix:
    return activations.silu(match["x"])


@_rules.add(("mul", "x", ("hardsigmoid", "x")))
def _hardswish(match: Match) -> Matrix:
    return activations.hardswish(match["x"])


def _normalized(x: Pattern) -> Iterator[Pattern]:
    """x / sqrt(mean(x²) + eps)."""
    for square in _squares(x):
        spread = ("add", ("mean:variance", square), "#eps")
        for root in (("sqrt", spread), ("pow", spread, 0.5)):
            yield from (("div", x, root), ("mul", x, ("div", 1.0, root)))
        yield from (("mul", x, ("rsqrt", spread)), ("mul", x, ("pow", spread, -0.5)))


@_rules.add(*_normalized(("sub", "x", ("mean:mean", "x"))))
def _layer_norm(match: Match) -> Matrix | None:
    return _norm(norms.LayerNorm, match) if match.contract("mean").axes == match.contract("variance").axes else None


@_rules.add(*_normalized("x"))
def _rms_norm(match: Match) -> Matrix | None:
    return _norm(norms.RMSNorm, match)


def _norm(kind: type[row_norms.RowNorm], match: Match) -> Matrix | None:
    axes, eps = match.contract("variance").axes, match["#eps"]
    is_usual = axes and are_known([eps]) and 0 <= eps < math.inf
    return apply(kind(axes, float(eps), False, False), match["x"]) if is_usual else None


@_rules.add(*(("mul", (f"{name}:norm", "x"), "factor") for name in ("layer_norm", "rms_norm")))
def _norm_with_weight(match: Match) -> Matrix | None:
    norm = match.contract("norm")
    if norm.weighted or norm.biased or (weight := _along(match["factor"], match["x"], norm.axes)) is None:
        return None
    return apply(replace(norm, weighted=True), match["x"], weight)


@_rules.add(("add", ("layer_norm:norm", "x"), "term"))
def _norm_with_bias(match: Match) -> Matrix | None:
    norm = match.contract("norm")
    if norm.biased or (bias := _along(match["term"], match["x"], norm.axes)) is None:
        return None
    return apply(replace(norm, biased=True), *match.operands("norm"), bias)


def _along(operand: Matrix, x: Matrix, axes: tuple[int, ...]) -> Matrix | None:
    """The operand with just those axes, if it has x's sizes along them and size 1 along the others."""
    spread = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    if operand.dtype.kind != "f" or not all_same((1,) * (x.ndim - operand.ndim) + operand.shape, spread):
        return None
    return operand.reshape([x.shape[axis] for axis in axes])


@_rules.add(*((f"{name}:convolution", ("pad:pad", "x")) for name in ("conv1d", "conv2d")))
def _padded_convolution(match: Match) -> Matrix | None:
    convolution, pad = match.contract("convolution"), match.contract("pad")
    amounts: list[Any] = list(itertools.chain(*pad.amounts))
    if pad.mode != "constant" or pad.value or not are_known(amounts) or any(amounts[:4]) or min(amounts) < 0:
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(convolution.padding, pad.amounts[2:], strict=True))
    return apply(replace(convolution, padding=padding), match["x"], *match.operands("convolution")[1:])
