"""Lets GroupQueryAttention's cache grow in place when rows of the batch have padding, or the past has room to spare.

The operator then writes among the rows of its past, which someone may still hold. So the cache is kept as a log: a step
appends its rows, and notes the place at which each belongs. Attention hides the rows that later ones have replaced. The
operator's own layout is made only if something other than the next step looks at the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir.spec import INT32, DType, Shape
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.caches import GROUPED
from pumice.ml.onnx.graph import NodeArg, OnnxGraph, OnnxNode
from pumice.ml.onnx.padded_rows import Lengths
from pumice.ml.ops import arithmetic, creation, indexing, sequences

_PLACES = "\0places"
_POSITIONS, _BIAS = 9, 10  # among the operator's inputs


@dataclass(frozen=True, eq=False)
class _Index:
    """What the caches of one step share."""

    places: Matrix  # [batch, rows]: where each row belongs. One that has been replaced is past every length.
    length: int  # of the caches, as the operator gives them
    lasts: Sequence[int]  # the place of each entry's last token


class LoggedCache(Matrix):
    """It gets its view when that is first asked for, and is like any other Matrix from then on."""

    __slots__ = ("log",)

    def __init__(self, rows: Matrix, index: _Index) -> None:
        super().__init__(rows._view)
        del self._view
        self.log: tuple[Matrix, _Index] | None = rows, index

    def __getattr__(self, name: str) -> Any:
        if name != "_view" or (log := self.log) is None:
            return object.__getattribute__(self, name)
        (rows, index), (batch, heads, length, size) = log, self.shape
        tracer, context.tracer = context.tracer, None  # A capture may be the first to ask.
        try:
            places = arithmetic.clamp(index.places, max=length)[:, None, :, None].expand(rows.shape)
            blank = creation.zeros((batch, heads, length + 1, size), rows.dtype, engine=rows.engine)
            self._view = indexing.scatter(blank, 2, places, rows)[:, :, :length].clone()._view
        finally:
            context.tracer = tracer
        self.log = None
        return self._view

    @property
    def shape(self) -> Shape:
        return (*log[0].shape[:2], log[1].length, log[0].shape[3]) if (log := self.log) else super().shape

    @property
    def dtype(self) -> DType:
        return log[0].dtype if (log := self.log) else super().dtype

    @property
    def engine(self) -> Engine:
        return log[0].engine if (log := self.log) else super().engine


class CacheLogs:
    """For a graph in which nothing but GroupQueryAttention reads the caches. For any other, `outputs` is empty."""

    def __init__(self, graph: OnnxGraph) -> None:
        inputs = {value.name: i for i, value in enumerate(graph.inputs)}
        results = {name: i for i, name in enumerate(graph.results)}
        reads = Counter([*graph.results, *(name for node in graph.nodes for name in node.inputs)])
        casts = (node for node in graph.nodes if node.op == "Cast" and reads[node.outputs[0]] == 1)
        results |= {node.inputs[0]: results[node.outputs[0]] for node in casts if node.outputs[0] in results}
        grouped = [node for node in graph.nodes if node.op == GROUPED]
        pairs = [pair for node in grouped for pair in zip(node.inputs[3:5], node.outputs[1:3], strict=False)]
        is_plain = len(pairs) == 2 * len(grouped)
        is_plain &= all(a in inputs and b in results and reads[a] == reads[b] == 1 for a, b in pairs)
        self.inputs = [inputs[past] for past, _ in pairs if is_plain]
        self.outputs = [results[present] for _, present in pairs if is_plain]

    def started(self, results: list[Any], lengths: Lengths) -> list[Any]:
        """The results of a step that gave the operator's own layout. Its caches become logs, if the next needs that."""
        if not self.outputs:
            return results
        first = results[self.outputs[0]]
        (batch, _, length, _), total = first.shape, lengths.total
        if (length == total and not lengths.is_padded) or any(results[i].shape[2] != length for i in self.outputs):
            return results
        places = sequences.arange(0, 1, total, INT32, first.engine).expand(batch, total)
        index = _Index(places, length, lengths.lasts)
        for i in self.outputs:
            results[i] = LoggedCache(results[i][:, :, :total], index)
        return results

    def continued(
        self, inputs: Sequence[Any], lengths: Lengths, run: Callable[[list[Any]], list[Any]]
    ) -> list[Any] | None:
        """A step on logs, for which `run` runs the graph of `with_logs`. None if the inputs do not allow one."""
        logs: list[Any] = [getattr(inputs[i], "log", None) for i in self.inputs]
        if not logs or not all(log and log[1] is logs[0][1] for log in logs):
            return None
        index, given = logs[0][1], list(inputs)
        if index.places.shape[1] > 2 * lengths.total + 64:  # Most rows have been replaced, so it is time to drop them.
            return None
        for i, (rows, _) in zip(self.inputs, logs, strict=True):
            given[i] = rows
        *results, places = run([*given, index.places])
        added = places.shape[1] - index.places.shape[1]
        if any(now > before + added for now, before in zip(lengths.lasts, index.lasts, strict=True)):
            return None  # The step has skipped places, whose zeros the operator attends to.
        index = _Index(places, max(index.length, lengths.total), lengths.lasts)
        for i in self.outputs:
            results[i] = LoggedCache(results[i], index)
        return results


def with_logs(graph: OnnxGraph) -> OnnxGraph:
    """Its caches are logs. It takes their rows' places as one more input, and gives the new ones as one more output."""
    nodes, places = list[OnnxNode](), ""
    for node in graph.nodes:
        if node.op == GROUPED:
            inputs, attributes = (*node.inputs, *[""] * _BIAS), dict(node.attributes)
            places, positions, mask, total = (f"{node.outputs[1]}\0{part}" for part in range(4))
            window = {"window": attributes.pop("local_window_size", -1)}
            given = [inputs[0], _PLACES, *inputs[5:7], inputs[_BIAS]]
            nodes.append(OnnxNode("pumice.LogPlaces", node.name, given, [places, positions, mask], window))
            nodes.append(OnnxNode("Shape", node.name, [places], [total], {"start": 1}))
            given = [*inputs[:6], total, *inputs[7:_POSITIONS], inputs[_POSITIONS] or positions, mask]
            node = replace(node, inputs=given, attributes={**attributes, "is_padded": 0})
        nodes.append(node)
    pasts = {name for node in nodes if node.op == GROUPED for name in node.inputs[3:5]}
    declared = [replace(value, has_rank=False) if value.name in pasts else value for value in graph.inputs]
    more = NodeArg(_PLACES, "tensor(int32)", [None, None], INT32, True)
    return replace(
        graph, nodes=nodes, inputs=[*declared, more], outputs=[*graph.outputs, more], results=[*graph.results, places]
    )
