"""The two losses of classification."""

from dataclasses import dataclass
from typing import Literal

from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import converts
from pumice.ml.onnx.nodes.layers import precise_log_softmax
from pumice.ml.ops import indexing, logic


@dataclass(kw_only=True)
class LossAttributes:
    ignore_index: int | None = None
    reduction: Literal["none", "sum", "mean"] = "mean"


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Matrix, target: Matrix, weight: Matrix | None = None, *, attributes: LossAttributes
) -> Matrix:
    if x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        raise ValueError(f"the scores {x.shape} and the target {target.shape} must be [N, C, ...] and [N, ...]")
    ignore_index, reduction = attributes.ignore_index, attributes.reduction
    counts = target == target if ignore_index is None else target != ignore_index
    # Gather would count a negative class from the end. Moved below the start, it is reported as out of range.
    classes = logic.where(counts, logic.where(target < 0, target - x.shape[1], target), 0)
    shares = counts.astype(x.dtype) if weight is None else indexing.index_select(weight.detach(), 0, classes) * counts
    losses = logic.where(counts, -indexing.gather(x, 1, classes.unsqueeze(1)).squeeze(1) * shares, 0)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Matrix, target: Matrix, weight: Matrix | None = None, *, attributes: LossAttributes
) -> tuple[Matrix, Matrix]:
    logs = precise_log_softmax(x, 1)
    return negative_log_likelihood(logs, target, weight, attributes=attributes), logs
