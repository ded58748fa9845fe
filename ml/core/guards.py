"""Python state that a captured function depended on. When it changes, the function is recorded again."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

Variable = tuple[str, Callable[[], Any], Any]  # its name, how to read it, and the value that it had


class Changes:
    """Counts changes to anything that may be guarded, so that a call with none since the last need check nothing."""

    count = 0


def changed(_reference: object = None) -> None:
    Changes.count += 1


class Guards:
    def __init__(self) -> None:
        self._values: dict[tuple[int, str], tuple[weakref.ref[Any], Any]] = {}
        self._checked_at = -1
        self._held = True

    def add(self, owner: object, attribute: str) -> None:
        """The attribute must keep its value, and its owner must live. Whoever sets it calls `changed`."""
        key = id(owner), attribute
        if key not in self._values:
            self._values[key] = weakref.ref(owner, changed), getattr(owner, attribute)

    def lost(self) -> list[Any]:
        """The values whose owners are gone."""
        return [value for reference, value in self._values.values() if reference() is None]

    def hold(self) -> bool:
        if self._checked_at != (count := Changes.count):
            self._held = all(
                (owner := reference()) is not None and getattr(owner, attribute) == value
                for (_, attribute), (reference, value) in self._values.items()
            )
            self._checked_at = count
        return self._held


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
