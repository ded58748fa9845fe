"""What each thread is in the middle of."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from pumice.engine.dispatch import Observer
from pumice.engine.listener import Listener
from pumice.engine.place import Place

if TYPE_CHECKING:
    from pumice.engine.engine import Engine
    from pumice.engine.recording import Recording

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
        self.listeners, self.place.notes = listeners, listeners[0].notes if len(listeners) == 1 else {}
        self.traced = self.place if listeners else None  # the test and the answer, in one lookup


context = _Context()
# The id of each Recording that has not ended, on any thread. Hot paths test this before the slower `context`.
recordings: set[int] = set()


def set_defaults(listeners: tuple[Listener, ...], observers: tuple[Observer, ...]) -> None:
    """What every thread starts with."""
    _Context.listeners, _Context.observers = listeners, observers
    context.listen(listeners)


@contextlib.contextmanager
def attended(listeners: tuple[Listener, ...], observers: tuple[Observer, ...]) -> Iterator[None]:
    """Inside the block this thread has these, and no others."""
    outer = context.listeners, context.observers
    try:
        context.listen(listeners)
        context.observers = observers
        yield
    finally:
        context.listen(outer[0])
        context.observers = outer[1]


@contextlib.contextmanager
def observe(observer: AnyObserver) -> Iterator[AnyObserver]:
    outer, context.observers = context.observers, (*context.observers, observer)
    try:
        yield observer
    finally:
        context.observers = outer
