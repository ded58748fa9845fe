"""Takes the Matrices and ints out of a function's arguments or results, and puts others back in their places.

What is left is a layout of nested tuples, which is hashable if the other values are. An int in it is a Matrix's number.
"""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from pumice.engine.ir.sizes import Size, Symbolic
from pumice.ml.core.matrix import Matrix

Layout: TypeAlias = Any

NUMBER = ("number",)
_SEARCHED = 10_000  # objects inside a result, for a Matrix


class Leaves:
    """Collects what `flatten` takes out. A Matrix that is met twice is listed once."""

    __slots__ = ("_places", "_recording", "matrices", "numbers")

    def __init__(self, recording: object = None) -> None:
        """For a result, `recording` is the tracer. Then only symbolic numbers are taken out, and any object is opened
        that holds one of the tracer's Matrices.
        """
        self.matrices: list[Matrix] = []
        self.numbers: list[Any] = []
        self._places: dict[int, int] = {}
        self._recording = recording

    def flatten(self, value: Any) -> Layout:
        try:
            return self._flatten(value)
        except RecursionError:
            raise ValueError(
                f"capture: this {type(value).__name__} is nested too deeply, or holds itself. Use a flatter one."
            ) from None

    def _flatten(self, value: Any) -> Layout:
        kind = type(value)
        if isinstance(value, Matrix):
            if (place := self._places.setdefault(id(value), len(self.matrices))) == len(self.matrices):
                self.matrices.append(value)
            return place
        if kind is tuple or kind is list or (hasattr(kind, "_make") and isinstance(value, tuple)):
            return kind, tuple([self._flatten(item) for item in value])
        if kind is dict:
            return dict, tuple([self._flatten(item) for item in value.values()]), tuple(map(_constant, value))
        if (kind is int or kind is Size) if self._recording is None else isinstance(value, Symbolic):
            self.numbers.append(value)
            return NUMBER
        if kind is slice:
            return slice, self._flatten((value.start, value.stop, value.step))
        if self._is_container(value):
            make, arguments, *rest = value.__reduce_ex__(4)
            state, items, pairs = (*rest, None, None, None)[:3]
            return object, self._flatten((arguments, state, list(items or ()), list(pairs or ()))), make
        return None, value, repr(value) if isinstance(value, int | float | np.generic) else ""  # 1.0 is not True

    def _is_container(self, value: Any) -> bool:
        if isinstance(value, tuple | list | dict):
            return True
        if self._recording is None:  # An argument that has a hash is known by it, as a module is.
            return dataclasses.is_dataclass(value) and type(value).__hash__ is None
        if callable(value):
            return False
        return any(x._view.storage.recording is self._recording for x in _matrices_inside(value))


def _constant(key: Any) -> Any:
    return key.specialize() if isinstance(key, Symbolic) else key


def _matrices_inside(value: Any) -> Iterator[Matrix]:
    waiting, seen = [value], {id(value)}
    while waiting and len(seen) < _SEARCHED:
        for inner in gc.get_referents(waiting.pop()):
            if isinstance(inner, Matrix):
                yield inner
            elif id(inner) not in seen and gc.is_tracked(inner) and not callable(inner):
                seen.add(id(inner))
                waiting.append(inner)


def rebuild(layout: Layout, matrices: Sequence[Matrix], numbers: Iterable[Any] = ()) -> Any:
    return _rebuild(layout, matrices, iter(numbers))


def _rebuild(layout: Layout, matrices: Sequence[Matrix], numbers: Iterator[Any]) -> Any:
    if type(layout) is int:
        return matrices[layout]
    if layout is NUMBER:
        return next(numbers)
    kind, parts = layout[:2]
    if kind is None:
        return parts
    if kind is slice:
        return slice(*_rebuild(parts, matrices, numbers))
    if kind is object:
        return _restored(layout[2], *_rebuild(parts, matrices, numbers))
    items = [_rebuild(part, matrices, numbers) for part in parts]
    return dict(zip(layout[2], items, strict=True)) if kind is dict else getattr(kind, "_make", kind)(items)


def _restored(make: Any, arguments: Sequence[Any], state: Any, items: list[Any], pairs: list[Any]) -> Any:
    """An object from the parts that `__reduce_ex__` gives."""
    made = make(*arguments)
    if state is not None and hasattr(made, "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        for attributes in state if isinstance(state, tuple) else (state,):
            for name, value in (attributes or {}).items():
                object.__setattr__(made, name, value)
    for item in items:
        made.append(item)
    for key, item in pairs:
        made[key] = item
    return made
