"""`x[key]` and `x[key] = y` where the key holds Matrices of indices or masks, with PyTorch's rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.sizes import all_same
from pumice.engine.ir.spec import BOOL, INT64, Shape
from pumice.ml.core import arguments, copy_on_write
from pumice.ml.core.autograd import mode
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.ops import copies, creation, indexing, logic, sequences, views, writes

# For each leading axis, its indices or None. A mask stands for as many axes as it has.
Indices: TypeAlias = Sequence[Matrix | None]
_ALL = slice(None)


def get_item(x: Matrix, key: Any) -> Matrix:
    return pick(*_split(x, key))


def set_item(x: Matrix, key: Any, source: Any) -> None:
    target, indices = _split(x, key)
    writes.require_writable("an indexed assignment", target)
    if isinstance(source, bool | int | float | np.generic):
        source = creation.full((), source, x.dtype, engine=x.engine)
    values = source if isinstance(source, Matrix) else creation.matrix(source, x.dtype, engine=x.engine)
    if (mask := _sole_mask(target, indices, values)) is not None:
        target.copy_(logic.where(mask, _without_leading_ones(values).astype(x.dtype), target))
    elif mode.enabled and (values.requires_grad or views.base_of(target).requires_grad):
        target.copy_(put(target, indices, values))
    else:
        picks = _Picks.of(target, indices)
        updates, index = (_apart(one, target) for one in (picks.updates(target, values), picks.coordinates))
        writes.preserve(copy_on_write.take(target._view.storage))
        indexing.put_nd(_permuted(target, *picks.order), index, updates)


def pick(x: Matrix, indices: Indices) -> Matrix:
    """A copy of the elements that the indices name. A mask makes the host wait, to learn how many there are."""
    (axis, index), *others = _by_axis(x, indices).items()
    if not others and index.dtype == BOOL:
        x, (index,) = x.flatten(axis, axis + index.ndim - 1), _places(index.flatten())
    if not others:
        return indexing.index_select(x, axis, index)
    picks = _Picks.of(x, indices)
    y, new = indexing.gather_nd(_permuted(x, *picks.order), picks.coordinates), picks.coordinates.ndim - 1
    return _permuted(y, *range(new, new + picks.place), *range(new), *range(new + picks.place, y.ndim))


def put(x: Matrix, indices: Indices, values: Matrix, accumulate: bool = False) -> Matrix:
    """A copy of x, with the values written or added where `pick` would read."""
    picks = _Picks.of(x, indices)
    moved, updates = x.permute(picks.order), picks.updates(x, values)
    y = indexing.scatter_nd(moved, picks.coordinates, updates, "add" if accumulate else "none")
    return y.permute([picks.order.index(axis) for axis in range(x.ndim)])


def _split(x: Matrix, key: Any) -> tuple[Matrix, list[Matrix | None]]:
    """The view that the numbers and slices of a key give, and the key's Matrices for that view's axes."""
    items = [_as_index(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    widths = [_width(item) if isinstance(item, Matrix) else int(item is not None and item is not ...) for item in items]
    basic, indices = list[Any](), list[Matrix | None]()
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, Matrix):
            basic += [_ALL] * width or [None]  # a mask with no axes adds one
            indices.append(item if width else item.reshape(1))
        else:
            basic.append(item)
            indices += [None] * (x.ndim - sum(widths) if item is ... else item is None or isinstance(item, slice))
    is_whole = len(basic) <= x.ndim and all(item is _ALL for item in basic)
    return x if is_whole else views.index(x, tuple(basic)), indices


def _as_index(x: Matrix, item: Any) -> Any:
    if isinstance(item, range | tuple):
        item = list(item)
    if not isinstance(item, list | np.ndarray):
        return item
    return creation.matrix(item, INT64 if isinstance(item, list) and not item else None, engine=x.engine)


def _width(index: Matrix | None) -> int:
    return index.ndim if index is not None and index.dtype == BOOL else 1


def _by_axis(x: Matrix, indices: Indices) -> dict[int, Matrix]:
    """The indices and masks by their first axis, checked."""
    found, axis = {}, 0
    for one in indices:
        if one is not None:
            if one.dtype != BOOL:
                indexing.require_integers("indexing by a Matrix that is no mask", one._spec)
            elif one.shape != x.shape[axis : axis + one.ndim]:
                raise IndexError(f"a mask of shape {one.shape} does not match shape {x.shape} from axis {axis} on")
            found[axis] = one
        axis += _width(one)
    return found


def _without_leading_ones(values: Matrix, rank: int = 0) -> Matrix:
    while values.ndim > rank and values.shape[0] == 1:
        values = values[0]
    return values


def _sole_mask(x: Matrix, indices: Indices, values: Matrix) -> Matrix | None:
    """The mask, shaped for x, if that is the only index and each place that it picks gets the same values."""
    (axis, mask), *others = _by_axis(x, indices).items()
    after = x.ndim - axis - mask.ndim
    if others or mask.dtype != BOOL or _without_leading_ones(values).ndim > after:
        return None
    return mask.reshape(*mask.shape, *[1] * after)


def _spread(x: Matrix, shape: Shape) -> Matrix:
    return x if all_same(x.shape, shape) else x.expand(shape)


def _permuted(x: Matrix, *axes: int) -> Matrix:
    return x if axes == tuple(range(len(axes))) else x.permute(axes)


def _apart(x: Matrix, target: Matrix) -> Matrix:
    return x.clone() if x._view.overlaps(target._view) else x


@dataclass(frozen=True)
class _Picks:
    order: list[int]  # of the axes, with the indexed ones first
    coordinates: Matrix  # those of each pick lie along its last axis
    place: int  # where the result has the axes of the picks

    @staticmethod
    def of(x: Matrix, indices: Indices) -> _Picks:
        given: dict[int, Matrix] = {}
        for axis, one in _by_axis(x, indices).items():
            given.update(enumerate(_places(one) if one.dtype == BOOL else [one], axis))
        try:
            shape = arguments.broadcast_shape("the indices", *(one.shape for one in given.values()))
        except ValueError as error:
            raise IndexError(str(error)) from None
        first, *more = (_spread(one, shape) for one in given.values())
        coordinates = copies.stack([first, *more], -1) if more else first.unsqueeze(-1)
        # The picks' axes take the place of the indexed ones, unless others lie between those.
        before = {axis - number for number, (axis, one) in enumerate(given.items()) if one.ndim or not shape}
        order = [*given, *(axis for axis in range(x.ndim) if axis not in given)]
        return _Picks(order, coordinates, before.pop() if len(before) == 1 else 0)

    def updates(self, x: Matrix, values: Matrix) -> Matrix:
        """The values, broadcast to what the picks would read, with the axes of the picks first."""
        *picked, count = self.coordinates.shape
        rest, new, place = [x.shape[axis] for axis in self.order[count:]], len(picked), self.place
        shape: Shape = (*rest[:place], *picked, *rest[place:])
        values = _without_leading_ones(values, len(shape))
        if values.shape != shape and arguments.broadcast_shape("an indexed assignment", values.shape, shape) != shape:
            raise ValueError(f"an indexed assignment: values of shape {values.shape} do not broadcast to {shape}")
        spread = _spread(values.astype(x.dtype), shape)
        return _permuted(spread, *range(place, place + new), *range(place), *range(place + new, len(shape)))


def _places(mask: Matrix) -> list[Matrix]:
    if current_tracer() is not None:
        raise CaptureError(
            "inside pm.capture a mask cannot pick elements, since their number depends on its values. Use pm.where."
        )
    return list(sequences.nonzero(mask).T)
