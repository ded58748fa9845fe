"""Cuts a graph into stages. Between two stages the host reads the sizes that depend on data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

from pumice.ml.onnx.converters import CONVERTERS
from pumice.ml.onnx.graph import Graph, Node
from pumice.ml.onnx.simplify import SHAPE_READERS

FETCH = "pumice.Fetch"


def _in_parts(node: Node) -> list[Node]:
    """NonZero counts first, and lists the places once the host knows how many there are."""
    if node.op != "NonZero":
        return [node]
    counts, count, shape = (f"{node.outputs[0]}\0{part}" for part in ("counts", "count", "shape"))
    return [
        Node("pumice.CountNonZero", node.name, node.inputs, [counts, count]),
        Node("Shape", node.name, node.inputs, [shape]),
        Node("pumice.ListNonZero", node.name, [counts, shape, count], node.outputs),
    ]


def add_fetches(graph: Graph) -> None:
    """Put a Fetch before each size that the host cannot work out, and an Output after each result."""
    static, nodes = {"", *(graph.constants.keys() - graph.weights)}, []
    for node in (part for whole in graph.nodes for part in _in_parts(whole)):
        converter = CONVERTERS[node.op]
        for i in converter.sizes:
            if i < len(node.inputs) and node.inputs[i] not in static:
                if (fetched := f"{node.inputs[i]}\0fetched") not in static:
                    nodes.append(Node(FETCH, node.name, [node.inputs[i]], [fetched]))
                    static.add(fetched)
                node.inputs = [*node.inputs[:i], fetched, *node.inputs[i + 1 :]]
        if node.op in SHAPE_READERS or (converter.fold is not None and static.issuperset(node.inputs)):
            static.update(node.outputs)
        nodes.append(node)
    for i, (result, output) in enumerate(zip(graph.results, graph.outputs, strict=True)):
        graph.results[i] = f"{i}\0output"
        nodes.append(Node("pumice.Output", output.name, [result], [graph.results[i]], {"declared": output.dtype}))
    graph.nodes = nodes


def stages(graph: Graph, static: Set[str]) -> list[list[Node]]:
    """Each stage but the last ends with its Fetches.

    Fetches come as early as they can, so that several share a wait, and so do shapes, so that no tensor is kept only
    to be measured. Other nodes come as late as they can, so that work on weights stays in the stage that uses it.
    Arithmetic on `static` values is done again in each stage that uses it, so that all the host passes on is sizes.
    """
    ready: dict[str, int] = {}
    earliest: dict[Node, int] = {}
    for node in graph.nodes:
        earliest[node] = max((ready.get(name, 0) for name in node.inputs if name), default=0)
        ready.update(dict.fromkeys(node.outputs, earliest[node] + (node.op == FETCH)))
    last = max(earliest.values())
    wanted: dict[str, set[int]] = defaultdict(set)
    cut: list[list[Node]] = [[] for _ in range(last + 1)]
    places: dict[Node, tuple[int, ...]] = {}  # a shape is read right after its tensor is made
    made_at: dict[str, tuple[int, ...]] = {}
    for i, node in enumerate(graph.nodes):
        places[node] = (*made_at.get(node.inputs[0], (-1,)), i) if node.op in SHAPE_READERS else (i,)
        made_at.update(dict.fromkeys(node.outputs, places[node]))
    for node in reversed(graph.nodes):
        users = {stage for name in node.outputs if name for stage in wanted[name]} or {last}
        if node.op in (FETCH, *SHAPE_READERS):
            users = {earliest[node]}
        for stage in users if all(name in static for name in node.outputs) else [min(users)]:
            cut[stage].append(node)
            for name in node.inputs:
                wanted[name].add(stage)
    return [sorted(nodes, key=lambda node: (node.op == FETCH, places[node])) for nodes in cut]
