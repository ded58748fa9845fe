"""Nodes that read shapes, make views, or only move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from pumice.engine.ir.sizes import all_same, hint
from pumice.engine.ir.spec import FLOAT32, Array, DType
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, Value, converts, is_real, shows
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.nodes.checks import not_positive, only
from pumice.ml.ops import copies, parts, sequences

Ints = Sequence[int]
_ZERO = np.zeros(1, FLOAT32)


def _reshaped(x: Value, shape: Ints) -> Value:
    return x if all_same(x.shape, shape) else x.reshape(tuple(shape))


@shows("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@shows("Size")
def size_of(x: Value) -> Array:
    return np.array(x.size, np.int64)


@shows("Identity")
def identity(x: Value) -> Value:
    return x


@converts("pumice.Output")
def output(x: Matrix | list[Matrix] | None, *, declared: DType | None, is_cache: bool, context: Context) -> Any:
    """Converted and laid out here, so that the compiled graph does it too. A sequence is copied."""
    if not isinstance(x, Matrix):
        return x and [output(one, declared=declared, is_cache=False, context=context).clone() for one in x]
    if declared is not None and is_real(declared) and is_real(x.dtype):
        x = x.astype(context.stored(declared))
    return x if is_cache else x.contiguous()


@converts("pumice.HostRead")
def host_read(x: Matrix) -> Array:
    return x.numpy()


@shows("Reshape", sizes=(1,))
def reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    if not allowzero and 0 in shape:
        shape = [x.shape[i] if n == 0 and i < x.ndim else n for i, n in enumerate(shape)]
    return _reshaped(x, shape)


@shows("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return _reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@shows("Squeeze", sizes=(1,))
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    gone = [i for i, n in enumerate(x.shape) if n == 1] if not axes else arguments.axes_in("Squeeze", axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"axes {axes} of {x.shape} must have size 1")
    return _reshaped(x, [n for i, n in enumerate(x.shape) if i not in gone])


@shows("Unsqueeze", sizes=(1,))
def unsqueeze(x: Value, axes: Ints | int) -> Value:
    axes = [axes] if isinstance(axes, int) else axes
    shape, rank = list(x.shape), x.ndim + len(axes)
    for axis in [0] if axes == [0] else arguments.axes_in("Unsqueeze", axes, rank):
        shape.insert(axis, 1)
    return x.reshape(shape)


def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    order = range(x.ndim)[::-1] if perm is None else perm
    return x.permute(order) if isinstance(x, Matrix) else x.transpose(order)


def _no_permutation(node: OnnxNode, graph: OnnxGraph) -> str | None:
    perm = node.attributes.get("perm", [])
    is_one = sorted(axis + len(perm) * (axis < 0) for axis in perm) == list(range(len(perm)))
    return None if is_one else f"with perm={perm}, which must name each axis once"


converts("Transpose", either=(0,), fold=transpose, is_view=True, refuses=_no_permutation)(transpose)


@shows("Expand", sizes=(1,))
def expand(x: Value, shape: Ints) -> Value:
    if all_same(x.shape, shape):
        return x
    wanted = arguments.broadcast_shape("Expand", x.shape, tuple(shape))
    if all_same(x.shape, wanted):
        return x
    return x.expand(wanted) if isinstance(x, Matrix) else np.broadcast_to(x, wanted)


@shows("Slice", sizes=(1, 2, 3, 4))
def slice_of(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    starts, ends, axes, steps = ([n] if isinstance(n, int) else n for n in (starts, ends, axes, steps))  # type: ignore[assignment]
    key, shape, whole = [slice(None)] * x.ndim, x.shape, True
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = i if axes is None else axes[i], 1 if steps is None else steps[i]
        # Going backward from before the first element, ONNX takes that element and Python takes none.
        key[axis] = slice(max(start, -shape[axis]), end, step)
        whole = whole and start == 0 and end >= shape[axis] and step == 1
    return x if whole else x[tuple(key)]


@shows("Split", sizes=(1,))
def split_up(
    x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, context: Context
) -> tuple[Value, ...]:
    axis = arguments.axis_in("Split", axis, x.ndim)
    length, count = x.shape[axis], context.outputs if split else num_outputs or context.outputs
    each = -(-length // count)
    sizes = split or [min(each, max(length - i * each, 0)) for i in range(count)]
    if sum(sizes) != length or min(sizes) < 0 or len(sizes) < context.outputs:
        raise ValueError(f"axis {axis} of {x.shape} cannot be split into {context.outputs} parts of sizes {sizes}")
    ends = itertools.accumulate(sizes)
    return tuple(x[(*[slice(None)] * axis, slice(end - n, end))] for n, end in zip(sizes, ends, strict=True))


def _filled(shape: Ints, *, value: Array = _ZERO, context: Context) -> Array:
    one: Array = value.reshape(()).astype(context.traced(value.dtype))
    return one.repeat(shape[0]) if len(shape) == 1 and shape[0] <= 16 else np.broadcast_to(one, shape)


converts("ConstantOfShape", sizes=(0,), fold=_filled)(_filled)


def _joinable(values: Sequence[Value], axis: int) -> list[Any]:
    """Less the empty ones whose other sizes do not fit, as a cache's may not at the first step."""
    largest = max(values, key=lambda x: hint(x.size))
    along = arguments.axis_in("Concat", axis, largest.ndim)

    def others(x: Value) -> tuple[int, ...]:
        return x.ndim, *x.shape[:along], *x.shape[along + 1 :]

    return [x for x in values if hint(x.size) or others(x) == others(largest) or x.size]


