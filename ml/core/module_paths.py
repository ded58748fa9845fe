"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import functools
import sys
import weakref
from typing import Any

from pumice.engine.hooks.context import context

# For each module in a model, by id since a module need not be hashable: its path, whether it is one of Pumice's own
# layers, and a weak reference that removes the entry when the module dies, before another module can get its id.
_Paths = dict[int, tuple[str, bool, object]]
# The same for each outermost module, by its id and the path that it was called under.
_models: dict[tuple[int, str], tuple[_Paths, object]] = {}


def forget_models() -> None:
    """Call this when a module gains or loses a child, or may have been given another forward."""
    _models.clear()


def call_in_scope(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For Module.__call__: call the module's forward under the module's path."""
    position = context.position
    path, modules, caller = position.path, position.modules, position.caller
    try:
        if (found := modules.get(id(module))) is None:
            position.modules = _paths_in(module, path)
            found = position.modules[id(module)]
        position.path, is_built_in, _ = found
        if not is_built_in:
            position.caller = None
        elif caller is None:  # Pumice's own layers hold no line of the user's, so the search can start above them.
            try:
                position.caller = sys._getframe(2)
            except ValueError:  # No Python code called the module.
                position.caller = sys._getframe()
        return module.forward(*args, **kwargs)
    finally:
        position.path, position.modules, position.caller = path, modules, caller


def _paths_in(model: Any, outer: str) -> _Paths:
    if (known := _models.get(key := (id(model), outer))) is None:
        root = f"{outer}.{type(model).__name__}" if outer else type(model).__name__
        paths: _Paths = {}
        for name, module in model.named_modules():
            is_built_in = str(getattr(module.forward, "__module__", "")).startswith("pumice.ml.nn.")
            path = f"{root}.{name}" if name else root
            paths[id(module)] = path, is_built_in, _remove_on_death(module, paths, id(module))
        known = _models[key] = paths, _remove_on_death(model, _models, key)
    return known[0]


def _remove_on_death(module: Any, table: dict[Any, Any], key: object) -> object:
    # The callback runs no Python code, because Ctrl-C inside one would be lost.
    return weakref.ref(module, functools.partial(table.pop, key))
