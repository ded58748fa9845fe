"""Writes the function that tells whether the places that a call has read still hold the same values.

It runs before every launch, so it is straight-line Python with one comparison for each place. A container is checked by
what was read from it, and is not kept. Any other object is checked by identity, and is held weakly if it can be.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pumice.ml.core import guards
from pumice.ml.transforms.state.journal import Access
from pumice.ml.transforms.state.places import (
    ABSENT,
    Answer,
    Attribute,
    Cell,
    Contents,
    Item,
    Slot,
    is_a,
    is_module,
    is_plain,
    is_same,
)

_BY_CONTENTS = list, dict, set, np.ndarray, types.SimpleNamespace
_LARGE = 1 << 16  # bytes of an array, from which only a digest is kept


def reference(value: Any) -> Callable[[], Any]:
    """A weak one where that is possible."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def fingerprint(values: Any) -> Any:
    data = values.tobytes() if values.nbytes < _LARGE or values.dtype.hasobject else _digest(values)
    return values.shape, values.dtype, data


def _digest(values: Any) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and (all(map(operator.is_, first, second)) or all(map(is_same, first, second)))


def name_of(access: Access) -> str:
    """For messages."""
    owner, place = access.owner, access.place
    if type(place) is Cell or (type(place) is Item and "__builtins__" in owner):
        return str(place.key)
    if type(place) in (Attribute, Slot):
        named = owner if is_a(owner, type | types.ModuleType | types.FunctionType) else type(owner)
        return f"{named.__name__}.{place.key}"
    return f"item {place.key!r} of a dict" if type(place) is Item else f"a {type(owner).__name__} that it reads"


class Check:
    """`changed()` gives the name of a place that has changed, or an empty string."""

    def __init__(self, reads: Sequence[Access], pinned: Collection[int]) -> None:
        """The containers with `pinned` ids must stay the same objects."""
        self.references: list[weakref.ref[Any]] = []
        self._pinned = pinned
        self._lines: list[str] = []
        self._names: dict[int, str] = {}  # by id, the variables that hold objects
        self._constants: dict[str, Any] = {
            "ABSENT": ABSENT, "Changes": guards.Changes, "checked_at": -1,
            "is_same": is_same, "are_same": _are_same, "fingerprint": fingerprint,
        }  # fmt: skip
        # Setting a module's attribute counts as a change, so those are only compared after one.
        counted = [one for one in reads if type(one.place) is Attribute and is_module(one.owner)]
        counted = [one for one in counted if is_plain(one.before) or not is_a(one.before, (*_BY_CONTENTS, tuple))]
        last = set(counted)
        for access in reads:
            if access not in last:
                self._add(access)
        if counted:
            self._lines.append('if checked_at == (count := Changes.count): return ""')
            for access in counted:
                self._add(access)
            self._lines.append("checked_at = count")
        body = "".join(f"  {line}\n" for line in self._lines)
        exec(_compiled(body), self._constants)
        self.changed: Callable[[], str] = self._constants.pop("changed")  # popped, so that there is no cycle
        del self._lines, self._names, self._pinned

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _held(self, value: Any) -> str:
        if type(held := reference(value)) is not weakref.ref or is_a(value, types.ModuleType | types.BuiltinMethodType):
            return self._constant(value)
        self.references.append(held)
        return f"{self._constant(held)}()"

    def _variable(self, source: str) -> str:
        self._lines.append(f"{(name := f'v{len(self._lines)}')} = {source}")
        return name

    def _add(self, access: Access) -> None:
        owner, place, before = access.owner, access.place, access.before
        fail = f"return {name_of(access)!r}"
        if id(owner) not in self._names:
            held = self._constant(owner) if type(place) is Answer else self._held(owner)
            self._names[id(owner)] = self._variable(held) if held.endswith("()") else held
            if held.endswith("()"):
                self._lines.append(f"if {self._names[id(owner)]} is None: {fail}")
        name = self._names[id(owner)]
        if type(place) is Contents and is_a(before, np.ndarray):
            self._lines.append(f"if fingerprint({name}) != {self._constant(fingerprint(before))}: {fail}")
            return
        if type(place) is Cell and before is not ABSENT:
            source = f"{name}.cell_contents"
        elif type(place) is Item and before is not ABSENT and type(owner) is dict:
            source = f"{name}[{self._constant(place.key)}]"
        else:
            source = place.source.format(owner=name, key=self._constant(place.key), place=self._constant(place))
        if type(place) is not Contents:
            self._compare(source, before, fail)
        elif all(map(is_plain, before)):
            self._lines.append(f"if not are_same({source}, {self._constant(before)}): {fail}")
        else:
            self._compare_items(self._variable(source), before, fail)

    def _compare(self, source: str, value: Any, fail: str) -> None:
        if value is None or value is ABSENT or type(value) is bool:
            self._lines.append(f"if {source} is not {self._constant(value)}: {fail}")
        elif is_plain(value):
            known = self._constant(value)
            self._lines.append(f"if (v := {source}) is not {known} and not is_same(v, {known}): {fail}")
        elif id(value) in self._names:
            self._lines.append(f"if {source} is not {self._names[id(value)]}: {fail}")
        elif id(value) not in self._pinned and (type(value) in _BY_CONTENTS or is_a(value, tuple)):
            self._names[id(value)] = name = self._variable(source)
            self._lines.append(f"if type({name}) is not {self._constant(type(value))}: {fail}")
            if is_a(value, tuple):
                self._compare_items(name, value, fail)
        else:
            self._names[id(value)] = name = self._variable(source)
            self._lines.append(f"if {name} is not {self._held(value)} or {name} is None: {fail}")

    def _compare_items(self, name: str, items: Sequence[Any], fail: str) -> None:
        self._lines.append(f"if len({name}) != {len(items)}: {fail}")
        for i, item in enumerate(items):
            self._compare(f"{name}[{i}]", item, fail)


@functools.lru_cache(maxsize=64)
def _compiled(body: str) -> types.CodeType:
    source = f'def changed():\n global checked_at\n try:\n{body}  return ""\n'
    source += ' except (LookupError, ValueError):\n  return "a variable that is gone"\n'
    return compile(source, "<pumice: the state that a recording has read>", "exec")