def _joined(*arrays: Array, axis: int) -> Array:
    return np.concatenate(_joinable(arrays, axis), axis)


@converts("Concat", fold=_joined, work=lambda *arrays: sum(array.size for array in arrays))
def concat(*matrices: Matrix, axis: int) -> Matrix:
    kept: list[Matrix] = _joinable(matrices, axis)
    return kept[0] if len(kept) == 1 else copies.concat(kept, axis)


@converts("Tile", sizes=(1,), fold=lambda x, repeats: np.tile(x, repeats), work=lambda x, n: x.size * math.prod(n))
def tile(x: Matrix, repeats: Ints) -> Matrix:
    if len(repeats) != x.ndim:
        raise ValueError(f"repeats {repeats} must have a count for each axis of {x.shape}")
    return parts.repeat(x, repeats)


def _count(start: Any, limit: Any, delta: Any) -> int:
    start, limit, delta = start.item(), limit.item(), delta.item()
    if delta == 0:
        raise ValueError("delta must not be zero")
    return max(-((start - limit) // delta) if isinstance(delta, int) else math.ceil((limit - start) / delta), 0)


def _range(start: Array, limit: Array, delta: Array) -> Any:
    return (start.item() + delta.item() * np.arange(_count(start, limit, delta))).astype(start.dtype)


@converts("Range", sizes=(0, 1, 2), either=(0, 1, 2), fold=_range, work=_count)
def range_of(start: Array, limit: Array, delta: Array, *, stash_type: int = 1, context: Context) -> Matrix:
    return sequences.arange(start.item(), delta.item(), _count(start, limit, delta), start.dtype, context.engine)


@converts("Trilu", sizes=(1,))
def trilu(x: Matrix, k: int | list[int] = 0, *, upper: int = 1) -> Matrix:
    return (parts.triu if upper else parts.tril)(x, only(k))


@converts("EyeLike", either=(0,))
def eye_like(x: Value, *, dtype: int = 0, k: int = 0, context: Context) -> Matrix:
    if x.ndim != 2:
        raise ValueError(f"x has shape {x.shape}, but must have 2 axes")
    rows, columns = (sequences.arange(0, 1, n, "int64", context.engine) for n in x.shape)
    return (columns - rows.unsqueeze(1) == k).astype(context.dtype(dtype) if dtype else x.dtype)


@converts("DepthToSpace", refuses=not_positive("blocksize"))
def depth_to_space(x: Matrix, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Matrix:
    n, c, h, w = x.shape
    b, depth = blocksize, c // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(n, b, b, depth, h, w).permute(0, 4, 1, 5, 2, 3)
    else:
        blocks = x.reshape(n, depth, b, b, h, w).permute(0, 4, 2, 5, 3, 1)
    return blocks.reshape(n, h * b, w * b, depth).permute(0, 3, 1, 2)  # channels-last, for the next convolution


@converts("SpaceToDepth", refuses=not_positive("blocksize"))
def space_to_depth(x: Matrix, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Matrix:
    n, c, h, w = x.shape
    b = blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b).permute((0, 2, 4, 3, 5, 1) if mode == "DCR" else (0, 2, 4, 1, 3, 5))
    return blocks.reshape(n, h // b, w // b, c * b * b).permute(0, 3, 1, 2)
