"""Recognizes rotary embeddings, so that those of the queries and the keys are one dispatch.

One that can fuse with a neighbour, which is a product of one row or the write to a cache, becomes `turn_pairs`:
pointwise work on views. Any other becomes a Rotary node, which also takes in the concat with the columns or the rows
that were left out.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable
from dataclasses import replace

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import holds
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known, same
from pumice.engine.ir.storage import View
from pumice.ml.core.matrix import Matrix
from pumice.ml.operator import apply
from pumice.ml.ops.rotary import SIGNS, Rotary, turn_pairs
from pumice.ml.transforms.composition import compose, start_of
from pumice.ml.transforms.matcher import Match, Pattern, Rules, is_reshaped
from pumice.ml.transforms.merging import graph_with, narrowing_of

_rules = Rules()


def match_rotary(graph: Graph) -> Graph:
    return _rules.rewrite(graph)


def _turned(match: Match, pairs: Matrix, cos: Matrix, sin: Matrix, axis: int) -> Matrix:
    """What `turn_pairs` gives."""
    joins = [node for node in match.readers() if node.contract.name in ("concat", "assign") and node.inputs[1:]]
    is_part = any(view.storage is pairs._view.storage for node in joins for view in node.inputs)
    can_fuse = bool(joins) or same(math.prod(cos.shape[:-2]), 1)
    is_plain = pairs.ndim > 2 and are_known(pairs.shape[-2:]) and cos.dtype == sin.dtype and min(cos.ndim, sin.ndim) > 1
    x = pairs._view.reshape((*pairs.shape[:-2], math.prod(pairs.shape[-2:]))) if is_plain else None
    if x and (is_part or not can_fuse) and holds(x.dtype, cos.dtype):
        tables = [one.expand(*one.shape[:-2], *pairs.shape[-2:]).transpose(axis, -2) for one in (cos, sin)]
        with contextlib.suppress(ValueError):  # The tables have more rows than x, which is repeated for them.
            return apply(Rotary(axis == -1), Matrix(x), *(_uncopied(match, one) for one in tables)).reshape(pairs.shape)
    return turn_pairs(pairs, cos, sin, axis)


def _uncopied(match: Match, table: Matrix) -> Matrix:
    """Programs repeat each angle for the two of its pair, where strides can say so."""
    copy = match.maker(table._view)
    if not (copy and copy.contract.name == "convert" and copy.inputs[0].dtype == table.dtype):
        return table
    found = compose(table._view, copy.outputs[0], copy.inputs[0])
    return match.matrix(found.unsplit) if found and found.unsplit else table


def _in_any_shape(pattern: Pattern) -> Pattern:
    """Also through the copies that give a stack its layout, and that flatten it."""
    ways = [("reshaped", pattern)]
    for _ in range(2):
        ways.append(("reshaped", ("convert", ways[-1])))
    return ways


def _is_exact(match: Match, x: View) -> bool:
    """Whether the copies of `_in_any_shape` keep x's dtype."""
    return all(node.outputs[0].dtype == x.dtype for node in match.nodes() if node.contract.name == "convert")


def _pair_axis(match: Match) -> int | None:
    """-2 if the concat joins two halves, and -1 if it stacks the two of each pair."""
    shape, operands = match.shape("concat"), match.operands("concat")
    if not (len(operands) == 2 and match.contract("concat").axis == len(shape) - 1):
        return None
    return None if not are_known(shape[-1:]) else -1 if shape[-1] == 2 else -2


def _as_pairs(x: Matrix, axis: int) -> Matrix:
    half = x.shape[-1] // 2
    return x.reshape(*x.shape[:-1], *((2, half) if axis == -2 else (half, 2)))


_SWAPPED = "concat:concat", _in_any_shape(("neg", "second")), "first"


@_rules.add(("add", ("mul", "x", "cos"), ("mul:term", _in_any_shape(_SWAPPED), "sin")))
def _with_swapped_copy(match: Match) -> Matrix | None:
    """x * cos + concat(-second, first) * sin"""
    x, cos, sin, axis = match["x"], match["cos"], match["sin"], _pair_axis(match)
    if axis is None or not (x.ndim and are_known(x.shape[-1:]) and _is_exact(match, x._view)):
        return None
    pairs = _as_pairs(x, axis)
    sides = (pairs._view.narrow(pairs.ndim + axis, side, 1) for side in (0, 1))
    are_sides = all(is_reshaped(match[name]._view, view) for name, view in zip(("first", "second"), sides, strict=True))
    is_whole = all_same(match.shape("concat"), x.shape if axis == -2 else pairs.shape)
    is_whole &= all(one._view.same(sin._view) or all_same(one.shape, x.shape) for one in match.operands("term"))
    if not (are_sides and is_whole and all(all_same(one.shape[-1:], x.shape[-1:]) for one in (cos, sin))):
        return None
    return _turned(match, pairs, _as_pairs(cos, axis), _as_pairs(sin, axis), axis).flatten(-2)


