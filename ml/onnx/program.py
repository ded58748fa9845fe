"""Turns a model's graph into functions of Matrices, one for each stage, which compile as any captured function does."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir import sizes
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import FLOAT16, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.engine.runtime.executable import Executable
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import precision, stages
from pumice.ml.onnx.converters import CONVERTERS, Context, Step
from pumice.ml.onnx.folding import size_values, static_values
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.interpreter import Interpreter
from pumice.ml.onnx.overflow import NodeNarrowing, Repairs
from pumice.ml.onnx.shape_arithmetic import as_argument, from_argument
from pumice.ml.transforms import control
from pumice.ml.transforms.function import CompiledFunction


@dataclass(eq=False)
class _Stage:
    reads: list[tuple[str, str]]  # before it starts: the name of a Matrix that the host reads, and of its array
    inputs: list[str]  # what it is given, for its own use or a later stage's
    steps: list[Step]


class Program:
    def __init__(self, graph: OnnxGraph, engine: Engine, dtype: DType | None) -> None:
        """The graph's weights are Matrices. `dtype` is load_onnx's."""
        self._engine, self._uploaded = engine, dict[str, Matrix]()
        self._inputs = [value.name for value in graph.inputs]
        setting = Context(engine, graph.opset, 1, dtype)
        self._constants = {
            name: x if isinstance(x, Matrix) else x.astype(setting.traced(x.dtype), copy=False)
            for name, x in graph.constants.items()
        }
        graph = stages.with_host_reads(graph)
        narrow = set(graph.nodes) if dtype == FLOAT16 else precision.declared_half(graph) if dtype is None else set()
        for node in narrow if dtype is None else ():
            if node.op == "pumice.Output":  # whose type the file may have left unsaid
                node.attributes["declared"] = FLOAT16
        self._results, self._narrows, self._repairs, self._revision = graph.results, bool(narrow), Repairs(), 0
        self._stages = _stages(graph, setting, narrow)
        self._functions = [
            CompiledFunction(functools.partial(self._trace, number), saves_memory=True)
            for number in range(len(self._stages))
        ]

    def graphs(self) -> Iterator[Executable]:
        return (graph for function in self._functions for graph in function.graphs())

    def run(self, inputs: Sequence[Matrix]) -> list[Matrix]:
        """Compiled, with no gradients. It does not wait, so an overflow is raised at the next read."""
        self._repairs.has_unread_results = self._narrows
        return self._run(inputs)

    def run_on_arrays(self, arrays: Sequence[Array], wanted: Sequence[int]) -> list[Array]:
        """As `run`, but a call in which float16 overflowed is made again."""
        repairs, inputs = self._repairs, [Matrix(self._engine.upload(array)) for array in arrays]
        if repairs.has_unread_results:
            try:
                self._engine.synchronize()
            finally:
                repairs.has_unread_results = False
        while True:
            revision = repairs.revision
            try:
                results = self._run(inputs, arrays)
                outputs = [results[i].numpy() for i in wanted]
                if repairs.revision == revision:
                    return outputs
            except (ValueError, MemoryError):  # a size or an index that was computed from an infinity
                if repairs.revision == revision:
                    raise

    def _run(self, inputs: Sequence[Matrix], arrays: Sequence[Array] = ()) -> list[Matrix]:
        values, fed, first = dict(zip(self._inputs, inputs, strict=True)), {}, self._stages[0]
        if first.reads:
            fed = dict(zip(self._inputs, arrays, strict=False))
        read = [as_argument(fed[name] if name in fed else values[name].numpy()) for name, _ in first.reads]
        try:
            results: list[Matrix] = self._functions[0](read, *[values[name] for name in first.inputs])
            return results
        except OutOfMemoryError:
            self._forget()
        return self.run_eagerly(inputs)

    def run_eagerly(self, inputs: Sequence[Matrix]) -> list[Matrix]:
        """Node by node, on the autograd tape or into the caller's capture."""
        values: dict[str, Any] = dict(zip(self._inputs, inputs, strict=True))
        for stage in self._stages:
            values.update({target: values[source].numpy() for source, target in stage.reads})
            self._interpret(stage, values, always_raises=True)
        return _own([values[name] for name in self._results], [*inputs, *self._on_device()])

    def _interpret(self, stage: _Stage, values: dict[str, Any], always_raises: bool) -> None:
        def narrowing(node: OnnxNode) -> NodeNarrowing:
            return NodeNarrowing(self._repairs, node.name, node.outputs[0], always_raises)

        if context.recording is not None:
            context.recording.guards.add(self._repairs, "revision")
            self._count_repairs()
        Interpreter(self._engine, self._constants, self._uploaded, narrowing).run(stage.steps, values)

    def _count_repairs(self) -> None:
        """Recordings from before a repair can never run again."""
        if self._revision != self._repairs.revision:
            self._revision, self._repairs.rounds = self._repairs.revision, self._repairs.rounds + 1
            self._forget()

    def _forget(self) -> None:
        for function in self._functions:
            function.forget()

    def _on_device(self) -> list[Matrix]:
        return [x for x in (*self._constants.values(), *self._uploaded.values()) if isinstance(x, Matrix)]

    def _trace(self, number: int, read: Sequence[Any], *given: Any) -> list[Matrix] | None:
        stage = self._stages[number]
        names = [*(target for _, target in stage.reads), *stage.inputs]
        values = {
            name: x if isinstance(x, Matrix) else from_argument(x)
            for name, x in zip(names, (*read, *given), strict=True)
        }
        self._interpret(stage, values, always_raises=False)
        if number + 1 == len(self._stages):
            others = [x for x in (*given, *self._on_device()) if isinstance(x, Matrix)]
            return _own([values[name] for name in self._results], others)
        following = self._stages[number + 1]
        reads = [values[name] if name in values else self._constants[name] for name, _ in following.reads]
        operands = [_dense(x) if isinstance(x := values[name], Matrix) else as_argument(x) for name in following.inputs]
        control.with_sizes(reads, as_argument, self._functions[number + 1], *operands)
        return None


