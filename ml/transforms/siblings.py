"""Merges linear layers that read the same input into one node, such as those for Q, K and V, or for gate and up.

One dispatch then fills the device, where each alone would leave most of it idle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pumice.engine.ir.dispatch import Narrowing, SemanticDispatch
from pumice.engine.ir.dtypes import holds
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import are_zero, hint, same
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS
from pumice.ml.kernels.matmul import MOST_SIBLINGS
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.quantized import QuantizedLinear
from pumice.ml.ops.siblings import SiblingLinears

# A merged node has no epilogue. With more elements than this, one saves more traffic than merging saves time.
_LARGEST_UNFUSED = 1 << 19


class _Layer(NamedTuple):
    nodes: tuple[SemanticDispatch, ...]  # the product, and the addition of its bias if that is a node
    weight: tuple[View, ...]
    bias: View | None

    @property
    def operands(self) -> tuple[View, ...]:
        return self.weight if self.bias is None else (*self.weight, self.bias)

    @property
    def result(self) -> View:
        return self.nodes[-1].outputs[0]


@dataclass(frozen=True)
class _AllOf:
    """The Narrowing of a merged node, which cannot tell whose store overflowed."""

    each: tuple[Narrowing, ...]
    is_wide = False

    def overflowed(self) -> Exception | None:
        return [one.overflowed() for one in self.each][-1]


def merge_siblings(graph: Graph) -> Graph:
    """The merged node takes the place of the first layer."""
    readers, fixed = graph.readers(), graph.kept() | graph.written()
    changes = defaultdict(list)  # the places of the nodes that make or write each Storage
    for place, node in enumerate(graph.nodes):
        for view in node.outputs:
            changes[view.storage].append(place)
    places = {node: place for place, node in enumerate(graph.nodes)}

    def follower(node: SemanticDispatch) -> SemanticDispatch | None:
        """The pointwise node that alone reads the result, which could be its epilogue."""
        y = node.outputs[0]
        first, *others = dict.fromkeys([reader for reader, _ in readers[y.storage]] or [node])
        is_whole = all(view.same(y) for view in first.inputs if view.storage is y.storage)
        is_pointwise = first.contract.fusion == "pointwise" and len(first.results) == 1
        return (
            first
            if readers[y.storage] and is_pointwise and is_whole and not others and y.storage not in fixed
            else None
        )

    def can_run_at(place: int, layer: _Layer) -> bool:
        operands, end = (layer.nodes[0].inputs[0], *layer.operands), places[layer.nodes[-1]]
        return not any(place <= change < end for view in operands for change in changes[view.storage])

    families: dict[Hashable, list[list[_Layer]]] = defaultdict(list)
    for place, node in enumerate(graph.nodes):
        if (layer := _as_layer(node, follower)) is None or not can_run_at(place, layer):
            continue
        epilogue = None  # its last node
        while following := follower(epilogue or layer.nodes[-1]):
            epilogue = following
        # Layers that give up an epilogue are merged only if one dispatch then does the pointwise work of them all.
        if epilogue and hint(layer.result.spec.size) > _LARGEST_UNFUSED:
            continue
        x, kinds = node.inputs[0], tuple((view.dtype, view.spec.order()) for view in layer.weight)
        groups = families[x.storage, x.spec, x.base, node.narrowing is None, epilogue, kinds]
        if groups and _has_room(groups[-1], layer) and can_run_at(places[groups[-1][0].nodes[0]], layer):
            groups[-1].append(layer)
        else:
            groups.append([layer])

    replaced: dict[SemanticDispatch, SemanticDispatch | None] = {}
    for group in (group for groups in families.values() for group in groups if len(group) > 1):
        replaced |= {node: None for layer in group for node in layer.nodes} | {group[0].nodes[0]: _merged(group)}
    return replace(graph, nodes=tuple(filter(None, (replaced.get(node, node) for node in graph.nodes))))


def _as_layer(node: SemanticDispatch, follower: Callable[[SemanticDispatch], SemanticDispatch | None]) -> _Layer | None:
    contract = node.contract
    if isinstance(contract, Linear | QuantizedLinear):
        parts = 1 if isinstance(contract, Linear) else 2 + contract.has_zero_points
        layer = _Layer((node,), node.inputs[1 : 1 + parts], next(iter(node.inputs[1 + parts :]), None))
    elif isinstance(contract, Matmul) and node.inputs[1].spec.rank == 2:
        layer = _Layer((node,), (node.inputs[1].permute((1, 0)),), None)
    else:
        return None
    y, added = layer.result, follower(node)
    if same(y.spec.size, y.shape[-1]):  # One row has a kernel of its own, which also takes in the norm before it.
        return None
    if layer.bias is None and added and added.contract.name == "add" and added.outputs[0].spec is y.spec:
        for term in (view for view in added.inputs if view.storage is not y.storage and view.dtype.kind == "f"):
            is_vector = term.shape and are_zero(*term.strides[:-1]) and same(term.shape[-1], y.shape[-1])
            if is_vector and holds(y.dtype, term.dtype):
                return _Layer((node, added), layer.weight, term.restride(y.shape[-1:], term.strides[-1:]))
    return layer


def _has_room(group: Sequence[_Layer], layer: _Layer) -> bool:
    """Besides x and the record of an overflow, each layer binds its weight, its result, and a bias if any has one."""
    each = len(layer.weight) + 1 + any(one.bias for one in (*group, layer))
    return len(group) < MOST_SIBLINGS and 2 + (len(group) + 1) * each <= MAX_TENSORS


def _merged(group: Sequence[_Layer]) -> SemanticDispatch:
    first = group[0].nodes[0]
    narrowings = tuple(node.narrowing for layer in group for node in layer.nodes if node.narrowing)
    return SemanticDispatch(
        SiblingLinears(len(group[0].weight), tuple(layer.bias is not None for layer in group)),
        (first.inputs[0], *(view for layer in group for view in layer.operands)),
        tuple(layer.result for layer in group),
        first.origin,
        _AllOf(narrowings) if narrowings else None,
    )
