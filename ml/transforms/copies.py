"""Chooses layouts over the whole graph, so that few copies are made only to change one.

Views are followed back through copies. So a copy of a copy is one copy, and an operator reads the copy's source where
that suits it as well. If its result then has another layout, a copy to the old one is added, which later operators see
through in turn. A copy that is needed takes the layout that its reader wants. Pixel shuffles and nearest upsampling
count as copies. Those that nothing reads in the end are left for `simplify`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pumice.engine.ir.contract import Contract, infer
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import holds
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known, are_zero, divides, hint, same
from pumice.engine.ir.spec import Shape, Spec, channels_last
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.ml.kernels.convolving import FEW_CHANNELS
from pumice.ml.ops.attention import Attention
from pumice.ml.ops.convolution import Convolution
from pumice.ml.ops.copies import Concat, Convert
from pumice.ml.ops.group_norms import GroupMoments, GroupNorm
from pumice.ml.ops.norms import ScaleShift
from pumice.ml.ops.padding import PixelShuffle, PixelUnshuffle
from pumice.ml.ops.pooling import AdaptiveAvgPool, AvgPool, MaxPool
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.reductions import Max, Mean, Min, Sum
from pumice.ml.ops.resize import Resize
from pumice.ml.ops.row_norms import RowNorm
from pumice.ml.ops.standardize import Standardize
from pumice.ml.pointwise import Elementwise
from pumice.ml.transforms.composition import Composed, Factors, compose, split, split_order, start_of
from pumice.ml.transforms.rewriter import Rewriter, can_stand_for

_POINTWISE = Convert, Elementwise, ScaleShift, Standardize  # They give the same values in any shape.
# These are about as fast in either layout.
_INDIFFERENT = {AdaptiveAvgPool, AvgPool, GroupMoments, GroupNorm, Max, MaxPool, Mean, Min, Resize, Sum}
_MAX_SYMBOLIC_AXES = 7  # With more, a copy's sizes would not fit its push constants.


class _Copy(NamedTuple):
    whole: View
    source: View
    is_added: bool = False  # by this pass, so reading it costs a copy that the graph did not have


def merge_copies(graph: Graph) -> Graph:
    layouts = _Layouts(graph)
    for node in graph.nodes:
        layouts.visit(node)
    return layouts.finish(graph)


class _Layouts(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._written, self._kept = graph.written(), graph.kept()
        self._readers = graph.readers()
        self._copies: dict[Storage, _Copy] = {}
        self._makers: dict[Storage, SemanticDispatch] = {}  # in the old graph
        self._factors: dict[Storage, Factors] = {}  # of the pointwise results that were computed with split axes

    def visit(self, node: SemanticDispatch) -> None:
        contract, inputs = node.contract, [self.current(view) for view in node.inputs]
        self.speak_for(node)
        self._makers.update({view.storage: node for view in node.results})
        is_near_copy = any(view.storage in self._copies or view.storage in self._factors for view in inputs)
        if isinstance(contract, Attention):
            self.keep(node, self._attended(node, inputs))
        elif any(view.storage in self._written for view in node.outputs):
            self.keep(node)
        elif isinstance(contract, Convert):
            self._convert(node, contract, inputs[0])
        elif is_near_copy and isinstance(contract, _POINTWISE) and (made := self._split(node, contract, inputs)):
            self.redirect(node.outputs[0], made)
        elif is_near_copy and isinstance(contract, (*_POINTWISE, Concat)):
            self._run(node, self._in_one_layout(node, inputs))
        elif is_near_copy or isinstance(contract, Convolution):
            self._run(node, [self._first_operand(node, inputs[0]), *inputs[1:]])
        else:
            self._run(node, inputs)

    def _run(self, node: SemanticDispatch, inputs: Sequence[View]) -> None:
        old = [self.current(view) for view in node.inputs]
        if all(map(View.same, inputs, old)):
            results = self.keep(node).results
        else:
            results = self.emit(node.contract, *inputs)
            for was, new in zip(node.outputs, results, strict=True):
                self.redirect(was, new)
                if (copy := self.current(was)).storage is not new.storage:
                    self._copies[copy.storage] = _Copy(copy, new, is_added=True)
        if inputs and results and (views := _as_copy(node.contract, inputs[0], results[0])):
            self._note(*views)

    def _note(self, whole: View, source: View) -> None:
        if source.dtype == whole.dtype and source.storage not in self._written:
            self._copies[whole.storage] = _Copy(whole, source)

    def _through(self, view: View) -> Composed | None:
        copy = self._copies.get(view.storage)
        found = copy and compose(view, copy.whole, copy.source)
        is_long = found and found.view.spec.rank > _MAX_SYMBOLIC_AXES and not are_known(found.view.shape)
        return None if is_long else found

    def _uncopied(self, view: View) -> View:
        found = self._through(view)
        return (found and found.unsplit) or view

    def _origin(self, view: View) -> Composed:
        """Through as many copies as can be."""
        found = Composed(view, tuple((n,) for n in view.shape))
        while further := self._through(found.view):
            parts = iter(further.factors)
            factors = tuple(tuple(n for _ in axis for n in next(parts)) for axis in found.factors)
            found = Composed(further.view, factors)
        return found

    def _convert(self, node: SemanticDispatch, contract: Convert, x: View) -> None:
        (y,) = node.outputs
        if made := self._before_enlarging(node, contract):
            self.redirect(y, made)
        elif x.storage in self._copies or x.storage in self._factors:
            self.redirect(y, self._copied(x, contract, may_alias=y.storage not in self._kept))
        elif x.dtype == y.dtype and self._can_alias(x, y) and y.storage not in self._kept:
            self.redirect(y, x)
        else:
            self.keep(node)
            self._note(y, x)

    def _can_alias(self, x: View, y: View) -> bool:
        return x.storage not in self._written and can_stand_for(x, y)

    def _copied(self, x: View, contract: Convert, may_alias: bool = True) -> View:
        """Convert x, from wherever its values first lay."""
        source, factors = self._origin(x)
        if (own := self._factors.get(x.storage)) and source.same(x) and _are_factors(own, x.shape):
            source, factors = split(x, own), own
        spec, contract = contract.infer(x.spec), replace(contract, order=split_order(contract.order, factors))
        wanted = View(x.storage, contract.infer(source.spec))
        if not (may_alias and source.dtype == spec.dtype and self._can_alias(source, wanted)):
            (y,) = self.emit(contract, source)
            self._note(y, source)
            source = y
        return source.restride(spec.shape, spec.strides)

    def _before_enlarging(self, node: SemanticDispatch, contract: Convert) -> View | None:
        """Change the layout of a resize's small input, and not that of its large result."""
        (large,), (y,) = node.inputs, node.outputs
        maker = self._makers.get(large.storage)
        if not (maker and type(maker.contract) is Resize and large.same(maker.outputs[0]) and self._is_private(large)):
            return None
        small = self.current(maker.inputs[0])
        is_exact = y.dtype == large.dtype or (y.dtype.kind == "f" and holds(y.dtype, large.dtype))
        pays = contract.order != large.spec.order() and 4 * hint(small.spec.size) <= hint(large.spec.size)
        if not (is_exact and pays) or small.storage in self._written:
            return None
        small = self._copied(small, contract)
        self.speak_for(maker)
        return self.emit(maker.contract, small)[0]

    def _is_private(self, old: View) -> bool:
        """Whether just one node reads it."""
        return (
            len(self._readers[old.storage]) == 1 and old.storage not in self._kept and old.storage not in self._written
        )

    def _split(self, node: SemanticDispatch, contract: Contract, inputs: Sequence[View]) -> View | None:
        """Pointwise work with some axes split, which lets it read a copy's source, or fuse with such work before it."""
        (y,) = node.outputs
        own = [
            view
            for view, old in zip(inputs, node.inputs, strict=True)
            if all_same(view.shape, y.shape) and self._is_private(old)
        ]
        ways = (self._factors.get(view.storage) or self._split_to_read(view) for view in own)
        factors = next((way for way in ways if way and _are_factors(way, y.shape)), None)
        if factors is None or not are_known(y.shape):
            return None
        views = [split(view, factors) for view in inputs]
        sources = [self._uncopied(view) for view in views]
        for view, source, old in zip(views, sources, node.inputs, strict=True):
            maker = self._makers.get(old.storage)
            is_fusible = maker and maker.contract.fusion and self._is_private(old) and all_same(old.shape, y.shape)
            if is_fusible and view.same(source) and view.storage not in self._factors:
                return None  # The node would no longer fuse with that one.
        (made,) = self.emit(contract, *sources)
        if not all_same(made.strides, split(y, factors).strides):
            (made,) = self.emit(Convert(made.dtype.name, split_order(y.spec.order(), factors)), made)
        self._factors[made.storage] = factors
        return made.restride(y.shape, y.strides)

    def _split_to_read(self, view: View) -> Factors | None:
        found = self._through(view)  # A copy of a weight is made just once, and so is worth reading.
        return found.factors if found and not found.unsplit and found.view.storage.address == NOWHERE else None

    def _in_one_layout(self, node: SemanticDispatch, inputs: list[View]) -> list[View]:
        """The copies' sources, if the large operands then all have one layout."""
        is_large = [isinstance(node.contract, Concat) or all_same(x.shape, node.outputs[0].shape) for x in inputs]
        sources = [self._uncopied(x) if large else x for x, large in zip(inputs, is_large, strict=True)]
        specs = [x.spec for x in itertools.compress(sources, is_large)]
        is_plain = len({spec.order() for spec in specs}) == 1 and all(map(_has_runs, specs))
        return sources if is_plain else inputs

    def _first_operand(self, node: SemanticDispatch, x: View) -> View:
        """In the layout that the operator wants."""
        contract, copy, source = node.contract, self._copies.get(x.storage), self._uncopied(x)
        if type(contract) in _INDIFFERENT:
            shrinks = hint(node.outputs[0].spec.size) <= hint(x.spec.size)
            is_usual = source.spec.order() in (channels_last(x.spec.rank), tuple(range(x.spec.rank)))
            return source if copy and (copy.is_added or shrinks) and is_usual and _has_runs(source.spec) else x
        if (order := _wanted_order(node, x.spec, copy is not None)) is None:
            return x
        for view in (source, x):
            if view.spec.like().is_in_order(order) and _has_runs(view.spec):
                return view
        if isinstance(contract, Linear | Matmul) and any(same(stride, 1) for stride in x.strides[-2:]):
            return x  # A product reads that well enough.
        cover = _cover(x, copy.whole) if copy else None
        new = self._copied(cover or x, Convert(x.dtype.name, order))
        if not (cover and (found := compose(x, cover, new)) and found.unsplit):
            return new if cover is None else x
        self._copies[x.storage] = _Copy(cover, new, is_added=True)
        return found.view

    def _attended(self, node: SemanticDispatch, inputs: list[View]) -> list[View]:
        """Attention reads its operands with any strides, and shares a head of keys among several of queries."""
        q, k, v, *rest = map(self._uncopied, inputs)
        shared = [self._unrepeated(view) for view in inputs[1:3]]
        if shared[0] and shared[1] and q.spec.rank == 4 and same(q.shape[1], k.shape[1]):
            k, v = (shared[0], shared[1]) if same(shared[0].shape[1], shared[1].shape[1]) else (k, v)
        (y,) = infer(node.contract, [view.spec for view in (q, k, v, *rest)])
        return [q, k, v, *rest] if all_same(y.strides, node.outputs[0].strides) else inputs

    def _unrepeated(self, view: View) -> View | None:
        """The [batch, heads, length, width] whose heads have each been repeated to make the view, if there is one."""
        if view.spec.rank != 4 or (found := self._through(view)) is None:
            return None
        source, counts = found.view, [len(axis) for axis in found.factors]
        if counts not in ([1, 1, 1, 1], [1, 2, 1, 1]) or not are_zero(source.strides[-3]):
            return None
        heads, step = (source.shape[1], source.strides[1]) if counts[1] == 2 else (1, 0)
        return source.restride((view.shape[0], heads, *view.shape[2:]), (source.strides[0], step, *source.strides[-2:]))


