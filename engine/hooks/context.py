"""The state of each thread: its engine, its capture, its hooks, and its position in the user's model."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

from pumice.engine.hooks.hook import Hook
from pumice.engine.ir.dispatch import Origin

AnyHook = TypeVar("AnyHook", bound=Hook)


class Position:
    """Where a thread is in the user's model. It is one object because each thread-local attribute is slow to read."""

    __slots__ = ("caller", "forward", "modules", "origin", "path")

    def __init__(self) -> None:
        self.path = ""  # of the module or node that is running
        self.modules: Mapping[int, tuple[str, bool, object]] = {}  # see ml/core/module_paths.py
        self.caller: FrameType | None = None  # inside one of Pumice's own layers, the frame that called it
        self.forward = -1  # the serial of the dispatch whose backward is running
        self.origin: Origin | None = None  # of the latest dispatch that was made under a hook or a capture


class _Context(threading.local):
    # Captures and engines belong to higher layers, so their types cannot be named here.
    recording: Any = None
    engine: Any = None  # of the innermost `with Engine()`
    outer_engines: tuple[Any, ...] = ()
    hooks: tuple[Hook, ...] = ()
    stepwise: tuple[Hook, ...] = ()  # those of the hooks that must see values

    def __init__(self) -> None:
        self.position = Position()


context = _Context()
# These sets are empty unless some thread is recording, or has hooks. Hot paths test them before the slower `context`.
recordings: set[int] = set()
hooked: set[object] = set()


def set_default_hook(hook: Hook) -> None:
    """Every thread starts with this hook from now on, and so does the calling thread."""
    _Context.hooks = context.hooks = (hook,)
    _Context.stepwise = context.stepwise = (hook,) if hook.stepwise else ()
    hooked.add(_Context)


@contextlib.contextmanager
def only_hooks(*hooks: Hook) -> Iterator[None]:
    """Inside the block this thread has these hooks and no others."""
    outer, token = (context.hooks, context.stepwise), object()
    try:
        if hooks:
            hooked.add(token)
        context.hooks, context.stepwise = hooks, tuple(hook for hook in hooks if hook.stepwise)
        yield
    finally:
        context.hooks, context.stepwise = outer
        hooked.discard(token)


@contextlib.contextmanager
def observe(hook: AnyHook) -> Iterator[AnyHook]:
    """Add a hook to this thread inside the block."""
    with only_hooks(*context.hooks, hook):
        yield hook
