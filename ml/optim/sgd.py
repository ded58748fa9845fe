"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pumice.engine.ir.spec import Array, DType
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.formula import Formula
from pumice.ml.optim.optimizer import Optimizer, Parameters
from pumice.ml.optim.update import Update
from pumice.ml.samples import Sample


class SGD(Optimizer):
    """Steps against the gradient, or against its running sum when there is momentum, as PyTorch's SGD does."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings})

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        momentum, dampening = (real("SGD", key, settings[key]) for key in ("momentum", "dampening"))
        if settings["nesterov"] and (dampening or not momentum):
            raise ValueError(f"SGD: nesterov needs momentum above 0 and dampening 0, not {momentum} and {dampening}")
        return settings | {"momentum": momentum, "dampening": dampening, "nesterov": bool(settings["nesterov"])}

    def _buffers(self, settings: dict[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",) if settings["momentum"] else ()

    def _update(self, settings: dict[str, Any], mastered: bool, scaled: bool) -> Update:
        chosen = (settings[key] for key in ("weight_decay", "momentum", "dampening", "nesterov"))
        return SgdStep(mastered, scaled, *chosen)


@dataclass(frozen=True)
class SgdStep(Update, name="sgd_step"):
    """One step of SGD on one parameter, in place."""

    momentum: float
    dampening: float
    nesterov: bool

    @property
    def buffers(self) -> int:
        return int(bool(self.momentum))

    def stepped(self, weights: Array, grad: Array, rate: Array, step: Array, *buffer: Array) -> list[Array]:
        grad = grad + self.weight_decay * weights if self.weight_decay else grad
        if not buffer:
            return [weights - rate * grad]
        velocity = grad if step == 1 else self.momentum * buffer[0] + (1 - self.dampening) * grad
        return [weights - rate * (grad + self.momentum * velocity if self.nesterov else velocity), velocity]

    def code(self, f: Formula, dtype: DType, weights: str, grad: str, rate: str, step: str, *buffer: str) -> list[str]:
        if self.weight_decay:
            grad = f.let(f"{grad} + {f.constant(self.weight_decay, dtype)} * {weights}", dtype)
        if not buffer:
            return [f"{weights} - {rate} * {grad}"]
        momentum, undamped = f.constant(self.momentum, dtype), f.constant(1 - self.dampening, dtype)
        velocity = f.let(f"{step} == 1 ? {grad} : {momentum} * {buffer[0]} + {undamped} * {grad}", dtype)
        direction = f"({grad} + {momentum} * {velocity})" if self.nesterov else velocity
        return [f"{weights} - {rate} * {direction}", velocity]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(sgd_step, *cls.sample_operands(1))


def sgd_step(parameter: Matrix, velocity: Matrix, grad: Matrix, rate: Matrix, step: Matrix) -> list[Matrix]:
    return SgdStep(False, False, 0.1, 0.9, 0.0, True).tried_on(parameter, [velocity], grad, rate, step)
