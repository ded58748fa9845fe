"""Journal: the places that one call has read and written, with what they held before."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.errors import CaptureError
from pumice.ml.core.matrix import Matrix
from pumice.ml.transforms.state import refusals
from pumice.ml.transforms.state.places import (
    CONTAINERS,
    Attribute,
    Contents,
    Place,
    Position,
    Slot,
    Tail,
    is_a,
    is_module,
    is_plain,
)

_SEARCHED = 100_000  # objects inside the results, for those that the call has made


@dataclass(eq=False, slots=True)
class Access:
    owner: Any
    place: Place
    before: Any
    number: int  # counts first accesses
    location: str
    reads: int = 0  # of the value from before the call, or of a count that goes on from it
    is_written: bool = False
    is_counted: bool = False  # by `+= 1`


class Journal:
    """It notes accesses to the objects that the call makes too, since only at the end are those told from the rest."""

    def __init__(self) -> None:
        self.frame: types.FrameType | None = None  # the one that is running
        self.refusal: str | None = None
        self.outer: dict[int, Any] = {}  # by id, objects that are known to be older than the call
        self.made: dict[int, Any] = {}  # and some that are known not to be
        self.caches: list[Any] = []  # the functions with functools.cache that it has called
        self.compared: set[int] = set()  # the ids of containers whose identity the call has tested
        self.functions: dict[int, dict[int, types.FunctionType]] = defaultdict(dict)  # by their code's id, and theirs
        self._accesses: dict[int, dict[Place, Access]] = {}  # by the owner's id
        self._numbers = itertools.count()
        # Where an attribute is read from an object that is not known, it may be any that C code has had.
        self._loose_objects: dict[int, Any] = {}
        self._loose_names: set[str] = set()

    def refuse(self, reason: str, location: str | None = None) -> None:
        self.refusal = self.refusal or f"capture: at {location or self._location()} the function {reason}"
        raise CaptureError(self.refusal)

    def _location(self) -> str:
        frame = self.frame
        while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        return "its start" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def access(self, owner: Any, place: Place) -> Access:
        places = self._accesses.setdefault(id(owner), {})
        if (found := places.get(place)) is None:
            location = self._location() if type(place) is Position else ""
            found = places[place] = Access(owner, place, place.get(owner), next(self._numbers), location)
            # What was put in a container since the call began may be new.
            is_outer = id(owner) in self.outer and Tail() not in places and Contents() not in places
            if type(place) is not Contents:
                self.meet(found.before, is_outer)
            elif type(found.before) is list:
                is_outer = id(owner) in self.outer and not any(one.is_written for one in places.values())
                for item in found.before:
                    self.meet(item, is_outer and Tail() not in places)
        return found

    def read(self, owner: Any, place: Place) -> Access:
        access = self.access(owner, place)
        access.reads += not access.is_written
        return access

    def write(self, owner: Any, place: Place, counts: Access | None = None) -> None:
        """`counts` is the access whose value, plus one, is written."""
        if (access := self.access(owner, place)) is counts and not access.is_written:
            access.reads, access.is_counted = access.reads - 1, True
        else:
            access.is_written = True

    def meet(self, value: Any, is_outer: bool) -> None:
        """Note an object that the call has reached, with those that are a fixed part of it."""
        if is_plain(value) or id(value) in self.outer or is_a(value, Matrix):
            return
        if is_outer:
            self.outer[id(value)] = value
        parts: Iterable[Any] = ()
        if type(value) is types.FunctionType:
            if id(value) in (known := self.functions[id(value.__code__)]) and not is_outer:
                return
            known[id(value)] = value
            parts = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), vars(value).get("__wrapped__")
        elif is_a(value, tuple):
            parts = value
        elif is_a(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif type(value) in (types.MethodType, types.BuiltinMethodType):
            parts = value.__self__, getattr(value, "__func__", None)
        elif type(value) in (staticmethod, classmethod, property):
            parts = (value.fget, value.fset) if type(value) is property else (value.__func__,)
        for part in parts:
            self.meet(part, is_outer)

    def expose(self, value: Any) -> None:
        """Code that is not followed has the value. It may read and change any container in it."""
        waiting = [(value, 0)]
        while waiting:
            value, depth = waiting.pop()
            if is_plain(value) or is_a(value, Matrix | types.FunctionType | types.ModuleType):
                continue
            if is_a(value, CONTAINERS):
                if Contents() not in self._accesses.get(id(value), ()):
                    items = self.read(value, Contents()).before
                    if not is_a(items, np.ndarray) or items.dtype.hasobject:
                        inside = depth + 1 + is_a(value, dict)
                        waiting += ((item, inside) for item in (items if type(items) is list else items.flat))
            elif is_a(value, tuple | frozenset):
                waiting += ((item, depth + 1) for item in value)
            elif type(value) in (types.MethodType, types.BuiltinMethodType):
                waiting.append((value.__self__, depth))
            elif is_a(value, functools.partial):
                waiting += (value.func, depth), (value.args, depth), (value.keywords, depth)
            elif type(value).__name__ in ("dict_keys", "dict_values", "dict_items", "mappingproxy"):
                waiting += ((whole, depth) for whole in gc.get_referents(value))
            elif type(value) is operator.attrgetter:
                for name in ".".join(value.__reduce__()[1]).split("."):
                    self.read_anywhere(name)
            elif type(value) is memoryview:
                waiting.append((value.obj, depth))
            elif type(value).__module__.startswith("torch") and hasattr(type(value), "_version"):
                self.read(value, Slot("_version"))  # PyTorch counts the writes to a tensor
            elif reason := refusals.of_use(value):
                if depth < 2:
                    self.advance(value, reason)
            elif id(value) not in self._loose_objects:
                self._loose_objects[id(value)] = value
                waiting += ((found, 2) for name in self._loose_names for found in self._own(value, name))
                if is_module(value):
                    waiting += ((child, 2) for child in vars(value).get("_modules", {}).values())

    def read_anywhere(self, name: str) -> None:
        if name not in self._loose_names:
            self._loose_names.add(name)
            for value in [found for owner in list(self._loose_objects.values()) for found in self._own(owner, name)]:
                self.expose(value)

    def _own(self, owner: Any, name: str) -> Iterator[Any]:
        if type(getattr(type(owner), name, None)) is types.MemberDescriptorType:
            yield self.read(owner, Slot(name)).before
        elif type(owner).__dictoffset__ and name in vars(owner) and not name.startswith("__"):
            yield self.read(owner, Attribute(name)).before

    def advance(self, owner: Any, reason: str) -> None:
        if id(owner) in self.outer:
            self.refuse(reason)
        self.read(owner, Position(reason))

    def close(self, results: Any) -> list[Access]:
        """The accesses to objects that are older than the call, in order. `results` are what it gave to its caller."""
        self.frame = None
        for owner in self.made:
            self._accesses.pop(owner, None)
        for held in (self.made, self.functions, self._loose_objects):
            held.clear()
        if self._drop_unheld():
            stored = (_stored(access) for places in self._accesses.values() for access in places.values())
            for key in self._inside([results, *stored]):
                self._accesses.pop(key, None)
        if self._drop_unheld():
            gc.collect()  # A frame that has caught an exception may be in a cycle, with all its variables.
            self._drop_unheld()
        accesses = [access for places in self._accesses.values() for access in places.values()]
        self._accesses.clear()
        return sorted(accesses, key=lambda access: access.number)

    def _drop_unheld(self) -> bool:
        """Returns whether an owner is left whose age is not known."""
        while unheld := [key for key in self._accesses if key not in self.outer and self._is_unheld(key)]:
            for key in unheld:
                del self._accesses[key]
        return any(key not in self.outer for key in self._accesses)

    def _is_unheld(self, key: int) -> bool:
        """Whether nothing but the journal refers to that owner."""
        if not (places := self._accesses[key]) or is_a(next(iter(places.values())).owner, BaseException):
            return True  # An exception is held by the frames that it holds.
        return sys.getrefcount(next(iter(places.values())).owner) == len(places) + 1

    def _inside(self, waiting: list[Any]) -> set[int]:
        """The ids of these objects and those in them, as far as they are not known to be older than the call."""
        found, kept = set[int](), []
        while waiting and len(found) < _SEARCHED:
            value = waiting.pop()
            if id(value) in found or id(value) in self.outer or is_plain(value):
                continue
            if not is_a(value, Matrix | type | types.ModuleType | types.FunctionType) and not is_module(value):
                found.add(id(value))
                kept.append(value)  # so that its id is not used again
                waiting += gc.get_referents(value)
        return found


def _stored(access: Access) -> Any:
    """What the call has put in the place."""
    if type(access.place) is Tail:
        return list(access.owner)[access.before :] if len(access.owner) > access.before else None
    if type(access.place) is Contents and type(access.before) is list:
        old = set(map(id, access.before))
        return [item for item in access.place.get(access.owner) if id(item) not in old]
    now = access.place.get(access.owner) if access.is_written else None
    return None if now is access.before else now
