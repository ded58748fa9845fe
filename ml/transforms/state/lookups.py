"""Finds the value of an attribute or an item as Python would, and notes the places that it came from.

No code of the user's runs here. Where Python would run some, such as a property, the answer is a Pending.
"""

from __future__ import annotations

import collections
import enum
import functools
import os
import pathlib
import threading
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.engine.ir.sizes import Symbolic
from pumice.ml.core.matrix import Matrix
from pumice.ml.transforms.state.journal import Access, Journal
from pumice.ml.transforms.state.places import (
    ABSENT,
    CONTAINERS,
    SEQUENCES,
    UNKNOWN,
    Attribute,
    Element,
    Item,
    Place,
    Slot,
    index_key,
    is_a,
    is_module,
    is_plain,
    is_same,
)

_PROXIES = weakref.ProxyTypes
_IMMUTABLE = 1 << 8  # among a type's flags
_METHODS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    staticmethod,
    classmethod,
    type(functools.cache(len)),
)
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType


class Pending(NamedTuple):
    """The value will be what this function returns."""

    function: Any


def is_ours(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith("pumice.")


def is_key(value: Any) -> bool:
    """Whether it is known, and looking it up runs no code of the user's that could give another answer later."""
    if type(value) is tuple:
        return all(map(is_key, value))
    if value is UNKNOWN or type(value) is slice or is_a(value, Matrix | Symbolic):
        return False
    hashed: Any = type(value).__hash__
    return is_plain(value) or hashed is object.__hash__ or is_a(value, enum.Enum | pathlib.PurePath)


class Lookups:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.latest: Access | None = None  # the access that gave the latest value

    def read(self, owner: Any, place: Place) -> Any:
        self.latest = access = self._journal.read(owner, place)
        # A view of an array would be another object at each reading.
        return access.before if is_a(owner, np.ndarray) else place.get(owner)

    def in_classes(self, classes: Sequence[type], name: str) -> Any:
        for kind in classes:
            if kind.__flags__ & _IMMUTABLE or is_ours(kind):
                found = vars(kind).get(name, ABSENT)
            else:
                self._journal.meet(kind, is_outer=True)
                found = self.read(kind, Attribute(name))
            if found is not ABSENT:
                return found
        return ABSENT

    def attribute(self, owner: Any, name: str) -> Any:
        kind, journal = type(owner), self._journal
        if owner is UNKNOWN:
            journal.read_anywhere(name)
            return UNKNOWN
        if issubclass(kind, Matrix):
            return getattr(owner, name) if name in ("shape", "ndim", "dtype") else UNKNOWN
        if issubclass(kind, Symbolic):
            return UNKNOWN
        if kind is super:
            classes = owner.__self_class__.__mro__
            found = self.in_classes(classes[classes.index(owner.__thisclass__) + 1 :], name)
            instance = None if owner.__self__ is owner.__self_class__ else owner.__self__
            return self._bound(found, instance, owner.__self_class__)
        if name == "__class__":
            return kind
        if name == "__dict__":
            return self.namespace(owner)
        if issubclass(kind, type) and not _is_data(_static(kind, name)):
            if (found := self.in_classes(owner.__mro__, name)) is not ABSENT:
                return self._bound(found, None, owner)
        elif type(shared := _static(kind, name)) in _SLOTS:
            return self._slot(owner, name)
        elif not _is_data(shared) and _has_namespace(owner):
            if kind is types.ModuleType and owner.__name__ in ("pumice", "numpy") and name not in vars(owner):
                getattr(owner, name, None)  # They import some names at the first use, which is no change.
            if is_module(owner) and shared is ABSENT:
                for table in ("_modules", "_parameters", "_buffers"):  # which Pumice's own guards watch
                    if name in vars(owner).get(table, ()):
                        journal.meet(found := vars(owner)[table][name], is_outer=True)
                        return found
            if (found := self.read(owner, Attribute(name))) is not ABSENT:
                return found
        if (found := self.in_classes(kind.__mro__, name)) is not ABSENT:
            return self._bound(found, owner, kind)
        if type(owner) in (types.ModuleType, *_PROXIES):
            return UNKNOWN if kind is types.ModuleType else self.attribute(owner.__repr__.__self__, name)
        return Pending(_static(kind, "__getattr__"))

    def namespace(self, owner: Any) -> Any:
        if owner is UNKNOWN or not _has_namespace(owner):
            return UNKNOWN
        self._journal.meet(vars(owner), is_outer=id(owner) in self._journal.outer)
        return vars(owner)

    def _slot(self, owner: Any, name: str) -> Any:
        is_fixed = is_a(owner, (type, types.CodeType, types.FrameType, types.MethodType)) or is_plain(owner)
        try:
            value = getattr(owner, name, ABSENT)
            is_view = is_a(owner, np.ndarray) and not is_plain(value)
            if is_fixed or (not is_view and is_same(value, getattr(owner, name, ABSENT))):
                return value if is_fixed else self.read(owner, Slot(name))
        except Exception:  # The user's own instruction raises it.
            return UNKNOWN
        self._journal.expose(owner)  # It makes a new object each time, as an array's `T` does.
        return UNKNOWN

    def _bound(self, found: Any, instance: Any, kind: type) -> Any:
        if type(found) in _METHODS:
            return found.__get__(instance, kind) if instance is not None or kind is not type(None) else UNKNOWN
        if (getter := _static(type(found), "__get__")) is ABSENT:
            return found
        if is_a(found, property):
            return found if instance is None else Pending(found.fget)
        if is_a(instance, tuple) and type(found).__name__ == "_tuplegetter":
            return found.__get__(instance)
        if type(getter) is types.WrapperDescriptorType:  # It is written in C.
            if callable(found):
                return found.__get__(instance, kind)
            self._journal.expose(instance)
        return Pending(getter)

    def attribute_place(self, owner: Any, name: str) -> Place | None:
        """Where an assignment to the attribute goes, unless a property takes it."""
        if owner is UNKNOWN or is_a(owner, Matrix):
            return None
        if type(shared := _static(type(owner), name)) is types.MemberDescriptorType:
            return Slot(name)
        if is_a(shared, property):
            self.in_classes(type(owner).__mro__, name)
        return Attribute(name) if _has_namespace(owner) and not _is_data(shared) else None

    def item(self, owner: Any, key: Any) -> Any:
        kind = type(owner)
        if (place := self.item_place(owner, key, "__getitem__")) is not None:
            value = self.read(owner, place)
            if value is ABSENT and is_a(owner, collections.defaultdict):
                self._journal.write(owner, place)
            elif is_a(owner, np.ndarray):
                self._journal.expose(value)
            return value
        if type(getter := _static(kind, "__getitem__")) is types.FunctionType and not is_ours(getter):
            return Pending(self.in_classes(kind.__mro__, "__getitem__"))
        if _is_index(key) and (issubclass(kind, tuple) or (is_module(owner) and type(key) in (int, str))):
            try:
                return owner[key]
            except (LookupError, TypeError):
                return UNKNOWN
        self._journal.expose(owner)
        self._journal.expose(key)
        return UNKNOWN

    def item_place(self, owner: Any, key: Any, method: str) -> Place | None:
        """None if the item cannot be told from the rest of the container."""
        if owner is os.environ:
            return Item(key) if type(key) is str else None
        if not is_a(owner, CONTAINERS) or type(_static(type(owner), method)) is types.FunctionType:
            return None
        if is_a(owner, dict):
            return Item(key) if is_key(key) and type(_static(type(owner), "get")) is not types.FunctionType else None
        if is_a(owner, SEQUENCES):
            return Element(key) if type(key) is int else None
        # A view would keep alive an array that the function has made, so such an array counts as read whole.
        is_read = method == "__getitem__" and is_a(owner, np.ndarray) and id(owner) in self._journal.outer
        return Element(index_key(key)) if is_read and _is_index(key) else None


def _is_index(key: Any) -> bool:
    parts = (key.start, key.stop, key.step) if type(key) is slice else key if type(key) is tuple else None
    return key is not UNKNOWN and is_plain(key) if parts is None else all(map(_is_index, parts))


def _static(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (own := vars(base)):
            return own[name]
    return ABSENT


def _is_data(descriptor: Any) -> bool:
    return hasattr(type(descriptor), "__set__")


def _has_namespace(owner: Any) -> bool:
    return type(owner).__dictoffset__ != 0 or is_a(owner, threading.local)
