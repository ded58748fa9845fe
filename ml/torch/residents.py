"""Keeps copies of PyTorch's weights on the device, and finds out when one has changed.

A tensor's version misses writes through `.data` and NumPy. So its storage is also put into PyTorch's copy-on-write
state, with no second owner. Whoever asks for a pointer to write through ends that state, and nothing is copied. A
storage that is not PyTorch's own, or that something else may point into already, cannot be watched so, and is hashed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from pumice.engine.ir.spec import Array
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.torch.translate import array_of, order_of

_PIECE = 8 << 20  # bytes that one thread hashes at a time
_MAX_THREADS = 8
_is_unwritten = torch._C._is_cow_tensor

lock = threading.RLock()
_residents = WeakIdKeyDictionary()


class Resident:
    """One weight's copy. Its Matrix stays the same object for as long as the weight keeps its shape and dtype."""

    def __init__(self, tensor: Any, engine: Engine) -> None:
        self.matrix, self.kind = Matrix(engine.upload(array_of(tensor))), (tensor.shape, tensor.dtype, engine)
        self._counts_writes = not tensor.is_inference()
        self.settle(tensor)

    def _state(self, tensor: Any) -> tuple[Any, ...]:
        mark = getattr(tensor.untyped_storage(), "_pumice_mark", None)
        return mark, self._counts_writes and tensor._version, tensor.storage_offset(), tensor.stride()

    def settle(self, tensor: Any, hashes: list[int] | None = None) -> None:
        """Note that the two are equal. `hashes` are the tensor's, if they are known."""
        self._is_watched, storage = _watch(tensor), tensor.untyped_storage()
        # The mark tells storages apart. A new watch hides the writes before it, so it gives the storage a new mark.
        if self._is_watched or not hasattr(storage, "_pumice_mark"):
            storage._pumice_mark = object()
        self._seen = self._state(tensor)
        self.hashes = hashes if hashes is not None or self._is_watched else _hashes_of([tensor])[0]

    def send(self, tensor: Any, hashes: list[int] | None = None) -> None:
        self.matrix.detach().copy_(array_of(tensor))
        self.settle(tensor, hashes)

    def has_changed(self, tensor: Any, trusts: bool) -> bool | None:
        """None if only its bytes can tell. `trusts` is for a program that makes no uncounted write."""
        if self._seen != self._state(tensor):
            return True
        return False if trusts or (self._is_watched and _is_unwritten(tensor)) else None


def _watch(tensor: Any) -> bool:
    """A storage has two owners: the tensor, and its own Python object. An array that shares it would add one.

    DLPack holds the tensor itself. It refuses one that requires a gradient, which autograd may hold instead.
    """
    owners = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    if owners == 2 and (tensor.requires_grad or tensor._use_count() == 1):
        with contextlib.suppress(RuntimeError), torch.no_grad():
            torch._lazy_clone(tensor)
            return True
    return False


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked process needs its own."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "pumice-hash")


def _bytes_of(tensor: Any) -> Array:
    dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().permute(order_of(tensor)).contiguous()
    return np.asarray(dense.view(-1, 1).view(torch.uint8).numpy()).reshape(-1)


def _hashes_of(tensors: Sequence[Any]) -> list[list[int]]:
    pieces = [[data[i : i + _PIECE] for i in range(0, data.size, _PIECE)] for data in map(_bytes_of, tensors)]
    large = [piece for own in pieces for piece in own if piece.size > _PIECE // 16]
    hashed = _threads(os.getpid()).map(xxhash.xxh3_64_intdigest, large)
    return [[next(hashed) if x.size > _PIECE // 16 else xxhash.xxh3_64_intdigest(x) for x in own] for own in pieces]


def follow(tensors: Sequence[Any], engine: Engine, trusts: bool) -> tuple[list[Resident], bool]:
    """The copies of these weights, brought up to date, and whether any had to be sent."""
    found, doubtful, has_sent = [], [], False
    with lock:
        for tensor in tensors:
            one: Resident | None = _residents.get(tensor)
            if one is None or one.kind != (tensor.shape, tensor.dtype, engine):
                one = _residents[tensor] = Resident(tensor, engine)
                has_sent = True
            elif (has_changed := one.has_changed(tensor, trusts)) is None:
                doubtful.append((one, tensor))
            elif has_changed:
                one.send(tensor)
                has_sent = True
            if one.matrix.requires_grad != tensor.requires_grad:
                one.matrix.requires_grad = tensor.requires_grad
            found.append(one)
        for (one, tensor), hashes in zip(doubtful, _hashes_of([tensor for _, tensor in doubtful]), strict=True):
            is_new = hashes != one.hashes
            (one.send if is_new else one.settle)(tensor, hashes)
            has_sent |= is_new
    return found, has_sent


def alive() -> set[Resident]:
    """Those whose weights still exist."""
    return set(_residents.values())
