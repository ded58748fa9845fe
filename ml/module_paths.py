"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import sys
import weakref
from typing import Any, NamedTuple

from pumice.engine.dispatch import Site
from pumice.engine.origins import is_inside, site_above
from pumice.engine.place import Scope
from pumice.ml.guards import Changes


class _Model(NamedTuple):
    """What is known of an outermost module, until any module changes."""

    changes: int
    path: str
    paths: dict[int, str]
    scopes: dict[Site | None, Scope]


_models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()


def scope_of(module: Any, outer: Scope) -> Scope:
    """For Module.__call__, while its thread is being traced or captured, when `outer` has guessed wrong."""
    if (path := outer.paths.get(id(module))) is None:
        return _outermost(module, outer)
    caller = sys._getframe(2)
    scope = outer.inner.get(key := (id(module), caller.f_lasti))
    if scope is None or scope.module() is not module or not (scope.code is None or scope.code is caller.f_code):
        scope = Scope(path, _site(module, outer, path, 3), outer.paths)
        if scope.site and not outer.site:
            if is_inside[caller.f_code.co_filename]:
                return scope  # the line that called one of our own functions may be another one next time
            scope.code, scope.instruction = caller.f_code, caller.f_lasti
        scope.module, outer.inner[key] = weakref.ref(module), scope
    if outer.last.module() is not None:
        outer.last.next = scope
    outer.last = scope
    return scope


def _outermost(module: Any, outer: Scope) -> Scope:
    path = f"{outer.path}.{type(module).__name__}" if outer.path else type(module).__name__
    model = _models.get(module)
    if model is None or model.changes != Changes.count or model.path != path:
        paths = {id(inner): f"{path}.{name}" if name else path for name, inner in module.named_modules()}
        model = _models[module] = _Model(Changes.count, path, paths, {})
    site = _site(module, outer, path, 4)
    return model.scopes.get(site) or model.scopes.setdefault(site, Scope(path, site, model.paths))


def _site(module: Any, outer: Scope, path: str, depth: int) -> Site | None:
    """Walking the frames from each dispatch is slow, and inside one of our own layers it always ends at the caller."""
    if not str(getattr(module.forward, "__module__", "")).startswith("pumice.ml.nn."):
        return None
    return (*outer.site[:3], path) if outer.site else site_above(depth, path)
