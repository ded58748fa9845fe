"""Modules for the losses."""

from __future__ import annotations

from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Layer
from pumice.ml.ops.losses import REDUCTIONS, Reduction, cross_entropy, l1_loss, mse_loss

__all__ = ["CrossEntropyLoss", "L1Loss", "MSELoss"]


class Loss(Layer):
    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        arguments.one_of(type(self).__name__, "reduction", reduction, REDUCTIONS)
        self.reduction: Reduction = reduction


class MSELoss(Loss):
    """See `pm.mse_loss`."""

    def forward(self, x: Matrix, target: Matrix) -> Matrix:
        return mse_loss(x, target, self.reduction)


class L1Loss(Loss):
    """See `pm.l1_loss`."""

    def forward(self, x: Matrix, target: Matrix) -> Matrix:
        return l1_loss(x, target, self.reduction)


class CrossEntropyLoss(Loss):
    """See `pm.cross_entropy`."""

    def __init__(
        self,
        weight: Matrix | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        self.ignore_index = arguments.whole("CrossEntropyLoss", "ignore_index", ignore_index)
        self.label_smoothing = real("CrossEntropyLoss", "label_smoothing", label_smoothing, 0, 1)
        self.register_buffer("weight", weight)

    def forward(self, x: Matrix, target: Matrix) -> Matrix:
        return cross_entropy(
            x,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
