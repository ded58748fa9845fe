"""Takes the Matrices and ints out of a function's arguments or results, and puts others back in their places.

What is left is a layout of nested tuples, which is hashable if the other values are. An int in it is a Matrix's number.
"""

from __future__ import annotations

import copy
import dataclasses
import gc
import types
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from pumice.engine.ir.sizes import Size, Symbolic
from pumice.ml.core.matrix import Matrix
from pumice.ml.transforms.cache_logs import LoggedCache, log_of

Layout: TypeAlias = Any

NUMBER = ("number",)
_NO_KEYWORDS = dict, (), ()
_SEARCHED = 10_000  # objects inside a result, for a Matrix


class Leaves:
    """Collects what `flatten` takes out. A Matrix that is met twice is listed once."""

    __slots__ = ("_is_weak", "_opens_logs", "_places", "matrices", "numbers")

    def __init__(self, is_weak: bool = False, opens_logs: bool = True) -> None:
        """If it `is_weak`, the layout does not keep alive an object that is known by its identity, such as a model.

        If it `opens_logs`, a cache that is kept as a log counts as a container of the log's parts.
        """
        self.matrices: list[Matrix] = []
        self.numbers: list[Any] = []
        self._places: dict[int, int] = {}
        self._is_weak, self._opens_logs = is_weak, opens_logs

    def flatten(self, value: Any) -> Layout:
        try:
            return self._flatten(value)
        except RecursionError:
            raise ValueError(
                f"capture: this {type(value).__name__} is nested too deeply, or holds itself. Use a flatter one."
            ) from None

    def flatten_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout:
        """As `flatten((args, kwargs))`, but quicker."""
        return tuple, (self.flatten(args), self.flatten(kwargs) if kwargs else _NO_KEYWORDS)

    def _flatten(self, value: Any) -> Layout:
        kind: Any = type(value)
        if isinstance(value, Matrix):
            if kind is LoggedCache and self._opens_logs and (log := log_of(value)):
                return kind, (self._flatten(log.rows), self._flatten(log.table))
            if (place := self._places.setdefault(id(value), len(self.matrices))) == len(self.matrices):
                self.matrices.append(value)
            return place
        if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return kind, tuple([self._flatten(item) for item in value])
        if kind is dict:
            return dict, tuple([self._flatten(item) for item in value.values()]), tuple(map(_constant, value))
        if self._is_number(value):
            self.numbers.append(value)
            return NUMBER
        if value is None or kind is str:
            return None, value
        if kind is slice:
            return slice, self._flatten((value.start, value.stop, value.step))
        if self._is_container(value):
            make, arguments, *rest = value.__reduce_ex__(4)
            state, items, pairs = (*rest, None, None, None)[:3]
            return object, self._flatten((arguments, state, list(items or ()), list(pairs or ()))), make
        if self._is_weak and kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            return weakref.ref, weakref.ref(value)
        return None, value, repr(value) if isinstance(value, int | float | np.generic) else ""  # 1.0 is not True

    def _is_number(self, value: Any) -> bool:
        return type(value) is int or type(value) is Size

    def _is_container(self, value: Any) -> bool:
        return isinstance(value, tuple | list | dict) or _is_record(value)


class ResultLeaves(Leaves):
    """For what a function returns or stores. Only symbolic numbers are taken out, and each call gets its own copy of
    what the function has made.
    """

    __slots__ = ("_given", "_outer", "_tracer", "kept", "uses_given")

    def __init__(self, tracer: object, outer: Container[int], given: Sequence[Any]) -> None:
        """The objects with `outer` ids stay as they are. `given` are the containers among the arguments, which are
        numbered from the end: put the caller's after the Matrices, in reverse.
        """
        super().__init__(opens_logs=False)
        self._tracer, self._outer = tracer, outer
        self._given = {id(container): ~i for i, container in enumerate(given)}
        self.kept: set[int] = set()
        self.uses_given = False

    def _flatten(self, value: Any) -> Layout:
        if id(value) in self._given:
            self.uses_given = True
            return self._given[id(value)]
        if id(value) in self._outer:
            self.kept.add(id(value))
            return None, value
        return (copy.copy, value) if type(value) in (np.ndarray, set, bytearray) else super()._flatten(value)

    def _is_number(self, value: Any) -> bool:
        return isinstance(value, Symbolic)

    def _is_container(self, value: Any) -> bool:
        if super()._is_container(value) or type(value) is types.SimpleNamespace:
            return True
        return not callable(value) and any(
            not isinstance(x, Matrix) or x._view.storage.tracer is self._tracer for x in _leaves_inside(value)
        )


def layout_of_matrices(count: int) -> Layout:
    """That of a call with so many distinct Matrices, and nothing else."""
    return tuple, ((tuple, tuple(range(count))), _NO_KEYWORDS)


def _is_record(value: Any) -> bool:
    """An argument that has a hash is known by it, as a module is, and is not opened."""
    return type(value).__hash__ is None and dataclasses.is_dataclass(value)


def fields_of(record: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record) if hasattr(record, field.name))
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def parts_of(value: Any) -> Iterator[Any]:
    """The arguments and everything in their containers, in an order that depends on the layout alone."""
    yield value
    if isinstance(value, tuple | list | dict) or _is_record(value):
        whole = value if isinstance(value, tuple | list | dict) else fields_of(value)
        for item in whole.values() if isinstance(whole, dict) else whole:
            yield from parts_of(item)


def is_mutable(value: Any) -> bool:
    """Whether it is a container that a function gets a copy of, and may change."""
    return isinstance(value, list | dict) or _is_record(value)


def matrices_in(value: Any) -> list[Matrix]:
    return [x for x in _leaves_inside([value]) if isinstance(x, Matrix)]


def _constant(key: Any) -> Any:
    return key.specialize() if isinstance(key, Symbolic) else key


def _leaves_inside(value: Any) -> Iterator[Matrix | Symbolic]:
    waiting, seen = [value], {id(value)}
    while waiting and len(seen) < _SEARCHED:
        for inner in gc.get_referents(waiting.pop()):
            if issubclass(type(inner), Matrix | Symbolic):
                yield inner
            elif id(inner) not in seen and gc.is_tracked(inner) and not _is_shared(inner):
                seen.add(id(inner))
                waiting.append(inner)


def _is_shared(value: Any) -> bool:
    return callable(value) or type(value) is types.ModuleType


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
    if kind is weakref.ref:
        return parts()
    if kind is copy.copy:
        return copy.copy(parts)
    if kind is slice:
        return slice(*_rebuild(parts, matrices, numbers))
    if kind is object:
        return _restored(layout[2], *_rebuild(parts, matrices, numbers))
    items = [matrices[part] if type(part) is int else _rebuild(part, matrices, numbers) for part in parts]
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
