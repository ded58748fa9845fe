"""Cuts a graph into stages. Between two stages the host reads the sizes that depend on data, and runs loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from dataclasses import replace

from pumice.ml.onnx import loops
from pumice.ml.onnx.caches import cache_values
from pumice.ml.onnx.converters import CONVERTERS, Context
from pumice.ml.onnx.folding import HOST_READ, SHAPE_READERS, static_values
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.subgraphs import LOOP

ON_HOST = (HOST_READ, LOOP)  # before their stage starts
_ON_NUMBERS = {
    "Add", "Sub", "Mul", "Div", "Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or",
    "Squeeze", "Unsqueeze",
}  # fmt: skip


def _in_parts(node: OnnxNode) -> list[OnnxNode]:
    """NonZero counts first, and lists the places once the host knows how many there are."""
    if node.op != "NonZero":
        return [node]
    counts, count, shape = (f"{node.outputs[0]}\0{part}" for part in ("counts", "count", "shape"))
    return [
        OnnxNode("pumice.CountNonZero", node.name, node.inputs, [counts, count]),
        OnnxNode("Shape", node.name, node.inputs, [shape]),
        OnnxNode("pumice.ListNonZero", node.name, [counts, shape, count], node.outputs),
    ]


def with_host_reads(graph: OnnxGraph, context: Context) -> OnnxGraph:
    """With a HostRead before each size that the host cannot work out."""
    static, nodes = {"", *(graph.constants.keys() - graph.weights)}, []
    for node in (replace(part) for whole in graph.nodes for part in _in_parts(whole)):
        converter = CONVERTERS[node.op]
        for i in converter.sizes:
            if i < len(node.inputs) and node.inputs[i] not in static:
                if (read := f"{node.inputs[i]}\0read") not in static:
                    nodes.append(OnnxNode(HOST_READ, node.name, [node.inputs[i]], [read]))
                    static.add(read)
                node.inputs = [*node.inputs[:i], read, *node.inputs[i + 1 :]]
        if node.op in (*SHAPE_READERS, HOST_READ) or (converter.fold is not None and static.issuperset(node.inputs)):
            static.update(node.outputs)
        nodes += loops.prepared(node, graph, static, context) if node.op == LOOP else [node]
    return replace(graph, nodes=nodes)


def with_input_reads(graph: OnnxGraph) -> OnnxGraph:
    """For calls on arrays. A size or a condition that follows from single integers among the inputs, such as a test of
    a sample rate, is worked out on the host, which has those with no wait. Gives the graph itself if it has none.
    """
    static = static_values(graph, graph.constants.keys() - graph.weights)
    numbers = {
        value.name
        for value in graph.inputs
        if value.has_rank
        and set(value.shape) <= {1}
        and value.type in ("tensor(int64)", "tensor(int32)", "tensor(bool)")
    }
    makers, nodes, known = dict[str, OnnxNode](), list[OnnxNode](), set[str]()

    def on_host(name: str) -> str:
        if name in static:
            return name
        if (read := f"{name}\0host") not in known:
            maker = makers.get(name)
            inputs = [*map(on_host, maker.inputs)] if maker else [name]
            nodes.append(replace(maker or OnnxNode(HOST_READ, name, [], []), inputs=inputs, outputs=[read]))
            known.add(read)
        return read

    for node in graph.nodes:
        converter = CONVERTERS[node.op]
        inputs = [on_host(x) if i in converter.sizes and x in makers else x for i, x in enumerate(node.inputs)]
        nodes.append(replace(node, inputs=inputs))
        is_on_numbers = all(x in numbers or x in makers or x in static for x in node.inputs)
        if is_on_numbers and node.op in _ON_NUMBERS and not static.issuperset(node.inputs):
            makers[node.outputs[0]] = node
    return replace(graph, nodes=nodes) if known else graph


def with_outputs(graph: OnnxGraph) -> OnnxGraph:
    nodes = list(graph.nodes)
    results = [f"{i}\0result" for i in range(len(graph.results))]
    caches = cache_values(graph)
    for source, result, output in zip(graph.results, results, graph.outputs, strict=True):
        attributes = {"declared": output.dtype, "is_cache": source in caches}
        nodes.append(OnnxNode("pumice.Output", output.name, [source], [result], attributes))
    return replace(graph, nodes=nodes, results=results)


def cut(graph: OnnxGraph, static: Set[str]) -> list[list[OnnxNode]]:
    """Each stage starts with its HostReads and Loops. The first stage has no Loops, and reads the model's own inputs.

    Reads come as early as they can, so that several share a wait, and so do shapes, so that no tensor is kept only to
    be measured. Other nodes come as late as they can, so that work on weights stays in the stage that uses it.
    Arithmetic on `static` values is done again in each stage that uses it, so that all the host passes on is sizes.
    """
    inputs = {value.name for value in graph.inputs}
    ready: dict[str, int] = {}
    earliest: dict[OnnxNode, int] = {}
    for node in graph.nodes:
        waits = node.op == LOOP or (node.op == HOST_READ and node.inputs[0] not in inputs)
        earliest[node] = max((ready.get(name, 0) for name in node.inputs if name), default=0) + waits
        ready.update(dict.fromkeys(node.outputs, earliest[node]))
    last = max(earliest.values())
    wanted: dict[str, set[int]] = defaultdict(set)
    stages: list[list[OnnxNode]] = [[] for _ in range(last + 1)]
    places: dict[OnnxNode, tuple[int, ...]] = {}  # a shape is read right after its tensor is made
    made_at: dict[str, tuple[int, ...]] = {}
    for i, node in enumerate(graph.nodes):
        places[node] = (*made_at.get(node.inputs[0], (-1,)), i) if node.op in SHAPE_READERS else (i,)
        made_at.update(dict.fromkeys(node.outputs, places[node]))
    for node in reversed(graph.nodes):
        users = {stage for name in node.outputs if name for stage in wanted[name]} or {last}
        if node.op in (*ON_HOST, *SHAPE_READERS):
            users = {earliest[node]}
        for stage in users if all(name in static for name in node.outputs) else [min(users)]:
            stages[stage].append(node)
            for name in node.inputs:
                wanted[name].add(stage - (node.op in ON_HOST))
    return [sorted(nodes, key=lambda node: (node.op not in ON_HOST, places[node])) for nodes in stages]
