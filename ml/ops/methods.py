"""The operator behind each method of Matrix. The class declares their signatures and docstrings."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.ml.core.matrix import Matrix, Scalar
from pumice.ml.ops import arithmetic, backward, copies, logic, products, reductions, views

_COMPARABLE = Matrix | Scalar | np.ndarray


def _unpacked(given: tuple[Any, ...]) -> Sequence[int]:
    return given[0] if len(given) == 1 and isinstance(given[0], (tuple, list, Sequence)) else given


METHODS: dict[str, Callable[..., Any]] = {
    "backward": backward.backward,
    "__getitem__": views.index,
    "reshape": lambda x, *shape: views.reshape(x, _unpacked(shape)),
    "permute": lambda x, *axes: views.permute(x, _unpacked(axes)),
    "expand": lambda x, *shape: views.expand(x, _unpacked(shape)),
    "transpose": views.transpose,
    "flatten": views.flatten,
    "squeeze": views.squeeze,
    "unsqueeze": views.unsqueeze,
    "flip": views.flip,
    "astype": copies.astype,
    "clone": copies.clone,
    "contiguous": copies.contiguous,
    "copy_": copies.copy_into,
    "__setitem__": lambda x, key, source: copies.copy_into(views.index(x, key), source),
    "__iadd__": lambda x, other: copies.update(x, arithmetic.add, other),
    "__isub__": lambda x, other: copies.update(x, arithmetic.sub, other),
    "__imul__": lambda x, other: copies.update(x, arithmetic.mul, other),
    "__itruediv__": lambda x, other: copies.update(x, arithmetic.div, other),
    "sum": reductions.sum,
    "mean": reductions.mean,
    "max": reductions.amax,
    "min": reductions.amin,
    "argmax": reductions.argmax,
    "argmin": reductions.argmin,
    "__add__": arithmetic.add,
    "__radd__": lambda x, other: arithmetic.add(other, x),
    "__sub__": arithmetic.sub,
    "__rsub__": lambda x, other: arithmetic.sub(other, x),
    "__mul__": arithmetic.mul,
    "__rmul__": lambda x, other: arithmetic.mul(other, x),
    "__truediv__": arithmetic.div,
    "__rtruediv__": lambda x, other: arithmetic.div(other, x),
    "__floordiv__": arithmetic.floor_divide,
    "__rfloordiv__": lambda x, other: arithmetic.floor_divide(other, x),
    "__mod__": arithmetic.remainder,
    "__rmod__": lambda x, other: arithmetic.remainder(other, x),
    "__pow__": arithmetic.pow,
    "__rpow__": lambda x, other: arithmetic.pow(other, x),
    "__eq__": lambda x, other: logic.eq(x, other) if isinstance(other, _COMPARABLE) else NotImplemented,
    "__ne__": lambda x, other: logic.ne(x, other) if isinstance(other, _COMPARABLE) else NotImplemented,
    "__lt__": logic.lt,
    "__le__": logic.le,
    "__gt__": logic.gt,
    "__ge__": logic.ge,
    "__and__": logic.bitwise_and,
    "__or__": logic.bitwise_or,
    "__xor__": logic.bitwise_xor,
    "__invert__": logic.bitwise_not,
    "__neg__": arithmetic.neg,
    "__abs__": arithmetic.abs,
    "__matmul__": products.matmul,
}


def bind() -> None:
    """A method is a copy of its function under the declared name and docstring. A wrapper would cost one more call."""
    for name, function in METHODS.items():
        method = types.FunctionType(
            function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
        )
        method.__kwdefaults__ = function.__kwdefaults__
        setattr(Matrix, name, functools.update_wrapper(method, vars(Matrix)[name]))
