"""The state of each thread: its engine, its capture, its hooks, and its position in the user's model."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pumice.engine.hooks.hook import Hook, Pending
from pumice.engine.ir.dispatch import Origin, SourceLocation

AnyHook = TypeVar("AnyHook", bound=Hook)


class Scope:
    """A module or a node that is running. Scopes are made once and reused, so that entering one costs little."""

    __slots__ = ("caller", "calls", "location", "modules", "owner", "path")

    def __init__(self, path: str, modules: "dict[int, Scope]", location: SourceLocation | None = None) -> None:
        self.path = path
        self.modules = modules  # the scope of each module of the running model, by id
        self.owner: object = None  # a weak reference to the module, which takes this scope out of its table
        self.location = location  # of all its dispatches, if it is known in advance
        # The scopes entered from this one, by the module's id and the call's offset in its `caller`, a code object.
        self.calls: dict[int, dict[int, Scope]] = {}
        self.caller: object = None


TOP = Scope("", {})


class Position:
    """Where a thread is in the user's model, and who watches it.

    All that a traced launch needs is in this one object, because each thread-local attribute is slow to read.
    """

    __slots__ = ("batch", "forward", "hooks", "origin", "pending", "scope", "stepwise")

    def __init__(self) -> None:
        self.scope = TOP
        self.forward = -1  # the serial of the dispatch whose backward is running
        self.origin: Origin | None = None  # of the latest dispatch that was made under a hook or a capture
        self.set_hooks(_default_hooks)

    def set_hooks(self, hooks: Sequence[Hook]) -> None:
        # While this list of programs is a queue's batch, eager launches go to `pending`. See Hook.launched_eagerly.
        self.batch: Sequence[object] = ()
        self.pending: Pending = []
        self.hooks, self.stepwise = tuple(hooks), tuple(hook for hook in hooks if hook.stepwise)


class _Context(threading.local):
    # Captures and engines belong to higher layers, so their types cannot be named here.
    tracer: Any = None  # of the capture that is being recorded
    engine: Any = None  # of the innermost `with Engine()`
    outer_engines: tuple[Any, ...] = ()

    def __init__(self) -> None:
        self.position = Position()

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return self.position.hooks

    @property
    def stepwise(self) -> tuple[Hook, ...]:
        """Those of the hooks that must see values."""
        return self.position.stepwise


_default_hooks: list[Hook] = []
context = _Context()
# These sets are empty unless some thread is recording, or has hooks. Hot paths test them before the slower `context`.
recordings: set[int] = set()
hooked: set[object] = set()


def set_default_hook(hook: Hook) -> None:
    """Every thread starts with this hook from now on, and so does the calling thread."""
    _default_hooks[:] = [hook]
    context.position.set_hooks(_default_hooks)
    hooked.add(_Context)


@contextlib.contextmanager
def only_hooks(*hooks: Hook) -> Iterator[None]:
    """Inside the block this thread has these hooks and no others."""
    outer, token = context.hooks, object()
    try:
        if hooks:
            hooked.add(token)
        context.position.set_hooks(hooks)
        yield
    finally:
        context.position.set_hooks(outer)
        hooked.discard(token)


@contextlib.contextmanager
def observe(hook: AnyHook) -> Iterator[AnyHook]:
    """Add a hook to this thread inside the block."""
    with only_hooks(*context.hooks, hook):
        yield hook
