"""Spares the work that only prepares attention's operands: a scale on queries or keys, and spreading a mask."""

from __future__ import annotations

import math
from dataclasses import replace

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph, moved
from pumice.engine.ir.sizes import are_known, are_zero
from pumice.engine.ir.storage import Storage, View
from pumice.engine.passes.simplify import simplify
from pumice.ml.ops.attention import Attention
from pumice.ml.ops.copies import Convert
from pumice.ml.pointwise import Elementwise
from pumice.ml.transforms.rewriter import Rewriter, can_stand_for

_LONGEST_CHAIN = 8  # of nodes that are followed back from a mask


def simplify_attention(graph: Graph) -> Graph:
    if not any(isinstance(node.contract, Attention) for node in graph.nodes):
        return graph
    written, rewriter = graph.written(), Rewriter()
    readers = graph.readers()
    makers = {
        node.outputs[0].storage: node
        for node in graph.nodes
        if isinstance(node.contract, Elementwise | Convert)
        and written.isdisjoint(view.storage for view in (*node.inputs, *node.outputs))
    }
    for node in graph.nodes:
        if not isinstance(contract := node.contract, Attention):
            rewriter.keep(node)
            continue
        inputs = list(map(rewriter.current, node.inputs))
        for i, view in enumerate(node.inputs[:2]):
            # The backward pass also reads the scaled operand, if there is one.
            if (maker := makers.get(view.storage)) and len(readers[view.storage]) == 1 and (factor := _factor(maker)):
                (x,), (y,) = map(rewriter.current, maker.inputs), maker.outputs
                if view.same(y) or can_stand_for(x, y):
                    inputs[i] = x if view.same(y) else moved(view, x.storage, x.spec)
                    contract = replace(contract, scale=contract.scale * factor)
        if contract.masked:
            inputs[3] = _unspread(node.inputs[3], makers, rewriter, _LONGEST_CHAIN)
        rewriter.speak_for(node)
        rewriter.redirect(node.outputs[0], *rewriter.emit(contract, *inputs))
    return simplify(rewriter.finish(graph))


def _factor(node: SemanticDispatch) -> float | None:
    """The number that the node multiplies a float by, if that is all that it does."""
    contract = node.contract
    if not isinstance(contract, Elementwise) or len(node.inputs) != 1 or node.inputs[0].dtype != node.outputs[0].dtype:
        return None
    numbers = contract.numbers()
    if len(numbers) != 1 or not are_known(numbers) or not math.isfinite(number := float(numbers[0])) or not number:
        return None
    return number if contract.name == "mul" else 1 / number if contract.name == "div" and contract.scalars[1] else None


def _unspread(view: View, makers: dict[Storage, SemanticDispatch], rewriter: Rewriter, depth: int) -> View:
    """The same values, computed only once along the axes on which all that they come from is broadcast."""
    maker = makers.get(view.storage)
    if maker is None or not depth or not view.same(maker.outputs[0]):
        return rewriter.current(view)
    inputs = [_unspread(x, makers, rewriter, depth - 1) for x in maker.inputs]
    once = [
        x.restride([1 if are_zero(stride) else n for n, stride in zip(x.shape, x.strides, strict=True)], x.strides)
        for x in inputs
    ]
    if not view.spec.size or all(map(View.same, once, map(rewriter.current, maker.inputs))):
        return rewriter.current(view)
    rewriter.speak_for(maker)
    return rewriter.emit(maker.contract, *once)[0].broadcast(view.shape)