@_rules.add(
    (
        "concat:concat",
        [("reshaped", ("sub:side", ("mul", "first", "cos"), ("mul", "second", "sin")))],
        [("reshaped", ("add", ("mul", "second", "cos"), ("mul", "first", "sin")))],
    )
)
def _side_by_side(match: Match) -> Matrix | None:
    """concat(first * cos - second * sin, second * cos + first * sin)"""
    first, second, cos, sin = (match[name] for name in ("first", "second", "cos", "sin"))
    a, b, axis = first._view, second._view, _pair_axis(match)
    is_pair = a.storage is b.storage and all_same((*a.shape, *a.strides), (*b.shape, *b.strides))
    if axis is None or not (is_pair and a.shape and all_same(a.shape, match.shape("side")) and cos.ndim and sin.ndim):
        return None
    joined = (*a.shape[:-1], 2 * a.shape[-1]) if axis == -2 else (*a.shape, 2)
    if not all_same(joined, match.shape("concat")):
        return None
    pairs = Matrix(a.restride((*a.shape, 2), (*a.strides, start_of(b) - start_of(a))))
    pairs = pairs if axis == -1 else pairs.transpose(-1, -2)
    return _turned(match, pairs, cos.unsqueeze(axis), sin.unsqueeze(axis), axis).reshape(joined)


@_rules.add(("add", ("mul", "pairs", "cos"), ("mul", "flipped", "signed")))
def _as_turn_pairs(match: Match) -> Matrix | None:
    """As a front end has called it. Queries and keys share the product of the sines and the signs."""
    pairs, flipped, signed = match["pairs"], match["flipped"]._view, match["signed"]._view
    product = match.maker(signed) if flipped.storage is pairs._view.storage else None
    if not (product and product.contract.name == "mul" and len(product.inputs) == 2 and signed.same(*product.outputs)):
        return None
    sin, signs = product.inputs
    axis, counted = -signs.spec.rank, match.maker(signs)
    is_signs = counted and counted.contract == SIGNS and is_reshaped(signs, *counted.outputs) and signs.shape[0] == 2
    if not (is_signs and axis in (-1, -2) and pairs.ndim > 1 and same(pairs.shape[axis], 2)):
        return None
    is_flipped = flipped.same(pairs._view.narrow(axis, 1, 2, -1))
    return _turned(match, pairs, match["cos"], match.matrix(sin), axis) if is_flipped else None


_ROTARY = _in_any_shape(("rotary:rotary", "x", "cos", "sin"))


@_rules.add(("concat:columns", _ROTARY, "rest"), ("concat:rows", "rest", _ROTARY))
def _with_the_rest(match: Match) -> Matrix | None:
    label = "rows" if match.has("rows") else "columns"
    x, rest, rotary, axis = match["x"]._view, match["rest"]._view, match.contract("rotary"), match.contract(label).axis
    shape, operands = match.shape(label), match.operands(label)
    if not (len(operands) == 2 and all_same(operands[label == "rows"].shape, x.shape) and _is_exact(match, x)):
        return None
    count = rest.shape[axis]
    if not are_known([count]) or (label == "columns") != (axis == len(shape) - 1):
        return None
    if label == "rows":
        whole = x.restride(shape, x.strides, -count * x.strides[axis])
        is_rest = not rotary.skipped and rest.same(whole.narrow(axis, 0, count))
        rotary = replace(rotary, axis=axis, skipped=count)
    else:
        whole = x.restride(shape, x.strides)
        is_rest = rest.same(whole.narrow(axis, x.shape[axis], count))
    return apply(rotary, Matrix(whole), match["cos"], match["sin"]) if is_rest else None


def pair_rotaries(graph: Graph) -> Graph:
    """Merges two like Rotary nodes. The new one takes the place of whichever lets it."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    if not (rotaries := [node for node in places if isinstance(node.contract, Rotary) and len(node.outputs) == 1]):
        return graph
    made_at = {view.storage: place for node, place in places.items() for view in node.outputs}
    readers, written = graph.readers(), graph.written()
    waiting: dict[Hashable, SemanticDispatch] = {}
    replaced: dict[SemanticDispatch, SemanticDispatch | None] = {}
    for second in (node for node in rotaries if written.isdisjoint(view.storage for view in node.inputs)):
        x, cos, _ = second.inputs
        key = second.contract, x.shape[-1], cos.shape[-1], x.dtype
        first = waiting.pop(key, second)
        is_ready = all(made_at.get(view.storage, -1) < places[first] for view in second.inputs)
        can_wait = all(places[node] > places[second] for node, _ in readers[first.outputs[0].storage])
        if first is second or not (is_ready or can_wait):
            waiting[key] = second
            continue
        inputs, outputs = (*first.inputs, *second.inputs), (*first.outputs, *second.outputs)
        both = replace(first, inputs=inputs, outputs=outputs, narrowing=narrowing_of([first, second]))
        replaced |= {first: None, second: None} | {(kept := first if is_ready else second): both}
        made_at |= {y.storage: places[kept] for y in outputs}
    return graph_with(graph, replaced)
