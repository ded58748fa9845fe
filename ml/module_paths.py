"""Gives the dispatches of a module's call that module's path, such as ResNet.layer1.0.conv1, for traces."""

import threading
import weakref
from typing import Any

from pumice.engine.context import context
from pumice.engine.origins import site_above
from pumice.ml.guards import Changes


class _Running(threading.local):
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}  # by id, of the modules inside the outermost one that is being called


_running = _Running()
_known: weakref.WeakKeyDictionary[Any, tuple[int, str, dict[int, str]]] = weakref.WeakKeyDictionary()


def forward_with_path(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Module.__call__ comes here while its thread is being traced or captured."""
    outer, outer_site, outer_paths = context.path, context.site, _running.paths
    try:
        if (path := outer_paths.get(id(module))) is None:
            path = f"{outer}.{type(module).__name__}" if outer else type(module).__name__
            _running.paths = _paths_in(module, path)
        forward = module.forward
        context.path = path
        # Walking the frames from each dispatch is slow, and inside one of our own layers it always ends at the caller.
        if not str(getattr(forward, "__module__", "")).startswith("pumice.ml.nn."):
            context.site = None
        else:
            context.site = (*outer_site[:3], path) if outer_site else site_above(2, path)
        return forward(*args, **kwargs)
    finally:
        context.path, context.site, _running.paths = outer, outer_site, outer_paths


def _paths_in(root: Any, prefix: str) -> dict[int, str]:
    known = _known.get(root)
    if known is None or known[:2] != (Changes.count, prefix):
        paths = {id(module): f"{prefix}.{name}" if name else prefix for name, module in root.named_modules()}
        known = _known[root] = Changes.count, prefix, paths
    return known[2]
