"""Pumice runs and trains neural networks on any GPU, through Vulkan. What `__all__` lists is public."""

import ast as _ast
import importlib as _importlib
import os as _os

# In a checkout, pumice/engine, ml and shaders are symlinks. Without the right to make those, git writes text files.
if _os.path.isfile(_os.path.join(__path__[0], "engine")):
    __path__.append(_os.path.dirname(__path__[0]))

_importlib.import_module("pumice.ml")  # Matrix and its methods, which every program uses

# Importing everything takes longer than opening a GPU does, so each name is imported when it is first asked for.
with open(_os.path.join(__path__[0], "__init__.pyi"), "rb") as _stub:
    _imports = [node for node in _ast.parse(_stub.read()).body if isinstance(node, _ast.ImportFrom)]
_HOMES = {alias.name: node.module for node in _imports for alias in node.names}
__all__ = sorted(_HOMES.keys() - {"__version__"})


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


if _os.environ.get("PUMICE_TRACE"):
    _importlib.import_module("pumice.tracing.environment").trace_from_environment()
