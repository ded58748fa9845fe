"""Adam (Kingma and Ba, 2015), and AdamW, its form with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pumice.engine.ir.spec import Array, DType
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.formula import Formula
from pumice.ml.optim.optimizer import Optimizer, Parameters
from pumice.ml.optim.update import Update
from pumice.ml.samples import Sample


class Adam(Optimizer):
    """Steps by the gradient's running mean over its running root mean square. Weight decay joins the gradient."""

    _decoupled: ClassVar[bool] = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        given = settings["betas"]
        betas = tuple(real(self._name, "betas", beta, 0, 1) for beta in given) if isinstance(given, Sequence) else ()
        if len(betas) != 2 or 1 in betas:
            raise ValueError(f"{self._name}: betas must be two numbers from 0 to below 1, not {given!r}")
        return settings | {"betas": betas, "eps": real(self._name, "eps", settings["eps"])}

    def _buffers(self, settings: dict[str, Any]) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _update(self, settings: dict[str, Any], mastered: bool, scaled: bool) -> Update:
        decoupled = self._decoupled or bool(settings.get("decoupled_weight_decay"))  # PyTorch's Adam has this setting.
        return AdamStep(mastered, scaled, settings["weight_decay"], settings["betas"], settings["eps"], decoupled)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, by lr * weight_decay."""

    _decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


@dataclass(frozen=True)
class AdamStep(Update, name="adam_step"):
    """One step of Adam or AdamW on one parameter, in place."""

    betas: tuple[float, float]
    eps: float
    decoupled: bool
    tolerance = 32

    @property
    def buffers(self) -> int:
        return 2

    def stepped(self, weights: Array, grad: Array, rate: Array, step: Array, mean: Array, square: Array) -> list[Array]:
        first, second = self.betas
        if self.decoupled:
            weights = weights * (1 - rate * self.weight_decay)
        elif self.weight_decay:
            grad = grad + self.weight_decay * weights
        mean, square = first * mean + (1 - first) * grad, second * square + (1 - second) * grad * grad
        spread = np.sqrt(square / (1 - second ** float(step))) + self.eps
        return [weights - rate * mean / (1 - first ** float(step)) / spread, mean, square]

    def code(self, f: Formula, dtype: DType, *operands: str) -> list[str]:
        weights, grad, rate, step, mean, square = operands
        if self.weight_decay and self.decoupled:
            weights = f.let(f"{weights} - {weights} * ({rate} * {f.constant(self.weight_decay, dtype)})", dtype)
        elif self.weight_decay:
            grad = f.let(f"{grad} + {f.constant(self.weight_decay, dtype)} * {weights}", dtype)
        averages, unbiased = [], []
        for beta, old, new in zip(self.betas, (mean, square), (grad, f"{grad} * {grad}"), strict=True):
            averages.append(f.let(f"{f.constant(beta, dtype)} * {old} + {f.constant(1 - beta, dtype)} * {new}", dtype))
            # 1 - beta ** step, written so that it does not cancel while the step is small.
            share = f"-op_expm1({step} * {f.constant(math.log(beta), dtype)})" if beta else "1"
            unbiased.append(f"{averages[-1]} / {share}")
        spread = f"(op_sqrt({unbiased[1]}) + {f.constant(self.eps, dtype)})"
        return [f"{weights} - {rate} * ({unbiased[0]}) / {spread}", *averages]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(adam_step, *cls.sample_operands(2))


def adam_step(parameter: Matrix, mean: Matrix, square: Matrix, *others: Matrix) -> list[Matrix]:
    return AdamStep(False, False, 0.1, (0.9, 0.999), 1e-8, True).tried_on(parameter, [mean, square], *others)
