"""Native stand-ins for the Python that a trace runs at each layer, operator and submit. See native/shortcuts.cpp."""

import ctypes as ct
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from pumice.engine.hooks.context import context, recordings
from pumice.engine.hooks.place import Place, Scope
from pumice.engine.ir.dispatch import Site
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.queue import Queue

General = TypeVar("General")


@functools.cache
def _library() -> ct.PyDLL | None:
    # They count on the GIL, and on one context for each thread, where gevent would make one for each greenlet.
    is_by_thread = type(context).__mro__[1].__module__ == "_thread"
    if sys.implementation.name != "cpython" or "free-threading" in sys.version or not is_by_thread:
        return None
    try:
        library = ct.PyDLL(str(bridge.PATH))
        library.pm_python_functions.restype, library.pm_link_python.restype = ct.c_char_p, ct.c_bool
        names = library.pm_python_functions().decode().split()
        found: list[Any] = [
            None if name == "PyFrame_GetLasti" and sys.version_info < (3, 11) else ct.pythonapi[name] for name in names
        ]
    except (OSError, AttributeError):  # a function is missing, or the library is, and opening an Engine says so
        return None
    addresses = (ct.c_void_p * len(found))(*(ct.cast(function, ct.c_void_p) for function in found))
    known = None, True, context, recordings, Place, Scope, Queue
    return library if library.pm_link_python(addresses, *map(ct.py_object, known)) else None


def shortcut(name: str, *needs: object) -> Callable[[General], General]:
    """Replaces a function by its stand-in. Where there are none, the function stays, and traces cost more."""

    def replaced(general: General) -> General:
        if (library := _library()) is None:
            return general
        make = library[f"pm_shortcut_{name}"]
        make.restype = ct.py_object
        made: General = make(*map(ct.py_object, (general, *needs)))
        return made

    return replaced


@shortcut("remember")
def remember(frame: FrameType, scope: Scope | None, module: Any, found: Scope | Site | None) -> None:
    """Tell the stand-ins what holds whenever a frame is at this instruction again.

    In a scope, `found` is the scope of the module that it calls, or with no module its site. With neither, the frame is
    not the user's. The module is not kept alive, so `forget` must be called before it dies.
    """


@shortcut("forget")
def forget() -> None:
    """Drop all that has been remembered."""
