"""Learning-rate schedules. Call `step()` after the optimizer's, outside any captured function."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pumice.engine.ir.errors import CaptureError
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import recorder
from pumice.ml.optim.optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LambdaLR", "StepLR"]


class Schedule:
    """Sets each group's rate from the rate that it started with and the number of steps so far."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: optimizer must be one of pm.optim, not {type(optimizer).__name__}")
        self._refuse_capture()
        self.optimizer = optimizer
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._go_to(0)

    def _rate(self, group: int, epoch: int) -> float:
        raise NotImplementedError

    def _refuse_capture(self) -> None:
        if recorder() is not None:
            raise CaptureError(
                f"{type(self).__name__} runs in Python, so inside pm.capture it would stand still. "
                "Call its step() outside the captured function."
            )

    def _go_to(self, epoch: int) -> None:
        self._refuse_capture()
        rates = [real(type(self).__name__, "lr", self._rate(i, epoch)) for i in range(len(self.base_lrs))]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self.last_epoch = epoch

    def step(self) -> None:
        self._go_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        name = type(self).__name__
        if "last_epoch" not in state_dict or len(state_dict.get("base_lrs", ())) != len(self.base_lrs):
            raise ValueError(f"{name}: the state must hold last_epoch and {len(self.base_lrs)} base_lrs")
        epoch = arguments.whole(name, "last_epoch", state_dict["last_epoch"], 0)
        self.base_lrs = [real(name, "base_lrs", rate) for rate in state_dict["base_lrs"]]
        self._go_to(epoch)


class LambdaLR(Schedule):
    """The starting rate times `lr_lambda(step)`: one function, or one for each group."""

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    ) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        if len(self.lr_lambdas) != groups or not all(map(callable, self.lr_lambdas)):
            raise ValueError(f"LambdaLR: lr_lambda must be a function or {groups} of them, not {lr_lambda!r}")
        super().__init__(optimizer)

    def _rate(self, group: int, epoch: int) -> float:
        return float(self.base_lrs[group] * self.lr_lambdas[group](epoch))


class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = (
            arguments.whole("StepLR", "step_size", step_size, 1),
            real("StepLR", "gamma", gamma),
        )
        super().__init__(optimizer)

    def _rate(self, group: int, epoch: int) -> float:
        return float(self.base_lrs[group] * self.gamma ** (epoch // self.step_size))


class CosineAnnealingLR(Schedule):
    """Falls from the starting rate to `eta_min` along half a cosine, in `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max = arguments.whole("CosineAnnealingLR", "T_max", T_max, 1)
        self.eta_min = real("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer)

    def _rate(self, group: int, epoch: int) -> float:
        share = (1 + math.cos(math.pi * epoch / self.T_max)) / 2
        return float(self.eta_min + (self.base_lrs[group] - self.eta_min) * share)
