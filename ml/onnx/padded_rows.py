"""GroupQueryAttention writes each row of a batch at a place that is data, after that row's own last token.

If no row has padding it only appends, which takes fewer dispatches than a log does (ml/transforms/cache_logs.py). So
the host works that out before each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir.sizes import same
from pumice.engine.ir.spec import INT64
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import shape_arithmetic
from pumice.ml.onnx.caches import GROUPED
from pumice.ml.onnx.converters import CONVERTERS, Context, Step
from pumice.ml.onnx.folding import drop_unused
from pumice.ml.onnx.graph import OnnxGraph
from pumice.ml.onnx.shape_arithmetic import array_of, elements_of
from pumice.ml.ops.creation import Fill


class PaddingCheck:
    """The few nodes that give GroupQueryAttention its lengths, on the host."""

    def __init__(self, graph: OnnxGraph, setting: Context) -> None:
        grouped = [node for node in graph.nodes if node.op == GROUPED]
        self._lengths = {
            (node.inputs[5], node.inputs[6]) for node in grouped if node.inputs[6:] and all(node.inputs[3:7])
        }
        needed = drop_unused(graph := replace(graph, results=[name for pair in self._lengths for name in pair]))
        self._known = graph.constants | {"": None}
        self._inputs = {value.name: i for i, value in enumerate(graph.inputs) if value.name in needed}
        self._steps: list[Step] = []
        for node in graph.nodes:
            converter = CONVERTERS[node.op]
            if converter.fold is None or len(node.outputs) > 1 or node.op.startswith("pumice."):
                self._lengths.clear()
                return
            fold = converter.bound(converter.fold, node, setting)
            self._steps.append(Step(node, converter, fold, fold))

    def is_unpadded(self, inputs: Sequence[Any]) -> bool:
        """Whether the host can tell that no row has padding. This waits for any Matrix whose values it needs.

        In a capture nothing has values yet, but a mask that `pm.ones` has just made is known all the same.
        """
        if not self._lengths:
            return False
        values: dict[str, Any] = self._known | {name: inputs[i] for name, i in self._inputs.items()}

        def read(name: str) -> Any:
            values[name] = x = x.numpy() if isinstance(x := values[name], Matrix) and not context.tracer else x
            return x

        for step in self._steps:
            op, names, (result,) = step.node.op, step.node.inputs, step.node.outputs
            if op == "Shape":
                shape = values[names[0]].shape[step.node.attributes.get("start", 0) : step.node.attributes.get("end")]
                values[result] = array_of((len(shape),), INT64, *shape)
                continue
            x, *rest = map(read, names)
            if op == "Cast" and _is_mask_of_ones(x):
                values[result] = x
                continue
            if op == "ReduceSum" and _is_mask_of_ones(x) and [*map(_listed, rest)] in ([[1]], [[-1]]):
                x = array_of((1, 1), INT64, x.shape[1])  # One row stands for all, and has its sum in one column.
            if any(isinstance(one, Matrix) for one in (x, *rest)):
                return False
            if (made := shape_arithmetic.fold(step, [x, *rest])) is None:
                return False
            values[result] = made[0] if type(made) is tuple else made
        pairs = [(_listed(read(lasts)), _listed(read(total))) for lasts, total in self._lengths]
        return all(lasts and total and all(same(last + 1, total[0]) for last in lasts) for lasts, total in pairs)


def _listed(x: Any) -> list[Any]:
    """Empty if the values are not on the host."""
    return [] if x is None or isinstance(x, Matrix) else list(elements_of(x))


def _is_mask_of_ones(x: Any) -> bool:
    if not isinstance(x, Matrix) or x.ndim != 2 or x._view.storage.version:
        return False
    fills = (node for node in context.tracer.nodes if isinstance(node.contract, Fill) and node.contract.value == "1")
    return any(node.outputs[0].storage is x._view.storage for node in fills)


def without_padding(graph: OnnxGraph) -> OnnxGraph:
    """For the calls in which no row has any."""
    return _with_cache(graph, "append")


def with_logs(graph: OnnxGraph) -> OnnxGraph:
    """For the other calls whose caches stay on the device."""
    return _with_cache(graph, "log")


def _with_cache(graph: OnnxGraph, cache: str) -> OnnxGraph:
    nodes = [replace(n, attributes={**n.attributes, "cache": cache}) if n.op == GROUPED else n for n in graph.nodes]
    return replace(graph, nodes=nodes) if any(node.op == GROUPED for node in nodes) else graph
