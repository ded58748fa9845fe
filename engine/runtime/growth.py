"""Memory for a result that extends an argument, as a key-value cache does in each step."""

from __future__ import annotations

from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.storage import Prefix, Reserve, View

_LEAST_SPARE = 256 << 10  # bytes


def extended(view: View, nbytes: int) -> Prefix:
    """Storage of `nbytes` that starts with the bytes of a dense view. The caller holds the engine's lock.

    It lies where the view does if the bytes after that are still free. If not, as when one view is extended twice or
    its Reserve is full, the view is copied to a new Reserve with half as much again to spare.
    """
    storage, size = view.storage, view.spec.extent
    reserve = storage.reserve if type(storage) is Prefix else None
    if reserve is None or reserve.used != size or view.base or nbytes > reserve.storage.nbytes:
        engine = storage.engine
        try:
            reserve = Reserve(engine.allocate(nbytes + max(nbytes // 2, _LEAST_SPARE)))
        except OutOfMemoryError:
            reserve = Reserve(engine.allocate(nbytes))
        engine.copy(view.address, reserve.storage.address, size)
    return Prefix(reserve, nbytes)
