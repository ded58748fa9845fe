"""An Operator is a contract with its gradient rule. `apply` is the one way from Matrices to the engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from pumice.engine.hooks.context import context, hooked, recordings
from pumice.engine.ir.contract import Contract
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import holders
from pumice.ml.core.autograd import Node, Rule, mode
from pumice.ml.core.matrix import Matrix, MatrixWatcher


@dataclass(frozen=True)
class Operator(Contract, Rule):
    """See Contract for the forward and Rule for the backward. docs/writing-an-operator.md walks through one."""


def apply_all(operator: Operator, inputs: Sequence[Matrix], engine: Engine | None = None) -> list[Matrix]:
    """Run an operator, and return its new outputs. `engine` is needed only by an operator with no inputs."""
    views, needs_grad = [], False
    for x in inputs:
        if not isinstance(x, Matrix):
            raise TypeError(
                f"{operator.name}: expected a Matrix, not {type(x).__name__}. Make one with pm.matrix(...)."
            )
        views.append(x._view)
        if x._base is not None and x._base._node is not x._base_node:
            x._follow_base()
        if x._requires_grad:
            needs_grad = True
    if recordings and context.tracer is not None:
        cast("MatrixWatcher", context.tracer).note_used(inputs)
    outputs, needs_grad = [], needs_grad and mode.enabled
    for view in (engine or views[0].storage.engine).run(operator, views):  # quicker than a comprehension
        outputs.append(Matrix(view))
    if recordings and context.tracer is not None:
        holders.follow(outputs)
    if needs_grad and outputs:
        node = Node(operator, inputs, outputs)
        if (hooked and context.hooks) or (recordings and context.tracer is not None):
            node.origin = context.position.origin
    return outputs


def apply(operator: Operator, *inputs: Matrix) -> Matrix:
    return apply_all(operator, inputs)[0]
