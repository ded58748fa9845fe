"""What a call or an assignment does to Python state, given the objects that take part in it."""

from __future__ import annotations

import collections
import contextvars
import functools
import inspect
import io
import operator
import os
import sys
import types
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pumice.engine.ir.sizes import Symbolic
from pumice.ml.core.matrix import Matrix
from pumice.ml.transforms.state import refusals
from pumice.ml.transforms.state.journal import Access, Journal
from pumice.ml.transforms.state.lookups import Lookups, Pending, is_key
from pumice.ml.transforms.state.places import (
    ABSENT,
    CONTAINERS,
    UNKNOWN,
    Answer,
    Item,
    Length,
    Slot,
    Tail,
    is_a,
    is_module,
)
from pumice.ml.transforms.state.scope import TAKING, is_followed, is_quiet, package_of

CACHED = type(functools.cache(len))
_LOOK_UPS = os.getcwd, os.path.exists, os.path.isfile, os.path.isdir, Path.exists, Path.is_file, Path.is_dir
NULL = object()  # fills the slot beside a function that is called


class Notes:
    """What the frames of one recording have found."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.lookups = journal, Lookups(journal)
        self.is_complete = True
        self.needs_real_ints = False  # whether the code does something in which a Size differs from an int
        self.torch_state: Any = None  # of PyTorch's random generator, when the code first called PyTorch

    def callee(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """What a call comes down to. The arguments that are bound on the way are added to the given ones."""
        journal = self.journal
        while True:
            if type(function) is types.MethodType and _is_python(function.__func__):
                args.insert(0, function.__self__)
                function = function.__func__
            elif is_a(function, functools.partial):
                journal.expose(function.keywords)
                args[:0] = function.args
                keywords.update(function.keywords | keywords)
                function = function.func
            elif type(function) is types.FunctionType:
                if not is_followed(function):  # as when it is under `no_grad`
                    self.callee(vars(function).get("__wrapped__"), [], {})
                if is_followed(function) and id(function) in journal.outer:
                    journal.read(function, Slot("__code__"))
                    if function.__defaults__:
                        journal.read(function, Slot("__defaults__"))
                    if function.__kwdefaults__:
                        journal.expose(journal.read(function, Slot("__kwdefaults__")).before)
                return function
            elif type(inspect.getattr_static(type(function), "__call__", None)) is types.FunctionType:
                if type(function).__module__ == "pumice.ml.capture":  # which calls its function as it is
                    journal.meet(inner := function._fn, is_outer=id(function) in journal.outer)
                    function = inner
                    continue
                if is_module(function):
                    journal.meet(vars(function).get("forward"), is_outer=True)
                    return inspect.getattr_static(type(function), "forward")
                if (
                    type(method := self.lookups.in_classes(type(function).__mro__, "__call__"))
                    is not types.FunctionType
                ):
                    return UNKNOWN
                function = types.MethodType(method, function)
            else:
                return function


class Effects:
    """Of the instructions of one frame."""

    def __init__(self, notes: Notes, frame: types.FrameType) -> None:
        self._notes, self._journal, self._lookups = notes, notes.journal, notes.lookups
        self._frame: Any = frame
        self._shape_line = 0  # the latest line on which an unknown value may be a shape
        self.is_quiet = False  # during this instruction
        self._counted: Access | None = None  # the place whose value plus one is about to be stored

    def _expose(self, values: Sequence[Any]) -> None:
        for value in values:
            if value is type:
                self._notes.needs_real_ints = True
            if value is not NULL:
                self._journal.expose(value)

    def _hashed(self, *keys: Any) -> None:
        """Since Python 3.14 a tuple keeps its hash, and Pumice hashes a Size in another way than an int."""
        if sys.version_info >= (3, 14):
            may_be_shape = self._shape_line == self._frame.f_lineno and any(key is UNKNOWN for key in keys)
            self._notes.needs_real_ints |= may_be_shape or any(map(has_symbolic_tuple, keys))

    def _write(self, owner: Any, place: Any) -> None:
        self._journal.write(owner, place, self._counted)
        self._counted = None

    def _attribute(self, owner: Any, name: str) -> Any:
        if is_quiet(owner) and not is_a(owner, type) and name not in TAKING:
            self.is_quiet = True
            return print if callable(inspect.getattr_static(type(owner), name, None)) else UNKNOWN
        if owner is UNKNOWN and name == "shape":
            self._shape_line = self._frame.f_lineno
        return self._lookups.attribute(owner, name)

    def _set_attribute(self, owner: Any, name: Any) -> None:
        if owner is UNKNOWN and name not in ("grad", "requires_grad"):
            self._notes.is_complete = False  # No replay could repeat it.
        elif type(name) is str and not is_quiet(owner) and (place := self._lookups.attribute_place(owner, name)):
            self._write(owner, place)

    def _unfollowed_call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> None:
        journal, values = self._journal, [*args, *keywords.values()]
        if reason := refusals.of_call(function, args, keywords):
            journal.refuse(reason)
        owner = getattr(function, "__self__", None) if callable(function) and not is_a(function, type) else None
        name = str(getattr(function, "__name__", ""))
        if is_a(owner, io.IOBase) and name.startswith(("read", "peek", "getvalue")):
            journal.advance(owner, refusals.FILE)
        if is_a(owner, dict | set) or function is hash or type(function) is CACHED:
            self._hashed(*values)
        if function is operator.attrgetter and all(type(path) is str for path in args):
            journal.expose(operator.attrgetter(*args or "_"))
        elif name in ("__reduce_ex__", "__getstate__") or (name == "format" and type(owner) is str):
            self._expose([self._lookups.namespace(value) for value in (owner, *values) if not is_a(value, Matrix)])
        packages = package_of(self._frame.f_globals), str(getattr(function, "__module__", "")).partition(".")[0]
        if self._notes.torch_state is None and ("torch" in packages or type(owner).__module__ == "torch"):
            self._notes.torch_state = sys.modules["torch"].get_rng_state()
        self.is_quiet = type(function) is CACHED
        self._expose([owner, *values, function if is_a(function, operator.attrgetter) else None])

    def _known_call(self, given: Any, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The result of a function that reads or writes one place. NotImplemented for any other."""
        lookups, journal, count = self._lookups, self._journal, len(args)
        is_method = type(given) in (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType)
        owner, name = (given.__self__, getattr(given, "__name__", "")) if is_method else (None, "")
        if (
            type(function) in (CACHED, weakref.ref)
            or any(function is one for one in _LOOK_UPS)
            or (type(owner) is contextvars.ContextVar and name == "get")
        ) and is_key((*args, *keywords.values())):
            self.is_quiet = True
            journal.meet(function, is_outer=type(function) is not weakref.ref)
            return lookups.read(function, Answer((tuple(args), tuple(keywords.items()))))
        if keywords:
            return NotImplemented
        rest = args[1:] if type(given) is types.MethodType else args
        if name == "get" and rest and (place := lookups.item_place(owner, rest[0], "get")) and type(place) is Item:
            self.is_quiet = True
            return (*rest, None)[1] if (value := lookups.read(owner, place)) is ABSENT else value
        if name == "append" and type(owner) in (list, collections.deque) and getattr(owner, "maxlen", None) is None:
            journal.write(owner, Tail())
            self._expose([] if id(owner) in journal.outer else args)
            return None
        if (function is getattr or function is hasattr) and count > 1 and type(args[1]) is str:
            value = self._attribute(args[0], args[1])
            if value is UNKNOWN or type(value) is Pending:
                self._expose(args[2:])
            return value if function is getattr else UNKNOWN
        if function is getattr or function is hasattr:
            self._expose([lookups.namespace(args[0])] if args else [])
        if (function is setattr or function is delattr or function is object.__setattr__) and count > 1:
            if type(args[1]) is not str:
                self._expose([lookups.namespace(args[0])])
            self._set_attribute(args[0], args[1])
            return None
        if type(given) is types.MethodWrapperType and name in ("__setattr__", "__delattr__") and args:
            self._set_attribute(owner, args[0])
            return None
        if function is object.__getattribute__ or (
            type(given) is types.MethodWrapperType and name == "__getattribute__"
        ):
            target, key = (owner, *args)[-2:]
            return lookups.attribute(target, key) if type(key) is str else UNKNOWN
        if function is len and count == 1 and is_a(args[0], (*CONTAINERS, tuple)):
            return len(args[0]) if is_a(args[0], tuple) else lookups.read(args[0], Length())
        if function is type and count == 1:
            self._notes.needs_real_ints |= args[0] is UNKNOWN or is_a(args[0], Symbolic)
            return UNKNOWN if args[0] is UNKNOWN else type(args[0])
        if function is vars and count == 1:
            return lookups.namespace(args[0])
        if function is globals:
            return self._frame.f_globals
        if function is super:
            values, names = self._frame.f_locals, self._frame.f_code.co_varnames
            return super_of(*(args if count == 2 else (values.get("__class__"), names and values.get(names[0]))))
        if function is isinstance or function is issubclass or function is callable or function is id:
            return UNKNOWN
        return NotImplemented


def _is_python(function: Any) -> bool:
    return type(function) is CACHED or types.FunctionType in (type(function), type(type(function).__call__))


def super_of(kind: Any, instance: Any) -> Any:
    try:
        return super(kind, instance)
    except TypeError:
        return UNKNOWN


def has_symbolic_tuple(value: Any) -> bool:
    return type(value) is tuple and any(is_a(item, Symbolic) or has_symbolic_tuple(item) for item in value)
