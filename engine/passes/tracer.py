"""Builds a Graph from the operators that a thread calls. Nothing runs, and new storage has no memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pumice.engine.hooks.context import context, recordings
from pumice.engine.hooks.locations import new_origin
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import Narrowing, Origin, SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Storage, View, unshare
from pumice.engine.lowering.plan import check

AnyTracer = TypeVar("AnyTracer", bound="Tracer")


class Tracer:
    def __init__(self) -> None:
        self.engine: Any = None  # the one Engine that the operators use
        self.inputs: list[View] = []
        self.nodes: list[SemanticDispatch] = []
        self.narrowing: Narrowing | None = None  # of the nodes that are added from now on
        self.origin: Origin | None = None  # for those too, in place of the user's line
        self._made: list[Storage] = []

    @contextlib.contextmanager
    def active(self: AnyTracer) -> Iterator[AnyTracer]:
        """Inside the block, this thread's operators become nodes."""
        outer = context.tracer
        try:
            recordings.add(id(self))
            context.tracer = self
            yield self
        finally:
            context.tracer = outer
            recordings.discard(id(self))
            for storage in self._made:
                storage.tracer = None

    def use(self, engine: Any) -> None:
        if self.engine not in (None, engine):
            raise ValueError(f"capture: one function cannot use two engines, {self.engine} and {engine}")
        self.engine = engine

    def adopt(self, storage: Storage) -> None:
        """Let operators read storage that has no memory, until the block ends."""
        storage.tracer = self
        self._made.append(storage)

    def new(self, engine: Any, spec: Spec) -> View:
        self.use(engine)
        self.adopt(storage := Storage(engine, spec.extent))
        return View(storage, spec)

    def input(self, engine: Any, spec: Spec) -> View:
        self.inputs.append(self.new(engine, spec))
        return self.inputs[-1]

    def add(self, engine: Any, contract: Contract, inputs: tuple[View, ...]) -> tuple[View, ...]:
        """Returns the new outputs."""
        self.use(engine)
        unshare(inputs)  # an executable keeps the addresses of its weights
        outputs = tuple(self.new(engine, spec) for spec in check(engine, contract, [view.spec for view in inputs]))
        written = tuple(inputs[i] for i in contract.writes)
        origin = self.origin or new_origin()
        self.nodes.append(SemanticDispatch(contract, inputs, outputs + written, origin, self.narrowing))
        for view in written:
            view.storage.touch()
        return outputs

    def graph(self, outputs: Sequence[View]) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(outputs))
