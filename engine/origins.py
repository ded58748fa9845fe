"""Where a SemanticDispatch came from: the user's line, the module or node, and for a backward its forward."""

from __future__ import annotations

import itertools
import os
import sys
from typing import TYPE_CHECKING

from pumice.engine.context import context

if TYPE_CHECKING:
    from pumice.engine.dispatch import Origin

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INSIDE = tuple(os.path.join(_PACKAGE, part, "") for part in ("engine", "ml"))
_serials = itertools.count()


class _Files(dict[str, bool]):
    """Whether a file lies between the user's code and the engine. Decorators put contextlib there."""

    def __missing__(self, name: str) -> bool:
        self[name] = name.startswith(_INSIDE) or os.path.basename(name) == "contextlib.py"
        return self[name]


_is_inside = _Files()


def here() -> Origin:
    """For the dispatch that this thread is making. A backward has the module path of its forward."""
    frame = sys._getframe(2)
    while _is_inside[frame.f_code.co_filename] and frame.f_back:
        frame = frame.f_back
    code, forward = frame.f_code, context.forward
    path, link = (context.path, -1) if forward is None else (forward[0][3], forward[1])
    origin = context.origin = (code.co_filename, frame.f_lineno or 0, code.co_name, path), next(_serials), link
    return origin


class named:
    """Inside the block, a trace files this thread's dispatches under `name`, below whatever name they had."""

    __slots__ = ("_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._outer = outer = context.path
        context.path = f"{outer}.{self._name}" if outer else self._name

    def __exit__(self, *exception: object) -> None:
        context.path = self._outer
