"""Gradient clipping. Nothing here waits for the device, so it works inside a captured step."""

from __future__ import annotations

import math
from collections.abc import Iterable

from pumice.ml.core import arguments
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.unscaled import widened, write_grad
from pumice.ml.ops.arithmetic import clamp, sqrt
from pumice.ml.ops.copies import stack
from pumice.ml.ops.creation import zeros

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def clip_grad_norm_(
    parameters: Matrix | Iterable[Matrix], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Matrix:
    """Scale the grads in place so that their joint norm is at most `max_norm`, and return the norm that they had.

    `norm_type` is a positive number or infinity. `error_if_nonfinite` reads the norm, so it cannot be captured.

    >>> x = pm.matrix([3.0, 4.0], requires_grad=True)
    >>> (x * x / 2).sum().backward()
    >>> round(pm.nn.utils.clip_grad_norm_([x], 1.0).item(), 3), (x.grad * 10).numpy().round().tolist()
    (5.0, [6.0, 8.0])
    """
    name = "clip_grad_norm_"
    limit = math.inf if max_norm == math.inf else arguments.real(name, "max_norm", max_norm)
    order = math.inf if norm_type in (math.inf, "inf") else arguments.real(name, "norm_type", norm_type)
    if not order:
        raise ValueError(f"{name}: norm_type must be a positive number or infinity, not {norm_type!r}")
    with no_grad():
        grads = _grads(name, parameters)
        if not grads:
            return zeros(())
        norm = _joint_norm([grad for _, grad in grads], order)
        if error_if_nonfinite and not math.isfinite(value := norm.item()):
            raise RuntimeError(f"{name}: the norm of the gradients is {value}, so they cannot be clipped")
        if limit < math.inf:
            factor = clamp(limit / (norm + 1e-6), None, 1.0)
            for parameter, grad in grads:
                write_grad(parameter, grad * factor)
        return norm


def clip_grad_value_(parameters: Matrix | Iterable[Matrix], clip_value: float) -> None:
    """Clamp each element of the grads, in place, to between `-clip_value` and `clip_value`."""
    limit = arguments.real("clip_grad_value_", "clip_value", clip_value)
    with no_grad():
        for parameter, grad in _grads("clip_grad_value_", parameters):
            write_grad(parameter, clamp(grad, -limit, limit))


def _grads(name: str, parameters: Matrix | Iterable[Matrix]) -> list[tuple[Matrix, Matrix]]:
    """Each parameter that has a grad with elements, and that grad in float32 or wider."""
    if not isinstance(parameters, Iterable):
        raise TypeError(f"{name}: parameters must be like model.parameters(), not a {type(parameters).__name__}")
    given = [parameters] if isinstance(parameters, Matrix) else list(parameters)
    if not given:
        raise ValueError(f"{name}: parameters is empty. A generator such as model.parameters() runs only once.")
    arguments.matrices(name, **{f"parameters[{i}]": x for i, x in enumerate(given)})
    return [(x, widened(x.grad)) for x in given if x.grad is not None and x.size]


def _joint_norm(grads: list[Matrix], order: float) -> Matrix:
    if order == 2:
        return sqrt(stack([(grad * grad).sum() for grad in grads]).sum())
    if order == math.inf:
        return stack([abs(grad).max() for grad in grads]).max()
    return stack([(abs(grad) ** order).sum() for grad in grads]).sum() ** (1 / order)
