"""Optimizers, learning-rate schedules and loss scaling. docs/training.md shows their use."""

from pumice.ml.optim import lr_scheduler
from pumice.ml.optim.adam import Adam, AdamW
from pumice.ml.optim.optimizer import Optimizer
from pumice.ml.optim.scaler import GradScaler
from pumice.ml.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "GradScaler", "Optimizer", "lr_scheduler"]
