"""The places where Python keeps state: attributes, items, cells, and the whole contents of a container.

A Place does not hold the object that it is part of, its owner, so that a recording can hold that weakly.
"""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import sys
import types
from typing import Any, ClassVar

import numpy as np

from pumice.ml.core import guards


class _Marker(enum.Enum):
    ABSENT = 1
    UNKNOWN = 2


ABSENT: Any = _Marker.ABSENT  # the value of a place that is not there
UNKNOWN: Any = _Marker.UNKNOWN  # stands for a value that the follower could not work out
SEQUENCES = list, collections.deque, bytearray, array.array
CONTAINERS = *SEQUENCES, dict, set, np.ndarray
_ATOMS = frozenset((int, float, complex, bool, str, bytes, range, type(None), type(...), _Marker))


def is_a(value: Any, kinds: Any) -> bool:
    """As isinstance, but it runs none of the value's code."""
    return issubclass(type(value), kinds)


def is_plain(value: Any) -> bool:
    """Whether it cannot change, and any equal value of its type is as good."""
    if (kind := type(value)) in _ATOMS:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_plain, value))
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    return issubclass(kind, np.number | np.bool_ | np.dtype)


def is_same(a: Any, b: Any) -> bool:
    """Whether one can stand for the other. 1 cannot for 1.0, nor 0.0 for -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return is_plain(a) and is_plain(b) and (repr(a) == repr(b) if is_a(a, float | complex | np.inexact) else a == b)


def is_module(value: Any) -> bool:
    """Whether it is an nn.Module, whose package is above this one."""
    nn = sys.modules.get("pumice.ml.nn.module")
    return issubclass(type(value), getattr(nn, "Module", ()))


class Place:
    source: ClassVar[str] = "{place}.get({owner})"  # of an expression that does what `get` does

    def __init__(self, key: Any = None) -> None:
        self.key = key

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __hash__(self) -> int:
        return hash((type(self), self.key))

    def get(self, owner: Any) -> Any:
        raise NotImplementedError

    def set(self, owner: Any, value: Any) -> None:
        raise NotImplementedError

    def is_unchanged(self, before: Any, now: Any) -> bool:
        return is_same(before, now)


class Attribute(Place):
    """In the `__dict__` of an instance, a class or a Python module."""

    source = "{owner}.__dict__.get({key}, ABSENT)"

    def get(self, owner: Any) -> Any:
        return vars(owner).get(self.key, ABSENT)

    def set(self, owner: Any, value: Any) -> None:
        if is_same(self.get(owner), value):
            return
        if is_a(owner, type):
            delattr(owner, self.key) if value is ABSENT else setattr(owner, self.key, value)
            return
        Item(self.key).set(vars(owner), value)
        if is_module(owner):
            owner._changed(moves=False)


class Slot(Place):
    """An attribute that is kept in C."""

    source = "getattr({owner}, {key}, ABSENT)"

    def get(self, owner: Any) -> Any:
        return getattr(owner, self.key, ABSENT)

    def set(self, owner: Any, value: Any) -> None:
        if self.get(owner) is not value:
            descriptor = next(vars(kind)[self.key] for kind in type(owner).__mro__ if self.key in vars(kind))
            descriptor.__delete__(owner) if value is ABSENT else descriptor.__set__(owner, value)


class Flag(Slot):
    """A module's `_training` or a Matrix's `_requires_grad`, which Pumice's own guards watch."""

    def set(self, owner: Any, value: Any) -> None:
        if self.get(owner) is not value:
            object.__setattr__(owner, self.key, value)
            guards.changed()


class Cell(Place):
    """A closure's variable. The key is its name."""

    def get(self, owner: types.CellType) -> Any:
        try:
            return owner.cell_contents
        except ValueError:
            return ABSENT

    def set(self, owner: types.CellType, value: Any) -> None:
        if value is ABSENT:
            del owner.cell_contents
        else:
            owner.cell_contents = value


class Item(Place):
    """Of a dict, such as a module's globals, or of os.environ."""

    source = "{owner}.get({key}, ABSENT)"

    def get(self, owner: Any) -> Any:
        return owner.get(self.key, ABSENT)

    def set(self, owner: Any, value: Any) -> None:
        if value is ABSENT:
            owner.pop(self.key, None)
        else:
            owner[self.key] = value


class Element(Place):
    """Of a sequence or an array. The key is an index or, since slices have no hash, what `index_key` gives."""

    def get(self, owner: Any) -> Any:
        try:
            return owner[self.key if type(self.key) is int else _index(self.key)]
        except (IndexError, TypeError, ValueError):
            return ABSENT

    def set(self, owner: Any, value: Any) -> None:
        with contextlib.suppress(IndexError):
            owner[self.key] = value


def index_key(index: Any) -> Any:
    if type(index) is slice:
        return slice, index.start, index.stop, index.step
    return (tuple, *map(index_key, index)) if type(index) is tuple else (type(index), index)


def _index(key: Any) -> Any:
    return slice(*key[1:]) if key[0] is slice else tuple(map(_index, key[1:])) if key[0] is tuple else key[1]


class Length(Place):
    source = "len({owner})"

    def get(self, owner: Any) -> int:
        return len(owner)


class Membership(Place):
    source = "({key} in {owner})"

    def get(self, owner: Any) -> bool:
        return self.key in owner


class Answer(Place):
    """What a function gives that only looks something up. The key is its arguments, and its keywords' pairs."""

    def get(self, owner: Any) -> Any:
        try:
            return owner(*self.key[0], **dict(self.key[1]))
        except Exception:  # The user's own call raises it.
            return ABSENT


class Contents(Place):
    """All that a container holds: a copy of an array, and else a list, where a dict's keys and values alternate."""

    def get(self, owner: Any) -> Any:
        if is_a(owner, np.ndarray):
            return np.array(owner)
        if is_a(owner, dict):
            pairs = (collections.OrderedDict if is_a(owner, collections.OrderedDict) else dict).items(owner)
            return [part for pair in list(pairs) for part in pair]
        return list(owner)

    def set(self, owner: Any, value: Any) -> None:
        if is_a(owner, np.ndarray):
            owner[...] = value
        elif is_a(owner, dict):
            owner.clear()
            for key, item in zip(value[::2], value[1::2], strict=True):
                owner[key] = item
        elif is_a(owner, array.array):
            owner[:] = array.array(owner.typecode, value)
        else:
            owner.clear()
            owner.update(value) if is_a(owner, set) else owner.extend(value)

    def is_unchanged(self, before: Any, now: Any) -> bool:
        if is_a(before, np.ndarray):
            return bool(before.tobytes() == now.tobytes())
        return len(before) == len(now) and all(map(is_same, before, now))


class Tail(Length):
    """The end of a list that is appended to. Reading it gives the length, and writing it appends items."""

    def set(self, owner: Any, value: Any) -> None:
        owner.extend(value)


class Position(Place):
    """How far an iterator, a file or a random generator has come, which can be neither compared nor put back.

    The key says what the function does with it.
    """

    def get(self, owner: Any) -> None:
        return None
