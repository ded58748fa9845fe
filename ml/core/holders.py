"""Tracks which Matrices refer to the result of each operator that a capture has recorded.

In eager code, reference counts tell that. A recording holds every storage itself, so here the Matrices are listed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Protocol

from pumice.engine.hooks.context import context
from pumice.engine.ir.storage import Storage, View


class Holder(Protocol):
    _view: View


# Each key removes its own entry. A WeakKeyDictionary would do that in Python code, where Ctrl-C is lost.
_holders: dict[weakref.ref[Storage], list[weakref.ref[Holder]]] = {}


def follow(outputs: Sequence[Holder]) -> None:
    for y in outputs:
        _holders[weakref.ref(y._view.storage, _holders.pop)] = [weakref.ref(y)]


def add(x: Holder) -> None:
    if (known := _holders.get(weakref.ref(x._view.storage))) is not None:
        known.append(weakref.ref(x))


def count(storage: Storage) -> int | None:
    """How many Matrices refer to a storage, or None if the caller can see it too, as with an argument or a weight."""
    if storage.tracer is not context.tracer or (known := _holders.get(weakref.ref(storage))) is None:
        return None
    known[:] = [one for one in known if (x := one()) is not None and x._view.storage is storage]
    return len(known)
