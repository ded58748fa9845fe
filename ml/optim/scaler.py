"""Loss scaling for float16 training. Everything happens on the device, so a captured step can skip and adapt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import BOOL, FLOAT32, INT32, Array, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments, guards
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.kernels.reducing import Total, reduce_elements
from pumice.ml.nn.loading import copy_all
from pumice.ml.nn.unscaled import drop_unrounded, widened, write_grad
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.arithmetic import clamp
from pumice.ml.ops.creation import full
from pumice.ml.ops.logic import where
from pumice.ml.optim.optimizer import Optimizer
from pumice.ml.samples import Sample, draw

# The scale and its reciprocal must both stay normal float32 numbers, or it could never come back.
LEAST_SCALE, MOST_SCALE = 2.0**-64, 2.0**64


class _Unscaled(NamedTuple):
    overflowed: Matrix | None  # None if no parameter had a grad.
    capture: object  # The capture that was being recorded, or None.


class GradScaler:
    """Keeps small float16 gradients from rounding to zero.

    Use `scaler.scale(loss).backward()`, `scaler.step(optimizer)`, then `scaler.update()`. A step whose gradients are
    not finite is skipped, and the scale shrinks; after `growth_interval` good steps in a row, it grows. To clip the
    gradients, call `scaler.unscale_(optimizer)` and clip them before the step.
    """

    # The optimizers between their `unscale_` and their `step`, by id.
    _unscaled: Mapping[int, _Unscaled] = MappingProxyType({})
    _unscaled_eagerly = False  # A captured step has a guard on this, or it would divide by the scale again.

    def __init__(
        self,
        *,
        init_scale: float = 2.0**15,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        engine: Engine | None = None,
    ) -> None:
        refuse_in_capture("Making a GradScaler")
        self._growth = real("GradScaler", "growth_factor", growth_factor, 1)
        self._backoff = real("GradScaler", "backoff_factor", backoff_factor, 0, 1)
        self._interval = arguments.whole("GradScaler", "growth_interval", growth_interval, 1)
        self._enabled = bool(enabled)
        scale = real("GradScaler", "init_scale", init_scale, LEAST_SCALE, MOST_SCALE)
        self._scale = full((), scale if enabled else 1.0, FLOAT32, engine=engine)
        self._good_steps = full((), 0, INT32, engine=engine)
        self._overflowed = full((), False, BOOL, engine=engine)  # Whether any step overflowed since the last update.

    def scale(self, loss: Matrix) -> Matrix:
        """The loss times the scale, in float32 or wider."""
        arguments.matrices("GradScaler.scale", loss=loss)
        return loss.astype(sum_dtype(loss.dtype)) * self._scale if self._enabled else loss

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale now, in place, so that they can be clipped before `step`."""
        _require_optimizer("unscale_", optimizer)
        if not self._enabled:
            return
        if (earlier := self._unscaled.get(id(optimizer))) is not None and earlier.capture is current_tracer():
            raise RuntimeError("GradScaler.unscale_: it has already been called for this optimizer. Call step next.")
        overflowed, factor = self._check_grads(optimizer), 1 / self._scale
        for x in optimizer._parameters():
            if x.grad is not None:
                write_grad(x, widened(x.grad) * factor, keep_unrounded=True)
        self._note_unscaled({**self._unscaled, id(optimizer): _Unscaled(overflowed, current_tracer())})

    def step(self, optimizer: Optimizer) -> None:
        """Unscale the gradients, unless `unscale_` has, and take the optimizer's step if they were finite."""
        _require_optimizer("step", optimizer)
        if not self._enabled:
            optimizer.step()
            return
        if (capture := current_tracer()) is not None:
            capture.guards.add(self, "_unscaled_eagerly")
        if (unscaled := self._unscaled.get(id(optimizer))) is None:
            if (overflowed := self._check_grads(optimizer)) is not None:
                factor = 1 / self._scale
                optimizer._step(where(overflowed, 0, factor))
                # These are new Matrices, so that a captured step which clears the grads next need not compute them.
                for x in optimizer._parameters():
                    if x.grad is not None:
                        x.grad = (x.grad.detach() * factor).astype(x.dtype)
            return
        if unscaled.capture is not capture:
            raise CaptureError(
                "GradScaler: unscale_ and step must be called in the same captured function, or both outside one"
            )
        self._note_unscaled({key: one for key, one in self._unscaled.items() if one is not unscaled})
        if unscaled.overflowed is not None:
            optimizer._step((~unscaled.overflowed).astype(FLOAT32))
        for x in optimizer._parameters():
            drop_unrounded(x)

    def _check_grads(self, optimizer: Optimizer) -> Matrix | None:
        """Whether any gradient is not finite, or None if there are none. This is also noted for `update`."""
        flags = [any_not_finite(x.grad) for x in optimizer._parameters() if x.grad is not None]
        if not flags:
            return None
        while len(flags) > 1:  # Combining them in pairs leaves a captured graph few barriers.
            flags = [*(a | b for a, b in zip(flags[::2], flags[1::2], strict=False)), *flags[len(flags) // 2 * 2 :]]
        self._overflowed.copy_(self._overflowed | flags[0])
        return flags[0]

    def _note_unscaled(self, unscaled: dict[int, _Unscaled]) -> None:
        self._unscaled = unscaled
        if (eagerly := any(one.capture is None for one in unscaled.values())) != self._unscaled_eagerly:
            self._unscaled_eagerly = eagerly
            guards.changed()

    def update(self) -> None:
        """Adjust the scale. Call it once after the steps of all optimizers."""
        if self._enabled:
            if self._unscaled:  # The caller has chosen to skip a step.
                self._note_unscaled({})
            good_steps = where(self._overflowed, 0, self._good_steps + 1)
            grows = good_steps >= self._interval
            grown = where(grows, self._scale * self._growth, self._scale)
            self._scale.copy_(
                clamp(where(self._overflowed, self._scale * self._backoff, grown), LEAST_SCALE, MOST_SCALE)
            )
            self._good_steps.copy_(where(grows, 0, good_steps))
            self._overflowed.copy_(False)

    def get_scale(self) -> float:
        """Read the scale, which waits for the device."""
        return float(self._scale)

    def state_dict(self) -> dict[str, Matrix]:
        return {"scale": self._scale, "_growth_tracker": self._good_steps}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        refuse_in_capture("load_state_dict")
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            raise ValueError(f"GradScaler: the state lacks {', '.join(missing)}. Pass what state_dict() returned.")
        copy_all(self.state_dict(), state_dict)


def _require_optimizer(method: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"GradScaler.{method}: optimizer must be one of pm.optim, not {type(optimizer).__name__}")


def any_not_finite(x: Matrix) -> Matrix:
    return apply(NotFinite(), x.detach())


class NotFinite(Operator, name="any_not_finite"):
    """Whether any element is NaN or infinite."""

    def infer(self, x: Spec) -> Spec:
        arguments.floats(self.name, x=x)
        return Spec.dense((), BOOL)

    def reference(self, x: Array) -> Array:
        return np.asarray(not np.isfinite(x).all())

    def lower(self, on: Lowering, x: View, y: View) -> None:
        totals, writes = {"found": Total("add", "int(isnan(x) || isinf(x))", INT32)}, y.broadcast((1,) * x.spec.rank)
        axes = range(x.spec.rank)
        reduce_elements(on, x.shape, axes, totals, "y = int(found > 0);", reads={"x": x}, writes={"y": writes})

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield from (Sample(any_not_finite, draw(3, 8, values=(6e4,) * 23 + (last,))) for last in (1, -np.inf, np.nan))
