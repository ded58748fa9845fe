"""Gives each call of a module its Scope, whose path is such as ResNet.layer1.0.conv1. Traces group dispatches by it.

Modules are looked up by id, since a module need not be hashable. Each entry is removed when its module dies, before
another module can get the same id.
"""

import functools
import weakref
from types import FrameType
from typing import Any

from pumice.engine.hooks.context import TOP, Scope
from pumice.engine.hooks.locations import is_internal, scope_named

# For each outermost module and the path that it was called under: its modules' scopes, and a weak reference to it.
_models: dict[tuple[int, str], tuple[dict[int, Scope], object]] = {}


def forget_models() -> None:
    """Call this when a module gains or loses a child, or may have been given another forward."""
    _models.clear()
    TOP.calls.clear()
    scope_named.cache_clear()


def scope_of(module: Any, outer: Scope, caller: FrameType) -> Scope:
    """The scope for a call from that frame. It is kept in `outer.calls`, where Module.__call__ looks first."""
    own = outer.modules.get(id(module)) or _scopes_in(module, outer.path)[id(module)]
    scope, code = Scope(own.path, own.modules), caller.f_code
    # Pumice's own layers hold no line of the user's, so all their dispatches have the line that called them.
    if str(getattr(module.forward, "__module__", "")).startswith("pumice.ml.nn."):
        if outer.location is not None:
            scope.location = *outer.location[:3], own.path
        elif not is_internal[code.co_filename]:
            scope.location = code.co_filename, caller.f_lineno or 0, code.co_name, own.path
    if scope.location is None:  # These are shared, or a module that calls itself would get ever more scopes.
        scope.calls = own.calls
    scope.caller, scope.owner = code, _remove_on_death(module, outer.calls, id(module))
    outer.calls.setdefault(id(module), {})[caller.f_lasti] = scope
    return scope


def _scopes_in(model: Any, outer: str) -> dict[int, Scope]:
    if (known := _models.get(key := (id(model), outer))) is None:
        root = f"{outer}.{type(model).__name__}" if outer else type(model).__name__
        scopes: dict[int, Scope] = {}
        for name, module in model.named_modules():
            scope = scopes[id(module)] = Scope(f"{root}.{name}" if name else root, scopes)
            scope.owner = _remove_on_death(module, scopes, id(module))
        known = _models[key] = scopes, _remove_on_death(model, _models, key)
    return known[0]


def _remove_on_death(module: Any, table: dict[Any, Any], key: object) -> object:
    """Remove the entry when the module dies. The caller must keep the returned weak reference. Its callback runs no
    Python code, because Ctrl-C inside one would be lost."""
    return weakref.ref(module, functools.partial(table.pop, key))
