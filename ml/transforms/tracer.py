"""A Tracer that also notes what a function does to Python objects: the Matrices that it uses, makes and gives grads."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pumice.engine.passes.tracer import Tracer
from pumice.ml.core.guards import Guards
from pumice.ml.core.matrix import Matrix


@dataclass(eq=False)
class GradUse:
    """A Matrix from outside the function whose `grad` it read or set."""

    matrix: Matrix
    before: Matrix | None
    was_read: bool  # before any was set, so the recording holds only for a grad like `before`
    stand_in: Matrix | None = None  # for `before`, as one more input of the graph


class MatrixTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.guards = Guards()
        self.grads: dict[int, GradUse] = {}
        self.arguments: dict[int, Matrix] = {}  # by id, the stand-ins that the function is called with
        # By id, each Matrix from outside that was used, with the gradient history that it came with.
        self.histories: dict[int, tuple[Matrix, bool, Any, int]] = {}
        # A WeakValueDictionary would run Python code as each Matrix dies, and Ctrl-C there would be lost.
        self._matrices: dict[int, weakref.ref[Matrix]] = {}

    def has_made(self, x: Matrix) -> bool:
        return (made := self._matrices.get(id(x))) is not None and made() is x

    def note_made(self, x: Matrix) -> None:
        self._matrices[id(x)] = weakref.ref(x)

    def note_used(self, inputs: Sequence[Matrix]) -> None:
        for x in inputs:
            if not self.has_made(x):
                self.guards.add(x, "_view")
                self.guards.add(x, "requires_grad")
                self.note_history(x)

    def note_history(self, x: Matrix) -> None:
        if x._base is None:  # a view follows its base
            self.histories.setdefault(id(x), (x, x._requires_grad, x._node, x._which))

    def note_grad(self, x: Matrix, read: bool) -> None:
        if id(x) in self.grads or (self.has_made(x) and id(x) not in self.arguments):
            return
        self.grads[id(x)] = use = GradUse(x, x._grad, read)
        if read and x._grad is not None:
            x._grad = use.stand_in = Matrix(self.input(x.engine, x._grad._spec))

    def undo_grads(self) -> None:
        """Recording has no effect on grads and histories: the run that follows it has."""
        for use in self.grads.values():
            use.matrix._grad = use.before
        for x, *history in self.histories.values():
            x._requires_grad, x._node, x._which = history  # type: ignore[assignment]
        self.histories.clear()
        self.grads.clear()
        self.arguments.clear()

    def survivors(self) -> list[Matrix]:
        """Matrices that the function computed, and that something still holds."""
        alive = [made() for made in self._matrices.values()]
        return [x for x in alive if x is not None and x._view.storage.tracer is self]
