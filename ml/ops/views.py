"""Views: other shapes and strides on the same memory. They launch nothing, so they have a gradient but no contract."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.sizes import Size, are_known
from pumice.engine.ir.spec import Shape, Spec
from pumice.engine.ir.storage import View
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node, Rule, Selection, mode
from pumice.ml.core.matrix import Axes, Matrix, MatrixWatcher
from pumice.ml.ops.copies import in_order
from pumice.ml.ops.creation import filled

_INDEX = slice, int, np.integer, Size
UNTRACKED = object()  # the `_base_node` of a view that no_grad() cut off from its base's history


def _make_view(x: Matrix, view: View, rule: Rule) -> Matrix:
    if recordings and context.tracer is not None:
        cast("MatrixWatcher", context.tracer).note_used([x])
    y = Matrix(view)
    if (base := x._base) is None:
        y._base, y._base_node = x, x._node
    else:
        if base._node is not x._base_node:
            follow_base(x)
        y._base, y._base_node = base, x._base_node
    if x._requires_grad:
        if mode.enabled:
            Node(rule, (x,), (y,))
        elif x._node is not None:
            y._base_node = UNTRACKED
    return y


def base_of(x: Matrix) -> Matrix:
    """The Matrix that x is a view of, or else x. `Module.astype` moves a base to other memory, after which its views
    are views no longer."""
    base = x._base
    return x if base is None or base._view.storage is not x._view.storage else base


def follow_base(x: Matrix) -> None:
    base = base_of(x)
    if base is not x and x._base_node is not UNTRACKED:
        x._base_node = base._node
        if base._node is not None:
            Node(ViewRegion.of(x._view, base._view), (base,), (x,))


def expanded_axes(x: Spec) -> list[int]:
    return [axis for axis, n in enumerate(x.shape) if not x.strides[axis] and n > 1 and x.size]


@dataclass(frozen=True)
class ViewRegion(Rule):
    """Where a view lies in its base, however the view was made."""

    name = "view"
    whole: Spec
    spec: Spec
    start: int  # bytes from the base's aligned address to the view's

    @classmethod
    def of(cls, view: View, base: View) -> ViewRegion:
        return cls(base.spec, view.spec, view.base - base.base if view.spec.size else 0)

    def pick(self, x: Matrix) -> Matrix:
        """The same region of another Matrix with the base's Spec."""
        return Matrix(View(x._view.storage, self.spec, x._view.base + self.start))

    def zeros(self, engine: Engine) -> Matrix:
        """Zeros with the base's Spec, gaps included."""
        whole = self.whole
        if whole.is_dense and not whole.offset:
            return filled(whole, 0, engine)
        memory = filled(Spec.dense((whole.extent // whole.dtype.itemsize,), whole.dtype), 0, engine)
        return Matrix(View(memory._view.storage, whole))

    def laid_out(self, x: Matrix) -> Matrix:
        """A copy of x with the base's Spec."""
        if self.whole.is_dense and not self.whole.offset:
            return in_order(x, self.whole.order(), copy=True)
        return self.zeros(x.engine).copy_(x)

    def backward(self, node: Node) -> list[Matrix]:
        if self.spec is self.whole:
            return [node.grad]
        grad, whole = node.grad, self.zeros(node.grad.engine)
        region = self.pick(whole)
        if axes := expanded_axes(self.spec):
            grad = grad.sum(axes, keepdims=True)
            region = region[tuple(slice(1 if axis in axes else None) for axis in range(region.ndim))]
        region.copy_(grad)
        return [whole]


def _rearranged(x: Matrix, spec: Spec, rule: Rule) -> Matrix:
    """Make a view of the same elements, which therefore starts at the same address."""
    return _make_view(x, View(x._view.storage, spec, x._view.base), rule)


class _Reshape(Rule):
    name = "reshape"

    def backward(self, node: Node) -> list[Matrix]:
        return [reshape(node.grad, node.specs[0].shape)]


_RESHAPE = _Reshape()


def reshape(x: Matrix, shape: Sequence[int]) -> Matrix:
    spec = _reshaped(x._view.spec, shape)
    return reshape(x.contiguous(), shape) if spec is None else _rearranged(x, spec, _RESHAPE)


@arguments.remembered
def _reshaped(x: Spec, shape: Sequence[int]) -> Spec | None:
    """The Spec of a reshaped view, or None if the strides do not allow one."""
    sizes = [arguments.whole("reshape", "a size", n) for n in shape]
    known = math.prod(n for n in sizes if n != -1)
    if sizes.count(-1) == 1 and known:
        sizes[sizes.index(-1)] = x.size // known
    if any(n < 0 for n in sizes) or math.prod(sizes) != x.size:
        raise ValueError(
            f"reshape: shape {tuple(shape)} does not hold the {x.size} elements of {x.shape}. "
            "The sizes must multiply to that; one of them may be -1."
        )
    strides = x.reshaped_strides(tuple(sizes))
    return None if strides is None else Spec(tuple(sizes), strides, x.dtype, x.offset)


def flatten(x: Matrix, start: int = 0, end: int = -1) -> Matrix:
    return reshape(x, _flattened(x._view.spec, start, end))


@arguments.remembered
def _flattened(x: Spec, start: int, end: int) -> Shape:
    first, last = (arguments.axis_in("flatten", axis, x.rank) for axis in (start, end))
    if first > last:
        raise ValueError(f"flatten: start ({start}) must not come after end ({end})")
    return (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


def squeeze(x: Matrix, axis: Axes = None) -> Matrix:
    axes = arguments.axes_in("squeeze", axis, x.ndim)
    return reshape(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


def unsqueeze(x: Matrix, axis: int) -> Matrix:
    at = arguments.axis_in("unsqueeze", axis, x.ndim + 1)
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


@dataclass(frozen=True)
class _Permute(Rule):
    name = "permute"
    axes: Shape

    def backward(self, node: Node) -> list[Matrix]:
        return [permute(node.grad, [self.axes.index(axis) for axis in range(len(self.axes))])]


def permute(x: Matrix, axes: Sequence[int]) -> Matrix:
    return _rearranged(x, *_permuted(x._view.spec, tuple(axes)))


@arguments.remembered
def _permuted(x: Spec, axes: Shape) -> tuple[Spec, _Permute]:
    order = tuple(arguments.axis_in("permute", axis, x.rank) for axis in axes)
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"permute: axes {axes} must name each of the {x.rank} axes of {x.shape} once")
    shape, strides = (tuple(values[axis] for axis in order) for values in (x.shape, x.strides))
    return Spec(shape, strides, x.dtype, x.offset), _Permute(order)


def transpose(x: Matrix, first: int, second: int) -> Matrix:
    a, b = (arguments.axis_in("transpose", axis, x.ndim) for axis in (first, second))
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


class _Expand(Rule):
    name = "expand"

    def backward(self, node: Node) -> list[Matrix]:
        return [node.grad]


_EXPAND = _Expand()


def expand(x: Matrix, shape: Sequence[int]) -> Matrix:
    """Broadcast x to a shape. A size of -1 keeps the axis as it is."""
    return _rearranged(x, _expanded(x._view.spec, shape), _EXPAND)


@arguments.remembered
def _expanded(x: Spec, shape: Sequence[int]) -> Spec:
    old = (1,) * (len(shape) - x.rank) + x.shape
    if -1 in shape[: max(len(shape) - x.rank, 0)]:
        given = arguments.shown(tuple(shape))
        raise ValueError(f"expand: the new leading axes of {given} need sizes; -1 keeps an axis of {x.shape}")
    new = tuple(
        n if wanted == -1 else arguments.whole("expand", "a size", wanted, 0)
        for wanted, n in zip(shape, old, strict=False)
    )
    if len(new) != len(old) or any(n not in (1, wanted) for wanted, n in zip(new, old, strict=True)):
        given = arguments.shown(tuple(shape))
        raise ValueError(f"expand: {x.shape} cannot become {given}; only axes of size 1 and new leading axes can grow")
    return Spec(new, x.broadcast_strides(new), x.dtype, x.offset)


@dataclass(frozen=True)
class _Select(Selection):
    name = "index"
    pick: Callable[[View], View]

    def backward(self, node: Node) -> list[Matrix]:
        grad = filled(node.specs[0].like(dtype=node.grad.dtype), 0, node.grad.engine)
        Matrix(self.pick(grad._view)).copy_(node.grad)
        return [grad]

    def add_to(self, total: Matrix, grad: Matrix) -> None:
        part = Matrix(self.pick(total._view))
        part += grad


def _sliced(n: int, item: slice) -> tuple[int, int, int]:
    """A slice's first index, length and step."""
    if are_known((n, item.start, item.stop)):
        try:
            picked = range(n)[item]
        except TypeError:
            ends = arguments.shown((item.start, item.stop, item.step))
            raise TypeError(f"a slice's ends and step must be whole numbers or None, not {ends}") from None
        return picked.start, len(picked), picked.step
    step = range(0)[:: item.step].step
    low, high = (0, n) if step > 0 else (-1, n - 1)
    start, stop = (
        default if end is None else max(end + n, low) if end < 0 else min(end, high)
        for end, default in zip((item.start, item.stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    return start, max(-((start - stop) // step), 0), step


def index(x: Matrix, key: Any) -> Matrix:
    """NumPy's basic indexing: whole numbers, slices of any step, None and an ellipsis."""
    items = key if isinstance(key, tuple) else (key,)
    for item in items:
        if isinstance(item, bool) or not (item is None or item is ... or isinstance(item, _INDEX)):
            raise TypeError(
                "a Matrix is indexed with whole numbers, slices, None, ... and Matrices or lists of integers or bools, "
                f"not {type(item).__name__}"
            )
    named, ellipses = sum(item is not None and item is not ... for item in items), items.count(...)
    if named > x.ndim or ellipses > 1:
        raise IndexError(
            f"index {arguments.shown(key)} does not fit shape {x.shape}: give at most {x.ndim} indices and one ..."
        )
    at = items.index(...) if ellipses else len(items)
    items = (*items[:at], *[slice(None)] * (x.ndim - named), *items[at + 1 :])

    def pick(view: View) -> View:
        shape, strides, offset, axis = [], [], 0, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            n, stride = view.shape[axis], view.strides[axis]
            if isinstance(item, slice):
                start, length, step = _sliced(n, item)
                shape.append(length)
                strides.append(stride * step)
                offset += start * stride
            elif -n <= item < n:
                offset += (arguments.whole("index", "an index", item) + (n if item < 0 else 0)) * stride
            else:
                raise IndexError(f"index {item} is out of range for axis {axis} of {view.shape}; use {-n} to {n - 1}")
            axis += 1
        return view.restride(shape, strides, offset)

    return _make_view(x, pick(x._view), _Select(pick))


def narrow(x: Matrix, axis: int, start: int, length: int) -> Matrix:
    return index(x, (*[slice(None)] * axis, slice(start, start + length)))


def flip(x: Matrix, axis: int | Sequence[int]) -> Matrix:
    axes = arguments.axes_in("flip", axis, x.ndim)
    return index(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))
