"""Learning-rate schedules. Call `step()` after the optimizer's, outside any captured function."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.optim.optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LambdaLR", "StepLR"]


class LRScheduler:
    """Computes each group's next learning rate from its present one, so that schedules on one optimizer multiply."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: optimizer must be one of pm.optim, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.base_lrs: list[float] = []
        self._go_to(0)

    def _next_rate(self, group: int, epoch: int, rate: float) -> float:
        """The rate for this epoch, given the rate before it."""
        raise NotImplementedError

    def _go_to(self, epoch: int) -> None:
        refuse_in_capture(f"Making or stepping a {type(self).__name__}")
        self._adopt_new_groups()
        self._set(epoch, [self._next_rate(i, epoch, rate) for i, rate in enumerate(self.get_last_lr())])

    def _adopt_new_groups(self) -> None:
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            self.base_lrs.append(group.setdefault("initial_lr", group["lr"]))

    def _set(self, epoch: int, rates: Sequence[float]) -> None:
        checked = [real(type(self).__name__, "lr", float(rate)) for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, checked, strict=True):
            group["lr"] = rate
        self.last_epoch = epoch

    def step(self) -> None:
        self._go_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        self._adopt_new_groups()
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs), "lrs": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state. This also sets the optimizer's rates to those that it had then."""
        refuse_in_capture("load_state_dict")
        name, groups = type(self).__name__, len(self.optimizer.param_groups)
        if "last_epoch" not in state_dict or len(state_dict.get("base_lrs", ())) != groups:
            raise ValueError(f"{name}: the state must hold last_epoch and {groups} base_lrs")
        epoch = arguments.whole(name, "last_epoch", state_dict["last_epoch"], 0)
        self.base_lrs = [real(name, "base_lrs", rate) for rate in state_dict["base_lrs"]]
        # PyTorch calls the rates "_last_lr". Release 0.1 did not save them, and they follow from the epoch.
        rates = state_dict.get("lrs", state_dict.get("_last_lr"))
        if rates is None:
            rates = self.base_lrs
            for earlier in range(epoch + 1):
                rates = [self._next_rate(i, earlier, rate) for i, rate in enumerate(rates)]
        self._set(epoch, rates)


class LambdaLR(LRScheduler):
    """The starting rate times `lr_lambda(step)`: one function, or one for each group.

    As in PyTorch, this sets the rate afresh at each step, so step it before another schedule on the same optimizer.
    """

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    ) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        if len(self.lr_lambdas) != groups or not all(map(callable, self.lr_lambdas)):
            raise ValueError(f"LambdaLR: lr_lambda must be a function or {groups} of them, not {lr_lambda!r}")
        super().__init__(optimizer)

    def _next_rate(self, group: int, epoch: int, rate: float) -> float:
        if group >= len(self.lr_lambdas):
            raise ValueError(f"LambdaLR: group {group} was added later, and has no function. Append one to lr_lambdas.")
        return self.base_lrs[group] * self.lr_lambdas[group](epoch)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = (
            arguments.whole("StepLR", "step_size", step_size, 1),
            real("StepLR", "gamma", gamma),
        )
        super().__init__(optimizer)

    def _next_rate(self, group: int, epoch: int, rate: float) -> float:
        return rate * self.gamma if epoch and epoch % self.step_size == 0 else rate


class CosineAnnealingLR(LRScheduler):
    """Falls from the starting rate to `eta_min` along half a cosine, in `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max = arguments.whole("CosineAnnealingLR", "T_max", T_max, 1)
        self.eta_min = real("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer)

    def _next_rate(self, group: int, epoch: int, rate: float) -> float:
        if not epoch:
            return rate
        before, now = ((1 + math.cos(math.pi * n / self.T_max)) / 2 for n in (epoch - 1, epoch))
        if (epoch - 1) % (2 * self.T_max) == self.T_max:  # The cosine was at its lowest, where no factor can lift it.
            return rate + (self.base_lrs[group] - self.eta_min) * now
        return self.eta_min + (rate - self.eta_min) * now / before
