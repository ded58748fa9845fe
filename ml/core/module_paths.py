"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import functools
import weakref
from types import FrameType
from typing import Any

from pumice.engine.hooks.context import context

# The path of each module in a model, by id since a module need not be hashable. The weak reference beside the path
# removes the entry when the module dies, before another module can get its id.
_Paths = dict[int, tuple[str, object]]
# The same for each outermost module, by its id and the path that it was called under.
_models: dict[tuple[int, str], tuple[_Paths, object]] = {}


def forget_models() -> None:
    """Call this when a module gains or loses a child."""
    _models.clear()


def call_in_scope(module: Any, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the module's forward under the module's path. `caller` is the frame that called the module."""
    position, forward = context.position, module.forward
    path, modules, outer_caller = position.path, position.modules, position.caller
    try:
        if (found := modules.get(id(module))) is None:
            position.modules = _paths_in(module, path)
            found = position.modules[id(module)]
        position.path = found[0]
        # Pumice's own layers hold no line of the user's, so the search for one can start at their caller.
        position.caller = (outer_caller or caller) if _is_built_in(getattr(forward, "__module__", None)) else None
        return forward(*args, **kwargs)
    finally:
        position.path, position.modules, position.caller = path, modules, outer_caller


@functools.lru_cache(maxsize=1024)
def _is_built_in(python_module: str | None) -> bool:
    return str(python_module).startswith("pumice.ml.nn.")


def _paths_in(model: Any, outer: str) -> _Paths:
    if (known := _models.get(key := (id(model), outer))) is None:
        root = f"{outer}.{type(model).__name__}" if outer else type(model).__name__
        paths: _Paths = {}
        for name, module in model.named_modules():
            paths[id(module)] = f"{root}.{name}" if name else root, _remove_on_death(module, paths, id(module))
        known = _models[key] = paths, _remove_on_death(model, _models, key)
    return known[0]


def _remove_on_death(module: Any, table: dict[Any, Any], key: object) -> object:
    # The callback runs no Python code, because Ctrl-C inside one would be lost.
    return weakref.ref(module, functools.partial(table.pop, key))
