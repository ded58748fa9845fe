"""Ranges, triangles and pieces of a Matrix, under PyTorch's names. Each is made of other operators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.spec import FLOAT32, INT64, MAX_ELEMENTS
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import sequences, views
from pumice.ml.ops.creation import chosen_engine
from pumice.ml.ops.logic import where
from pumice.ml.pointwise import require_fits


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    engine: Engine | None = None,
) -> Matrix:
    """The numbers from `start` up to but not including `end`. With one argument, those from 0 up to it.

    Without a dtype, whole numbers give int64 and others float32. For an integer dtype, `start` and `step` lose their
    fractions.

    >>> pm.arange(1, 7, 2).tolist()
    [1, 3, 5]
    """
    given = {"start": 0, "end": start, "step": step} if end is None else {"start": start, "end": end, "step": step}
    whole = all(isinstance(n, int | np.integer) for n in given.values())
    first, last, gap = (
        arguments.whole("arange", name, n) if whole else arguments.real("arange", name, n, -math.inf)
        for name, n in given.items()
    )
    chosen = (INT64 if whole else FLOAT32) if dtype is None else arguments.as_dtype("arange", dtype)
    if chosen == INT64 and not whole:  # PyTorch cuts the fractions before it counts, and for other integers after.
        first, last, gap, whole = int(first), int(last), int(gap), True
    if gap == 0 or (last < first if gap > 0 else last > first):
        raise ValueError(f"arange: step {gap} does not lead from start {first} to end {last}")
    count = cast(int, -((first - last) // gap)) if whole else math.ceil((last - first) / gap)
    if chosen.kind != "f" and not whole:
        first, gap = int(first), int(gap)
    for number in (first, first + gap * (count - 1)) if count else ():
        require_fits("arange", number, chosen)
    return sequences.arange(first, gap, count, chosen, chosen_engine(engine))


def along(x: Matrix, axis: int, count: int | None = None) -> Matrix:
    """The indices of an axis of x, or `count` of them, shaped to broadcast against x."""
    indices = sequences.arange(0, 1, x.shape[axis] if count is None else count, INT64, x.engine)
    return indices.reshape(indices.size, *[1] * (x.ndim - 1 - axis % x.ndim))


def tril(x: Matrix, diagonal: int = 0) -> Matrix:
    """x with zeros above a diagonal of its last two axes. The main one is 0, and those above it count upward.

    >>> pm.tril(pm.matrix([[1, 2], [3, 4]])).tolist()
    [[1, 0], [3, 4]]
    """
    columns, limits = _diagonal("tril", x, diagonal)
    return where(columns <= limits, x, False)


def triu(x: Matrix, diagonal: int = 0) -> Matrix:
    """As tril, with zeros below the diagonal."""
    columns, limits = _diagonal("triu", x, diagonal)
    return where(columns >= limits, x, False)


def _diagonal(name: str, x: Matrix, diagonal: int) -> tuple[Matrix, Matrix]:
    """The number of each column, and for each row that of the column where the diagonal crosses it."""
    arguments.matrices(name, x=x)
    if x.ndim < 2:
        raise ValueError(f"{name}: x has shape {x.shape}, but must have at least 2 axes")
    first = min(arguments.whole(name, "diagonal", diagonal), MAX_ELEMENTS)  # so that adding a row cannot overflow
    return along(x, -1), sequences.arange(first, 1, x.shape[-2], INT64, x.engine).unsqueeze(1)


def repeat(x: Matrix, counts: Sequence[int]) -> Matrix:
    """x tiled that many times along each axis. Counts beyond x's axes make new leading ones."""
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = x.reshape([m for _, n in pairs for m in (1, n)]).expand([m for pair in pairs for m in pair])
    return spread.reshape([count * n for count, n in pairs])


def split(x: Matrix, sizes: int | Sequence[int], axis: int = 0) -> tuple[Matrix, ...]:
    """Views of pieces along an axis: with the given sizes, or all of one size but for a shorter last.

    >>> [piece.tolist() for piece in pm.split(pm.arange(5), 2)]
    [[0, 1], [2, 3], [4]]
    """
    arguments.matrices("split", x=x)
    if not x.ndim:
        raise ValueError("split: x must have an axis")
    length = x.shape[axis := arguments.axis_in("split", axis, x.ndim)]
    if isinstance(sizes, Sequence):
        lengths = [arguments.whole("split", "each of sizes", n, 0) for n in sizes]
        if sum(lengths) != length:
            raise ValueError(f"split: sizes {lengths} must add up to {length}, the size of axis {axis} of {x.shape}")
    else:
        each = arguments.whole("split", "sizes", sizes, 1 if length else 0)
        full = (length - 1) // each if length else 0
        lengths = [*[each] * full, length - full * each]
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(views.narrow(x, axis, start, n) for start, n in zip(starts, lengths, strict=False))
