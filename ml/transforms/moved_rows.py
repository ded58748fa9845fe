"""Turns the copies that only reorder the rows of one tensor into a table, which the work beside them reads through.

Windowed attention rolls, pads and partitions its tokens after a norm, and undoes that before it adds the residual. Each
of those steps is a concat, a pad or a copy. Run on row numbers in place of rows, the steps give the table.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.formulas import is_fixed
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import are_zero
from pumice.engine.ir.spec import INT32, Array, Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.passes.hoist import has_fixed_size
from pumice.engine.passes.simplify import simplify
from pumice.ml.ops.copies import Concat, Convert
from pumice.ml.ops.moved_rows import LONGEST_NORM, MovedNorm, MoveRows
from pumice.ml.ops.padding import Pad
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.row_norms import RowNorm
from pumice.ml.transforms.rewriter import Rewriter

_LEAST_WIDTH, _MOST_ROWS = 16, 1 << 20


class _Moved(NamedTuple):
    """What a Storage holds."""

    source: View  # [rows, width]
    numbers: Array  # for each row in memory, that of the source counted from 1, or 0 for zeros
    copies: int  # that it took

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.numbers, np.arange(1, self.source.shape[0] + 1))


def move_rows(graph: Graph) -> Graph:
    moved = _follow_rows(graph := _with_rows_in_order(graph))
    if not moved:
        return graph
    makers = {node.outputs[0].storage: node for node in graph.nodes if isinstance(node.contract, RowNorm)}
    written, rewriter = graph.written(), Rewriter()
    for node in graph.nodes:
        rewriter.speak_for(node)
        y = node.outputs[0]
        if own := moved.get(y.storage):
            norm = makers.get(_before_cast(own.source, y, moved).storage)
            rows = _normed_rows(norm) if norm and written.isdisjoint(x.storage for x in norm.inputs) else None
            if not own.is_in_order and norm and rows and rows.shape == own.source.shape:
                rewriter.speak_for(norm)
                _stand_in(rewriter, node, _emit_norm(rewriter, norm, rows, own.numbers))
                continue
            if own.copies > 1:
                source = rewriter.current(own.source)
                _stand_in(rewriter, node, *rewriter.emit(MoveRows(), source, _table(source, own.numbers)))
                continue
        elif y.storage in makers and (own := moved.get(node.inputs[0].storage)) and (rows := _normed_rows(node)):
            parts, rest = divmod(rows.shape[1], own.source.shape[1])
            is_whole = rows.spec.size == own.numbers.size * own.source.shape[1] and own.numbers.all()
            if is_whole and not rest and own.source.dtype == y.dtype:
                _stand_in(rewriter, node, _emit_norm(rewriter, node, own.source, own.numbers.reshape(-1, parts)))
                continue
        rewriter.keep(node)
    return simplify(rewriter.finish(graph))


def _before_cast(source: View, y: View, moved: dict[Storage, _Moved]) -> View:
    """What `source` is a cast of, if casting that to y's dtype gives the same rows."""
    own = moved.get(source.storage)
    is_cast = own and source.dtype == y.dtype and own.source.shape == source.shape
    return own.source if own and is_cast and own.is_in_order else source


def _with_rows_in_order(graph: Graph) -> Graph:
    """Gives a node to the copy that a linear layer makes of an input whose rows are not evenly spaced."""
    rewriter = Rewriter()
    for node in graph.nodes:
        is_layer = isinstance(node.contract, Linear | Matmul) and node.inputs[1].spec.rank == 2
        if is_layer and has_fixed_size(x := node.inputs[0]) and not x.reshape((math.prod(x.shape[:-1]), x.shape[-1])):
            rewriter.speak_for(node)
            rewriter.keep(node, [*rewriter.emit(Convert(x.dtype.name, tuple(range(x.spec.rank))), x), *node.inputs[1:]])
        else:
            rewriter.keep(node)
    return rewriter.finish(graph)


def _follow_rows(graph: Graph) -> dict[Storage, _Moved]:
    written, moved = graph.written(), dict[Storage, _Moved]()
    for node in graph.nodes:
        contract, views = node.contract, (*node.inputs, *node.outputs)
        is_copy = isinstance(contract, Convert | Concat) or (isinstance(contract, Pad) and not contract.value)
        is_plain = is_copy and all(x.storage.address == NOWHERE and x.storage not in written for x in views)
        if is_plain and is_fixed(contract) and all(map(has_fixed_size, views)) and (own := _after(node, moved)):
            moved[node.outputs[0].storage] = own
    return moved


