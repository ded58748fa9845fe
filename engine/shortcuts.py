"""Native stand-ins for the Python that a trace runs at each layer and each operator. See native/shortcuts.cpp."""

import ctypes as ct
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from pumice.engine import bridge
from pumice.engine.context import context, listening, recordings
from pumice.engine.dispatch import Site
from pumice.engine.place import Place, Scope
from pumice.engine.queue import Queue

General = TypeVar("General")


@functools.cache
def _library() -> ct.PyDLL | None:
    if sys.implementation.name != "cpython" or "free-threading" in sys.version:
        return None
    try:
        library = ct.PyDLL(str(bridge.PATH))
    except OSError:  # opening an Engine says why
        return None
    library.pm_python_functions.restype, library.pm_link_python.restype = ct.c_char_p, ct.c_bool
    found: dict[str, Any] = {
        name: getattr(ct.pythonapi, name, None) for name in library.pm_python_functions().decode().split()
    }
    if any(function is None and name != "PyFrame_GetLasti" for name, function in found.items()):
        return None
    addresses = (ct.c_void_p * len(found))(*(ct.cast(function, ct.c_void_p) for function in found.values()))
    known = None, True, context, listening, recordings, Place, Scope, Queue
    return library if library.pm_link_python(addresses, *map(ct.py_object, known)) else None


def shortcut(name: str, *needs: object) -> Callable[[General], General]:
    """Replaces a function by its stand-in. Outside CPython, or without its GIL, the function stays."""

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
