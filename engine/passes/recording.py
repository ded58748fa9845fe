"""Collects the SemanticDispatches of a capture. Nothing runs, and new storage has no memory yet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pumice.engine.hooks.context import recordings
from pumice.engine.hooks.locations import new_origin
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Storage, View
from pumice.engine.lowering.plan import check

if TYPE_CHECKING:
    from pumice.engine.runtime.engine import Engine


class Recording:
    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.dispatches: list[SemanticDispatch] = []
        self.slots: list[View] = []  # where each call's inputs are copied to
        self.made: list[Storage] = []
        self.is_frugal = False  # give up a little speed to keep the memory near that of the live tensors
        recordings.add(id(self))

    def _new(self, engine: Engine, spec: Spec) -> View:
        storage = Storage(engine, spec.extent)
        storage.recording = self
        self.made.append(storage)
        return View(storage, spec)

    def _use(self, engine: Engine) -> None:
        if self.engine not in (None, engine):
            raise ValueError(f"capture: one function cannot use two engines, {self.engine} and {engine}")
        self.engine = engine

    def slot(self, engine: Engine, spec: Spec) -> View:
        self._use(engine)
        self.slots.append(self._new(engine, spec))
        return self.slots[-1]

    def add(self, engine: Engine, contract: Contract, inputs: tuple[View, ...]) -> tuple[View, ...]:
        self._use(engine)
        outputs = tuple(self._new(engine, spec) for spec in check(engine, contract, [view.spec for view in inputs]))
        written = tuple(inputs[i] for i in contract.writes)
        self.dispatches.append(SemanticDispatch(contract, inputs, outputs + written, new_origin()))
        for view in written:
            view.storage.touch()
        return outputs

    def end(self) -> None:
        """Once it is no longer its thread's recording."""
        recordings.discard(id(self))
        for storage in self.made:
            storage.recording = None
