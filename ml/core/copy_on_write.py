"""The values that the tape has saved for rules with `survives_writes`. They are copied before a write in place."""

from __future__ import annotations

import threading
import weakref

from pumice.engine.ir.storage import Storage
from pumice.ml.core.matrix import Matrix

# Most values are freed before anything is written, so they are sorted by their storage only when a write comes.
_unsorted: set[weakref.ref[Matrix]] = set()
_by_storage: weakref.WeakKeyDictionary[Storage, weakref.WeakSet[Matrix]] = weakref.WeakKeyDictionary()
_sorting = threading.RLock()


def add(value: Matrix) -> None:
    _unsorted.add(weakref.ref(value, _unsorted.discard))


def take(storage: Storage) -> list[Matrix]:
    """Remove and return the saved values that lie in a storage that is about to be written."""
    if not _unsorted and not _by_storage:
        return []
    with _sorting:
        for one in _unsorted.copy():
            if (value := one()) is not None:
                _by_storage.setdefault(value._view.storage, weakref.WeakSet()).add(value)
            _unsorted.discard(one)
        return [value for value in _by_storage.pop(storage, ()) if value._view.storage is storage]
