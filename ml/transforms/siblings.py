"""Merges linear layers that read the same input into one node, such as those for Q, K and V, or for gate and up.

One dispatch then fills the device, where each alone would leave most of it idle. Where one layer gates the other, the
node also multiplies them, so that neither reaches memory.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import holds
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same, are_known, are_zero, hint, same
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import View
from pumice.ml.kernels.matmul import MOST_SIBLINGS
from pumice.ml.ops.products import Linear, Matmul
from pumice.ml.ops.quantized import QuantizedLinear
from pumice.ml.ops.siblings import ACTIVATIONS, GatedLinear, SiblingLinears
from pumice.ml.transforms.composition import start_of
from pumice.ml.transforms.merging import graph_with, narrowing_of

# A merged node has no epilogue. With more elements than this, one saves more traffic than merging saves time.
_LARGEST_UNFUSED = 1 << 19


class _Layer(NamedTuple):
    nodes: tuple[SemanticDispatch, ...]  # the product, and the addition of its bias if that is a node
    weight: tuple[View, ...]
    bias: View | None

    @property
    def x(self) -> View:
        return self.nodes[0].inputs[0]

    @property
    def operands(self) -> tuple[View, ...]:
        return self.weight if self.bias is None else (*self.weight, self.bias)

    @property
    def result(self) -> View:
        return self.nodes[-1].outputs[0]


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self.readers, self.fixed = graph.readers(), graph.kept() | graph.written()
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self._changes = defaultdict(list)  # the places of the nodes that make or write each Storage
        for node, place in self.places.items():
            for view in node.outputs:
                self._changes[view.storage].append(place)

    def follower(self, node: SemanticDispatch) -> SemanticDispatch | None:
        """The pointwise node that alone reads the result, which could be its epilogue."""
        y = node.outputs[0]
        first, *others = dict.fromkeys([reader for reader, _ in self.readers[y.storage]] or [node])
        is_whole = all(view.same(y) for view in first.inputs if view.storage is y.storage)
        is_pointwise = first.contract.fusion == "pointwise" and len(first.results) == 1
        is_alone = self.readers[y.storage] and not others and y.storage not in self.fixed
        return first if is_alone and is_pointwise and is_whole else None

    def can_run_at(self, node: SemanticDispatch, layer: _Layer) -> bool:
        """Whether the layer's operands have the same values at that node's place."""
        places = [self.places[one] for one in (node, *layer.nodes)]
        changes = (self._changes[view.storage] for view in (layer.x, *layer.operands))
        return all(bisect.bisect_left(own, min(places)) == bisect.bisect_left(own, max(places)) for own in changes)


def merge_gates(graph: Graph) -> Graph:
    """The merged node takes the place of the multiplication. Value and gate may be the halves of one layer."""
    makers = {node.results[0].storage: node for node in graph.nodes if node.contract.name in ACTIVATIONS}
    factors = [
        (node, value, makers[gate.storage])
        for node in graph.nodes
        if node.contract.name == "mul" and len(node.inputs) == 2
        for value, gate in (node.inputs, node.inputs[::-1])
        if gate.storage in makers
    ]
    if not factors:
        return graph
    uses, replaced = _Uses(graph), dict[SemanticDispatch, SemanticDispatch | None]()
    layers = {layer.result.storage: layer for node in graph.nodes if (layer := _as_layer(node, uses))}
    for node, value, activation in factors:
        (y,), views = node.outputs, (value, activation.inputs[0])
        parts = [_columns(layers[view.storage], view, y) if view.storage in layers else None for view in views]
        if not (parts[0] and parts[1] and uses.follower(activation) is node and y.spec.is_contiguous):
            continue
        pair, storages = (parts[0], parts[1]), {view.storage for view in views}
        is_private = sum(len(uses.readers[one]) for one in storages) == 2 and uses.fixed.isdisjoint(storages)
        is_alike = _family(pair[0]) == _family(pair[1])
        if is_private and is_alike and all(uses.can_run_at(node, layer) for layer in pair):
            gone = [*pair[0].nodes, *pair[1].nodes, activation]
            biased, shape = tuple(layer.bias is not None for layer in pair), (*pair[0].x.shape[:-1], y.shape[-1])
            replaced |= dict.fromkeys(gone)
            replaced[node] = SemanticDispatch(
                GatedLinear(len(pair[0].weight), biased, cast(Any, activation.contract.name)),
                (pair[0].x, *pair[0].operands, *pair[1].operands),
                (View(y.storage, Spec.dense(shape, y.dtype)),),
                node.origin,
                narrowing_of([*gone, node]),
            )
    return graph_with(graph, replaced)


def _columns(layer: _Layer, view: View, y: View) -> _Layer | None:
    """The part of the layer that gives a view of its result, if that has all the rows, and y's shape and dtype."""
    whole, start = layer.result, start_of(view)
    if not (view.shape and all_same(view.shape, y.shape) and view.dtype == y.dtype):
        return None
    rows, width = math.prod(whole.shape[:-1]), view.shape[-1]
    if not (are_known([start, width, whole.shape[-1]]) and 0 < width <= whole.shape[-1] - start):
        return None
    lines = view.reshape((rows, width)) if same(rows * width, view.spec.size) else None
    if not (lines and lines.same(whole.restride((rows, width), (whole.shape[-1], 1), start))):
        return None
    weight = tuple(part.narrow(0, start, width) for part in layer.weight)
    return _Layer(layer.nodes, weight, layer.bias and layer.bias.narrow(0, start, width))


