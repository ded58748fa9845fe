"""Attributes of Matrices, modules and optimizers that a recording depends on. If one changes, it is recorded again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any


class Changes:
    """Counts changes to anything that may be guarded. While the count stands still, no guard needs checking."""

    count = 0


def changed(_reference: object = None) -> None:
    Changes.count += 1


class Guards:
    def __init__(self) -> None:
        self._values: dict[tuple[int, str], tuple[weakref.ref[Any], Callable[[Any], Any], Any]] = {}
        self._checked_at = -1
        self.held_at = -1  # the latest count of changes at which they held

    def add(self, owner: object, attribute: str) -> None:
        """Require that the attribute keeps its value, and its owner lives. Whoever sets it must call `changed`."""
        key = id(owner), attribute
        if key not in self._values:
            self._values[key] = weakref.ref(owner, changed), attrgetter(attribute), getattr(owner, attribute)

    def has(self, owner: object, attribute: str) -> bool:
        return (id(owner), attribute) in self._values

    def narrow(self, attribute: str, applies: Callable[[Any], bool], read: Callable[[Any], Any]) -> None:
        """For the owners to which it `applies`, guard what `read` gives now, in place of the attribute."""
        for key, (reference, _, _) in self._values.items():
            if key[1] == attribute and (owner := reference()) is not None and applies(owner):
                self._values[key] = reference, read, read(owner)

    def lost(self) -> bool:
        """Whether an owner is gone, so that the guards can never hold again."""
        return any(reference() is None for reference, _, _ in self._values.values())

    def hold(self) -> bool:
        if self._checked_at != (count := Changes.count):
            held = all(
                (owner := reference()) is not None and read(owner) == value
                for reference, read, value in self._values.values()
            )
            self.held_at, self._checked_at = count if held else -1, count
        return self.held_at == count
