"""Writes in place: `copy_`, `x[i] = y`, `+=` and its kin, and `inplace=True`.

Every Matrix on the same memory sees a write. Its gradient goes into the history of the target's base, from which the
base's views take theirs when they are next used. Where nothing else can see the target's memory, an operator's result
is not copied into it: the target takes the result's memory. That saves a dispatch, and a capture can fuse it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from sys import getrefcount
from typing import Any

import numpy as np

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.sizes import all_same
from pumice.engine.ir.spec import BOOL, Array, Spec
from pumice.engine.ir.storage import Storage, View
from pumice.ml.core import arguments, copy_on_write, guards, holders
from pumice.ml.core.autograd import Node, Rule, mode, no_grad
from pumice.ml.core.matrix import Matrix, Operand, current_tracer
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.operator import apply_all
from pumice.ml.ops import copies, creation, views
from pumice.ml.ops.views import UNTRACKED, ViewRegion
from pumice.ml.pointwise import Pointwise
from pumice.ml.samples import BadSample, Sample, constant, draw, image

_probe = View(Storage(None, 0), Spec.dense((), BOOL))
_ONE_OWNER = getrefcount(_probe.storage)  # what getrefcount says of an attribute that nothing else refers to


def copy_into(target: Matrix, source: Operand | Array) -> Matrix:
    require_writable("copy_", target)
    if not isinstance(source, Matrix):
        source = (
            creation.full((), source, target.dtype, engine=target.engine)
            if isinstance(source, bool | int | float | np.generic)
            else creation.matrix(source, target.dtype, engine=target.engine)
        )
    base = views.base_of(target)
    is_tracked = mode.enabled and (source.requires_grad or base._requires_grad) and target.dtype.kind == "f"
    if not source._view.same(target._view):
        _write(target, source, is_tracked)
    elif views.base_of(source) is base and source.requires_grad:  # as after x[i] += y
        return target
    if is_tracked:
        _overwrite_history(target, source)
    return target


def set_item(x: Matrix, key: Any, source: Operand | Array) -> None:
    target = views.index(x, key)
    while isinstance(source, Matrix | np.ndarray) and source.ndim > target.ndim and source.shape[0] == 1:
        source = source[0]
    copy_into(target, source)


def update(name: str, function: Callable[..., Matrix], target: Matrix, *operands: Any) -> Matrix:
    """Give the target the values and the history of `function(target, *operands)`, which must run a single operator."""
    if not isinstance(target, Matrix):
        arguments.matrices(name, x=target)
    if target._base is not None or (target._requires_grad and target._node is None):
        require_writable(name, target)
    result = function(target, *operands) if operands else function(target)  # a call with no star is quicker
    if (  # this is the usual eager case of `_is_alone`, inlined for speed
        not recordings
        and getrefcount(target._view) == getrefcount(target._view.storage) == _ONE_OWNER
        and result._view.spec is target._view.spec
    ):
        target._view, target._base = result._view, None
    else:
        result = _store(name, target, result)
    if result._node is not None:
        if target._base is not None:
            _overwrite_history(target, result)
        else:
            if not target._requires_grad:
                guards.changed()
            target._requires_grad, target._node, target._which = True, result._node, result._which
    return target


def _store(name: str, target: Matrix, result: Matrix) -> Matrix:
    """Put an operator's result in the target. Returns the result, in the target's dtype."""
    if result.shape != target.shape or arguments.outranks(result.dtype, target.dtype):
        raise ValueError(
            f"{name} in place gives {result.dtype}{list(result.shape)}, which does not fit in "
            f"{target.dtype}{list(target.shape)}. Assign the result to a new name."
        )
    node = result._node
    # The operator's gradient needs its operands as they were before the write.
    operands = [] if node is None else [x for x in node.saved_values() if x._view.storage is target._view.storage]
    if node is not None:
        result = result.astype(target.dtype)
    old, new = target._spec, result._spec
    fits = old.dtype == new.dtype and all_same((*old.strides, old.offset), (*new.strides, new.offset))
    # The operator that made the target may have saved it, and may never read it: a max pool reads only its places.
    maker = views.base_of(target)._node
    outputs = [] if maker is None else [x for x in maker.saved_values() if x._view is views.base_of(target)._view]
    if fits and _is_alone(target, operands, len(outputs)):
        if outputs:
            maker.overwrite(outputs)
        target._view, target._base = result._view, None
        target._view.storage.touch()  # a capture asks the version whether a Matrix has been written
        holders.add(target)
    else:
        preserve(operands)
        _write(target, result, node is not None)
    if node is not None and node is result._node:
        node.move_output(target)
    return result


def _is_alone(target: Matrix, operands: list[Matrix], outputs: int) -> bool:
    """Whether only the target can see its memory.

    The saved `operands` do not count, nor do `outputs` saved outputs, nor a base that nothing else refers to.
    """
    is_view = views.base_of(target) is not target
    if is_view and getrefcount(target._base) != _ONE_OWNER:
        return False
    own = sum(x._view is target._view for x in operands)
    if context.tracer is not None:
        return holders.count(target._view.storage) == 1 + is_view + own + outputs
    # Reference counts also find holders that are not Matrices, such as an executable that reads a weight.
    if getrefcount(target._view.storage) != _ONE_OWNER + is_view:
        return False
    if not is_view:
        return getrefcount(target._view) == _ONE_OWNER + own + outputs
    return (
        getrefcount(target._view) == _ONE_OWNER + own
        and getrefcount(views.base_of(target)._view) == _ONE_OWNER + outputs
    )


def require_writable(name: str, target: Matrix) -> None:
    if not mode.enabled:
        return
    base = views.base_of(target)
    if base._requires_grad and base._node is None:
        what = "a Matrix" if base is target else "a view of a Matrix"
        raise RuntimeError(
            f"{name}: {what} made with requires_grad=True (a leaf) can be written in place only under no_grad(). "
            "For a write that has a gradient, write to a clone()."
        )
    if base is not target and target._base_node is UNTRACKED:
        raise RuntimeError(
            f"{name}: this view was made under no_grad() from a Matrix that requires a gradient, so a write to it "
            "would have none. Make the view and write to it both under no_grad(), or both outside it."
        )


def _write(target: Matrix, source: Matrix, is_tracked: bool) -> None:
    _ASSIGN.infer(target._spec, source._spec)
    if is_tracked and views.expanded_axes(base := views.base_of(target)._spec):
        raise ValueError(f"copy_: the target is part of {base}, whose elements share memory. Write to a clone().")
    preserve(copy_on_write.take(target._view.storage))
    apply_all(_ASSIGN, [target, source.detach().clone() if source._view.overlaps(target._view) else source])


class Assign(Pointwise, name="assign"):
    """Writes the second input, broadcast and converted, into the first."""

    writes = (0,)
    exact, tolerance = True, 1

    def infer(self, target: Spec, source: Spec) -> tuple[()]:
        if arguments.broadcast_shape("copy_", target.shape, source.shape) != target.shape:
            raise ValueError(
                f"copy_: a source of shape {source.shape} does not broadcast to the target's {target.shape}"
            )
        if views.expanded_axes(target):
            raise ValueError(
                f"copy_: the target, {target}, is expanded, so its elements share memory. Write to a clone()."
            )
        return ()

    def reference(self, target: Array, source: Array) -> Array:
        return np.broadcast_to(copies.converted_reference(source, target.dtype), target.shape)

    def formula(self, f: Formula, target: Value, source: Value) -> str:
        return copies.converted(source, target.spec.dtype)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(copy_into, image(2, 3, 4, 5, grad=False), draw(4, 1, dtype="int32"))
        yield Sample(copy_into, draw(3, 5, dtype="uint8"), draw(3, 5, dtype="bool"))
        yield BadSample(ValueError, "does not broadcast", copy_into, constant(3), constant(2, 3))


_ASSIGN = Assign()


def preserve(saved: list[Matrix]) -> None:
    """Move values that the tape holds to memory of their own."""
    for value in saved:
        with no_grad():
            copy = value.clone()._view
        copy.storage.version = value._view.storage.version  # which the tape compares with the one that it saved
        value._view = copy
        holders.add(value)


def _overwrite_history(target: Matrix, source: Matrix) -> None:
    base = views.base_of(target)
    if (capture := current_tracer()) is not None:
        capture.note_used([base])
    if not base._requires_grad:
        guards.changed()
    Node(_Overwrite(ViewRegion.of(target._view, base._view)), (base, source), (base,))


@dataclass(frozen=True)
class _Overwrite(Rule):
    """The gradient of a write. Its inputs are the base as it was and the source, and its output is the base with the
    source written into a region of it."""

    name = "copy_"
    region: ViewRegion

    def backward(self, node: Node) -> list[Matrix | None]:
        region, grad = self.region, node.grad
        if region.spec is region.whole:
            return [creation.zeros_like(grad) if node.needs[0] else None, grad]
        kept = written = None
        if node.needs[1]:
            written = region.pick(grad if grad._spec is region.whole else region.laid_out(grad))
        if node.needs[0]:
            region.pick(kept := region.laid_out(grad)).copy_(0)
        return [kept, written]
