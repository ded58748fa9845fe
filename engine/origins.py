"""Where a SemanticDispatch came from: the user's line, the module or node, and for a backward its forward."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from pumice.engine.context import context
from pumice.engine.place import Place, Scope

if TYPE_CHECKING:
    from pumice.engine.dispatch import Origin, Site
    from pumice.engine.listener import Note
    from pumice.engine.queue import Queue

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INSIDE = tuple(os.path.join(_PACKAGE, part, "") for part in ("engine", "ml"))
_METHODS = os.path.join(_PACKAGE, "ml", "matrix.py")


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


def note_of(place: Place, queue: Queue) -> Note:
    """For Engine.run, of the eager launch that it has just made."""
    if (site := place.scope.site) is None:
        # Each frame is slow to look at. Most calls outside a layer are such as `x + y`, whose method is five frames up.
        try:
            method = sys._getframe(5)
            if method.f_code.co_filename == _METHODS and (caller := method.f_back) is not None:
                code, known = place.scope.lines[caller.f_lasti]
                site = known if code is caller.f_code else None
        except (ValueError, KeyError):  # there are fewer frames, or the line is new
            pass
        site = site or site_above(3, place.scope)
    serial = queue.serial + len(queue.programs)
    place.origin = site, serial, place.forward
    return site if place.forward < 0 else (site, serial - place.forward)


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
