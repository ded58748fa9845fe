"""Gives a product of one row the work before and after it, so that a decoder's layer is a few dispatches.

Before it comes a norm. After it come a bias, then a gate with a second product or a rotary embedding, and then the
write to a cache. The pass follows each product along that chain, and puts one node in place of the chain's last.
`simplify` then drops the others.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import holds
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known, same
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Storage, View
from pumice.engine.passes.simplify import simplify
from pumice.ml.kernels.vector_product import RUN, suits_alone
from pumice.ml.ops.copies import Convert
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.quantized import QuantizedLinear
from pumice.ml.ops.row_norms import RowNorm
from pumice.ml.ops.vector_products import GATES, Operands, VectorProduct
from pumice.ml.ops.writes import Assign
from pumice.ml.transforms.decoder_attention import attend_in_products, merge_cached_products

_LARGEST = 1 << 26  # weights. A larger product takes so long that a few more dispatches do not matter.


def fuse_vector_products(graph: Graph) -> Graph:
    """Not on a CPU driver, where the kernel's barriers cost more than dispatches do."""
    products = [node for node in graph.nodes if _is_vector_product(node)]
    if not products or products[0].outputs[0].storage.engine.device.kind == "cpu":
        return graph
    graph = simplify(_Follower(_split_by_use(graph, products)).rewritten())
    return merge_cached_products(simplify(attend_in_products(graph)))


def _is_vector_product(node: SemanticDispatch) -> bool:
    if not isinstance(node.contract, Matmul | Linear | QuantizedLinear):
        return False
    x, y = node.inputs[0], node.outputs[0]
    if not all(are_known((*view.shape, *view.strides)) for view in node.inputs):
        return False
    is_one_row = x.spec.size == x.shape[-1] and y.spec.size == y.shape[-1] <= _LARGEST // max(x.spec.size, 1)
    w, *_ = _side(node)
    return is_one_row and (isinstance(node.contract, QuantizedLinear) or any(w.spec.is_aligned(RUN, i) for i in (0, 1)))


def _vector(view: View) -> View | None:
    return view.restride((view.spec.size,), (1,)) if are_known(view.shape) and view.spec.is_contiguous else None


def _side(node: SemanticDispatch) -> list[View]:
    """A product's weights and bias, each with the columns along its first axis."""
    w = node.inputs[1]
    return [w.restride(w.shape[:-3:-1], w.strides[:-3:-1])] if isinstance(node.contract, Matmul) else [*node.inputs[1:]]


def _span(view: View) -> tuple[int, int]:
    """The first element that it reaches in its storage, and the end."""
    size = view.dtype.itemsize
    return view.base // size + view.spec.low, (view.base + view.spec.extent) // size


def _split_by_use(graph: Graph, products: Sequence[SemanticDispatch]) -> Graph:
    """A product that gives queries, keys and values together becomes three, since each has other work after it."""
    reads, fixed, nodes = graph.readers(), graph.written() | graph.kept(), list[SemanticDispatch]()
    parts: dict[Storage, dict[tuple[int, int], View]] = {}
    for node in products:
        uses, y = reads[node.outputs[0].storage], node.outputs[0]
        if y.storage in fixed or not all(are_known(_span(view)) for _, view in uses):
            continue
        spans = sorted({_span(view) for _, view in uses})
        is_cached = any(isinstance(user.contract, Assign) for user, _ in uses)
        if is_cached and len(spans) > 1 and all(a[1] <= b[0] for a, b in itertools.pairwise(spans)):
            specs = {(start, end): Spec.dense((end - start,), y.dtype) for start, end in spans}
            parts[y.storage] = {at: View(Storage(y.storage.engine, spec.extent), spec) for at, spec in specs.items()}

    def moved(view: View) -> View:
        if view.storage not in parts:
            return view
        return parts[view.storage][_span(view)].restride(view.shape, view.strides, view.spec.offset - view.spec.low)

    for node in graph.nodes:
        if any(view.storage in parts for view in node.inputs):
            node = replace(node, inputs=tuple(map(moved, node.inputs)))
        if not (node.results and node.results[0].storage in parts):
            nodes.append(node)
            continue
        x, contract = node.inputs[0], Linear() if isinstance(node.contract, Matmul) else node.contract
        for (start, end), y in parts[node.results[0].storage].items():
            inputs = x.restride(x.shape[-1:], x.strides[-1:]), *(w.narrow(0, start, end - start) for w in _side(node))
            nodes.append(replace(node, contract=contract, inputs=inputs, outputs=(y,)))
    return replace(graph, nodes=tuple(nodes))


