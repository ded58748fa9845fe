"""Moves pointwise work and joins on weights that the graph does not write, such as a batch norm's, out of each call."""

from __future__ import annotations

from dataclasses import replace

from pumice.engine.ir import sizes
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.formulas import is_fixed
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.spec import FLOAT16
from pumice.engine.ir.storage import NOWHERE, Storage, View

_SMALL = 1 << 14  # bytes: a result this small is worth keeping, whatever it was made from
_LARGEST_GRID = 1 << 22  # and one this large, if it is a table, or all that it was made from is small


def hoist_constants(graph: Graph) -> Graph:
    """A result is kept only if it is no larger than its weights, so a quantized weight is never kept unpacked."""
    unfit = graph.kept() | graph.written()
    hoisted: list[SemanticDispatch] = []
    nodes: list[SemanticDispatch] = []
    sources: dict[Storage, int] = {}  # for each hoisted result, the bytes of the largest weight that it came from
    for node in graph.nodes:
        views = (*node.inputs, *node.outputs)
        is_constant = (
            (node.contract.fusion in ("pointwise", "join") or not node.inputs)
            and all(view.storage.address != NOWHERE or view.storage in sources for view in node.inputs)
            and not any(view.storage in unfit for view in views)
            and all(map(has_fixed_size, views))
            and is_fixed(node.contract)
            and (node.narrowing is None or node.outputs[0].dtype != FLOAT16)  # only the graph watches for overflow
        )
        if is_constant:
            source = max((sources.get(view.storage, _bytes(view)) for view in node.inputs), default=0)
            is_grid = 0 < source <= _SMALL
            size, is_table = _bytes(node.outputs[0]), _is_table(node)
            if size <= max(source, _LARGEST_GRID if is_grid or is_table else _SMALL):
                hoisted.append(node)
                sources.update({view.storage: size if is_table else source or size for view in node.outputs})
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), hoisted=tuple(hoisted))


def has_fixed_size(view: View) -> bool:
    """Whether it is the same at every launch."""
    return sizes.are_known((*view.shape, *view.strides, view.spec.offset, view.base))


def _is_table(node: SemanticDispatch) -> bool:
    """Whether it puts smaller float tensors together, as the sum of a position bias and a window's mask does."""
    size = node.outputs[0].spec.size
    return len(node.inputs) > 1 and all(view.dtype.kind == "f" and view.spec.size < size for view in node.inputs)


def _bytes(view: View) -> int:
    return min(view.spec.extent, view.spec.size * view.dtype.itemsize)
