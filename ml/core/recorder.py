"""A Recording that also notes what the function did to Python state: the Matrices it used, made, and gave grads."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.engine.ir.spec import Spec
from pumice.engine.passes.recording import Recording
from pumice.ml.core.guards import Guards
from pumice.ml.core.matrix import Matrix


@dataclass(eq=False)
class GradUse:
    """A Matrix from outside whose `grad` was read or set."""

    matrix: Matrix
    before: Matrix | None
    read: bool  # first, so that the recording holds only for a grad like `before`
    stand_in: Matrix | None = None  # for `before`, in a slot


def slot_spec(x: Matrix) -> Spec:
    return x._spec if x._spec.is_dense and not x._spec.offset else x._spec.like()


class Recorder(Recording):
    def __init__(self) -> None:
        super().__init__()
        self.guards = Guards()
        self.grads: dict[int, GradUse] = {}
        self.arguments: list[Matrix] = []  # the stand-ins that the function is called with
        self._made: weakref.WeakValueDictionary[int, Matrix] = weakref.WeakValueDictionary()

    def stand_in(self, x: Matrix) -> Matrix:
        return Matrix(self.slot(x.engine, slot_spec(x)))

    def note_made(self, x: Matrix) -> None:
        self._made[id(x)] = x

    def note_used(self, inputs: Sequence[Matrix]) -> None:
        for x in inputs:
            if id(x) not in self._made:
                self.guards.add(x, "_view")
                self.guards.add(x, "_requires_grad")

    def note_grad(self, x: Matrix, read: bool) -> None:
        if id(x) in self.grads or (id(x) in self._made and not any(x is argument for argument in self.arguments)):
            return
        self.grads[id(x)] = use = GradUse(x, x._grad, read)
        if read and x._grad is not None:
            x._grad = use.stand_in = self.stand_in(x._grad)

    def survivors(self) -> list[Matrix]:
        """Matrices that the function made, and that something still holds."""
        return [x for x in self._made.values() if x._view.storage.recording is self]
