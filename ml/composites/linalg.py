"""Linear algebra beyond products."""

from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import creation, indexing, logic, parts


def determinant(x: Matrix) -> Matrix:
    """Gaussian elimination, a column at a time, with the largest element of each as its pivot."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"x has shape {x.shape}, but must be square in its last two axes")
    y = creation.ones(x.shape[:-2], x.dtype, engine=x.engine)
    while x.shape[-1]:
        best = abs(x[..., :1].detach()).argmax(-2, True)
        row = indexing.gather(x, -2, best.expand(*x.shape[:-2], 1, x.shape[-1]))
        others, pivot = logic.where(parts.along(x, -2) == best, x[..., :1, :], x)[..., 1:, :], row[..., :1]
        y = y * logic.where(best == 0, pivot, -pivot)[..., 0, 0]
        x = others[..., 1:] - others[..., :1] / logic.where(pivot == 0, 1, pivot) * row[..., 1:]
    return y
