"""What each thread is in the middle of."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from pumice.engine.hooks.listener import Listener, Observer
from pumice.engine.hooks.place import Place

if TYPE_CHECKING:
    from pumice.engine.passes.recording import Recording
    from pumice.engine.runtime.engine import Engine

AnyObserver = TypeVar("AnyObserver", bound=Observer)


class _Context(threading.local):
    recording: Recording | None = None
    observers: tuple[Observer, ...] = ()
    listeners: tuple[Listener, ...] = ()
    engine: Engine | None = None  # of the innermost `with Engine()`
    outer_engines: tuple[Engine | None, ...] = ()

    def __init__(self) -> None:
        self.place = Place()
        self.listen(self.listeners)

    def listen(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners, self.place.is_traced, self.place.queue = listeners, bool(listeners), None


context = _Context()
# The id of each Recording that has not ended, on any thread. Hot paths test this before the slower `context`.
recordings: set[int] = set()
# Likewise, something for each block that has listeners, or observers.
listening: set[object] = set()
observing: set[object] = set()


def set_defaults(listeners: tuple[Listener, ...], observers: tuple[Observer, ...]) -> None:
    """What every thread starts with."""
    _Context.listeners, _Context.observers = listeners, observers
    context.listen(listeners)
    context.observers = observers
    _announce(_Context, listeners, observers)


def _announce(block: object, listeners: tuple[Listener, ...], observers: tuple[Observer, ...]) -> None:
    (listening.add if listeners else listening.discard)(block)
    (observing.add if observers else observing.discard)(block)


@contextlib.contextmanager
def attended(listeners: tuple[Listener, ...], observers: tuple[Observer, ...]) -> Iterator[None]:
    """Inside the block this thread has these, and no others."""
    outer, block = (context.listeners, context.observers), object()
    try:
        _announce(block, listeners, observers)
        context.listen(listeners)
        context.observers = observers
        yield
    finally:
        context.listen(outer[0])
        context.observers = outer[1]
        _announce(block, (), ())


@contextlib.contextmanager
def observe(observer: AnyObserver) -> Iterator[AnyObserver]:
    with attended(context.listeners, (*context.observers, observer)):
        yield observer
