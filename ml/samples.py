"""Sample calls, as data. Contracts list them, and the tests and `pumice selftest` run them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array, DType

SPECIAL = (0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-3, 100.0, -100.0, np.inf, -np.inf, np.nan)


@dataclass(frozen=True)
class Draw:
    """Stands for a Matrix of seeded values. Without a dtype, it takes the float dtype that is being tried."""

    shape: tuple[int, ...]
    dtype: str | None = None
    low: float = -2.0
    high: float = 2.0
    values: tuple[float, ...] = ()  # repeated to fill the shape, in place of random ones
    order: tuple[int, ...] | None = None  # the order of the axes in memory, slowest first
    grad: bool = True

    def array(self, random: np.random.Generator, floats: DType) -> Array:
        dtype = np.dtype(self.dtype or floats)
        if self.values:
            with np.errstate(over="ignore"):
                return np.resize(np.array(self.values, dtype), self.shape)
        if dtype.kind == "f":
            return np.asarray(random.uniform(self.low, self.high, self.shape), dtype)
        low, high = (0, 2) if dtype.kind == "b" else (max(int(self.low), np.iinfo(dtype).min), int(self.high) + 1)
        return np.asarray(random.integers(low, high, self.shape), dtype)


def draw(*shape: int, **details: Any) -> Draw:
    return Draw(shape, **details)


def constant(*shape: int, **details: Any) -> Draw:
    """A Draw that requires no gradient."""
    return Draw(shape, grad=False, **details)


def image(*shape: int, **details: Any) -> Draw:
    """A Draw that is channels-last in memory, as a convolution's result is."""
    return Draw(shape, order=(0, *range(2, len(shape)), 1), **details)


class Sample:
    """A call that works. Draws may stand anywhere in its arguments, inside lists too."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def draws(self) -> list[Draw]:
        found: list[Draw] = []
        self.arguments(found.append)
        return found

    def arguments(self, make: Callable[[Draw], Any]) -> tuple[list[Any], dict[str, Any]]:
        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return [filled(item) for item in value]
            return make(value) if isinstance(value, Draw) else value

        return [filled(arg) for arg in self.args], {key: filled(value) for key, value in self.kwargs.items()}

    def __repr__(self) -> str:
        args, kwargs = self.arguments(lambda one: f"{one.dtype or ''}{list(one.shape)}")
        shown = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"{self.function.__name__}({', '.join(shown)})"


class BadSample(Sample):
    """A call that must raise `error`, with `says` in its message, before anything is recorded."""

    def __init__(
        self, error: type[Exception], says: str, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(function, *args, **kwargs)
        self.error, self.says = error, says
