"""`Matrix.backward`: starts the walk over the tape, and adds what reaches the leaves to their `grad`."""

from __future__ import annotations

from collections.abc import Sequence

from pumice.engine.ir.storage import Storage
from pumice.ml.core.autograd import no_grad, propagate
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.ops.copies import in_order
from pumice.ml.ops.creation import full


def backward(result: Matrix, grad: Matrix | None = None, *, retain_graph: bool = False) -> None:
    with no_grad():
        # The walk ends before any grad is written, so an error on the way leaves them all as they were.
        leaves = propagate(result, _seed(result, grad), retain_graph)
        _accumulate(leaves, {grad._view.storage} if grad is not None else set())


def _seed(result: Matrix, grad: Matrix | None) -> Matrix:
    if not result.requires_grad:
        raise RuntimeError(
            "backward: this Matrix does not require a gradient. Make an input with requires_grad=True, "
            "and compute outside no_grad()."
        )
    if grad is None:
        if result.size != 1:
            raise ValueError(
                f"backward: a result of shape {result.shape} needs a grad of that shape, or sum() it first"
            )
        return full(result.shape, 1, result.dtype, engine=result.engine)
    if not isinstance(grad, Matrix) or grad.dtype.kind != "f":
        raise TypeError(
            f"backward: grad must be a float Matrix, not {getattr(grad, 'dtype', '')} {type(grad).__name__}"
        )
    if grad.shape != result.shape or grad.engine is not result.engine:
        raise ValueError(
            f"backward: grad has shape {grad.shape} on {grad.engine}, "
            f"but the result has {result.shape} on {result.engine}"
        )
    return grad.detach().astype(result.dtype)


def _accumulate(leaves: Sequence[tuple[Matrix, Matrix]], taken: set[Storage]) -> None:
    for leaf, grad in leaves:
        if (capture := current_tracer()) is not None:
            capture.note_used([leaf])
        if (total := leaf.grad) is not None:
            total += grad
            continue
        # A grad has its Matrix's layout, and memory of its own, since it will be written in place.
        storage, order = grad._view.storage, leaf._spec.order()
        shared = storage in taken or storage.nbytes != grad.size * grad.dtype.itemsize
        leaf.grad = in_order(grad, order, copy=shared)
        taken.add(storage)