def _after(node: SemanticDispatch, moved: dict[Storage, _Moved]) -> _Moved | None:
    """None unless the node copies whole rows that all come from one source."""
    first, y = node.inputs[0], node.outputs[0]
    if not (first.shape and all(x.dtype.kind == "f" and x.spec.size and x.strides[-1] == 1 for x in (first, y))):
        return None
    width = first.shape[-1]
    rows, rest = divmod(first.storage.nbytes, width * first.dtype.itemsize)
    if width < _LEAST_WIDTH or max(rows, y.spec.size // width) > _MOST_ROWS or y.shape[-1] % width:
        return None
    given = []
    for x in node.inputs:
        before = moved.get(x.storage)
        if before is None or before.source.shape[1] != width or before.source.dtype != x.dtype:
            if rest or x.storage is not first.storage:
                return None
            before = _Moved(View(x.storage, Spec.dense((rows, width), x.dtype)), np.arange(1, rows + 1, dtype=INT32), 0)
        given.append(before)
    arrays = [_numbers(x, before.numbers, width) for x, before in zip(node.inputs, given, strict=True)]
    if any(array is None for array in arrays) or not all(one.source.same(given[0].source) for one in given):
        return None
    if isinstance(node.contract, Pad) and any(node.contract.amounts[-1]):
        return None
    numbers = np.zeros(y.spec.size // width, INT32)
    if (target := _numbers(y, numbers, width)) is None:
        return None
    target[...] = node.contract.reference(*arrays)
    return _Moved(given[0].source, numbers, 1 + max(one.copies for one in given))


def _numbers(view: View, numbers: Array, width: int) -> Array | None:
    """The view with a number in place of each row, if it is made of whole rows."""
    steps = (view.base // view.dtype.itemsize + view.spec.offset, view.shape[-1], *view.strides[:-1])
    if view.strides[-1] != 1 or any(step % width for step in steps):
        return None
    start, last, *strides = (step // width for step in steps)
    return Spec((*view.shape[:-1], last), (*strides, 1), INT32, start).as_array(numbers)


def _normed_rows(norm: SemanticDispatch) -> View | None:
    """The norm's input as [rows, width], if it is along the last axis and MovedNorm can take its place."""
    x, rank = norm.inputs[0], norm.inputs[0].spec.rank
    is_usual = has_fixed_size(x) and is_fixed(norm.contract) and norm.contract.attributes["axes"] == (rank - 1,)
    if not (is_usual and x.spec.is_dense and are_zero(x.spec.offset, x.base) and x.strides[-1] == 1):
        return None
    width = x.shape[-1]
    return x.restride((x.spec.size // width, width), (width, 1)) if width <= LONGEST_NORM else None


def _table(x: View, numbers: Array) -> View:
    table: View = x.storage.engine.upload(numbers - 1)
    return table


def _emit_norm(rewriter: Rewriter, node: SemanticDispatch, x: View, numbers: Array) -> View:
    """Each line of `numbers`, or each one if they are a vector, is a row of the norm."""
    norm, shape = node.contract, (*numbers.shape[1:], x.shape[1])
    assert isinstance(norm, RowNorm)
    contract = MovedNorm(len(shape), norm.centred, norm.eps, norm.weighted, norm.biased)
    affine = [
        view.restride(shape, (x.shape[1] * view.strides[0], view.strides[0])[-len(shape) :])
        for view in map(rewriter.current, node.inputs[1:])
    ]
    return rewriter.emit(contract, rewriter.current(x), _table(x, numbers), *affine)[0]


def _stand_in(rewriter: Rewriter, node: SemanticDispatch, rows: View) -> None:
    """The rows lie as those of the node's result do."""
    y = node.outputs[0]
    rewriter.speak_for(node)
    if rows.dtype != y.dtype:
        (rows,) = rewriter.emit(Convert(y.dtype.name, rows.spec.order()), rows)
    rewriter.redirect(y, rows.restride(y.shape, y.strides))
