"""A Loop runs between two stages, and its body is a program of its own, with its own recordings.

So what it carries may change shape from turn to turn, and its results need no shapes in advance. The turn's number,
and the counters and conditions that follow from it and from shapes, stay on the host, which then never waits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.engine.ir.spec import FLOAT32, INT64
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import UNTAKEN, Context, upload
from pumice.ml.onnx.folding import HOST_READ, blame, fold_constants, size_values, static_values
from pumice.ml.onnx.graph import NodeArg, OnnxGraph, OnnxNode
from pumice.ml.onnx.subgraphs import untyped
from pumice.ml.ops import copies, creation
from pumice.ml.transforms import control


def _placed(node: OnnxNode, source: str, target: str, on_host: bool) -> OnnxNode:
    return OnnxNode("pumice.OnHost" if on_host else "pumice.OnDevice", node.name, [source], [target])


def _is_counter(value: NodeArg) -> bool:
    return value.dtype is not None and value.dtype.kind in "ib" and value.has_rank and value.shape in ([], [1])


def prepared(node: OnnxNode, outer: OnnxGraph, static: Set[str], context: Context) -> list[OnnxNode]:
    """The Loop with a folded body, after the nodes that put each of its inputs where the body wants it.

    `static` has the outer values that the host knows. The body takes the turn's number, and then the node's inputs
    from the third on. The outer constants that it reads become its own.
    """
    body, count = node.attributes["body"], node.attributes["carried"]
    turn, condition, *rest = body.inputs
    sources = dict(zip((value.name for value in rest), node.inputs[2:], strict=True))
    fixed = {value.name: sources[value.name] for value in rest[count:] if sources[value.name] in outer.constants}
    constants = {name: outer.constants[source] for name, source in fixed.items()}
    constants[condition.name] = np.ones([1] * len(condition.shape), np.bool_)
    weights = {name for name, source in fixed.items() if source in outer.weights}
    given = [value for value in rest if value.name not in fixed]
    body = fold_constants(replace(body, constants=constants, weights=weights), context)

    known = {turn.name, *(value.name for value in given if sources[value.name] in static)}
    known -= {value.name for value in rest[:count] if not _is_counter(value)}
    while True:  # A counter stays on the host only if the next turn's does.
        inner = static_values(body, known | (body.constants.keys() - body.weights))
        lost = {value.name for value, y in zip(rest[:count], body.results[1:], strict=False) if y not in inner}
        if known.isdisjoint(lost):
            break
        known -= lost
    on_host = [body.results[0] in inner, *(value.name in known for value in rest[:count])]
    results = [f"{i}\0result" for i in range(len(body.results))]
    ends = [_placed(node, y, results[i], i <= count and on_host[i]) for i, y in enumerate(body.results)]
    body = replace(body, nodes=[*body.nodes, *ends], results=results)
    known -= {value.name for value in given[count:]} - size_values(body, inner)

    used = {name for one in body.nodes for name in one.inputs}
    reads = [OnnxNode(HOST_READ, node.name, [f"{name}\0given"], [name]) for name in sorted(known & used)]
    inputs = [untyped(f"{value.name}\0given") if value.name in known else value for value in (turn, *given)]
    body = replace(body, nodes=[*reads, *body.nodes], inputs=inputs)
    places = [(node.inputs[1], node.inputs[1] in static), *((sources[v.name], v.name in known) for v in given)]
    moves = [_placed(node, source, f"{node.outputs}\0in{i}", host) for i, (source, host) in enumerate(places)]
    names = [node.inputs[0], *(move.outputs[0] for move in moves)]
    return [*moves, replace(node, inputs=names, attributes={**node.attributes, "body": body})]


def run(
    node: OnnxNode, body: Callable[[Sequence[Any]], Sequence[Any]], given: Sequence[Any], context: Context
) -> list[Any]:
    """The outputs of a prepared Loop."""
    if any(x is UNTAKEN for x in given):
        return [UNTAKEN] * len(node.outputs)
    count, (turns, condition, *rest) = node.attributes["carried"], given
    declared = node.attributes["body"].outputs[1 + count :]
    scanned: list[list[Matrix]] = [[] for _ in declared]

    def turn(number: int, carried: Sequence[Any]) -> Sequence[Any]:
        results = body([np.array(number, INT64), *carried[1:], *rest[count:]])
        for rows, row in zip(scanned, results[1 + count :], strict=True):
            rows.append(row)
        return results[: 1 + count]

    try:
        _, *carried = control.take_turns(turns.item(), turn, [condition, *rest[:count]], while_first=True)
        axes, directions = (node.attributes.get(name, [0] * len(declared)) for name in ("axes", "directions"))
        stacked = [
            copies.stack(rows[::-1] if reverse else rows, axis) if rows else _no_rows(value, axis, context)
            for rows, value, axis, reverse in zip(scanned, declared, axes, directions, strict=True)
        ]
    except (ValueError, TypeError) as error:
        raise blame(node, error) from error
    last = [upload(context.engine, x) if isinstance(x, np.ndarray) else x for x in carried]
    return [*last, *stacked][: len(node.outputs)]


def needs_node(node: OnnxNode, given: Sequence[Any]) -> bool:
    """Whether only the data says when it ends, and it has no results that grow with each turn."""
    body = node.attributes["body"]
    (last,) = (one for one in body.nodes if one.outputs == body.results[:1])
    is_plain = all(x is not None and x is not UNTAKEN and not isinstance(x, list) for x in given)
    waits = isinstance(given[1], Matrix) or last.op == "pumice.OnDevice"
    return waits and is_plain and len(body.results) == 1 + node.attributes["carried"]


def add_node(
    node: OnnxNode, body: Callable[[Sequence[Any]], Sequence[Any]], given: Sequence[Any], context: Context
) -> list[Matrix]:
    """The caller's capture cannot wait for a condition, so it gets a loop node, which carries Matrices alone."""

    def on_device(x: Any) -> Matrix:
        return (
            x if isinstance(x, Matrix) else creation.matrix(x.tolist(), x.dtype, engine=context.engine).reshape(x.shape)
        )

    def turn(number: int, carried: Sequence[Matrix], *fixed: Matrix) -> list[Matrix]:
        results = body([np.array(number, INT64), *carried[1:], *fixed])
        return [on_device(results[0]).reshape(carried[0].shape), *map(on_device, results[1:])]

    count, rest = 1 + node.attributes["carried"], list(map(on_device, given[1:]))
    last = control.loop_node(given[0].item(), turn, rest[:count], *rest[count:], while_first=True)
    return last[1:][: len(node.outputs)]


def _no_rows(declared: NodeArg, axis: int, context: Context) -> Matrix:
    shape = [size if isinstance(size, int) else 0 for size in declared.shape]
    shape.insert(axis % (len(shape) + 1), 0)
    dtype = FLOAT32 if declared.dtype is None else context.traced(declared.dtype)
    return creation.zeros(shape, dtype, engine=context.engine)
