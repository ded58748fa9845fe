"""Reading and writing by tensors of indices."""

import math
from collections.abc import Sequence
from typing import Any

from pumice.engine.ir.spec import INT64, UINT8
from pumice.ml.composites.scattering import scatter_elements
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import creation, indexing, parts, sequences, subscripts
from pumice.ml.ops.logic import where
from pumice.ml.torch.aten.reductions import vector_norm
from pumice.ml.torch.table import implements

Indices = Sequence[Matrix | None]
_REDUCTIONS: dict[Any, Any] = {
    None: "none",
    "sum": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}

implements("nonzero")(sequences.nonzero)


@implements("embedding")
def embedding(weight: Matrix, index: Matrix, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Matrix:
    return indexing.embedding(index, weight, padding_idx if padding_idx >= 0 else None, None, 2, scale_grad_by_freq)


@implements("embedding_bag")
def embedding_bag(
    weight: Matrix, index: Matrix, starts: Matrix, by_frequency: bool, mode: int, *settings: Any
) -> list[Any]:
    """Of PyTorch's four results, only the first is for the user. The modes are sum, mean and max."""
    _, shares, ends_with_length, padding_idx = (*settings, None)[:4]
    count, rows = starts.size - bool(ends_with_length), embedding(weight, index, -1, by_frequency, False)
    bags = searchsorted(starts, sequences.arange(0, 1, index.size, starts.dtype), right=True) - 1
    if padding_idx is not None:  # Those go into one more bag, which is dropped.
        bags = where(index == padding_idx % len(weight), count, bags)
    rows, nothing = (
        rows if shares is None else rows * shares.unsqueeze(1),
        creation.zeros((count + 1, weight.shape[1]), weight.dtype),
    )
    how, places = ("sum", "mean", "amax")[mode], bags.unsqueeze(1).expand(rows.shape)
    return [scatter_reduce(nothing, 0, places, rows, how, include_self=False)[:count], None, None, None]


def _with_axis(x: Matrix) -> Matrix:
    return x if x.ndim else x.reshape(1)


@implements("index_select")
def index_select(x: Matrix, axis: int, index: Matrix) -> Matrix:
    y = indexing.index_select(_with_axis(x), axis, _with_axis(index))
    return y if x.ndim else y.reshape(())


@implements("gather")
def gather(x: Matrix, axis: int, index: Matrix, *, sparse_grad: bool = False) -> Matrix:
    if not index.size:
        return x.reshape(x.size)[:0].reshape(index.shape)
    return indexing.gather(_with_axis(x), axis, _with_axis(index)).reshape(index.shape)


@implements("scatter")
def scatter(x: Matrix, axis: int, index: Matrix, source: Any, *, reduce: str | None = None) -> Matrix:
    if not index.size:
        return x
    index = _with_axis(index)
    if isinstance(source, Matrix):
        source = _with_axis(source)[tuple(slice(n) for n in index.shape)]
    else:
        source = creation.full((), source, x.dtype).expand(index.shape)
    how: Any = _REDUCTIONS.get(reduce, reduce)
    return scatter_elements(_with_axis(x), index, source, axis=axis, reduction=how).reshape(x.shape)


implements("scatter_add")(lambda x, axis, index, source: scatter(x, axis, index, source, reduce="sum"))


@implements("scatter_reduce")
def scatter_reduce(
    x: Matrix, axis: int, index: Matrix, source: Matrix, how: str, *, include_self: bool = True
) -> Matrix:
    if include_self:
        return scatter(x, axis, index, source, reduce=how)
    largest = math.inf if x.dtype.kind == "f" else 2 ** (8 * x.dtype.itemsize - 1) - 1
    neutral = {"prod": 1, "amax": 0 if x.dtype.kind in "ub" else -largest, "amin": largest}.get(how, 0)
    y = scatter(scatter(x, axis, index, neutral), axis, index, source, reduce="sum" if how == "mean" else how)
    if how != "mean":
        return y
    counts = scatter(scatter(creation.ones_like(x), axis, index, 0), axis, index, 1, reduce="sum")
    return y / counts if x.dtype.kind == "f" else y // counts


def _as_masks(indices: Indices) -> Indices:
    """PyTorch takes bytes for a mask too."""
    return [one != 0 if one is not None and one.dtype == UINT8 else one for one in indices]


implements("index.Tensor _unsafe_index.Tensor")(lambda x, indices: subscripts.pick(x, _as_masks(indices)))


@implements("index_put _unsafe_index_put")
def index_put(x: Matrix, indices: Indices, values: Matrix, accumulate: bool) -> Matrix:
    return subscripts.put(x, _as_masks(indices), values, accumulate)


@implements("pumice.put_where")
def put_where(x: Matrix, indices: Indices, value: Matrix, accumulate: bool) -> Matrix:
    """index_put of one value by one mask, which needs no count of the mask's elements."""
    ((axis, mask),) = ((axis, one) for axis, one in enumerate(indices) if one is not None)
    mask, value = mask.reshape(*mask.shape, *[1] * (x.ndim - axis - mask.ndim)), value.reshape(()).astype(x.dtype)
    return where(mask, x + value if accumulate else value, x)


@implements("masked_select")
def masked_select(x: Matrix, mask: Matrix) -> Matrix:
    shape = arguments.broadcast_shape("masked_select", x.shape, mask.shape) or (1,)
    return subscripts.pick(x.expand(shape), [mask.expand(shape)])


@implements("masked_scatter")
def masked_scatter(x: Matrix, mask: Matrix, source: Matrix) -> Matrix:
    shape = arguments.broadcast_shape("masked_scatter", x.shape, mask.shape)
    if not source.size:
        return x.expand(shape)
    mask = mask.expand(shape)
    places = where(mask, sequences.cumsum(mask.reshape(mask.size), 0, exclusive=True).reshape(shape), 0)
    return where(mask, indexing.index_select(source.reshape(source.size), 0, places), x)


@implements("one_hot")
def one_hot(x: Matrix, classes: int) -> Matrix:
    x = x.unsqueeze(-1)
    return x == parts.along(x, -1, x.max().item() + 1 if classes < 0 else classes)


@implements("repeat_interleave.Tensor")
def repeated_places(counts: Matrix, *, output_size: int | None = None) -> Matrix:
    places = sequences.arange(0, 1, counts.sum().item() if output_size is None else output_size, INT64)
    return searchsorted(sequences.cumsum(counts, 0), places, right=True)


@implements("searchsorted")
def searchsorted(
    rows: Matrix,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Matrix | None = None,
) -> Matrix:
    """A binary search, which settles one bit of each place at a time."""
    values = values if isinstance(values, Matrix) else creation.full((), values)
    rows = rows if sorter is None else indexing.gather(rows, -1, sorter)
    flat = values.reshape(values.size) if rows.ndim == 1 else values
    places, length = creation.zeros(flat.shape, INT64), rows.shape[-1]
    for bit in reversed(range(int(length).bit_length())):
        tried = places + 2**bit
        found = indexing.gather(rows.detach(), -1, where(tried > length, length, tried) - 1)
        is_past = found > flat if right or side == "right" else found >= flat
        places = where(is_past | (tried > length), places, tried)
    return places.reshape(values.shape)


implements("bucketize")(lambda x, edges, *, out_int32=False, right=False: searchsorted(edges, x, right=right))


@implements("index_fill")
def index_fill(x: Matrix, axis: int, index: Matrix, value: Any) -> Matrix:
    chosen = scatter(creation.zeros(_with_axis(x).shape[axis], "bool"), 0, index, True)
    return where(chosen.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if x.ndim else chosen[0], value, x)


@implements("index_reduce")
def index_reduce(x: Matrix, axis: int, index: Matrix, source: Matrix, how: str, *, include_self: bool = True) -> Matrix:
    places = index.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)).expand(source.shape) if x.ndim else index
    return scatter_reduce(x, axis, places, source, how, include_self=include_self)


