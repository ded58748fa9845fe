"""Norms, products and running results along axes."""

from collections.abc import Callable

from pumice.engine.ir.dtypes import limits
from pumice.engine.ir.spec import Shape, sum_dtype
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, copies, creation, logic, near_zero, padding, sequences


def widened(x: Matrix) -> Matrix:
    """x in float32 if it is a narrower float, so that a function of several steps rounds only once."""
    return x.astype(sum_dtype(x.dtype)) if x.dtype.kind == "f" else x


def root(total: Matrix, p: float = 2) -> Matrix:
    """The last step of a norm. Its gradient at zero is zero, as in PyTorch, where the root's own is infinite."""
    if p == 1:
        return total
    if total.requires_grad:
        total = logic.where(total == 0, 0, total)  # which passes no gradient back from there
    return arithmetic.sqrt(total) if p == 2 else total ** (1 / p)


def powers(x: Matrix, p: float) -> Matrix:
    """The terms of a norm."""
    return x * x if p == 2 else abs(x) if p == 1 else abs(x) ** p


def product(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    if not x.requires_grad or not x.size:
        return sequences.prod(x.detach(), axes, keepdims)
    for axis in axes:  # by halves, whose gradients need no division and so are right at zeros
        x = x.transpose(axis, -1)
        while (n := x.shape[-1]) > 1:
            x = padding.pad(x, (0, n % 2), value=1)
            x = x[..., ::2] * x[..., 1::2]
        x = x.transpose(axis, -1)
    return x if keepdims else x.squeeze(axes)


def extreme(x: Matrix, axes: Shape, keepdims: bool, largest: bool) -> Matrix:
    if all(x.shape[axis] for axis in axes):
        return x.max(axes, keepdims) if largest else x.min(axes, keepdims)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    return creation.full(shape, limits(x.dtype)[not largest], x.dtype, engine=x.engine)


def log_sum_exp(x: Matrix, axes: Shape, keepdims: bool) -> Matrix:
    x = widened(x)
    top = extreme(x.detach(), axes, True, True)
    top = logic.where(logic.isinf(top), 0, top)
    total = arithmetic.log(arithmetic.exp(x - top).sum(axes, True)) + top
    return total if keepdims else total.squeeze(axes)


def prefix_scan(combine: Callable[[Matrix, Matrix], Matrix], x: Matrix) -> Matrix:
    """An inclusive scan of the last axis (Hillis and Steele). After the step with gap g, each element combines the 2g
    inputs that end with it."""
    gap = 1
    while gap < x.shape[-1]:
        x, gap = copies.concat([x[..., :gap], combine(x[..., :-gap], x[..., gap:])], -1), 2 * gap
    return x


def _log_add_exp(a: Matrix, b: Matrix) -> Matrix:
    top, low = arithmetic.maximum(a, b), arithmetic.minimum(a, b)
    return top + near_zero.log1p(arithmetic.exp(logic.where(logic.isinf(top), 0, low - top)))


def log_cumsum_exp(x: Matrix, axis: int) -> Matrix:
    return prefix_scan(_log_add_exp, x.transpose(axis, -1)).transpose(axis, -1)
