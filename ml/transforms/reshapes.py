"""Moves a reshape or a transpose of a product's or a copy's result past the pointwise work on it, so that they fuse.

An exporter flattens a linear layer's input, and restores the shape before it adds the residual. The sum is the same
numbers in the same memory if it is taken in the product's own shape.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from pumice.engine.ir.contract import infer
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_zero, same
from pumice.engine.ir.storage import Storage, View
from pumice.ml.ops.copies import Convert
from pumice.ml.pointwise import Elementwise


def sink_reshapes(graph: Graph) -> Graph:
    readers = Counter(storage for node in graph.nodes for storage in {view.storage for view in node.inputs})
    fixed, nodes = graph.kept() | graph.written(), []
    fusible: dict[
        Storage, View
    ] = {}  # the results of fusion roots and copies, and of the pointwise work that may join them
    for node in graph.nodes:
        made = next((fusible[view.storage] for view in node.inputs if view.storage in fusible), None)
        if made is not None and isinstance(node.contract, Elementwise | Convert):
            node = _in_shape_of(made, node)
        follows = made is not None and node.contract.fusion == "pointwise" and any(map(made.same, node.inputs))
        if (node.contract.fusion == "root" or follows or isinstance(node.contract, Convert)) and len(node.results) == 1:
            (y,) = node.results
            fusible.update({y.storage: y} if readers[y.storage] == 1 and y.storage not in fixed else {})
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _in_shape_of(made: View, node: SemanticDispatch) -> SemanticDispatch:
    """The node as it is, unless it can give the same bytes in the shape of `made`."""
    (y,) = node.outputs
    if any(map(made.same, node.inputs)) or not y.shape or not same(y.spec.size, made.spec.size):
        return node
    inputs = [_operand(view, y, made) for view in node.inputs]
    if None in inputs or not any(view and view.same(made) for view in inputs):
        return node
    contract = replace(node.contract, order=made.spec.order()) if isinstance(node.contract, Convert) else node.contract
    (spec,) = infer(contract, [view.spec for view in inputs if view])
    if spec.dtype != y.dtype or not all_same(spec.strides, made.strides):
        return node
    return replace(node, contract=contract, inputs=tuple(filter(None, inputs)), outputs=(View(y.storage, spec),))


def _operand(view: View, y: View, made: View) -> View | None:
    """In the shape of `made`, if it has y's layout, is one number, or is a vector along the fastest axis of both."""
    strides = view.spec.broadcast_strides(y.shape)
    if all_same(strides, y.strides):
        return view.restride(made.shape, made.strides)
    if are_zero(*strides):
        return view.restride((1,), (0,)) if view.shape else view
    ours, theirs = y.spec.order()[-1], made.spec.order()[-1] if made.shape else 0
    others = (stride for axis, stride in enumerate(strides) if axis != ours)
    if not (made.shape and are_zero(*others) and same(y.shape[ours], made.shape[theirs])):
        return None
    return view.restride(
        [n if axis == theirs else 1 for axis, n in enumerate(made.shape)], [strides[ours]] * made.spec.rank
    )
