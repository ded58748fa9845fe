"""Float16 that repairs itself: a node whose store has overflowed runs in float32 from then on."""

from __future__ import annotations

from dataclasses import dataclass

from pumice.ml.core import guards

MAX_REPAIRS = 8  # An infinity hides the overflows after it, so each repair may find one more. After these, all widen.


class Repairs:
    """What one model has learnt. Recordings guard on `revision`."""

    def __init__(self) -> None:
        self.widened: set[str] = set()  # the nodes, by their first outputs
        self.revision = 0
        self.rounds = 0  # of recording again because of it
        self.has_unread_results = False  # from a call on Matrices, which nobody has waited for


@dataclass(frozen=True)
class NodeNarrowing:
    """The Narrowing of one node of a model."""

    repairs: Repairs
    name: str
    output: str
    always_raises: bool  # in the user's own capture, whose calls the model does not see

    @property
    def is_wide(self) -> bool:
        return self.output in self.repairs.widened or self.repairs.rounds >= MAX_REPAIRS

    def overflowed(self) -> Exception | None:
        self.repairs.widened.add(self.output)
        self.repairs.revision += 1
        guards.changed()
        if not (self.always_raises or self.repairs.has_unread_results):
            return None  # `run` repeats its call
        return OverflowError(
            f"node {self.name!r} gave a value beyond float16's 65,504, so the model's latest results are wrong. "
            "The node runs in float32 from now on: call the model again. model.run(...) does that by itself."
        )
