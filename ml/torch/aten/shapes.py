"""Views, copies, and new tensors.

Pumice chooses its own layouts, so a copy that only changes one is left out. aliasing.py asks for real copies where a
write in place could tell the difference.
"""

import math
from collections.abc import Sequence
from typing import Any

from pumice.engine.ir import sizes
from pumice.engine.ir.dtypes import BFLOAT16
from pumice.engine.ir.spec import INT64, DType
from pumice.engine.ir.storage import View
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import copies, creation, indexing, padding, parts, sequences, views, volumes
from pumice.ml.torch.aten.elementwise import div
from pumice.ml.torch.table import implements

Ints = Sequence[int]
_ENDLESS = 2**62  # a slice with no end is traced with the largest int64


@implements("alias clone contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg positive prims.view_of")
@implements("prims.clone")
def same(x: Matrix) -> Matrix:
    return x


@implements("to _to_copy type_as prims.convert_element_type prims.device_put")
def converted(x: Matrix, *others: Any, dtype: DType) -> Matrix:
    return x != 0 if dtype.kind == "b" and x.dtype != dtype else x.astype(dtype)


implements("pumice.to_bfloat16")(lambda x, *others: x.astype(BFLOAT16))
implements("detach detach_copy")(Matrix.detach)
implements("view.default reshape _unsafe_view view_copy.default prims.reshape")(views.reshape)
implements("view_as reshape_as")(lambda x, other: x.reshape(other.shape))
implements("flatten.using_ints")(views.flatten)
implements("permute prims.transpose")(views.permute)
implements("transpose.int swapaxes swapdims")(views.transpose)
implements("t numpy_T")(lambda x: x.T)
implements("mT")(lambda x: x.transpose(-2, -1))
implements("unsqueeze")(views.unsqueeze)
implements("squeeze prims.squeeze")(lambda x, axes=None: x.squeeze(axes) if x.ndim and axes != [] else x)
implements("expand broadcast_to")(lambda x, shape, *, implicit=False: x.expand(shape))
implements("expand_as")(lambda x, other: x.expand(other.shape))
implements("flip prims.rev")(lambda x, axes: x.flip(axes) if axes and x.ndim else x)
implements("stack")(copies.stack)
implements("tril")(parts.tril)
implements("triu")(parts.triu)
implements("repeat")(parts.repeat)
implements("split split_with_sizes unsafe_split unsafe_split_with_sizes")(parts.split)
implements("unbind.int")(lambda x, axis: [x[(*before(x, axis), i)] for i in range(x.shape[axis])])
implements("pixel_shuffle")(padding.pixel_shuffle)
implements("pixel_unshuffle")(padding.pixel_unshuffle)
implements("pad")(lambda x, amounts, mode, value: padding.pad(x, amounts, mode, value))
implements("constant_pad_nd")(lambda x, amounts, value: padding.pad(x, amounts, value=value))
implements("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, n: padding.pad(x, n, "reflect"))
implements("replication_pad1d replication_pad2d replication_pad3d")(lambda x, n: padding.pad(x, n, "replicate"))
implements("copy")(lambda x, source, non_blocking=False: converted(_matrix(source), dtype=x.dtype).expand(x.shape))
implements("fill prims.fill")(lambda x, value: _matrix(value, x.dtype).expand(x.shape))
implements("zero")(creation.zeros_like)


def _matrix(value: Any, dtype: DType | None = None) -> Matrix:
    return value if isinstance(value, Matrix) else creation.full((), value, dtype)


def before(x: Matrix, axis: int) -> tuple[slice, ...]:
    """The start of an index that leaves the earlier axes whole."""
    return (slice(None),) * arguments.axis_in("index", axis, x.ndim)


@implements("select.int")
def select(x: Matrix, axis: int, index: int) -> Matrix:
    return x[(*before(x, axis), index)]


@implements("slice.Tensor")
def sliced(x: Matrix, axis: int, start: int | None, end: int | None, step: int = 1) -> Matrix:
    return x[(*before(x, axis), slice(start, None if end is None or sizes.hint(end) > _ENDLESS else end, step))]


@implements("narrow.default")
def narrow(x: Matrix, axis: int, start: int, length: int) -> Matrix:
    start = start + x.shape[axis] if start < 0 else start
    return sliced(x, axis, start, start + length)


@implements("slice_scatter")
def slice_scatter(x: Matrix, source: Matrix, axis: int, start: int | None, end: int | None, step: int) -> Matrix:
    sliced(y := x.clone(), axis, start, end, step).copy_(source)
    return y


@implements("select_scatter")
def select_scatter(x: Matrix, source: Matrix, axis: int, index: int) -> Matrix:
    select(y := x.clone(), axis, index).copy_(source)
    return y


@implements("unflatten.int")
def unflatten(x: Matrix, axis: int, shape: Ints) -> Matrix:
    axis %= x.ndim
    inner = [x.shape[axis] // -math.prod(shape) if n == -1 else n for n in shape]
    return x.reshape(*x.shape[:axis], *inner, *x.shape[axis + 1 :])


implements("prims.split_dim")(lambda x, axis, outer: unflatten(x, axis, (outer, -1)))
implements("prims.collapse_view")(views.flatten)


@implements("prims.broadcast_in_dim")
def broadcast_in_dim(x: Matrix, shape: Ints, axes: Ints) -> Matrix:
    return x.reshape([x.shape[axes.index(i)] if i in axes else 1 for i in range(len(shape))]).expand(shape)


@implements("chunk unsafe_chunk")
def chunk(x: Matrix, count: int, axis: int) -> Sequence[Matrix]:
    return parts.split(x, -(-x.shape[axis] // count), axis) if x.shape[axis] else [x] * count


@implements("tensor_split.sections tensor_split.indices")
def split_at(x: Matrix, cuts: int | Ints, axis: int) -> list[Matrix]:
    if isinstance(cuts, int):
        each, longer = divmod(x.shape[axis], cuts)
        cuts = [i * each + min(i, longer) for i in range(1, cuts)]
    return [sliced(x, axis, start, end) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@implements("cat concat concatenate prims.cat")
def concat(matrices: Sequence[Matrix], axis: int, *, dtype: DType) -> Matrix:
    """An empty vector may stand beside any shape."""
    kept = [x.astype(dtype) for x in matrices if x.ndim != 1 or x.size]
    return copies.concat(kept, axis) if kept else matrices[0]


@implements("repeat_interleave.self_int")
def repeat_each(x: Matrix, count: int, axis: int | None, *, output_size: int | None = None) -> Matrix:
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis % x.ndim)
    return x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], count, *x.shape[axis + 1 :]).flatten(axis, axis + 1)


@implements("roll")
def roll(x: Matrix, shifts: Ints, axes: Ints) -> Matrix:
    if not axes:
        return roll(x.reshape(x.size), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True) if x.size else ():
        cut = -shift % x.shape[axis]
        x = copies.concat([sliced(x, axis, cut, None), sliced(x, axis, 0, cut)], axis)
    return x


@implements("unfold")
def unfold(x: Matrix, axis: int, size: int, step: int) -> Matrix:
    if not x.ndim:
        return x.reshape(1)[:size]
    starts = sequences.arange(0, step, (x.shape[axis] - size) // step + 1, INT64)
    if x.dtype.kind == "f" and size:
        return volumes.unfold(x, axis % x.ndim, x.ndim, size, step)
    y = indexing.index_select(x, axis, starts.unsqueeze(1) + sequences.arange(0, 1, size, INT64))
    return y.permute(*(i for i in range(y.ndim) if i != axis % x.ndim + 1), axis % x.ndim + 1)


@implements("diagonal.default")
def diagonal(x: Matrix, offset: int, first: int, second: int) -> Matrix:
    first, second = first % x.ndim, second % x.ndim
    x = x.permute(*(i for i in range(x.ndim) if i not in (first, second)), first, second)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]

    def pick(view: View) -> View:
        return view.restride((*view.shape[:-2], min(view.shape[-2:])), (*view.strides[:-2], sum(view.strides[-2:])))

    return views._make_view(x, pick(x._view), views._Select(pick))


@implements("pumice.strided")
def strided(x: Matrix, order: Ints, shape: Ints, strides: Ints, offset: int | None) -> Matrix:
    """as_strided, of a tensor that PyTorch keeps dense with its axes in that order."""
    reach, overlaps = 0, False
    for stride, n in sorted(zip(strides, shape, strict=True)):
        reach, overlaps = reach + stride * (n - 1), overlaps or (n > 1 and stride <= reach)
    flat = x.permute(order).reshape(x.size)
    if not overlaps and min((offset or 0, *shape, *strides)) >= 0 and reach + (offset or 0) < x.size:

        def pick(view: View) -> View:
            return view.restride(shape, [n * view.strides[0] for n in strides], (offset or 0) * view.strides[0])

        return views._make_view(flat, pick(flat._view), views._Select(pick))
    places = creation.full((), offset or 0, INT64)
    for n, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + sequences.arange(0, stride, n, INT64)
    return indexing.index_select(flat, 0, places)


@implements("full")
def full(shape: Ints, value: Any, *, dtype: DType) -> Matrix:
    return creation.full(shape, value != 0 if dtype.kind == "b" else value, dtype)


implements("zeros empty.memory_format")(lambda shape, *, dtype: full(shape, 0, dtype=dtype))
implements("empty_strided empty_permuted")(lambda shape, layout, *, dtype: full(shape, 0, dtype=dtype))
implements("ones")(lambda shape, *, dtype: full(shape, 1, dtype=dtype))
implements("scalar_tensor prims.scalar_tensor")(lambda value, *, dtype: full((), value, dtype=dtype))
implements("zeros_like empty_like")(lambda x, *, dtype: full(x.shape, 0, dtype=dtype))
implements("ones_like")(lambda x, *, dtype: full(x.shape, 1, dtype=dtype))
implements("full_like")(lambda x, value, *, dtype: full(x.shape, value, dtype=dtype))
implements("new_zeros new_empty")(lambda x, shape, *, dtype: full(shape, 0, dtype=dtype))
implements("new_empty_strided")(lambda x, shape, strides, *, dtype: full(shape, 0, dtype=dtype))
implements("new_ones")(lambda x, shape, *, dtype: full(shape, 1, dtype=dtype))
implements("new_full")(lambda x, shape, value, *, dtype: full(shape, value, dtype=dtype))
implements("prims.iota")(lambda n, *, start, step, dtype: sequences.arange(start, step, n, dtype))


@implements("arange")
def arange(*given: Any, dtype: DType) -> Matrix:
    start, end, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    if dtype == INT64:  # Narrower integers are counted before their ends are cut.
        start, end, step = map(_cut, (start, end, step))
    is_whole = all(isinstance(n, int) for n in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    start, step = (start, step) if dtype.kind == "f" else (_cut(start), _cut(step))
    return sequences.arange(start, step, count, dtype)


def _cut(n: Any) -> Any:
    """To an integer, toward zero."""
    return n.astype(INT64) if isinstance(n, Matrix) else n if isinstance(n, int) else math.trunc(n)


@implements("pumice.whole_linspace")
def whole_linspace(start: Any, end: Any, count: int) -> Matrix:
    """In integers throughout, since float32 would put some of the points just below them."""
    start, end, gaps = _cut(start), _cut(end), count - 1 if count > 1 else 1
    scaled = sequences.arange(0, 1, count, INT64) * (end - start) + start * gaps
    return div(scaled, gaps, rounding_mode="trunc", dtype=INT64)
