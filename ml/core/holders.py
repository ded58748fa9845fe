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


_holders: weakref.WeakKeyDictionary[Storage, list[weakref.ref[Holder]]] = weakref.WeakKeyDictionary()


def follow(outputs: Sequence[Holder]) -> None:
    for y in outputs:
        _holders[y._view.storage] = [weakref.ref(y)]


def add(x: Holder) -> None:
    if (known := _holders.get(x._view.storage)) is not None:
        known.append(weakref.ref(x))


def count(storage: Storage) -> int | None:
    """How many Matrices refer to a storage, or None if the caller can see it too, as with an argument or a weight."""
    if storage.recording is not context.recording or (known := _holders.get(storage)) is None:
        return None
    known[:] = [one for one in known if (x := one()) is not None and x._view.storage is storage]
    return len(known)
