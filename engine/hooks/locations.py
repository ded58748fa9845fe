"""Finds where a SemanticDispatch came from: the user's line, the module or node, and for a backward its forward."""

import itertools
import os
import sys

from pumice.engine.hooks.context import context
from pumice.engine.ir.dispatch import Origin, SourceLocation

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INTERNAL = tuple(os.path.join(_PACKAGE, part, "") for part in ("engine", "ml"))
_serials = itertools.count(1)


class _InternalFiles(dict[str, bool]):
    """Caches whether a file lies between the user's code and the engine. Decorators put contextlib there."""

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(_INTERNAL) or os.path.basename(name) == "contextlib.py"
        return self[name]


_is_internal = _InternalFiles()


def current_location() -> SourceLocation:
    """The user's line that this thread is running. The caller must be Pumice's own code."""
    position = context.position
    frame = position.caller or sys._getframe(2)
    while _is_internal[(code := frame.f_code).co_filename] and (outer := frame.f_back) is not None:
        frame = outer
    return code.co_filename, frame.f_lineno or 0, code.co_name, position.path


def new_origin() -> Origin:
    """The origin of the dispatch that this thread is making, with a new serial. Autograd finds it in the Position."""
    position = context.position
    try:  # This is `current_location`, inlined for speed. It skips the caller, Engine.run and the operator's `apply`.
        frame = position.caller or sys._getframe(4)
    except ValueError:  # The program called the engine directly.
        frame = sys._getframe()
    while _is_internal[(code := frame.f_code).co_filename] and (outer := frame.f_back) is not None:
        frame = outer
    location = code.co_filename, frame.f_lineno or 0, code.co_name, position.path
    origin = position.origin = location, next(_serials), position.forward
    return origin


class named:
    """Inside the block, a trace files this thread's dispatches under `name`, below whatever path they had."""

    __slots__ = ("_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        position = context.position
        outer = self._outer = position.path
        position.path = f"{outer}.{self._name}" if outer else self._name

    def __exit__(self, *exception: object) -> None:
        context.position.path = self._outer
