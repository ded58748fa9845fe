"""Says whose code is followed: the user's and most libraries', but not Pumice's, nor that of logging."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

from pumice.ml.transforms.state.places import (
    is_a,
)

# Packages that keep no state that a result depends on. What they call back is followed.
_TRANSPARENT = frozenset((
    "pumice", "contextlib", "weakref", "_weakrefset", "abc", "typing", "enum", "re", "sre_compile", "sre_parse",
    "inspect", "threading", "concurrent", "unittest", "pkgutil", "copyreg",
))  # fmt: skip
# Packages that report or import. Nothing that happens inside a call to them is followed.
QUIET = frozenset((
    "logging", "warnings", "_warnings", "_py_warnings", "traceback", "linecache", "pprint", "tqdm", "rich", "loguru",
    "queue", "importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport", "pdb", "bdb", "pydevd",
    "_pydevd_bundle", "debugpy", "coverage", "IPython", "ipykernel", "colorama", "_pytest", "structlog",
))  # fmt: skip
TAKING = "get", "get_nowait"  # Putting something in a queue is quiet, and these methods are not.


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_transparent(module: Any) -> bool:
    return str(module).partition(".")[0] in _TRANSPARENT


def is_followed(function: Any) -> bool:
    return type(function) is types.FunctionType and not is_transparent(function.__globals__.get("__name__"))


def is_quiet(value: Any) -> bool:
    """Whether it is a logger, say, or a function of a quiet package."""
    if value is print or value is sys.stdout or value is sys.stderr:
        return True
    if type(value) in (types.MethodType, types.BuiltinMethodType) and not is_a(value.__self__, types.ModuleType):
        value = value.__self__
        return value is sys.stdout or value is sys.stderr or is_quiet(type(value))
    named = value if is_a(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    return str(named.__module__).partition(".")[0] in QUIET
