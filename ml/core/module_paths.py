"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import weakref
from types import FrameType
from typing import Any, NamedTuple

from pumice.engine.hooks.context import context
from pumice.engine.hooks.origins import is_inside, site_from
from pumice.engine.hooks.place import Scope
from pumice.engine.hooks.shortcuts import forget, remember, shortcut


class _Model(NamedTuple):
    """What is known of an outermost module, until one of its modules dies or any module gains or loses a child."""

    modules: list[weakref.ref[Any]]
    scope: Scope  # whose inner ones are those of its calls


_models: dict[tuple[int, str], _Model] = {}  # by id, since a module need not have a hash, and by path
_generation = object()


def forget_models(only: tuple[int, str] | None = None) -> None:
    global _generation, _models
    # Another thread may run between these lines, so what is dropped watches its modules until `forget` has run.
    if only is None:
        _dropped, _models = _models, {}
    else:
        _one = _models.pop(only, None)
    _generation = object()
    forget()


@shortcut("call_in_scope")
def call_in_scope(module: Any, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For Module.__call__, while this thread is capturing or any is traced."""
    place = context.place
    outer = place.scope
    try:
        if place.is_traced or context.recording is not None:
            place.scope = _scope_of(module, outer, caller)
        return module.forward(*args, **kwargs)
    finally:
        place.scope = outer


def _scope_of(module: Any, outer: Scope, caller: FrameType) -> Scope:
    generation = _generation
    home = outer if id(module) in outer.paths else _outermost(module, outer.below(type(module).__name__))
    path, site = home.paths[id(module)], None
    # Walking the frames from each dispatch is slow, and inside one of our own layers it always ends at the caller.
    if str(getattr(module.forward, "__module__", "")).startswith("pumice.ml.nn."):
        site = (*(outer.site or site_from(caller, outer))[:3], path)
    scope = home.inner.get((path, site)) or home.inner.setdefault((path, site), Scope(path, site, home.paths))
    # The line that called one of our own functions may be another one next time.
    if context.recording is None and (site is None or outer.site or not is_inside[caller.f_code.co_filename]):
        remember(caller, outer, module, scope)
    if generation is not _generation:  # the model may have been forgotten meanwhile, and then nothing sees it die
        forget_models()
    return scope


def _outermost(module: Any, path: str) -> Scope:
    if (model := _models.get(key := (id(module), path))) is None:
        named = list(module.named_modules())
        paths = {id(inner): f"{path}.{name}" if name else path for name, inner in named}
        modules = [weakref.ref(inner, lambda _: forget_models(key)) for _, inner in named]
        model = _models[key] = _Model(modules, Scope(path, None, paths))
    return model.scope
