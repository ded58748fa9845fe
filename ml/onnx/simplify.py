"""Makes a graph smaller at load: folds constants, merges nodes that do the same, and drops those that nothing reads."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.ml.onnx.converters import CONVERTERS, Context
from pumice.ml.onnx.graph import Graph, Node

SHAPE_READERS = ("Shape", "Size")
_SMALL = 64  # elements: equal constants up to this size are merged
_MAX_FOLDED = 1 << 24  # elements that one node may compute at load


def static_values(graph: Graph, constants: Set[str]) -> set[str]:
    """The values that follow from these constants and from sizes, by nodes that the host can fold."""
    static = {"", *constants}
    for node in graph.nodes:
        foldable = CONVERTERS[node.op].fold is not None and static.issuperset(node.inputs)
        if foldable or node.op in (*SHAPE_READERS, "pumice.Fetch"):
            static.update(node.outputs)
    return static


def size_values(graph: Graph, static: Set[str]) -> set[str]:
    """The static values that some size is computed from."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        sizes = CONVERTERS[node.op].sizes
        everything = node.op not in SHAPE_READERS and not needed.isdisjoint(node.outputs)
        needed.update(n for i, n in enumerate(node.inputs) if n and n in static and (everything or i in sizes))
    return needed


@contextlib.contextmanager
def _blamed(node: Node) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise blame(node, error) from error


def blame(node: Node, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"node {node.name!r} ({node.op.removeprefix('pumice.')}): {error}")


def _folded(node: Node, graph: Graph, place: Context) -> tuple[Any, ...] | None:
    converter, constants = CONVERTERS[node.op], graph.constants
    hidden = () if node.op in SHAPE_READERS else graph.weights
    if converter.fold is None or any(name and (name not in constants or name in hidden) for name in node.inputs):
        return None
    lists = set(converter.sizes) - set(converter.either)
    values = [
        None if not name else constants[name].tolist() if i in lists else constants[name]
        for i, name in enumerate(node.inputs)
    ]
    with _blamed(node), np.errstate(all="ignore"):
        if converter.work and converter.work(*values) > _MAX_FOLDED:
            return None
        results = converter.bound(converter.fold, node, replace(place, outputs=len(node.outputs)))(*values)
    return results if isinstance(results, tuple) else (results,)


def _frozen(value: Any) -> Hashable:
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def simplify(graph: Graph, place: Context) -> None:
    same: dict[str, str] = {}  # for a value's name, the earlier value that it equals
    first_constants: dict[Hashable, str] = {}
    first_nodes: dict[Hashable, Node] = {}

    def note_constant(name: str) -> None:
        if graph.constants[name].size <= _SMALL and name not in graph.weights:
            same[name] = first_constants.setdefault(_frozen(graph.constants[name]), name)

    for name in graph.constants:
        note_constant(name)
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        if node.op == "Identity" and node.outputs:
            same[node.outputs[0]] = node.inputs[0]
        elif (results := _folded(node, graph, place)) is not None:
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    graph.constants[name] = np.asarray(result)
                    note_constant(name)
        else:
            attributes = [(name, _frozen(value)) for name, value in sorted(node.attributes.items())]
            key = node if CONVERTERS[node.op].random else (node.op, *node.inputs, *map(bool, node.outputs), *attributes)
            earlier = first_nodes.setdefault(key, node)
            same.update(zip(node.outputs, earlier.outputs, strict=True))
    graph.nodes = list(first_nodes.values())
    graph.results = [same.get(name, name) for name in graph.results]
    drop_unused(graph)


def drop_unused(graph: Graph) -> None:
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if any(name and name in needed for name in node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]
    graph.constants = {name: array for name, array in graph.constants.items() if name in needed}
    graph.weights &= needed
