"""Builds a new graph from an old one, node by node, for the passes that put other operators in a node's place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph, moved
from pumice.engine.ir.sizes import all_same, are_zero
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.copies import Convert
from pumice.ml.transforms.tracer import MatrixTracer


class Rewriter(MatrixTracer):
    """While it is active, operators that are called add their nodes to the new graph."""

    def __init__(self) -> None:
        super().__init__()
        self._replaced: dict[Storage, View] = {}

    def current(self, view: View) -> View:
        """What stands for a View of the old graph in the new one."""
        new = self._replaced.get(view.storage)
        return view if new is None else moved(view, new.storage, new.spec)

    def matrix(self, view: View) -> Matrix:
        """The same, for calling an operator on."""
        if (view := self.current(view)).storage.address == NOWHERE:
            self.adopt(view.storage)
        return Matrix(view)

    def keep(self, node: SemanticDispatch, inputs: Sequence[View] | None = None) -> SemanticDispatch:
        """Add the node as it is, but for its operands."""
        if inputs is not None or any(view.storage in self._replaced for view in node.inputs):
            inputs = tuple(map(self.current, node.inputs) if inputs is None else inputs)
            outputs = node.results or tuple(inputs[i] for i in node.contract.writes)
            node = replace(node, inputs=inputs, outputs=outputs)
        self.nodes.append(node)
        return node

    def speak_for(self, node: SemanticDispatch) -> None:
        """The nodes that are added next take this one's source line."""
        self.origin, self.narrowing = node.origin, node.narrowing

    def emit(self, contract: Contract, *inputs: View) -> tuple[View, ...]:
        return self.add(inputs[0].storage.engine, contract, inputs)

    def redirect(self, old: View, new: View) -> None:
        """From now on `new` stands for a node's result. It has the same shape, and is copied if its layout differs."""
        if not can_stand_for(new, old):
            (new,) = self.emit(Convert(new.dtype.name, old.spec.order()), new)
        self._replaced[old.storage] = new

    def finish(self, graph: Graph, output: Callable[[View], View] | None = None) -> Graph:
        outputs = tuple(map(output or self.current, graph.outputs))
        return replace(graph, nodes=tuple(self.nodes), outputs=outputs)


def can_stand_for(new: View, old: View) -> bool:
    return are_zero(new.base, new.spec.offset) and all_same(new.strides, old.strides)
