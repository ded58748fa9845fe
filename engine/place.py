"""Where in the user's model a thread is. A traced program reads this for each module and each operator."""

from __future__ import annotations

from types import CodeType
from typing import TYPE_CHECKING

from pumice.engine.dispatch import Origin, Site

if TYPE_CHECKING:
    from pumice.engine.listener import Note
    from pumice.engine.queue import Queue


class Scope:
    """The call of a module, or a node, as a trace files it. Those of a traced model are made once and kept."""

    __slots__ = ("code", "inner", "instruction", "lines", "other", "others", "path", "paths", "site")

    def __init__(self, path: str, site: Site | None, paths: dict[int, str]) -> None:
        self.path = path
        self.site = site  # of every dispatch, in a module that has no line of the user's
        self.paths = paths  # by id, of the modules inside the outermost one that is being called
        self.inner: dict[object, Scope] = {}  # by module
        self.lines: dict[int, tuple[CodeType, Site]] = {}  # without a site: the last one at each instruction
        # If the site is the caller's line: the instruction that calls, and a scope of the same module for another one.
        self.code: CodeType | None = None
        self.instruction = -1
        self.other: Scope | None = None
        self.others = 0  # in that chain


class Place:
    """An object of its own, since each attribute of a thread-local is slow to reach."""

    __slots__ = ("forward", "notes", "origin", "scope")

    def __init__(self) -> None:
        self.scope = Scope("", None, {})
        self.notes: dict[Queue, list[Note | None]] = {}  # those of the thread's listener, if it has just one
        self.origin: Origin | None = None  # of the last dispatch, if it may need a gradient
        self.forward = -1  # the serial of the operator whose backward is running
