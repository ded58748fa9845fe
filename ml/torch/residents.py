"""Keeps copies of PyTorch's weights on the device, and finds out when one has changed.

A tensor's version misses writes through `.data` or NumPy. So a weight's memory is watched where that is safe (see
watching.py), and elsewhere each call hashes it, on several threads.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from pumice.engine.runtime.engine import Engine
from pumice.ml.torch import watching
from pumice.ml.torch.translate import array_of, weight_of
from pumice.ml.torch.watching import address_of

Hashing: TypeAlias = bool | None  # of every weight, of none, or of those that are not watched

_PIECE = 2 << 20  # bytes that have one hash
_SMALL = 1 << 16  # bytes. Fewer take less time to hash than to hand to another thread.
_THREADS = min(os.cpu_count() or 1, 8)

lock = threading.RLock()
_residents = WeakIdKeyDictionary()


class Resident:
    """One weight's copy. Its Matrix stays the same object for as long as the weight keeps its shape and dtype."""

    def __init__(self, tensor: Any, engine: Engine, hashing: Hashing) -> None:
        self.matrix, self.kind = weight_of(tensor, engine), (tensor.shape, tensor.dtype, engine)
        self._counts_writes = not tensor.is_inference()
        # A watched weight cannot be resized, and modules do resize small buffers, such as a quantizer's scales.
        self.suits_watch = isinstance(tensor, torch.nn.Parameter) or tensor.nbytes > _SMALL
        self.was_doubted = False
        self.settle(tensor, hashing)

    def state(self, tensor: Any) -> tuple[Any, ...]:
        """It keeps the memory alive, so no other tensor can get its address."""
        version = self._counts_writes and tensor._version
        return tensor.untyped_storage(), address_of(tensor), version, tensor.storage_offset(), tensor.stride()

    def was_only_read(self, tensor: Any) -> bool:
        """For the first time that a watch ends with no write that PyTorch has counted, when there is no hash yet."""
        if self.hashes is not None or self.seen != self.state(tensor):
            return False
        return self.matrix.numpy().tobytes() == array_of(tensor).tobytes()

    def unsettle(self) -> None:
        """Note that the two may differ."""
        self.seen: tuple[Any, ...] | None = None
        self.watch: watching.Watch | None = None
        watching.Epoch.count += 1

    def settle(self, tensor: Any, hashing: Hashing) -> None:
        """Note that the two are equal."""
        watching.Epoch.count += 1
        self.seen, self.pieces = self.state(tensor), _pieces_of(tensor)
        self.watch = watching.watch(tensor) if hashing is None and self.suits_watch else None
        # A watch also ends when something only reads through a pointer. Where that happens, a hash saves sending.
        needs_hashes = hashing is not False and (self.watch is None or self.was_doubted)
        self.hashes = _hashes_of([self])[0] if needs_hashes else None


def _pieces_of(tensor: Any) -> list[memoryview]:
    """Its bytes. Unlike an array, these are no further owner of the storage, and reading them ends no watch."""
    if not tensor.numel():
        return []
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = address_of(tensor) + tensor.storage_offset() * tensor.itemsize
    memory: Any = (ctypes.c_char * (span * tensor.itemsize)).from_address(first)
    memory.storage, data = tensor.untyped_storage(), memoryview(memory)  # A thread may still read it after Ctrl-C.
    return [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process needs its own."""
    return ThreadPoolExecutor(_THREADS, "pumice-hash")


def _hash_each(pieces: Sequence[memoryview]) -> list[int]:
    return [xxhash.xxh3_64(piece).intdigest() for piece in pieces]  # Unlike xxh3_64_intdigest, it releases the GIL.


def _hashes_of(copies: Collection[Resident]) -> list[list[int]]:
    large = [piece for one in copies for piece in one.pieces if len(piece) > _SMALL]
    count = min(_THREADS, len(large))
    shares = [large[i::count] for i in range(count)]
    hashed = list((_pool(os.getpid()).map if count > 1 else map)(_hash_each, shares))
    each = (hashed[i % count][i // count] for i in range(len(large)))
    return [[next(each) if len(x) > _SMALL else xxhash.xxh3_64_intdigest(x) for x in one.pieces] for one in copies]


def changed(copies: Sequence[Resident], tensors: Sequence[Any], hashing: Hashing) -> dict[Resident, Any]:
    """The copies that may differ from their weights, with those weights."""
    with lock:
        stale, doubtful = {}, {}
        for one, tensor in zip(copies, tensors, strict=True):
            if one.watch is not None and not hashing and one.watch.holds(tensor):
                continue
            if one.seen != one.state(tensor):
                stale[one] = tensor
            elif hashing is not False:
                doubtful[one] = tensor
        for (one, tensor), hashes in zip(doubtful.items(), _hashes_of(doubtful), strict=True):
            one.was_doubted = True
            if hashes != one.hashes:
                stale[one] = tensor
            elif one.suits_watch and hashing is None:
                one.watch = watching.watch(tensor)
        return stale


class Glance:
    """Shows in a few passes, with no Python for each weight, that `changed` would again find nothing.

    It is made just after that has found nothing, and is for the same tensors.
    """

    def __init__(self, copies: Sequence[Resident], tensors: Sequence[Any]) -> None:
        hashed = [one for one in copies if one.watch is None]
        self._watched, self._pieces = (
            [one.watch is not None for one in copies],
            [x for one in hashed for x in one.pieces],
        )
        self._places, self._hashes = _places_of(tensors), [n for one in hashed for n in one.hashes or ()]
        # Large pieces are hashed sooner on several threads.
        self._epoch = watching.Epoch.count if all(len(piece) <= _SMALL for piece in self._pieces) else None

    def holds(self, tensors: Sequence[Any]) -> bool:
        with lock:
            return (
                self._epoch == watching.Epoch.count
                and self._places == _places_of(tensors)
                and all(map(watching.is_copy_on_write, itertools.compress(tensors, self._watched)))
                and self._hashes == list(map(xxhash.xxh3_64_intdigest, self._pieces))
            )


def _places_of(tensors: Sequence[Any]) -> list[list[Any]]:
    parts = torch.Tensor.untyped_storage, address_of, torch.Tensor.storage_offset, torch.Tensor.stride
    return [list(map(part, tensors)) for part in parts]


def follow(tensors: Sequence[Any], engine: Engine, hashing: Hashing) -> list[Resident]:
    """The copies of these weights, brought up to date."""
    with lock:
        if hashing is None:
            watching.leave_files([tensor for tensor in tensors if tensor not in _residents])
        known: dict[Resident, Any] = {}
        for tensor in tensors:
            if (one := _residents.get(tensor)) is None or one.kind != (tensor.shape, tensor.dtype, engine):
                one = _residents[tensor] = Resident(tensor, engine, hashing)
            else:
                known[one] = tensor
            if one.matrix.requires_grad != tensor.requires_grad:
                one.matrix.requires_grad = tensor.requires_grad
        for one, tensor in changed(list(known), list(known.values()), hashing).items():
            if not one.was_only_read(tensor):  # A write would spoil what a forward has saved for its backward.
                one.matrix.detach().copy_(array_of(tensor))
            one.settle(tensor, hashing)
        return [_residents[tensor] for tensor in tensors]
