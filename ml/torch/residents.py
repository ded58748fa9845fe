"""Keeps copies of PyTorch's weights on the device, and finds out when one has changed.

A tensor's version misses writes through `.data`, NumPy or a pointer. Only its bytes show all of them, so by default
each call hashes every weight, on several threads.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from pumice.engine.runtime.engine import Engine
from pumice.ml.torch.translate import array_of, weight_of

_PIECE = 2 << 20  # bytes that have one hash
_SMALL = 1 << 16  # bytes. Fewer take less time to hash than to hand to another thread.
_THREADS = min(os.cpu_count() or 1, 8)

lock = threading.RLock()
_residents = WeakIdKeyDictionary()


class Resident:
    """One weight's copy. Its Matrix stays the same object for as long as the weight keeps its shape and dtype."""

    def __init__(self, tensor: Any, engine: Engine, hashes: bool) -> None:
        self.matrix, self.kind = weight_of(tensor, engine), (tensor.shape, tensor.dtype, engine)
        self._counts_writes = not tensor.is_inference()
        self.settle(tensor, hashes)

    def state(self, tensor: Any) -> tuple[Any, ...]:
        return tensor.data_ptr(), self._counts_writes and tensor._version, tensor.stride()

    def settle(self, tensor: Any, hashes: bool) -> None:
        """Note that the two are equal. The pieces keep the memory alive, so no other tensor can get its address."""
        self.seen = self.state(tensor)
        span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
        data = memoryview(flat.view(torch.uint8).numpy()) if flat.numel() else memoryview(b"")
        self.pieces = [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]
        self.hashes = _hashes_of([self])[0] if hashes else None


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process needs its own."""
    return ThreadPoolExecutor(_THREADS, "pumice-hash")


def _hash_each(pieces: Sequence[memoryview]) -> list[int]:
    return [xxhash.xxh3_64(piece).intdigest() for piece in pieces]  # Unlike xxh3_64_intdigest, it releases the GIL.


def _hashes_of(copies: Sequence[Resident]) -> list[list[int]]:
    large = [piece for one in copies for piece in one.pieces if len(piece) > _SMALL]
    count = min(_THREADS, len(large))
    shares = [large[i::count] for i in range(count)]
    hashed = list((_pool(os.getpid()).map if count > 1 else map)(_hash_each, shares))
    each = (hashed[i % count][i // count] for i in range(len(large)))
    return [[next(each) if len(x) > _SMALL else xxhash.xxh3_64_intdigest(x) for x in one.pieces] for one in copies]


def changed(copies: Sequence[Resident], tensors: Sequence[Any], hashes: bool) -> set[Resident]:
    """The copies that may differ from their weights."""
    found = {one for one, tensor in zip(copies, tensors, strict=True) if one.seen != one.state(tensor)}
    rest = [one for one in copies if one not in found] if hashes else []
    return found.union(one for one, own in zip(rest, _hashes_of(rest), strict=True) if own != one.hashes)


def follow(tensors: Sequence[Any], engine: Engine, hashes: bool) -> list[Resident]:
    """The copies of these weights, brought up to date."""
    with lock:
        known: dict[Resident, Any] = {}
        for tensor in tensors:
            if (one := _residents.get(tensor)) is None or one.kind != (tensor.shape, tensor.dtype, engine):
                one = _residents[tensor] = Resident(tensor, engine, hashes)
            else:
                known[one] = tensor
            if one.matrix.requires_grad != tensor.requires_grad:
                one.matrix.requires_grad = tensor.requires_grad
        for one in changed(list(known), list(known.values()), hashes):
            one.matrix.detach().copy_(array_of(known[one]))
            one.settle(known[one], hashes)
        return [_residents[tensor] for tensor in tensors]


def alive() -> set[Resident]:
    """Those whose weights still exist."""
    return set(_residents.values())
