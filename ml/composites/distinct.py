"""The steps that find the distinct elements or slices of a tensor."""

import math

from pumice.engine.ir.spec import INT64
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import copies, creation, indexing, logic, ordering, padding, parts, sequences


def _rows(x: Matrix, axis: int | None) -> Matrix:
    """A row for each slice along the axis, or with none for each element."""
    if axis is None:
        return x.detach().reshape(x.size, 1)
    along = arguments.axis_in("Unique", axis, x.ndim)
    slices = x.detach().permute(along, *(i for i in range(x.ndim) if i != along))
    return slices.reshape(slices.shape[0], math.prod(slices.shape[1:]))


def sort_slices(x: Matrix, *, axis: int | None = None) -> Matrix:
    """The order of the slices as words of a dictionary: a stable sort by each element, from the last to the first."""
    rows = _rows(x, axis)
    order = parts.along(rows, 0).reshape(rows.shape[0])
    for column in reversed(range(rows.shape[1])):
        order = indexing.index_select(order, 0, ordering.sort(indexing.index_select(rows[:, column], 0, order)).indices)
    return order


def starts_run(x: Matrix, order: Matrix, *, axis: int | None = None) -> Matrix:
    """Which of the sorted slices differ from the one before."""
    rows = indexing.index_select(_rows(x, axis), 0, order)
    a, b = rows[1:], rows[:-1]
    differs = ((a != b) & ~(logic.isnan(a) & logic.isnan(b))).sum(1) > 0
    return padding.pad(differs, (min(order.size, 1), 0), value=True)


def unique(
    x: Matrix, order: Matrix, starts: Matrix, places: Matrix, *, axis: int | None = None, sorted: int = 1
) -> tuple[Matrix, ...]:
    """`order` and `starts` come from the two functions above. `places` is a row that says where `starts` is true."""
    first, runs = indexing.index_select(order, 0, places[0]), sequences.cumsum(starts, 0) - 1
    counts = copies.concat([places[0], creation.full(1, order.size, INT64, engine=x.engine)])[1:] - places[0]
    if not sorted:
        first, shuffle = ordering.sort(first)
        counts = indexing.index_select(counts, 0, shuffle)
        runs = indexing.index_select(ordering.sort(shuffle).indices, 0, runs)
    y = indexing.index_select(x.flatten() if axis is None else x, axis or 0, first)
    return y, first, indexing.scatter(runs, 0, order, runs), counts
