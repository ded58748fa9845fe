"""Where a SemanticDispatch came from: the user's line, the module or node, and for a backward its forward."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from pumice.engine.context import context
from pumice.engine.place import Scope

if TYPE_CHECKING:
    from pumice.engine.dispatch import Origin, Site
    from pumice.engine.queue import Queue

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INSIDE = tuple(os.path.join(_PACKAGE, part, "") for part in ("engine", "ml"))


class _Files(dict[str, bool]):
    """Whether a file lies between the user's code and the engine. Decorators put contextlib there."""

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(_INSIDE) or os.path.basename(name) == "contextlib.py"
        return self[name]


is_inside = _Files()


def site_above(depth: int, scope: Scope) -> Site:
    """The user's nearest line, from that many frames above the caller."""
    frame = sys._getframe(depth + 1)
    while is_inside[(code := frame.f_code).co_filename] and (outer := frame.f_back) is not None:
        frame = outer
    known = scope.lines.get(instruction := frame.f_lasti)  # a frame finds its line by a search from the first
    if known is None or known[0] is not code:
        known = scope.lines[instruction] = code, (code.co_filename, frame.f_lineno or 0, code.co_name, scope.path)
    return known[1]


def here(queue: Queue) -> Origin:
    """For the dispatch that this thread is making, unless that is an eager launch."""
    place = context.place
    origin = place.origin = place.scope.site or site_above(2, place.scope), queue.new_serial(), place.forward
    return origin


class named:
    """Inside the block, a trace files this thread's dispatches under `name`, below whatever name they had."""

    __slots__ = ("_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        outer = self._outer = context.place.scope
        context.place.scope = Scope(f"{outer.path}.{self._name}" if outer.path else self._name, None, outer.paths)

    def __exit__(self, *exception: object) -> None:
        context.place.scope = self._outer
