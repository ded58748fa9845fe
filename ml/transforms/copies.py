"""Removes copies that only change a layout.

Such a copy may change nothing, be the first of two in a row, or be made for attention, which reads its operands with
any strides and shares a head of keys among several of queries.
"""

from __future__ import annotations

from typing import TypeAlias

from pumice.engine.ir.contract import infer
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_zero, same
from pumice.engine.ir.storage import Storage, View
from pumice.ml.ops.attention import Attention
from pumice.ml.ops.copies import Convert
from pumice.ml.transforms.rewriter import Rewriter, can_stand_for

Copies: TypeAlias = dict[Storage, tuple[View, View]]  # the result and the source of each


def merge_copies(graph: Graph) -> Graph:
    """A copy that nothing reads any more is left for `simplify`."""
    written, kept = graph.written(), graph.kept()
    copies: Copies = {}
    rewriter = Rewriter()
    for node in graph.nodes:
        if isinstance(node.contract, Attention):
            rewriter.keep(node, _attended(node, [rewriter.current(view) for view in node.inputs], copies))
            continue
        if not isinstance(node.contract, Convert):
            rewriter.keep(node)
            continue
        source, (y,) = _uncopied(rewriter.current(node.inputs[0]), copies), node.outputs
        is_plain = source.dtype == y.dtype and written.isdisjoint((source.storage, y.storage))
        if is_plain and y.storage not in kept and can_stand_for(source, y):
            rewriter.redirect(y, source)
            continue
        rewriter.keep(node, [source])
        if is_plain:
            copies[y.storage] = y, source
    return rewriter.finish(graph)


def _uncopied(view: View, copies: Copies) -> View:
    whole, source = copies.get(view.storage, (None, view))
    axes = None if whole is None else _permutation(view, whole)
    return view if axes is None else source.permute(axes)


def _attended(node: SemanticDispatch, inputs: list[View], copies: Copies) -> list[View]:
    q, k, v, *rest = (_uncopied(view, copies) for view in inputs)
    shared = [_unrepeated(view, copies) for view in (k, v)]
    if shared[0] and shared[1] and q.spec.rank == 4 and same(q.shape[1], k.shape[1]):
        k, v = (shared[0], shared[1]) if same(shared[0].shape[1], shared[1].shape[1]) else (k, v)
    (y,) = infer(node.contract, [view.spec for view in (q, k, v, *rest)])
    return [q, k, v, *rest] if all_same(y.strides, node.outputs[0].strides) else inputs


def _unrepeated(view: View, copies: Copies) -> View | None:
    """The [batch, heads, length, width] whose heads have each been repeated to make the view, if there is one."""
    whole, source = copies.get(view.storage, (view, view))
    if (view.spec.rank, source.spec.rank) != (4, 5) or not are_zero(source.strides[2]):
        return None
    batch, heads, repeats, *rows = source.shape
    merged = whole.reshape((batch, heads * repeats, *rows))
    if merged is None or _permutation(view, merged) != [0, 1, 2, 3]:
        return None
    return source.restride((batch, heads, *rows), source.strides[:2] + source.strides[3:])


def _permutation(view: View, whole: View) -> list[int] | None:
    """If the view is `whole` with its axes permuted, their order."""
    left, axes = list(range(whole.spec.rank)), []
    if view.spec.rank != len(left) or not are_zero(view.base, view.spec.offset):
        return None
    for n, stride in zip(view.shape, view.strides, strict=True):
        fitting = (axis for axis in left if same(whole.shape[axis], n) and same(whole.strides[axis], stride))
        if (axis := next(fitting, None)) is None:
            return None
        axes.append(left.pop(left.index(axis)))
    return axes
