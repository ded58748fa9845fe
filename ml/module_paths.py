"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import weakref
from types import FrameType
from typing import Any, NamedTuple

from pumice.engine.context import context
from pumice.engine.origins import is_inside, site_from
from pumice.engine.place import Scope
from pumice.engine.shortcuts import forget, remember


class _Model(NamedTuple):
    """What is known of an outermost module, until it dies or any module gains or loses a child."""

    root: weakref.ref[Any]
    scope: Scope  # whose inner ones are those of its calls


_models: dict[int, _Model] = {}  # by id, since a module need not have a hash


def forget_models() -> None:
    _models.clear()
    forget()


def scope_of(module: Any, outer: Scope, caller: FrameType) -> Scope:
    """For Module.__call__, while its thread is being traced or captured."""
    home = outer if id(module) in outer.paths else _outermost(module, outer.below(type(module).__name__))
    path, site = home.paths[id(module)], None
    # Walking the frames from each dispatch is slow, and inside one of our own layers it always ends at the caller.
    if str(getattr(module.forward, "__module__", "")).startswith("pumice.ml.nn."):
        site = (*(outer.site or site_from(caller, outer))[:3], path)
    scope = home.inner.get((path, site)) or home.inner.setdefault((path, site), Scope(path, site, home.paths))
    # The line that called one of our own functions may be another one next time.
    if context.recording is None and (site is None or outer.site or not is_inside[caller.f_code.co_filename]):
        remember(caller, outer, module, scope)
    return scope


def _outermost(module: Any, path: str) -> Scope:
    model = _models.get(key := id(module))
    if model is None or model.scope.path != path:

        def drop(_: object) -> None:
            _models.pop(key, None)
            forget()

        paths = {id(inner): f"{path}.{name}" if name else path for name, inner in module.named_modules()}
        model = _models[key] = _Model(weakref.ref(module, drop), Scope(path, None, paths))
    return model.scope
