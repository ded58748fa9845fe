"""Lets the operators before a concat store their results straight into it.

Each piece gets a home, which is a slice of the concat's result. A concat of pieces that already lie side by side is
only a view, so a chain of concats that each add to the last one shares one tensor. This runs after `fuse`, and is the
only pass that leaves several nodes' results in one Storage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known, are_zero, divides, hint, same
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Storage, View
from pumice.engine.passes.fusion import merged
from pumice.ml.kernels.codegen import longest_run
from pumice.ml.ops.conv_settings import ConvSettings
from pumice.ml.ops.copies import Concat, Convert
from pumice.ml.ops.pooling import ExtremePooling
from pumice.ml.ops.reductions import AlongAxes
from pumice.ml.ops.separable import Separable
from pumice.ml.transforms.composition import compose, start_of

_READ_ANY_STRIDES = AlongAxes, ConvSettings, ExtremePooling, Separable  # and so does all that can fuse
_MAX_COPIES = 2  # With more pieces that must be copied, the concat's own kernel is better.
# A convolution reads a concat of this many elements in pieces, which holds memory for a shorter time than a home does.
_LARGE = 1 << 20


def place_concats(graph: Graph) -> Graph:
    if not any(isinstance(one.contract, Concat) for node in graph.nodes for one in (node, *node.parts[:1])):
        return graph
    made = {y.storage for node in graph.nodes for y in node.results}
    nodes = [one for node in graph.nodes for one in _apart(node, made)]
    homes = _Homes(replace(graph, nodes=tuple(nodes)))
    # Last first, so that the largest of nested concats is the one that holds the pieces.
    replaced = {node: homes.place(node, node.contract) for node in nodes[::-1] if isinstance(node.contract, Concat)}
    kept = (one for node in nodes for one in replaced.get(node, [node]))
    return replace(graph, nodes=tuple(map(homes.moved, kept)))


def _apart(node: SemanticDispatch, made: set[Storage]) -> Sequence[SemanticDispatch]:
    """A concat that was fused into a convolution as a node again, if the convolution's kernel might have to run it."""
    if not (node.parts and isinstance(node.parts[0].contract, Concat)):
        return [node]
    concat, convolution, *_ = node.parts
    size, w = hint(concat.outputs[0].spec.size), convolution.inputs[1]
    reads_pieces = size >= _LARGE and max(w.shape[2:]) > 1 and max(convolution.contract.attributes["stride"]) == 1
    is_made = all(view.storage in made for view in concat.inputs)
    return [concat, merged(node.parts[1:])] if is_made and not reads_pieces else [node]


