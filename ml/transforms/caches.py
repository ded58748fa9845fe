"""Lets a cache grow in place.

A cache is an argument whose length varies from call to call, and to which the graph appends with a concat that it
returns. With the length as the slowest axis in memory, the result is the argument's bytes and then the new ones. So the
graph writes only those, and the result shares the rest with the argument (engine/runtime/growth.py).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Extend, Graph, slowest
from pumice.engine.ir.sizes import all_same, are_known, are_zero, hint, same
from pumice.engine.ir.spec import Shape, Spec
from pumice.engine.ir.storage import Storage, View
from pumice.ml.ops.copies import Concat, Convert
from pumice.ml.ops.writes import Assign
from pumice.ml.transforms.rewriter import Rewriter


class _Append(NamedTuple):
    argument: int
    axis: int
    concat: SemanticDispatch
    last: SemanticDispatch  # which makes the graph's output: the concat, or a copy of its result


def cache_layouts(graph: Graph) -> dict[int, Shape]:
    """For each argument that is a cache in the wrong layout, the order of axes in which it could grow in place."""
    specs = {one.argument: (one.axis, graph.inputs[one.argument].spec) for one in _appends(graph)}
    return {i: slowest(axis, spec) for i, (axis, spec) in specs.items() if not spec.is_in_order(slowest(axis, spec))}


def grow_in_place(graph: Graph) -> Graph:
    appends = {one.concat: one for one in _appends(graph) if _can_grow(graph.inputs[one.argument], one)}
    if not appends:
        return graph
    rewriter, copies = Rewriter(), {one.last for one in appends.values()} - appends.keys()
    results = {y.storage: y for node in graph.nodes for y in node.results}
    for node in graph.nodes:
        if (append := appends.get(node)) is not None:
            (y,), (past, *pieces), axis = append.last.outputs, map(rewriter.current, node.inputs), append.axis
            rewriter.keep(SemanticDispatch(Extend(axis, y.shape[axis]), (past,), (y,), node.origin))
            start = past.shape[axis]
            for piece in pieces:
                tail, start = y.narrow(axis, start, piece.shape[axis]), start + piece.shape[axis]
                tail, piece = _in_shape_of(results.get(piece.storage, piece), tail, piece)
                rewriter.keep(replace(node, contract=Assign(), inputs=(tail, piece), outputs=(tail,)))
            if append.last is not node:
                rewriter.redirect(node.outputs[0], y)
        elif node not in copies:
            rewriter.keep(node)
    return rewriter.finish(graph)


def _in_shape_of(made: View, tail: View, piece: View) -> tuple[View, View]:
    """If the piece is a reshape of `made`, the write takes that shape too, so that it can fuse with the maker."""
    reshaped = made.reshape(piece.shape) if same(made.spec.size, piece.spec.size) else None
    target = tail.reshape(made.shape) if reshaped and reshaped.same(piece) else None
    return (target, made) if target else (tail, piece)


def _appends(graph: Graph) -> Iterator[_Append]:
    """Conversions before and after the concat are looked through, since the precision pass may take them out."""
    makers = {node.outputs[0].storage: node for node in graph.nodes if len(node.results) == 1}
    arguments, written = {view.storage: i for i, view in enumerate(graph.inputs)}, graph.written()

    def source(view: View) -> View:
        while (node := makers.get(view.storage)) and isinstance(node.contract, Convert) and view.same(node.outputs[0]):
            view = node.inputs[0]
        return view

    found = set[Storage]()
    for storage in dict.fromkeys(view.storage for view in graph.outputs):
        joined = source(makers[storage].outputs[0]) if storage in makers else None
        node = joined and makers.get(joined.storage)
        if not (joined and node and isinstance(node.contract, Concat) and joined.same(node.outputs[0])):
            continue
        past, axis = source(node.inputs[0]), node.contract.axis
        i, length = arguments.get(past.storage), past.shape[axis]
        if i is None or not past.same(graph.inputs[i]) or are_known([length]) or joined.storage in found:
            continue
        if written.isdisjoint((storage, joined.storage, past.storage)) and 2 * hint(length) >= hint(joined.shape[axis]):
            found.add(joined.storage)
            yield _Append(i, axis, node, makers[storage])


def _can_grow(past: View, append: _Append) -> bool:
    """Whether the argument, the concat's result and the output have one dtype and one layout, which suits."""
    (joined,), (y,), last = append.concat.outputs, append.last.outputs, append.last
    order = slowest(append.axis, past.spec)
    strides = Spec.dense(y.shape, y.dtype, order).strides
    return (
        past.same(append.concat.inputs[0])
        and (last is append.concat or last.inputs[0].same(joined))
        and past.dtype == joined.dtype == y.dtype
        and are_zero(past.spec.offset)
        and all(all_same(view.strides, strides) for view in (past, joined, y))
    )
