"""Finds where a SemanticDispatch came from: the user's line, the module or node, and for a backward its forward."""

import functools
import itertools
import linecache
import os
import sys

from pumice.engine.hooks.context import Scope, context
from pumice.engine.ir.dispatch import Origin, SourceLocation

# In a frozen app, `__file__` differs from the name that frames report.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(sys._getframe().f_code.co_filename)))
_INTERNAL = tuple(os.path.join(_PACKAGE, part, "") for part in ("engine", "ml"))
serials = itertools.count(1)  # numbers the dispatches in the order that the program makes them


class _InternalFiles(dict[str, bool]):
    """Caches whether a file lies between the user's code and the engine. Decorators put contextlib there."""

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(_INTERNAL) or os.path.basename(name) == "contextlib.py"
        return self[name]


is_internal = _InternalFiles()


class QuotedFile(str):
    """The name of a source file as a model's file gives it, with the text of the line that is meant.

    It is never opened. It may be from another machine, or name a private file, and a trace is made to be sent.
    """

    text: str

    def __new__(cls, file: str, text: str = "") -> "QuotedFile":
        made = super().__new__(cls, file)
        made.text = text
        return made

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and getattr(other, "text", None) == self.text

    __hash__ = str.__hash__


def line_text(file: str, line: int) -> str:
    return file.text if isinstance(file, QuotedFile) else linecache.getline(file, line).strip()


def current_location() -> SourceLocation:
    """Of the dispatches that this thread makes now."""
    scope = context.position.scope
    return scope.location or user_location(scope.path)


def user_location(path: str, depth: int = 2) -> SourceLocation:
    """The user's line that this thread is running, under that module path.

    Looking at a frame is slow, so the search starts `depth` frames above this function. Those must be Pumice's own.
    """
    try:
        frame = sys._getframe(depth)
    except ValueError:  # The program called the engine directly.
        frame = sys._getframe()
    while is_internal[(code := frame.f_code).co_filename] and (outer := frame.f_back) is not None:
        frame = outer
    return code.co_filename, frame.f_lineno or 0, code.co_name, path


def new_origin() -> Origin:
    """The origin of the dispatch that this thread is making, with a new serial. Autograd finds it in the Position."""
    position = context.position
    # The frames in between are this one, its caller, Engine.run, and the `apply_all` that called that.
    location = position.scope.location or user_location(position.scope.path, 5)
    origin = position.origin = location, next(serials), position.forward
    return origin


@functools.lru_cache(maxsize=4096)
def scope_named(outer: Scope, name: str, line: tuple[str, int, str] | None = None) -> Scope:
    path = f"{outer.path}.{name}" if outer.path else name
    return Scope(path, outer.modules, None if line is None else (*line, path))


class named:
    """Inside the block, a trace files this thread's dispatches under `name`, below whatever path they had.

    With `line`, which is a file, a line's number and a function, they have that in place of the caller's.
    """

    __slots__ = ("_line", "_name", "_outer")

    def __init__(self, name: str, line: tuple[str, int, str] | None = None) -> None:
        self._name, self._line = name, line

    def __enter__(self) -> None:
        position = context.position
        self._outer = position.scope
        position.scope = scope_named(self._outer, self._name, self._line)

    def __exit__(self, *exception: object) -> None:
        context.position.scope = self._outer
