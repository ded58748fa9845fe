"""Parameter: a Matrix that a Module lists as something to learn."""

from __future__ import annotations

from typing import Any

from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix


class Parameter(Matrix):
    """Shares the memory of `data`. Assigned to an attribute of a Module, it joins that module's `parameters()`."""

    __slots__ = ()

    def __init__(self, data: Matrix, requires_grad: bool = True) -> None:
        arguments.matrices("Parameter", data=data)
        super().__init__(data._view)
        self.requires_grad = requires_grad

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self._requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return Parameter(self.detach().clone(), self._requires_grad)