def _family(layer: _Layer) -> Hashable:
    """What layers must have in common to be merged."""
    x, kinds = layer.x, tuple((view.dtype, view.spec.order()) for view in layer.weight)
    return x.storage, x.spec, x.base, layer.nodes[0].narrowing is None, kinds


def merge_siblings(graph: Graph) -> Graph:
    """The merged node takes the place of the first layer."""
    uses = _Uses(graph)
    families: dict[Hashable, list[list[_Layer]]] = defaultdict(list)
    for node in graph.nodes:
        if (layer := _as_layer(node, uses)) is None or not uses.can_run_at(node, layer):
            continue
        epilogue = None  # its last node
        while following := uses.follower(epilogue or layer.nodes[-1]):
            epilogue = following
        # Layers that give up an epilogue are merged only if one dispatch then does the pointwise work of them all.
        if epilogue and hint(layer.result.spec.size) > _LARGEST_UNFUSED:
            continue
        groups = families[_family(layer), epilogue]
        if groups and len(groups[-1]) < MOST_SIBLINGS and uses.can_run_at(groups[-1][0].nodes[0], layer):
            groups[-1].append(layer)
        else:
            groups.append([layer])

    replaced: dict[SemanticDispatch, SemanticDispatch | None] = {}
    for group in (group for groups in families.values() for group in groups if len(group) > 1):
        replaced |= {node: None for layer in group for node in layer.nodes} | {group[0].nodes[0]: _merged(group)}
    return graph_with(graph, replaced)


def _as_layer(node: SemanticDispatch, uses: _Uses) -> _Layer | None:
    contract = node.contract
    if isinstance(contract, Linear | QuantizedLinear):
        parts = 1 if isinstance(contract, Linear) else 2 + contract.has_zero_points
        layer = _Layer((node,), node.inputs[1 : 1 + parts], next(iter(node.inputs[1 + parts :]), None))
    elif isinstance(contract, Matmul) and node.inputs[1].spec.rank == 2:
        layer = _Layer((node,), (node.inputs[1].permute((1, 0)),), None)
    else:
        return None
    y, added = layer.result, uses.follower(node)
    if same(y.spec.size, y.shape[-1]):  # One row has a kernel of its own, which also takes in the norm before it.
        return None
    if layer.bias is None and added and added.contract.name == "add" and added.outputs[0].spec is y.spec:
        for term in (view for view in added.inputs if view.storage is not y.storage and view.dtype.kind == "f"):
            is_vector = term.shape and are_zero(*term.strides[:-1]) and same(term.shape[-1], y.shape[-1])
            if is_vector and holds(y.dtype, term.dtype):
                return _Layer((node, added), layer.weight, term.restride(y.shape[-1:], term.strides[-1:]))
    return layer


def _merged(group: Sequence[_Layer]) -> SemanticDispatch:
    first = group[0].nodes[0]
    return SemanticDispatch(
        SiblingLinears(len(group[0].weight), tuple(layer.bias is not None for layer in group)),
        (first.inputs[0], *(view for layer in group for view in layer.operands)),
        tuple(layer.result for layer in group),
        first.origin,
        narrowing_of([node for layer in group for node in layer.nodes]),
    )
