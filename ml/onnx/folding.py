"""Does at load what needs no input: folds constants, and finds the values that follow from sizes alone.

Equal nodes are merged and unused ones dropped here too, and not only by the compiler, since each may cost a host read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.engine.ir.dtypes import BFLOAT16
from pumice.engine.ir.spec import FLOAT32
from pumice.engine.runtime.device_errors import IndexOutOfRangeError
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import nodes
from pumice.ml.onnx.converters import CONVERTERS, Context
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.locations import described
from pumice.ml.onnx.subgraphs import MERGE, SWITCH

HOST_READ = "pumice.HostRead"
SHAPE_READERS = ("Shape", "Size", "SequenceLength", "OptionalHasElement")
_SMALL = 64  # elements: equal constants up to this size are merged
_MAX_FOLDED = 1 << 24  # elements that one node may compute at load


def static_values(graph: OnnxGraph, constants: Set[str]) -> set[str]:
    """The values that follow from these constants and from sizes, by nodes that the host can fold."""
    static = {"", *constants}
    for node in graph.nodes:
        foldable = CONVERTERS[node.op].fold is not None and static.issuperset(node.inputs)
        if foldable or node.op in (*SHAPE_READERS, HOST_READ):
            static.update(node.outputs)
    return static


def size_values(graph: OnnxGraph, static: Set[str]) -> set[str]:
    """The static values that some size is computed from."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        sizes = CONVERTERS[node.op].sizes
        everything = node.op not in SHAPE_READERS and not needed.isdisjoint(node.outputs)
        needed.update(n for i, n in enumerate(node.inputs) if n and n in static and (everything or i in sizes))
    return needed


@contextlib.contextmanager
def _blamed(node: OnnxNode) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise blame(node, error) from error


def blame(node: OnnxNode, error: Exception) -> Exception:
    kind = (
        TypeError
        if isinstance(error, TypeError)
        else IndexOutOfRangeError
        if isinstance(error, IndexError)
        else ValueError
    )
    return kind(f"node {described(node.name)} ({node.op.removeprefix('pumice.')}): {error}")


def _folded(node: OnnxNode, graph: OnnxGraph, context: Context) -> tuple[Any, ...] | None:
    converter, constants = CONVERTERS[node.op], graph.constants
    hidden = () if node.op in SHAPE_READERS else graph.weights
    if converter.fold is None or any(name and (name not in constants or name in hidden) for name in node.inputs):
        return None
    arrays = [constants[name] if name else None for name in node.inputs]
    if not converter.is_view:  # NumPy does not count bfloat16 among its floats
        arrays = [x.astype(FLOAT32) if isinstance(x, np.ndarray) and x.dtype == BFLOAT16 else x for x in arrays]
    values = converter.with_lists(arrays)
    with _blamed(node), np.errstate(all="ignore"):
        if converter.work and converter.work(*values) > _MAX_FOLDED:
            return None
        results = converter.bound(converter.fold, node, replace(context, outputs=len(node.outputs)))(*values)
    return results if isinstance(results, tuple) else (results,)


def _passed_on(node: OnnxNode, graph: OnnxGraph) -> str | None:
    """The input that is the node's result, if that is known at load."""
    constants = graph.constants
    with _blamed(node) if node.op in (SWITCH, MERGE) else contextlib.nullcontext():
        if node.op == MERGE and node.inputs[0] in constants:
            return node.inputs[1 if constants[node.inputs[0]].item() else 2]
        if node.op == SWITCH:
            x, condition = node.inputs
            is_taken = condition in constants and bool(constants[condition].item()) == node.attributes["when"]
            return x if is_taken or x in constants else None
    return node.inputs[0] if node.op == "Identity" else None


def _frozen(value: Any) -> Hashable:
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def fold_constants(graph: OnnxGraph, context: Context) -> OnnxGraph:
    nodes.register(node.op for node in graph.nodes)  # for a model from a pickle
    graph = replace(graph, nodes=[replace(node) for node in graph.nodes], constants=dict(graph.constants))
    deciding = graph.weights & size_values(graph, static_values(graph, graph.constants.keys()))
    graph.weights = graph.weights - deciding
    # The weights of a loop's body are on the device by now.
    graph.constants.update({name: x.numpy() for name in deciding if isinstance(x := graph.constants[name], Matrix)})
    same: dict[str, str] = {}  # for a value's name, the earlier value that it equals
    first_constants: dict[Hashable, str] = {}
    first_nodes: dict[Hashable, OnnxNode] = {}

    def note_constant(name: str) -> None:
        if graph.constants[name].size <= _SMALL and name not in graph.weights:
            same[name] = first_constants.setdefault(_frozen(graph.constants[name]), name)

    for name in graph.constants:
        note_constant(name)
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        if node.outputs and (passed := _passed_on(node, graph)):
            same[node.outputs[0]] = passed
        elif (results := _folded(node, graph, context)) is not None:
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
    return graph


def drop_unused(graph: OnnxGraph) -> set[str]:
    """Returns the values that the results need."""
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if any(name and name in needed for name in node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]
    graph.constants = {name: array for name, array in graph.constants.items() if name in needed}
    graph.weights = graph.weights & needed
    return needed
