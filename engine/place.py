"""Where in the user's model a thread is. A traced program reads this for each module and each operator."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

from pumice.engine.dispatch import Site
from pumice.engine.listener import Listener


class Scope:
    """The call of a module, or a node, as a trace files it. Those of a model's modules are made once and kept."""

    __slots__ = ("code", "inner", "instruction", "last", "module", "next", "path", "paths", "site")

    def __init__(self, path: str, site: Site | None, paths: dict[int, str]) -> None:
        self.path = path
        self.site = site  # of every dispatch, in a module that has no line of the user's
        self.paths = paths  # by id, of the modules inside the outermost one that is being called
        # What a kept scope is for: the module, held weakly, and the instruction that calls it if that is its site.
        self.module: Callable[[], object] = type(None)
        self.code: CodeType | None = None
        self.instruction = -1
        self.inner: dict[tuple[int, int], Scope] = {}  # by the module's id and the instruction
        # A model calls its layers in the same order each time, and checking a guess is quicker than a lookup.
        self.last = self.next = _NO_GUESS  # the latest inner scope, and the one that came after this


_NO_GUESS = Scope.__new__(Scope)
Scope.__init__(_NO_GUESS, "", None, {})


class Place:
    """An object of its own, since each attribute of a thread-local is slow to reach."""

    __slots__ = ("forward", "listeners", "origin", "scope")

    def __init__(self) -> None:
        self.scope = Scope("", None, {})
        self.listeners: tuple[Listener, ...] = ()  # the context's
        self.origin: tuple[Any, ...] = ()  # starts with the last one that was noted
        self.forward = -1  # the serial of the operator whose backward is running
