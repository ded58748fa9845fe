"""Rewrites the nodes that hold graphs, so that no graph reads a value that it has not been given.

An If becomes the nodes of both its sides. Each value enters a side through a Switch, which gives UNTAKEN if the
condition chooses the other side. A node that reads UNTAKEN does not run and gives UNTAKEN too, and a Merge picks each
result. The condition counts as a size, so one that follows from shapes costs no wait, the sides may give different
shapes, and the side that is taken fuses with what is around it.

A Loop keeps its body, and gets what that reads from outside as more inputs. A Scan or a SequenceMap becomes a
Loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.onnx.graph import NodeArg, OnnxGraph, OnnxNode

OPERATORS = ("If", "Loop", "Scan", "SequenceMap")
SWITCH, MERGE, LOOP, ELEMENT = "pumice.Switch", "pumice.Merge", "pumice.Loop", "pumice.Element"


def all_nodes(graph: OnnxGraph) -> Iterator[OnnxNode]:
    """Those of the loops' bodies too."""
    for node in graph.nodes:
        yield node
        if node.op == LOOP:
            yield from all_nodes(node.attributes["body"])


def untyped(name: str) -> NodeArg:
    return NodeArg(name, "None", [], None, False)


def expanded(node: OnnxNode, opset: int, constants: dict[str, Array]) -> list[OnnxNode]:
    """It may add to the constants. A node that is not valid stays as it is, to be refused under its own name."""
    if node.op == "If":
        return _branches(node, constants) or [node]
    if not isinstance(node.attributes.get("body"), OnnxGraph) or not node.outputs:
        return [node]
    rewrite = {"Loop": _loop, "Scan": _scan if opset > 8 else _scan_of_batch, "SequenceMap": _sequence_map}[node.op]
    return rewrite(node, constants) or [node]


def _constant(constants: dict[str, Array], value: bool | int) -> str:
    constants[name := f"\0{value}"] = np.array(value, np.bool_ if isinstance(value, bool) else np.int64)
    return name


def _captured(graph: OnnxGraph) -> list[str]:
    own = {"", *(value.name for value in graph.inputs), *(name for node in graph.nodes for name in node.outputs)}
    read = dict.fromkeys((*(name for node in graph.nodes for name in node.inputs), *graph.results))
    return [name for name in read if name not in own]


def _branches(node: OnnxNode, constants: dict[str, Array]) -> list[OnnxNode] | None:
    sides: list[Any] = [node.attributes.get(name) for name in ("then_branch", "else_branch")]
    fit = (isinstance(side, OnnxGraph) and not side.inputs and len(side.results) >= len(node.outputs) for side in sides)
    if len(node.inputs) != 1 or not all(fit):
        return None
    nodes, results = [], []
    for side, when in zip(sides, (1, 0), strict=True):
        entered = {name: f"{name}\0{node.outputs}{when}" for name in _captured(side) if name not in constants}
        nodes += [OnnxNode(SWITCH, node.name, [a, *node.inputs], [b], {"when": when}) for a, b in entered.items()]
        nodes += [replace(one, inputs=[entered.get(name, name) for name in one.inputs]) for one in side.nodes]
        results.append([entered.get(name, name) for name in side.results])
    merged = zip(node.outputs, *results, strict=False)
    return nodes + [OnnxNode(MERGE, node.name, [*node.inputs, *both], [y]) for y, *both in merged if y]


def _loop(node: OnnxNode, constants: dict[str, Array], **stacking: Sequence[int]) -> list[OnnxNode] | None:
    body = node.attributes["body"]
    count, condition, *carried = *node.inputs, *[""] * (2 - len(node.inputs))
    fits = len(body.inputs) == len(carried) + 2 and len(body.results) > max(len(carried), len(node.outputs))
    if not (fits and all(carried)):
        return None
    captured = _captured(body)
    inputs = [count or _constant(constants, 2**63 - 1), condition or _constant(constants, True), *carried, *captured]
    body = replace(body, inputs=[*body.inputs, *map(untyped, captured)])
    return [OnnxNode(LOOP, node.name, inputs, node.outputs, {"body": body, "carried": len(carried), **stacking})]


