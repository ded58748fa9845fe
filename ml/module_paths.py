"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import sys
import weakref
from typing import Any, NamedTuple

from pumice.engine.context import context
from pumice.engine.dispatch import Site
from pumice.engine.origins import is_inside, site_above
from pumice.engine.place import Scope

_MAX_SITES = 32  # that are kept for one module, and searched in turn


class _Model(NamedTuple):
    """What is known of an outermost module, until any module changes."""

    root: weakref.ref[Any]
    outer_path: str
    paths: dict[int, str]
    scopes: dict[Site | None, Scope]


_models: dict[int, _Model] = {}  # by id, since a module need not have a hash
forget_models = _models.clear  # kept scopes hold their modules


def scope_of(module: Any, outer: Scope) -> Scope:
    """For Module.__call__, while its thread is being traced or captured, when `outer` has kept none."""
    if (path := outer.paths.get(id(module))) is None:
        scope = _outermost(module, outer)
        # Engine.run looks for a backward's forward only where there is no site.
        return scope if context.place.forward < 0 else Scope(scope.path, None, scope.paths)
    if context.place.forward >= 0:
        return Scope(path, None, outer.paths)
    scope, caller = Scope(path, _site(module, outer, path, 3), outer.paths), sys._getframe(2)
    if scope.site and not outer.site:
        if is_inside[caller.f_code.co_filename]:
            return scope  # the line that called one of our own functions may be another one next time
        scope.code, scope.instruction = caller.f_code, caller.f_lasti
    kind: Any = type(module)
    # An outermost module that calls itself must not be held by its own scopes.
    can_be_key = kind.__hash__ is object.__hash__ and id(module) not in _models
    if context.recording is None and can_be_key:
        other = outer.inner.get(module)
        if other is not None and other.others < _MAX_SITES:
            scope.other, scope.others = other, other.others + 1
        outer.inner[module] = scope
    return scope


def _outermost(module: Any, outer: Scope) -> Scope:
    model = _models.get(key := id(module))
    if model is None or model.outer_path != outer.path:
        path = f"{outer.path}.{type(module).__name__}" if outer.path else type(module).__name__
        paths = {id(inner): f"{path}.{name}" if name else path for name, inner in module.named_modules()}
        model = _models[key] = _Model(weakref.ref(module, lambda _: _models.pop(key, None)), outer.path, paths, {})
    if (scope := model.scopes.get(None)) is not None:  # the user's own, which is the same from any line
        return scope
    path = model.paths[key]
    site = _site(module, outer, path, 4)
    return model.scopes.get(site) or model.scopes.setdefault(site, Scope(path, site, model.paths))


def _site(module: Any, outer: Scope, path: str, depth: int) -> Site | None:
    """Walking the frames from each dispatch is slow, and inside one of our own layers it always ends at the caller."""
    if not str(getattr(module.forward, "__module__", "")).startswith("pumice.ml.nn."):
        return None
    return (*(outer.site or site_above(depth, outer))[:3], path)
