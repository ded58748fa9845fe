"""Spec: all that is known of a tensor but its values and its address."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pumice.engine.ir.dtypes import BFLOAT16, SMALL_DTYPES, Format, decoded, name_of
from pumice.engine.ir.dtypes import Array as Array
from pumice.engine.ir.dtypes import DType as DType
from pumice.engine.ir.sizes import Symbolic, divides

Shape: TypeAlias = tuple[int, ...]

_FLOATS = FLOAT16, FLOAT32, FLOAT64 = tuple(np.dtype(f"float{bits}") for bits in (16, 32, 64))
_SIGNED = INT8, INT16, INT32, INT64 = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
_UNSIGNED = UINT8, UINT16, UINT32, UINT64 = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
BOOL = np.dtype("bool")
DTYPES: tuple[DType, ...] = (*_FLOATS, *_SIGNED, *_UNSIGNED, BOOL, BFLOAT16)
STORED_DTYPES = (*DTYPES, *SMALL_DTYPES)
ALIGNMENT = 256  # the most that any device asks of a binding's offset
MAX_ELEMENTS = 2**31 - 1  # kernels index with 32 bits
MAX_BYTES = 2**32 - 2**20  # Kompute counts a block's bytes in 32 bits


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def ceil_divide(n: int, d: int) -> int:
    return -(-n // d)


def sum_dtype(*dtypes: DType) -> DType:
    """The dtype in which a sum of these floats accumulates."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def channels_last(rank: int) -> Shape:
    """The order of axes in memory, slowest first, that puts axis 1 last."""
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


class Spec:
    """Shape, signed strides in elements, dtype, and the first element's offset from an aligned address.

    Equal Specs are one object, so that a signature hashes fast. An axis of size 1 has stride 0.
    """

    __slots__ = ("__weakref__", "dtype", "extent", "is_dense", "low", "offset", "shape", "size", "strides")
    shape: Shape
    strides: Shape
    dtype: DType
    offset: int
    size: int
    low: int  # the offset of the element with the lowest address
    extent: int  # bytes from the aligned address to the end of the last element
    is_dense: bool  # the elements fill their memory, in some order of the axes

    def __new__(cls, shape: Shape, strides: Shape, dtype: DType, offset: int = 0) -> Spec:
        return _spec(shape, strides, dtype, offset)

    @classmethod
    def _intern(cls, shape: Shape, strides: Shape, dtype: DType, offset: int) -> Spec:
        size = math.prod(shape)
        strides = tuple(stride if n > 1 and size else 0 for n, stride in zip(shape, strides, strict=True))
        offset = offset if size else 0
        # The weak table hashes a key again when its Spec dies, in any code. To a Size that would be a use of its value.
        key = dtype, *[(id(n),) if isinstance(n, Symbolic) else n for n in (*shape, *strides, offset)]
        if (known := _specs.get(key)) is not None:
            return known
        spec = super().__new__(cls)
        spec.shape, spec.strides, spec.dtype, spec.offset = shape, strides, dtype, offset
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        spec.size, spec.low = size, spec.offset + sum(reach for reach in reaches if reach < 0)
        spec.extent = (spec.low + sum(map(abs, reaches)) + 1) * dtype.itemsize if size else 0
        spec.is_dense = spec.is_in_order(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        if any(n > MAX_ELEMENTS for n in (size, *shape)) or spec.extent > MAX_BYTES:
            raise ValueError(
                f"shape {shape} of {name_of(dtype)} has {size:,} elements in {size * dtype.itemsize:,} bytes, but a "
                f"Matrix holds at most {MAX_ELEMENTS:,} elements, in all or along an axis, and {MAX_BYTES:,} bytes. "
                "Split the work into smaller batches or tiles."
            )
        with _interning:
            return _specs.setdefault(key, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.strides, self.dtype, self.offset)

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> Spec:
        """A Spec with no gaps, whose axes lie in memory in `order`, slowest first."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * shape[axis]
        return Spec(tuple(shape), tuple(strides), dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.is_in_order(range(self.rank))

    def is_in_order(self, order: Sequence[int]) -> bool:
        """Whether it is dense with the axes in that order, slowest first."""
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return self.size == 0
            expected *= self.shape[axis]
        return True

    def order(self) -> Shape:
        """The axes from slowest to fastest. Where several orders fit, plain order is preferred, then channels-last."""
        moving = sorted((axis for axis in range(self.rank) if self.strides[axis]), key=lambda a: -abs(self.strides[a]))
        for usual in (tuple(range(self.rank)), channels_last(self.rank)):
            if [axis for axis in usual if self.strides[axis]] == moving:
                return usual
        return (*(axis for axis in range(self.rank) if not self.strides[axis]), *moving)

    def like(self, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Spec:
        """A dense Spec with the same order of axes."""
        return Spec.dense(self.shape if shape is None else shape, self.dtype if dtype is None else dtype, self.order())

    def broadcast_strides(self, shape: Shape) -> Shape:
        return (0,) * (len(shape) - self.rank) + self.strides

    def reshaped_strides(self, shape: Shape) -> Shape | None:
        """Strides that show the same memory in another shape, if there are any."""
        strides = [0] * len(shape)
        if self.size <= 1:
            return tuple(strides)
        old = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        left, stride = 1, 0  # the size and stride of the merged old axes that no new axis has covered yet
        for axis in reversed(range(len(shape))):
            if shape[axis] == 1:
                continue
            if left == 1:
                left, stride = old.pop()
            while left % shape[axis]:
                n, outer = old.pop()
                if outer != left * stride:
                    return None
                left *= n
            strides[axis], stride, left = stride, stride * shape[axis], left // shape[axis]
        return tuple(strides)

    def is_aligned(self, elements: int, axis: int) -> bool:
        """Whether runs of that many elements along the axis can each be moved as one vector."""
        others = (stride for i, stride in enumerate(self.strides) if i != axis % self.rank)
        return self.strides[axis] == 1 and all(
            divides(elements, n) for n in (self.shape[axis], self.offset, self.low, *others)
        )

    def as_codes(self, memory: Array) -> Array:
        """View a buffer of bytes as the array that this Spec describes, with unsigned integers for a Format."""
        size = self.dtype.itemsize
        dtype = f"u{size}" if isinstance(self.dtype, Format) else self.dtype
        return np.ndarray(self.shape, dtype, memory, self.offset * size, tuple(s * size for s in self.strides))

    def as_array(self, memory: Array) -> Array:
        """The values in a buffer of bytes: a view of it, or for a Format a copy in the host's dtype."""
        return decoded(self.as_codes(memory), self.dtype)

    def __repr__(self) -> str:
        layout = "" if self.is_contiguous else f" strides {self.strides}"
        return f"{name_of(self.dtype)}{list(self.shape)}{layout}" + (f" offset {self.offset}" if self.offset else "")


_specs: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()
# This cache is quicker than interning, and keeps the Specs of short-lived views from being built again.
_spec = functools.lru_cache(maxsize=8192)(Spec._intern)
_interning = threading.RLock()
