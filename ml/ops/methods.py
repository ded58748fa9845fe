"""The operator behind each method of Matrix. The class declares their signatures and docstrings."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.ml.core.matrix import Matrix, Scalar
from pumice.ml.ops import arithmetic, backward, copies, logic, products, reductions, views, writes
from pumice.ml.pointwise import Elementwise

_ARRAYS = frozenset((Matrix, list, np.ndarray, range, tuple))  # what can hold indices
_COMPARABLE: Any = Matrix | Scalar | np.ndarray  # an array too, so that it gets the operator's error


def _unpacked(given: tuple[Any, ...]) -> Sequence[int]:
    return given[0] if len(given) == 1 and isinstance(given[0], (tuple, list, Sequence)) else given


def _binary(stem: str, function: Callable[..., Matrix], operator: type[Elementwise]) -> dict[str, Callable[..., Any]]:
    """The three methods of one of Python's operators: plain, reflected and in place."""
    name, call = operator.name, operator.call
    return {
        f"__{stem}__": function,
        f"__r{stem}__": lambda x, other: function(other, x),
        f"__i{stem}__": lambda x, other: writes.update(name, call, x, other),
    }


def _get_item(x: Matrix, key: Any) -> Matrix:
    if _ARRAYS.isdisjoint(map(type, key)) if type(key) is tuple else type(key) not in _ARRAYS:
        return views.index(x, key)
    from pumice.ml.ops import subscripts  # which most programs never need

    return subscripts.get_item(x, key)


def _set_item(x: Matrix, key: Any, source: Any) -> None:
    if _ARRAYS.isdisjoint(map(type, key)) if type(key) is tuple else type(key) not in _ARRAYS:
        return writes.set_item(x, key, source)
    from pumice.ml.ops import subscripts

    subscripts.set_item(x, key, source)


METHODS: dict[str, Callable[..., Any]] = {
    "backward": backward.backward,
    "_follow_base": views.follow_base,
    "__getitem__": _get_item,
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
    "copy_": writes.copy_into,
    "__setitem__": _set_item,
    "sum": reductions.sum,
    "mean": reductions.mean,
    "max": reductions.amax,
    "min": reductions.amin,
    "argmax": reductions.argmax,
    "argmin": reductions.argmin,
    **_binary("add", arithmetic.add, arithmetic.Add),
    **_binary("sub", arithmetic.sub, arithmetic.Sub),
    **_binary("mul", arithmetic.mul, arithmetic.Mul),
    **_binary("truediv", arithmetic.div, arithmetic.Div),
    **_binary("floordiv", arithmetic.floor_divide, arithmetic.FloorDivide),
    **_binary("mod", arithmetic.remainder, arithmetic.Remainder),
    **_binary("pow", arithmetic.pow, arithmetic.Pow),
    **_binary("and", logic.bitwise_and, logic.BitwiseAnd),
    **_binary("or", logic.bitwise_or, logic.BitwiseOr),
    **_binary("xor", logic.bitwise_xor, logic.BitwiseXor),
    "__eq__": lambda x, other: logic.eq(x, other) if isinstance(other, _COMPARABLE) else NotImplemented,
    "__ne__": lambda x, other: logic.ne(x, other) if isinstance(other, _COMPARABLE) else NotImplemented,
    "__lt__": logic.lt,
    "__le__": logic.le,
    "__gt__": logic.gt,
    "__ge__": logic.ge,
    "__contains__": lambda x, value: bool(logic.eq(x, value).sum()),
    "__invert__": logic.bitwise_not,
    "__neg__": arithmetic.neg,
    "__abs__": arithmetic.abs,
    "__matmul__": products.matmul,
}


def bind() -> None:
    """Give Matrix its methods. Each is a copy of its function under the declared name and docstring, since a wrapper
    would cost one more call."""
    for name, function in METHODS.items():
        method = types.FunctionType(
            function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
        )
        method.__kwdefaults__ = function.__kwdefaults__
        setattr(Matrix, name, functools.update_wrapper(method, vars(Matrix)[name]))