class _Homes:
    def __init__(self, graph: Graph) -> None:
        self._written = graph.written()
        self._fixed = graph.kept() | self._written  # These stay where they are.
        self._makers = {node.results[0].storage: node for node in graph.nodes if len(node.results) == 1}
        self._reads = graph.readers()
        self._homes: dict[Storage, tuple[View, View]] = {}  # all of a Storage, and where its values now lie

    def _at(self, view: View) -> View | None:
        """Where the view's elements now lie, unless no strides can say."""
        if (home := self._homes.get(view.storage)) is None:
            return view
        if view.same(home[0]):
            return home[1]
        found = compose(view, *home)
        return found and found.unsplit

    def _now(self, view: View) -> View:
        return self._at(view) or view

    def place(self, node: SemanticDispatch, concat: Concat) -> list[SemanticDispatch]:
        """The nodes that do what is left of the concat."""
        (y,), axis = node.outputs, concat.axis
        if not (pieces := _placeable_pieces(node)) or y.storage in self._written:
            return [node]
        is_nested = y.storage in self._homes
        first, *others = _joined([self._now(x) for x in pieces], axis)
        if not (others or is_nested or first.storage in self._written) and self._settle(y, first, is_stored=False):
            self._fixed.add(first.storage)
            return []
        placed, copied = list[tuple[View, View]](), list[tuple[View, View]]()
        runs, whole = _joined(pieces, axis), self._now(y)
        for piece, place in zip(runs, concat.places([x.spec for x in runs]), strict=True):
            home = whole.narrow(axis, *place)
            is_placed = self._settle(piece, home, is_stored=True)
            (placed if is_placed else copied).append((piece, home))
        pays = len(copied) <= _MAX_COPIES and 4 * sum(hint(x.spec.size) for x, _ in placed) >= hint(y.spec.size)
        if not (pays or is_nested):
            for piece, _ in placed:
                del self._homes[piece.storage]
            return [node]
        copy = Convert(y.dtype.name, y.spec.order())
        return [SemanticDispatch(copy, (piece,), (home,), node.origin) for piece, home in copied]

    def _settle(self, piece: View, home: View, is_stored: bool) -> bool:
        """Give all of the piece's Storage this home, if its readers, and if need be its maker, can work there."""
        storage, maker = piece.storage, self._makers.get(piece.storage)
        if maker is None or storage in self._fixed or storage in self._homes:
            return False
        is_whole = (
            piece.spec.is_dense and are_zero(start_of(piece)) and same(piece.spec.size, maker.outputs[0].spec.size)
        )
        if not (is_whole and _is_as_good(home.spec, piece.spec)):
            return False
        self._homes[storage] = piece, home
        reads = self._reads[storage]
        is_possible = all(self._can_read(*read) for read in reads) and (not is_stored or self._can_store(maker))
        if not is_possible:
            del self._homes[storage]
        return is_possible

    def _can_read(self, node: SemanticDispatch, view: View) -> bool:
        contract, now = node.contract, self._at(view)
        if now is None or now.spec.order() != view.spec.order():  # or the reader's result would change its layout
            return False
        if isinstance(contract, Fused):
            return self._is_lowerable(node)
        return contract.fusion is not None or isinstance(contract, _READ_ANY_STRIDES)

    def _can_store(self, node: SemanticDispatch) -> bool:
        target = self._at(y := node.outputs[0])
        if target is None or target.spec.order() != y.spec.order():
            return False
        return bool(_placeable_pieces(node)) or self._is_lowerable(node)

    def _is_lowerable(self, node: SemanticDispatch) -> bool:
        contract = self._contract(node)
        return not isinstance(contract, Fused) or contract.is_lowerable([self._now(x).spec for x in node.inputs])

    def _contract(self, node: SemanticDispatch) -> Contract:
        contract = node.contract
        if len(node.results) != 1:
            return contract
        (y,) = node.results
        if (target := self._now(y).spec) is y.spec and target.is_dense and are_zero(target.offset):
            return contract
        parts = contract.parts if isinstance(contract, Fused) else (Part(contract, tuple(range(len(node.inputs)))),)
        return Fused(parts, target)

    def moved(self, node: SemanticDispatch) -> SemanticDispatch:
        contract = self._contract(node)
        if contract is node.contract and not any(view.storage in self._homes for view in (*node.inputs, *node.outputs)):
            return node
        inputs, outputs = (tuple(map(self._now, views)) for views in (node.inputs, node.outputs))
        parts = node.parts or ((node,) if isinstance(contract, Fused) else ())
        return replace(node, contract=contract, inputs=inputs, outputs=outputs, parts=parts)


def _placeable_pieces(node: SemanticDispatch) -> list[View]:
    """A concat's, if they can have homes. Any other concat keeps its own kernel, which stores only a whole tensor."""
    if not isinstance(concat := node.contract, Concat) or (dtype := node.outputs[0].dtype).itemsize < 2:
        return []
    pieces = [x for x in node.inputs if not are_zero(x.spec.size)]
    return pieces if all(x.dtype == dtype and are_known([x.shape[concat.axis]]) for x in pieces) else []


def _joined(pieces: Sequence[View], axis: int) -> list[View]:
    """The same pieces, with those that lie side by side in one Storage as one."""
    runs = [pieces[0]]
    for piece in pieces[1:]:
        last = runs[-1]
        step = last.strides[axis]
        is_next = piece.storage is last.storage and same(start_of(piece), start_of(last) + step * last.shape[axis])
        if is_next and not are_zero(step) and all_same(piece.strides, last.strides):
            runs[-1] = last.narrow(axis, 0, last.shape[axis] + piece.shape[axis])
        else:
            runs.append(piece)
    return runs


def _is_as_good(home: Spec, piece: Spec) -> bool:
    """Whether kernels can move as much at once there as they can in a tensor of the piece's own."""
    if not piece.rank or home.order() != piece.order() or min(hint(home.strides)) < 0:
        return False
    if home.is_dense:
        return divides(16, home.offset * home.dtype.itemsize)
    axis = piece.order()[-1]
    return same(home.strides[axis], 1) and longest_run(home, axis) >= longest_run(piece, axis)
