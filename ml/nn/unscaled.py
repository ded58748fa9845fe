"""Keeps the small values of a float16 gradient between `GradScaler.unscale_` and the optimizer's step.

A grad has its parameter's dtype, and dividing a float16 grad by the loss scale rounds its small values to zero, which
is what the scale was there to prevent. So the quotient is also kept in float32, for clipping and for the step.
"""

from __future__ import annotations

from pumice.engine.ir.spec import FLOAT16, sum_dtype
from pumice.ml.core.matrix import Matrix


class RoundedGrad(Matrix):
    """A float16 grad, with the float32 values that it was rounded from. They lapse when the grad is written."""

    __slots__ = ("unrounded", "version")

    def __init__(self, grad: Matrix, unrounded: Matrix) -> None:
        super().__init__(grad._view)
        self.unrounded, self.version = unrounded, grad._view.storage.version


def unrounded(grad: Matrix) -> Matrix:
    """The gradient's values, as precisely as they are known."""
    return grad.unrounded if isinstance(grad, RoundedGrad) and grad.version == grad._view.storage.version else grad


def widened(grad: Matrix) -> Matrix:
    """The gradient's values in float32 or wider."""
    return unrounded(grad).detach().astype(sum_dtype(grad.dtype))


def write_grad(parameter: Matrix, values: Matrix, keep_unrounded: bool = False) -> None:
    """Write the values into the parameter's grad, in place."""
    grad = parameter.grad
    assert grad is not None
    grad.detach().copy_(values)
    if grad.dtype == FLOAT16 and (keep_unrounded or isinstance(grad, RoundedGrad)):
        parameter.grad = RoundedGrad(grad, values)


def drop_unrounded(parameter: Matrix) -> None:
    if isinstance(grad := parameter.grad, RoundedGrad):
        parameter.grad = grad.detach()
