"""The values that the tape has saved for rules with `survives_writes`. They are copied before a write in place."""

from __future__ import annotations

import threading
import weakref

from pumice.engine.ir.storage import Storage
from pumice.ml.core.matrix import Matrix

# Most values are freed before anything is written, so they are sorted by their storage only when a write comes.
_unsorted: set[weakref.ref[Matrix]] = set()
# Each weak reference removes its own entry. Python's weak containers would do so in code where Ctrl-C is lost.
_by_storage: dict[weakref.ref[Storage], set[weakref.ref[Matrix]]] = {}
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
                values = _by_storage.setdefault(weakref.ref(value._view.storage, _by_storage.pop), set())
                values.add(weakref.ref(value, values.discard))
            _unsorted.discard(one)
        saved = [one() for one in list(_by_storage.pop(weakref.ref(storage), ()))]
        return [value for value in saved if value is not None and value._view.storage is storage]
