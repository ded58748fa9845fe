"""Loss scaling for float16 training. Everything happens on the device, so a captured step can skip and adapt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pumice.engine.ir.spec import BOOL, FLOAT32, INT32, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.kernels.reducing import Total, reduce_elements
from pumice.ml.nn.loading import copy_all
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.arithmetic import clamp
from pumice.ml.ops.creation import full
from pumice.ml.ops.logic import where
from pumice.ml.optim.optimizer import Optimizer
from pumice.ml.samples import Sample, draw

# The scale and its reciprocal must both stay normal float32 numbers, or it could never come back.
LEAST_SCALE, MOST_SCALE = 2.0**-64, 2.0**64


class GradScaler:
    """Keeps small float16 gradients from rounding to zero.

    Use `scaler.scale(loss).backward()`, `scaler.step(optimizer)`, then `scaler.update()`. A step whose gradients are
    not finite is skipped, and the scale shrinks; after `growth_interval` good steps in a row, it grows.
    """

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
        self._overflowed = full((), False, BOOL, engine=engine)  # since the last update

    def scale(self, loss: Matrix) -> Matrix:
        """The loss times the scale, in float32 or wider."""
        arguments.matrices("GradScaler.scale", loss=loss)
        return loss.astype(arguments.sum_dtype(loss.dtype)) * self._scale if self._enabled else loss

    def step(self, optimizer: Optimizer) -> None:
        """The optimizer's step on the gradients divided by the scale, if they are finite. Each `grad` stays scaled."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"GradScaler.step: optimizer must be one of pm.optim, not {type(optimizer).__name__}")
        if not self._enabled:
            optimizer.step()
            return
        flags = [any_not_finite(x.grad) for x in optimizer._parameters() if x.grad is not None]
        while len(flags) > 1:  # a tree, so that a captured graph waits only a few times
            flags = [*(a | b for a, b in zip(flags[::2], flags[1::2], strict=False)), *flags[len(flags) // 2 * 2 :]]
        for overflowed in flags:
            optimizer._step(where(overflowed, 0, 1 / self._scale))
            self._overflowed.copy_(self._overflowed | overflowed)

    def update(self) -> None:
        """Adjust the scale. Call it once after the steps of all optimizers."""
        if self._enabled:
            good_steps = where(self._overflowed, 0, self._good_steps + 1)
            grows = good_steps >= self._interval
            grown = where(grows, self._scale * self._growth, self._scale)
            self._scale.copy_(
                clamp(where(self._overflowed, self._scale * self._backoff, grown), LEAST_SCALE, MOST_SCALE)
            )
            self._good_steps.copy_(where(grows, 0, good_steps))
            self._overflowed.copy_(False)

    def get_scale(self) -> float:
        """This waits for the device."""
        return float(self._scale)

    def state_dict(self) -> dict[str, Matrix]:
        return {"scale": self._scale, "_growth_tracker": self._good_steps}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        refuse_in_capture("load_state_dict")
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            raise ValueError(f"GradScaler: the state lacks {', '.join(missing)}. Pass what state_dict() returned.")
        copy_all(self.state_dict(), state_dict)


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
