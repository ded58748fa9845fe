"""Makes three dispatches of the attention in a decoding step: the products before it, itself, and the one after it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import are_known
from pumice.engine.ir.spec import ALIGNMENT, Spec, round_up
from pumice.engine.ir.storage import Storage, View
from pumice.ml.kernels.vector_product import MOST_PRODUCTS
from pumice.ml.ops.attention import Attention
from pumice.ml.ops.creation import Fill
from pumice.ml.ops.decoding import AttendedProduct, VectorProducts
from pumice.ml.ops.vector_products import Operands, VectorProduct
from pumice.ml.transforms.merging import graph_with, narrowing_of


def attend_in_products(graph: Graph) -> Graph:
    """A product of all the heads of one query's attention takes that in. `simplify` then drops the attention."""
    readers, fixed = graph.readers(), graph.kept() | graph.written()
    attentions, nodes = dict[Storage, SemanticDispatch](), list(graph.nodes)
    for place, node in enumerate(graph.nodes):
        contract, y = node.contract, node.outputs[0]
        if contract.writes:  # Attention may not move past a write to its cache.
            attentions.clear()
        elif isinstance(contract, Attention) and len(readers[y.storage]) == 1 and y.storage not in fixed:
            attentions[y.storage] = node
        elif isinstance(contract, VectorProduct) and node.inputs[0].storage in attentions:
            nodes[place] = _attended(attentions[node.inputs[0].storage], node) or node
    return replace(graph, nodes=tuple(nodes))


def _attended(first: SemanticDispatch, second: SemanticDispatch) -> SemanticDispatch | None:
    attention, product, (y,), (x, *side) = first.contract, second.contract, first.outputs, second.inputs
    assert isinstance(attention, Attention) and isinstance(product, VectorProduct)
    is_plain = not (attention.causal or attention.dropout or product.norm or product.gate or product.is_rotary)
    is_one_query = y.spec.rank > 2 and are_known(y.shape) and y.shape[-3] * y.shape[-1] == y.spec.size == x.spec.size
    if not (is_plain and is_one_query and y.spec.is_contiguous and x.spec.is_contiguous):
        return None
    fields = attention.scale, attention.masked, attention.nan_if_all_hidden
    contract = AttendedProduct(product.shape, product.dtype, product.weight_tensors, product.biased, *fields)
    inputs = [view.restride(view.shape[-3:], view.strides[-3:]) for view in first.inputs]
    return replace(second, contract=contract, inputs=(*inputs, *side))


def merge_cached_products(graph: Graph) -> Graph:
    """Merges the products of one row of which some write to a cache, in the place of the last.

    None of them reads what the graph writes, or it would not be a VectorProduct.
    A node cannot both write in place and have new results. So the queries are written too, to slices of one tensor.
    """
    readers, kept = graph.readers(), graph.kept()
    places = {node: place for place, node in enumerate(graph.nodes)}
    families: dict[Hashable, list[SemanticDispatch]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(one := node.contract, VectorProduct) and not one.gate:
            row = tuple((view.storage, view.spec, view.base) for view in node.inputs[: 1 + one.affine])
            if one.in_place or node.outputs[0].storage not in kept:
                families[row, one.norm, one.eps, one.weight_tensors, one.dtype].append(node)

    def can_merge(group: Sequence[SemanticDispatch]) -> bool:
        angles = [one for node in group if (one := _operands(node).angles)]
        targets, end = {node.outputs[0].storage for node in group}, places[group[-1]]
        return (
            2 <= len(targets) == len(group) <= MOST_PRODUCTS
            and any(node.contract.writes for node in group)
            and all(all(map(View.same, one, angles[0])) for one in angles)
            and not any(
                places[node] < places[reader] <= end for node in group for reader, _ in readers[node.outputs[0].storage]
            )
        )

    groups = list(filter(can_merge, families.values()))
    fills, starts = _slices([view for group in groups for node in group for view in node.results])

    def moved(view: View) -> View:
        storage, start = starts.get(view.storage, (view.storage, 0))
        return View(storage, view.spec, view.base + start)

    replaced: dict[SemanticDispatch, SemanticDispatch | None] = {}
    for group in groups:
        replaced |= dict.fromkeys(group) | {group[-1]: _merged(group)}
    nodes = (
        replace(node, inputs=tuple(map(moved, node.inputs)), outputs=tuple(map(moved, node.outputs)))
        for node in graph_with(graph, replaced).nodes
    )
    return replace(graph, nodes=(*fills, *nodes)) if groups else graph


def _operands(node: SemanticDispatch) -> Operands[View]:
    return cast(VectorProduct, node.contract).split(node.inputs)


def _slices(results: Sequence[View]) -> tuple[list[SemanticDispatch], dict[Storage, tuple[Storage, int]]]:
    """A node for each dtype that makes room for the results, and the byte at which each result starts there."""
    fills, starts = [], dict[Storage, tuple[Storage, int]]()
    for dtype in dict.fromkeys(view.dtype for view in results):
        own = [view.storage for view in results if view.dtype == dtype]
        pitch = round_up(max(storage.nbytes for storage in own), ALIGNMENT)
        spec = Spec.dense((len(own) * pitch // dtype.itemsize,), dtype)
        whole = View(Storage(own[0].engine, spec.extent), spec)
        fills.append(SemanticDispatch(Fill(spec.shape, dtype.name, (0,), "0"), (), (whole,)))
        starts |= {storage: (whole.storage, i * pitch) for i, storage in enumerate(own)}
    return fills, starts


def _merged(group: Sequence[SemanticDispatch]) -> SemanticDispatch:
    products, each = [cast(VectorProduct, node.contract) for node in group], list(map(_operands, group))
    first, targets = products[0], tuple(node.outputs[0] for node in group)
    biased, rotary = tuple(one.biased for one in products), tuple(one.is_rotary for one in products)
    angles = max((one.angles for one in each), key=len)
    return SemanticDispatch(
        VectorProducts(first.weight_tensors, biased, rotary, first.norm, first.eps, first.affine),
        tuple(replace(each[0], sides=[one.sides[0] for one in each], angles=angles, target=targets).flat()),
        targets,
        group[0].origin,
        narrowing_of(group),
    )