def _scan(node: OnnxNode, constants: dict[str, Array]) -> list[OnnxNode] | None:
    given, body, scanned = node.attributes, node.attributes["body"], node.attributes.get("num_scan_inputs")
    if not (isinstance(scanned, int) and 0 < scanned <= len(node.inputs) == len(body.inputs) and all(node.inputs)):
        return None
    states = len(node.inputs) - scanned
    counts = {"input": scanned, "output": len(body.results) - states}
    lists: dict[str, Any] = {}
    for side, count in counts.items():
        for kind in ("axes", "directions"):
            lists[f"{side}_{kind}"] = values = given.get(f"scan_{side}_{kind}", [0] * count)
            if not (isinstance(values, list) and len(values) == count and all(isinstance(n, int) for n in values)):
                return None
    turn, back, condition, shape, length = (f"{node.outputs}\0{part}" for part in range(5))
    picks = [OnnxNode("Sub", node.name, [_constant(constants, -1), turn], [back])]
    rows = zip(node.inputs[states:], body.inputs[states:], lists["input_axes"], lists["input_directions"], strict=True)
    for whole, row, axis, reverse in rows:
        picks.append(OnnxNode("Gather", node.name, [whole, back if reverse else turn], [row.name], {"axis": axis}))
    body = replace(
        body,
        nodes=[*picks, *body.nodes],
        inputs=[untyped(turn), untyped(condition), *body.inputs[:states]],
        outputs=[untyped(condition), *body.outputs],
        results=[condition, *body.results],
    )
    loop = OnnxNode("Loop", node.name, [length, "", *node.inputs[:states]], node.outputs, {"body": body})
    rest = _loop(loop, constants, axes=lists["output_axes"], directions=lists["output_directions"])
    return rest and [
        OnnxNode("Shape", node.name, [node.inputs[states]], [shape]),
        OnnxNode("Gather", node.name, [shape, _constant(constants, lists["input_axes"][0])], [length]),
        *rest,
    ]


def _sequence_map(node: OnnxNode, constants: dict[str, Array]) -> list[OnnxNode] | None:
    body = node.attributes["body"]
    if not (0 < len(node.inputs) == len(body.inputs) and len(node.outputs) == len(body.results)):
        return None
    turn, condition, length, empty = (f"{node.outputs}\0{part}" for part in range(4))
    before, after = ([f"{name}\0{side}" for name in node.outputs] for side in ("before", "after"))
    picks = [
        OnnxNode(ELEMENT, node.name, [x, turn], [one.name]) for x, one in zip(node.inputs, body.inputs, strict=True)
    ]
    appends = [
        OnnxNode("SequenceInsert", node.name, [a, y], [b]) for a, y, b in zip(before, body.results, after, strict=True)
    ]
    body = replace(
        body,
        nodes=[*picks, *body.nodes, *appends],
        inputs=list(map(untyped, (turn, condition, *before))),
        outputs=list(map(untyped, (condition, *after))),
        results=[condition, *after],
    )
    rest = _loop(
        OnnxNode("Loop", node.name, [length, "", *[empty] * len(after)], node.outputs, {"body": body}), constants
    )
    starts = (
        OnnxNode("SequenceLength", node.name, node.inputs[:1], [length]),
        OnnxNode("SequenceEmpty", node.name, [], [empty]),
    )
    return rest and [*starts, *rest]


def _scan_of_batch(node: OnnxNode, constants: dict[str, Array]) -> list[OnnxNode] | None:
    """In opset 8 every input and output has a batch axis in front, so this is a Scan of Scans."""
    if not node.inputs or node.inputs[0]:  # the sequences' lengths
        return None
    inputs, outputs = (
        [f"{node.outputs}\0{side}{i}" for i in range(n)]
        for side, n in (("x", len(node.inputs) - 1), ("y", len(node.outputs)))
    )
    attributes = {"scan_input_directions" if key == "directions" else key: x for key, x in node.attributes.items()}
    nodes = _scan(OnnxNode("Scan", node.name, inputs, outputs, attributes), constants)
    if nodes is None:
        return None
    body = OnnxGraph(nodes, {}, set(), list(map(untyped, inputs)), list(map(untyped, outputs)), outputs, 8)
    return _scan(
        replace(node, inputs=node.inputs[1:], attributes={"body": body, "num_scan_inputs": len(inputs)}), constants
    )
