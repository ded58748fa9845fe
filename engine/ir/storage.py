"""Storage is a run of device memory; a View is a tensor in it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from types import MethodType
from typing import Any

from pumice.engine.ir.spec import ALIGNMENT, DType, Shape, Spec

NOWHERE = -1  # the address of storage that has no memory: it is being planned, or was fused away
_do_nothing = object  # any cheap built-in that takes no arguments


class Storage:
    __slots__ = (
        "__del__",
        "__weakref__",
        "address",
        "engine",
        "made",
        "nbytes",
        "pooled",
        "prepacked",
        "tracer",
        "version",
        "watched",
    )

    def __init__(self, engine: Any, nbytes: int, address: int = NOWHERE, pooled: int = 0) -> None:
        # A `__del__` written in Python would swallow a Ctrl-C that came just then, so each storage holds one that runs
        # no bytecode. The one queue runs in order, so the memory's next owner cannot write too early.
        self.__del__: Any = MethodType(engine.release, (address, pooled)) if pooled else _do_nothing
        self.engine = engine  # the Engine whose memory it is; None for a slot of a lowering
        self.nbytes = nbytes
        self.address = address
        self.pooled = pooled  # the bytes that go back to the pool when this dies
        self.version = 0
        self.made = 0  # for a graph's result, the submission that wrote its version 0
        self.watched = False  # whether an executable keeps something that it computed from these values
        self.tracer: object = None  # of the unfinished capture that will produce the values
        self.prepacked: dict[Hashable, Prepacked] | None = None

    def touch(self) -> None:
        """Count a write."""
        self.version += 1
        if self.watched:
            self.engine.epoch += 1


class Reserve:
    """Memory in which a tensor can grow. The bytes before `used` never change again."""

    __slots__ = ("storage", "used")

    def __init__(self, storage: Storage) -> None:
        self.storage, self.used = storage, 0


class Prefix(Storage):
    """The first bytes of a Reserve, which it shares with the shorter and longer Prefixes of that."""

    __slots__ = ("owner", "reserve")

    def __init__(self, reserve: Reserve, nbytes: int) -> None:
        self.owner = owner = reserve.storage
        super().__init__(owner.engine, nbytes, owner.address)
        self.reserve: Reserve | None = reserve
        reserve.used = nbytes

    def unshare(self) -> None:
        """Move to memory of its own, for good. Call this before writing to it, or keeping its address."""
        with self.engine.queue.lock:
            if self.reserve is not None:
                owner = self.engine.allocate(self.nbytes)
                self.engine.copy(self.address, owner.address, self.nbytes)
                self.owner, self.address, self.reserve, self.made = owner, owner.address, None, 0


def unshare(views: Iterable[View]) -> None:
    for view in views:
        if type(view.storage) is Prefix:
            view.storage.unshare()


class Prepacked:
    """Something computed from a storage and kept with it, such as packed weights."""

    __slots__ = ("storage", "version")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.version = -1  # the source's version when this was computed


class View:
    """A tensor: a Spec that starts `base` bytes, a multiple of the alignment, into a storage."""

    __slots__ = ("base", "spec", "storage")

    def __init__(self, storage: Storage, spec: Spec, base: int = 0) -> None:
        self.storage = storage
        self.spec = spec
        self.base = base

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def strides(self) -> Shape:
        return self.spec.strides

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def address(self) -> int:
        return self.storage.address + self.base

    def same(self, other: View) -> bool:
        return self.storage is other.storage and self.spec is other.spec and self.base == other.base

    def overlaps(self, other: View) -> bool:
        """Whether the two may share an element."""
        return self.storage is other.storage and (
            self.base + self.spec.low * self.dtype.itemsize < other.base + other.spec.extent
            and other.base + other.spec.low * other.dtype.itemsize < self.base + self.spec.extent
        )

    def restride(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        """Make another view of the storage, whose first element is `offset` elements past this one's."""
        itemsize = self.dtype.itemsize
        if 0 in shape:
            return View(self.storage, Spec(tuple(shape), tuple(strides), self.dtype))
        first = self.base // itemsize + self.spec.offset + offset
        low = first + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True) if stride < 0)
        base = low * itemsize // ALIGNMENT * ALIGNMENT
        return View(self.storage, Spec(tuple(shape), tuple(strides), self.dtype, first - base // itemsize), base)

    def permute(self, axes: Sequence[int]) -> View:
        return self.restride([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def unsqueeze(self, axis: int, count: int = 1) -> View:
        """Insert `count` axes of size 1. A negative axis counts from the result's end."""
        at, shape, strides = axis % (self.spec.rank + 1), self.shape, self.strides
        return self.restride((*shape[:at], *[1] * count, *shape[at:]), (*strides[:at], *[0] * count, *strides[at:]))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def broadcast(self, shape: Shape) -> View:
        return self.restride(shape, self.spec.broadcast_strides(shape))

    def reshape(self, shape: Sequence[int]) -> View | None:
        """A view with that shape, or None if the strides do not allow one."""
        strides = self.spec.reshaped_strides(tuple(shape))
        return None if strides is None else self.restride(shape, strides)

    def __repr__(self) -> str:
        return f"View({self.spec})"
