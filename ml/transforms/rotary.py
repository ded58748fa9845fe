"""Recognizes rotary embeddings as transformers spells them, x * cos + concat(-x[half:], x[:half]) * sin.

On views of the two halves that is pointwise work, and so one dispatch in place of three.
"""

from __future__ import annotations

from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.rotary import turn_pairs
from pumice.ml.transforms.matcher import Match, Rules

_rules = Rules()


def match_rotary(graph: Graph) -> Graph:
    return _rules.rewrite(graph)


@_rules.add(("add", ("mul", "x", "cos"), ("mul", ("concat:concat", ("neg", "second"), "first"), "sin")))
def _rotary(match: Match) -> Matrix | None:
    x, cos, sin = match["x"], match["cos"], match["sin"]
    if match.contract("concat").axis != x.ndim - 1 or len(match.operands("concat")) != 2 or not are_known(x.shape[-1:]):
        return None
    half = x.shape[-1] // 2
    halves = (x._view.narrow(x.ndim - 1, start, half) for start in (0, half))
    are_halves = all(match[name]._view.same(view) for name, view in zip(("first", "second"), halves, strict=True))
    if not (are_halves and all(all_same(one.shape[-1:], [2 * half]) for one in (x, cos, sin))):
        return None
    pairs, cos, sin = (one.reshape(*one.shape[:-1], 2, half) for one in (x, cos, sin))
    return turn_pairs(pairs, cos, sin, -2).flatten(-2)
