"""dtype="float16": what is narrowed, and what stays in float32 because it would overflow or vanish.

Convolutions and products take float16 and give it. Other nodes keep the dtype that reaches them, so masks, embeddings
and the sums that they join stay in float32. Those that can leave float16's range widen their inputs first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import CONVERTERS, converts
from pumice.ml.onnx.graph import Graph, Node

_SMALLEST, _LARGEST = 2.0**-11, 2.0**12  # of a constant's scale, with room for what it is multiplied by
_VIEWS = ("Transpose", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Slice", "Expand")


def _fits(scale: float) -> bool:
    return scale == 0 or _SMALLEST <= scale <= _LARGEST or not math.isfinite(scale)


def _scale(array: Array) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def choose(graph: Graph) -> tuple[set[str], set[Node]]:
    """The weights to store in float16, and the convolutions and products whose constants keep them in float32."""
    source = {name: name for name, array in graph.constants.items() if array.dtype == FLOAT32}
    scales = {name: _scale(graph.constants[name]) for name in source}
    wide_weights, wide_nodes = set(), set()
    for node in graph.nodes:
        constants = [source[name] for name in node.inputs if name in source]
        precision = CONVERTERS[node.op].precision
        if node.op in _VIEWS and constants:
            source[node.outputs[0]] = constants[0]
        elif precision == "half":
            # A bias that vanishes beside the products does no harm.
            factors = [source[name] for name in node.inputs[:2] if name in source]
            if not all(_fits(scales[name]) for name in factors) or any(scales[n] > _LARGEST for n in constants):
                wide_nodes.add(node)
                wide_weights.update(constants)
        else:
            for name in constants:
                per_channel = sum(n > 1 for n in graph.constants[name].shape) <= 1
                if precision == "full" or node.op == "BatchNormalization" or not (per_channel and _fits(scales[name])):
                    wide_weights.add(name)
    return (graph.weights & scales.keys()) - wide_weights, wide_nodes


def share_narrowing(graph: Graph, wide: Set[Node]) -> None:
    """A value that several products read is narrowed once, by a node of its own."""
    narrowed: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        if CONVERTERS[node.op].precision == "half" and node not in wide:
            for name in node.inputs:
                if name and name not in graph.constants and name not in narrowed:
                    narrowed[name] = f"{name}\0narrowed"
                    nodes.append(Node("pumice.Narrow", node.name, [name], [narrowed[name]]))
            node.inputs = [narrowed.get(name, name) for name in node.inputs]
        nodes.append(node)
    graph.nodes = nodes


@converts("pumice.Narrow", precision="half")
def _narrowed(x: Matrix) -> Matrix:
    return x


def _converted(values: tuple[Any, ...], old: DType, new: DType) -> list[Any]:
    return [x.astype(new) if isinstance(x, Matrix) and x.dtype == old else x for x in values]


def adapted(run: Callable[..., Any], node: Node, is_wide: bool) -> Callable[..., Any]:
    """The converter, behind the conversions that it needs."""
    converter = CONVERTERS[node.op]
    if converter.precision == "own":
        return run
    if converter.precision == "full" or is_wide:
        return lambda *values: run(*_converted(values, FLOAT16, FLOAT32))
    if converter.precision == "half":
        return lambda *values: run(*_converted(values, FLOAT32, FLOAT16))
    promotes = converter.numbers_from is not None  # by itself, as long as the float32 operand has axes

    def needs_float32(x: Any) -> bool:
        if isinstance(x, Matrix):
            return x.dtype == FLOAT32 and not (promotes and x.ndim)
        return promotes and isinstance(x, float | np.floating) and not _fits(abs(float(x)))

    return lambda *values: run(*(_converted(values, FLOAT16, FLOAT32) if any(map(needs_float32, values)) else values))