@dataclass(frozen=True)
class _Chain:
    """A product with what has joined it so far."""

    contract: VectorProduct
    operands: Operands[View]

    @property
    def is_plain(self) -> bool:
        return not (self.contract.gate or self.contract.is_rotary)

    @property
    def is_worth(self) -> bool:
        """Whether it should take the place of its nodes."""
        contract, given = self.contract, self.operands
        has_more = bool(contract.norm) or contract.in_place or not self.is_plain
        return has_more or suits_alone(given.sides[0][: contract.weight_tensors], given.x.spec.size)


class _Follower:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._readers, self._written, self._kept = graph, graph.readers(), graph.written(), graph.kept()
        self._makers = {node.results[0].storage: node for node in graph.nodes if len(node.results) == 1}
        self._chains: dict[Storage, _Chain] = {}

    def rewritten(self) -> Graph:
        return replace(self._graph, nodes=tuple(map(self._rewritten, self._graph.nodes)))

    def _rewritten(self, node: SemanticDispatch) -> SemanticDispatch:
        y = node.outputs[0]
        for chain in self._longer(node) if y.dtype.kind == "f" else ():
            contract, inputs = replace(chain.contract, shape=y.shape, dtype=y.dtype.name), chain.operands.flat()
            read = (view.storage for view in inputs[: len(inputs) - contract.in_place])
            if y.spec.is_contiguous and self._written.isdisjoint(read):  # It reads them later than its first nodes did.
                with contextlib.suppress(TypeError, ValueError):  # the kernel does not take these dtypes or sizes
                    contract.infer(*(view.spec for view in inputs))
                    self._chains[y.storage] = _Chain(contract, chain.operands)
                    if chain.is_worth:
                        return replace(node, contract=contract, inputs=tuple(inputs))
        return node

    def _longer(self, node: SemanticDispatch) -> Iterator[_Chain]:
        """The chains that may end in this node."""
        contract, inputs = node.contract, node.inputs
        if _is_vector_product(node):
            yield from self._started(node)
        elif _is_silent_conversion(node) and (chain := self._chain(inputs[0])):
            yield chain
        elif isinstance(contract, Assign) and (chain := self._chain(inputs[1])):
            if inputs[0].dtype == inputs[1].dtype and all_same(inputs[0].shape, inputs[1].shape):
                yield _Chain(replace(chain.contract, in_place=True), replace(chain.operands, target=inputs[:1]))
        elif contract.name in ("add", "mul") and len(inputs) == 2:
            for a, b in (inputs, inputs[::-1]):
                yield from self._gated(a, b) if contract.name == "mul" else (*self._biased(a, b), *self._turned(a, b))

    def _started(self, node: SemanticDispatch) -> Iterator[_Chain]:
        side, x = _side(node), node.inputs[0]
        count = 2 + node.contract.has_zero_points if isinstance(node.contract, QuantizedLinear) else 1
        contract = VectorProduct((), "", count, biased=len(side) > count)
        # Exporters put a cast between a norm and its weight, and then the two are separate nodes.
        for normal, *weight in (*self._operands(x, "mul"), (x,)):
            node_before = self._maker(normal)
            if node_before is None or not isinstance(norm := node_before.contract, RowNorm):
                continue
            row, *affine = node_before.inputs
            vectors = [one for view in (self._source(row), *affine, *weight) if (one := _vector(view))]
            is_usual = norm.weighted >= norm.biased and not (affine and weight) and norm.terms(row.spec) == x.spec.size
            if is_usual and len(vectors) == len(node_before.inputs) + len(weight):
                normed = replace(contract, norm=cast(Any, norm.name), eps=norm.eps, affine=len(vectors) - 1)
                yield _Chain(normed, Operands(vectors[0], vectors[1:], [side]))
        yield _Chain(contract, Operands(x.restride(x.shape[-1:], x.strides[-1:]), (), [side]))

    def _biased(self, a: View, b: View) -> Iterator[_Chain]:
        chain, bias = self._chain(a), _vector(b)
        if chain and bias and chain.is_plain and not chain.contract.biased and b.storage not in self._makers:
            sides = [[*chain.operands.sides[0], bias]]
            yield _Chain(replace(chain.contract, biased=True), replace(chain.operands, sides=sides))

    def _gated(self, a: View, b: View) -> Iterator[_Chain]:
        node, up = self._maker(a, alone=True), self._chain(b)
        if node and up and node.contract.name in GATES and (gate := self._chain(node.inputs[0])):
            rows = [[chain.operands.x, *chain.operands.affine] for chain in (gate, up)]
            if up.is_plain and gate.contract == up.contract and all(map(View.same, *rows)):
                sides = [*gate.operands.sides, *up.operands.sides]
                yield _Chain(
                    replace(up.contract, gate=cast(Any, node.contract.name)), replace(up.operands, sides=sides)
                )

    def _turned(self, a: View, b: View) -> Iterator[_Chain]:
        """The sum that ml/ops/rotary.py writes."""
        for (pairs, cos), (flipped, sin) in itertools.product(*(self._operands(x, "mul", True) for x in (a, b))):
            chain = self._chain(pairs, reads=2)
            is_alike = all(all_same(x.shape, pairs.shape) for x in (a, b))
            if not (chain and chain.is_plain and is_alike and pairs.shape[-2:-1] == (2,)):
                continue
            if not flipped.same(pairs.narrow(-2, 1, 2, -1)) or max(cos.spec.rank, sin.spec.rank) > pairs.spec.rank:
                continue
            angles = [x.broadcast(pairs.shape) for x in (cos, sin)]
            if not any(n for x in angles for n in x.strides[:-2]):
                angles = [x.restride(x.shape[-2:], x.strides[-2:]) for x in angles]
                yield _Chain(replace(chain.contract, is_rotary=True), replace(chain.operands, angles=angles))

    def _is_whole(self, view: View) -> bool:
        """Whether it shows all of a node's result, in order."""
        node = self._makers.get(view.storage)
        if node is None or view.storage in self._written or not are_known(view.shape):
            return False
        y = node.outputs[0].spec
        return view.spec.is_contiguous and y.is_contiguous and same(view.spec.size, y.size)

    def _reads(self, view: View) -> int:
        return len(self._readers[view.storage]) + (view.storage in self._kept)

    def _chain(self, view: View, reads: int = 1) -> _Chain | None:
        """The chain that makes the view, unless something else needs its result."""
        return self._chains.get(view.storage) if self._is_whole(view) and self._reads(view) == reads else None

    def _source(self, view: View) -> View:
        while self._is_whole(view) and _is_silent_conversion(node := self._makers[view.storage]):
            view = node.inputs[0]
        return view

    def _maker(self, view: View, alone: bool = False) -> SemanticDispatch | None:
        view = view if alone else self._source(view)
        is_found = self._is_whole(view) and not (alone and self._reads(view) > 1)
        return self._makers[view.storage] if is_found else None

    def _operands(self, view: View, name: str, alone: bool = False) -> list[tuple[View, ...]]:
        """In both orders, if a node of that name makes the view from two tensors."""
        node = self._maker(view, alone)
        return [node.inputs, node.inputs[::-1]] if node and node.contract.name == name and node.inputs[1:] else []


def _is_silent_conversion(node: SemanticDispatch) -> bool:
    """Whether it is between floats, and rounds nothing that the program asked to have rounded."""
    if not isinstance(node.contract, Convert):
        return False
    before, after = node.inputs[0].dtype, node.outputs[0].dtype
    if not before.kind == after.kind == "f":
        return False
    return node.narrowing is not None or (after.itemsize <= 4 and holds(after, before))
