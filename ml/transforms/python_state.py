"""Notices when a variable that a captured function has read gets another value."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

Variable = tuple[str, Callable[[], Any], Any]  # its name, how to read it, and the value that it had


class PythonState:
    """Use it as a context manager around the call that is recorded."""

    def __init__(self, fn: Any) -> None:
        self._variables = variables(fn)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        its_own = set(self.changed())  # such as a count of calls
        self._variables = [variable for variable in self._variables if variable[0] not in its_own]

    def __bool__(self) -> bool:
        """Whether there is anything to check."""
        return bool(self._variables)

    def changed(self) -> list[str]:
        return rebound(self._variables)


def variables(fn: Any) -> list[Variable]:
    """The enclosed and global variables that the function itself reads. Those of its callees are out of sight."""
    while isinstance(fn, functools.partial | types.MethodType):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    if not isinstance(fn, types.FunctionType):
        return []
    readers: list[tuple[str, Callable[[], Any]]] = [
        (name, functools.partial(operator.attrgetter("cell_contents"), cell))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    ]
    readers += [(name, functools.partial(fn.__globals__.__getitem__, name)) for name in _globals_read(fn.__code__)]
    found = variables(getattr(fn, "__wrapped__", None))
    for name, read in readers:
        with contextlib.suppress(ValueError, KeyError):  # not bound, or a builtin
            if not isinstance(value := read(), types.ModuleType | type):
                found.append((name, read, value))
    return found


@functools.lru_cache(maxsize=256)
def _globals_read(code: types.CodeType) -> frozenset[str]:
    names = frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return names.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def rebound(watched: list[Variable]) -> list[str]:
    """The names that have another value now."""
    names = []
    for name, read, value in watched:
        try:
            now = read()
        except (ValueError, KeyError):  # deleted, which leaves the recording as good as it was
            continue
        if now is not value and not _equal(now, value):
            names.append(name)
    return names


def _equal(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(x is y or _equal(x, y) for x, y in zip(a, b, strict=True))
    return isinstance(a, int | float | str | np.generic) and type(a) is type(b) and repr(a) == repr(b)