def _are_factors(factors: Factors, shape: Shape) -> bool:
    return all_same([math.prod(axis) for axis in factors], shape)


def _has_runs(x: Spec) -> bool:
    """Whether its elements adjoin along some axis, and none is repeated or reversed."""
    strides = [stride for n, stride in hint(tuple(zip(x.shape, x.strides, strict=True))) if n > 1]
    return min(strides, default=1) == 1


def _wanted_order(node: SemanticDispatch, x: Spec, is_copy: bool) -> Shape | None:
    """The order in memory that the node's first operand should have, if that matters."""
    contract = node.contract
    if isinstance(contract, Convolution):
        keeps_planes = not node.outputs[0].spec.is_in_order(channels_last(x.rank))
        is_readable = hint(x.shape[1]) <= FEW_CHANNELS or keeps_planes or same(x.strides[1], 1)
        return channels_last(x.rank) if is_copy or not is_readable else None
    if isinstance(contract, RowNorm):
        return *(axis for axis in range(x.rank) if axis not in contract.axes), *contract.axes
    return tuple(range(x.rank)) if isinstance(contract, Linear | Matmul) else None


def _cover(view: View, whole: View) -> View | None:
    """All of the view's Storage, with the view's axes, if the view is a good part of that."""
    axes = [axis for axis in view.spec.order() if not are_zero(view.strides[axis])]
    shape, above = [1] * view.spec.rank, whole.spec.size
    for axis in axes:
        if hint(view.strides[axis]) < 0 or not divides(view.strides[axis], above):
            return None
        shape[axis], above = above // view.strides[axis], view.strides[axis]
    is_worth = same(above, 1) and _has_runs(view.spec) and 4 * hint(view.spec.size) >= hint(whole.spec.size)
    return view.restride(shape, view.strides, -start_of(view)) if is_worth else None


def _as_copy(contract: Contract, x: View, y: View) -> tuple[View, View] | None:
    """If the operator only moves or repeats elements: its result and its input, as views of one shape."""
    if isinstance(contract, PixelShuffle):
        return contract.blocks(x, y)[::-1]
    if isinstance(contract, PixelUnshuffle):
        return contract.blocks(y, x)
    if type(contract) is not Resize or not are_known(n for line in contract.coordinates for n in line):
        return None
    first = x.spec.rank - len(contract.size)
    factors: list[Shape] = [(n,) for n in x.shape[:first]]
    strides = list(x.strides[:first])
    for axis, (a, b, d), stretch in zip(itertools.count(first), contract.coordinates, contract.stretch):
        times = d // max(a, 1)
        # PyTorch's coordinates are exact in float32 only for a power of two.
        is_nearest = contract.filter == "box" or (contract.filter == "nearest_float32" and times.bit_count() == 1)
        if not (
            is_nearest and stretch == 1 and 0 <= b < a and a * times == d and same(x.shape[axis] * times, y.shape[axis])
        ):
            return None
        factors.append((x.shape[axis], times))
        strides += x.strides[axis], 0
    whole = split(y, tuple(factors))
    return whole, x.restride(whole.shape, strides)
