"""pm.capture: the front end for Python functions."""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from pumice.engine.ir.sizes import Symbols
from pumice.ml.transforms.function import CompiledFunction
from pumice.ml.transforms.recording import Replay

_RECORDINGS_TO_WARN = 8  # that changes to Python state have caused
_NEEDS_TO_WARN = 5  # symbolic recordings in which the function has needed a size's value, which ten lengths make

log = logging.getLogger("pumice")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def capture(fn: Callable[Arguments, Result]) -> Captured[Arguments, Result]:
    """Make `fn` fast by recording it, fusing what it did, and replaying that with no Python for each operator.

    A call gives what the eager call would. Arguments and results are Matrices and plain values, alone or in tuples,
    lists, dicts and dataclasses. `fn` is recorded again for other dtypes or plain values, and when any Python state
    that it has read changes. Lengths and int arguments that vary become symbolic, so they take few recordings. What a
    replay cannot follow, such as the host's random numbers, raises CaptureError. Printing, logging and counting the
    calls happen only when it is recorded.

    >>> double = pm.capture(lambda x: x * 2)
    >>> double(pm.matrix([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    if not callable(fn):
        raise TypeError(f"capture: fn must be a function or a module, not {type(fn).__name__}")
    return Captured(fn)


class Captured(CompiledFunction, Generic[Arguments, Result]):
    """What `capture` returns."""

    _follows_python = True

    def __init__(self, fn: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, fn, updated=())
        super().__init__(fn)
        self._changes = self._needs = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator of a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(fn := self._fn, types.FunctionType):
            # pickle finds a function by its name, and a decorator has put this object under that name.
            found: object = sys.modules.get(fn.__module__)
            for name in fn.__qualname__.split("."):
                found = getattr(found, name, None)
            if found is self:
                fn.__qualname__ += ".__wrapped__"
        return Captured, (self._fn,)

    if TYPE_CHECKING:

        def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def _record(
        self, call: Any, views: Any, specs: Any, ints: Any, symbols: Symbols | None, key: Hashable
    ) -> Replay | None:
        self._count_change()
        replay = super()._record(call, views, specs, ints, symbols, key)
        if symbols is not None and symbols.needed_at:
            self._needs += 1
            if self._needs == _NEEDS_TO_WARN:
                log.warning(
                    "pm.capture records %s again for each size, which is slow, since %s needs the size's value. "
                    "Write x.shape[0] for len(x), n ** 0.5 for math.sqrt(n), and n * 1.0 for float(n).",
                    getattr(self._fn, "__name__", "a function"),
                    symbols.needed_at,
                )
        return replay

    def _count_change(self) -> None:
        recent = [kept[0] for kept in self._fixed.values()][-1:] + [replay for _, replay in self._dynamic[:1]]
        if name := next(filter(None, (state.changed() for old in recent if (state := old.recording.state))), ""):
            self._changes += 1
            if self._changes == _RECORDINGS_TO_WARN:
                log.warning(
                    "pm.capture records %s again whenever %s changes, which is slow. Pass the value as an argument.",
                    getattr(self._fn, "__name__", "a function"),
                    name,
                )