implements("take")(lambda x, index: indexing.index_select(x.reshape(x.size), 0, index))


@implements("put")
def put(x: Matrix, index: Matrix, source: Matrix, accumulate: bool) -> Matrix:
    return index_put(x.reshape(x.size), [index.reshape(index.size)], source.reshape(source.size), accumulate).reshape(
        x.shape
    )


def _triangle(rows: int, columns: int, offset: int, is_upper: bool) -> Matrix:
    """Its count follows from the sizes, so the host does not wait."""
    mask = (parts.triu if is_upper else parts.tril)(creation.ones((rows, columns), "bool"), offset)
    left = sum(min(max(row + offset + (not is_upper), 0), columns) for row in range(rows))
    counts, _ = sequences.count_nonzero_so_far(mask)
    return sequences.nonzero_places(counts, mask.shape, rows * columns - left if is_upper else left).T


implements("triu_indices")(lambda rows, columns, offset: _triangle(rows, columns, offset, True))
implements("tril_indices")(lambda rows, columns, offset: _triangle(rows, columns, offset, False))


@implements("pdist _pdist_forward")
def pairwise_distances(x: Matrix, p: float) -> Matrix:
    first, second = (indexing.index_select(x, 0, rows) for rows in _triangle(x.shape[0], x.shape[0], 1, True))
    return vector_norm(first - second, p, 1, False, dtype=x.dtype)


@implements("embedding_renorm")
def limit_norms(weight: Matrix, index: Matrix, most: float, p: float) -> Matrix:
    rows = indexing.index_select(weight, 0, index := index.reshape(index.size))
    norms = vector_norm(rows, p, 1, True, dtype=rows.dtype)
    return indexing.scatter_nd(weight, index.unsqueeze(1), where(norms > most, rows * (most / (norms + 1e-7)), rows))