def _dense(x: Matrix) -> Matrix:
    return x if x._spec.is_dense and sizes.are_zero(x._spec.offset) else x.clone()


def _own(results: Sequence[Matrix], others: Sequence[Matrix]) -> list[Matrix]:
    """Each result has memory of its own, even one that is an input, a weight or another result."""
    taken, owned = {x._view.storage for x in others}, []
    for y in results:
        owned.append(y.clone() if y._view.storage in taken else y)
        taken.add(y._view.storage)
    return owned


def _stages(graph: OnnxGraph, setting: Context, narrow: Set[OnnxNode]) -> list[_Stage]:
    static = static_values(graph, graph.constants.keys() - graph.weights)
    deciding = size_values(graph, static)

    def step(node: OnnxNode) -> Step:
        converter, own = CONVERTERS[node.op], replace(setting, outputs=len(node.outputs))
        made = Step(node, converter, converter.bound(converter.run, node, own), may_narrow=node in narrow)
        if converter.fold is not None and static.issuperset(node.inputs):
            made.fold = converter.bound(converter.fold, node, own)
            made.decides_sizes = not deciding.isdisjoint(node.outputs)
        return made

    cut: list[_Stage] = []
    needed = set(graph.results)
    for nodes in reversed(stages.cut(graph, static)):
        reads = [(node.inputs[0], node.outputs[0]) for node in nodes if node.op == stages.HOST_READ]
        steps = [step(node) for node in nodes if node.op != stages.HOST_READ]
        for one in reversed(steps):
            one.frees = tuple({*one.node.inputs, *one.node.outputs} - needed)
            needed.update(one.node.inputs)
        needed.difference_update(name for node in nodes for name in node.outputs)
        cut.append(_Stage(reads, sorted(name for name in needed if name and name not in graph.constants), steps))
        needed.update(source for source, _ in reads)
    return cut[::-1]
