"""Where in the user's model a thread is. native/shortcuts.cpp reads these classes too, by their fields' names."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from pumice.engine.ir.dispatch import Origin, Site

if TYPE_CHECKING:
    from pumice.engine.hooks.listener import Note
    from pumice.engine.vulkan.queue import Queue


class Scope:
    """The call of a module, or a node, as a trace files it. Those of a traced model are made once and kept."""

    __slots__ = ("inner", "path", "paths", "site")

    def __init__(self, path: str, site: Site | None, paths: dict[int, str]) -> None:
        self.path = path
        self.site = site  # of every dispatch, in a module that has no line of the user's
        self.paths = paths  # by id, of the modules inside the outermost one that is being called
        self.inner: dict[tuple[str, Site | None], Scope] = {}

    def below(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


TOP = Scope("", None, {})


@functools.lru_cache(maxsize=4096)
def scope_named(outer: Scope, name: str) -> Scope:
    return Scope(outer.below(name), None, outer.paths)


class Place:
    """An object of its own, since each attribute of a thread-local is slow to reach."""

    __slots__ = ("forward", "is_traced", "notes", "origin", "queue", "scope")

    def __init__(self) -> None:
        self.scope = TOP
        self.is_traced = False
        # If the thread has just one listener: the queue of its last eager launch, and where that one's notes are kept.
        self.queue: Queue | None = None
        self.notes: list[Note | None] = []
        self.origin: Origin | None = None  # of the last dispatch, if it may need a gradient
        self.forward = -1  # the serial of the operator whose backward is running
