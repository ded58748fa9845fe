"""Scatters that combine what meets in one place, with gradients for every way to combine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pumice.engine.ir.spec import INT32
from pumice.ml.core.autograd import Node, Rule, mode
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import creation, indexing, logic

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@dataclass(frozen=True)
class _Scattering(Rule):
    """A scatter by fixed indices, with PyTorch's gradient where it multiplies or takes an extreme."""

    scatter: Callable[[Matrix, Matrix, Any], Matrix]
    gather: Callable[[Matrix], Matrix]
    reduction: Reduction
    name, saves = "scatter", (0, 1)

    def __call__(self, x: Matrix, updates: Matrix) -> Matrix:
        if self.reduction in ("none", "add"):
            return self.scatter(x, updates, self.reduction)
        if self.reduction == "mean":
            total = self.scatter(x, updates, "add")
            counts = self.scatter(creation.ones_like(x), creation.ones_like(updates), "add")
            return total / counts if x.dtype.kind == "f" else total // counts
        y = self.scatter(x.detach(), updates.detach(), self.reduction)
        if mode.enabled and (x.requires_grad or updates.requires_grad):
            Node(self, (x, updates), (y,))
        return y

    def _count(self, a: Matrix, b: Matrix) -> Matrix:
        return self.scatter(a.astype(INT32), b.astype(INT32), "add")

    def backward(self, node: Node) -> list[Matrix]:
        x, updates = node.input(0), node.input(1)
        if self.reduction != "mul":  # equal elements share it
            y = self.scatter(x, updates, self.reduction)
            wins = x == y, updates == self.gather(y)
            share = node.grad / self._count(*wins)
            return [logic.where(wins[0], share, 0), logic.where(wins[1], self.gather(share), 0)]
        # A factor's slope is the product of the others, which is zero if one of those is.
        a, b = (logic.where(factor == 0, 1, factor) for factor in (x, updates))
        zeros, product = self._count(x == 0, updates == 0), self.scatter(a, b, "mul") * node.grad
        return [
            logic.where(zeros > (x == 0), 0, product / a),
            logic.where(self.gather(zeros) > (updates == 0), 0, self.gather(product) / b),
        ]


def scatter_elements(
    x: Matrix, index: Matrix, updates: Matrix, *, axis: int = 0, reduction: Reduction = "none"
) -> Matrix:
    return _Scattering(
        lambda x, *rest: indexing.scatter(x, axis, index, *rest), lambda x: indexing.gather(x, axis, index), reduction
    )(x, updates)


def scatter_nd(x: Matrix, index: Matrix, updates: Matrix, *, reduction: Reduction = "none") -> Matrix:
    return _Scattering(
        lambda x, *rest: indexing.scatter_nd(x, index, *rest), lambda x: indexing.gather_nd(x, index), reduction
    )(x, updates)
