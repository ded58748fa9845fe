"""The ATen operators that Pumice computes itself. PyTorch's decompositions reduce the others to these.

A function takes the arguments of the operator's schema, with a Matrix for each tensor and a NumPy dtype for each of
PyTorch's. A keyword named `dtype` is always given that of the result, to which the result is converted in any case.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}  # by name, or by "name.overload" where the overloads differ


def implements(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register
