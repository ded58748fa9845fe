"""Where a SemanticDispatch came from: the user's line, the module or node, and for a backward its forward."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import TYPE_CHECKING

from pumice.engine.hooks.context import context
from pumice.engine.hooks.place import Scope, scope_named
from pumice.engine.hooks.shortcuts import remember, shortcut

if TYPE_CHECKING:
    from pumice.engine.ir.dispatch import Origin, Site
    from pumice.engine.vulkan.queue import Queue

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INSIDE = tuple(os.path.join(_PACKAGE, part, "") for part in ("engine", "ml"))
_OWN_FRAMES = 2  # at least, between the user and a dispatch. Each frame is slow to look at.


class _Files(dict[str, bool]):
    """Whether a file lies between the user's code and the engine. Decorators put contextlib there."""

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(_INSIDE) or os.path.basename(name) == "contextlib.py"
        return self[name]


is_inside = _Files()


def site_from(frame: FrameType, scope: Scope, keep: bool = False) -> Site:
    """The user's nearest line, from that frame outwards."""
    while is_inside[(code := frame.f_code).co_filename] and (outer := frame.f_back) is not None:
        if keep:
            remember(frame, None, None, None)
        frame = outer
    site = code.co_filename, frame.f_lineno or 0, code.co_name, scope.path
    if keep:
        remember(frame, scope, None, site)
    return site


@shortcut("note_launch", sys._getframe, (_OWN_FRAMES,))
def note_launch(queue: Queue, has_backward: bool) -> None:
    """For Engine.run: tell this thread's listeners of the eager launch that it has just made."""
    place, listeners = context.place, context.listeners
    if not listeners:
        return
    site = place.scope.site or site_from(sys._getframe(1 + _OWN_FRAMES), place.scope, keep=len(listeners) == 1)
    serial = queue.serial + len(queue.programs)
    if has_backward:
        place.origin = site, serial, place.forward
    for listener in listeners:
        notes = listener.noted(queue, site if place.forward < 0 else (site, serial - place.forward))
        if notes is not None and len(listeners) == 1:
            place.notes, place.queue = notes, queue


def here(queue: Queue) -> Origin:
    """For the dispatch that this thread is making, unless that is an eager launch."""
    place = context.place
    site = place.scope.site or site_from(sys._getframe(1 + _OWN_FRAMES), place.scope)
    origin = place.origin = site, queue.new_serial(), place.forward
    return origin


class named:
    """Inside the block, a trace files this thread's dispatches under `name`, below whatever name they had."""

    __slots__ = ("_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        outer = self._outer = context.place.scope
        context.place.scope = scope_named(outer, self._name)

    def __exit__(self, *exception: object) -> None:
        context.place.scope = self._outer
