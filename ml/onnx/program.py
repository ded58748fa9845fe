"""Turns a model's graph into functions of Matrices, one for each stage, which compile as any captured function does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.ir import sizes
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import BOOL, FLOAT16, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.feeds import tensors
from pumice.ml.models.overflow import NodeNarrowing, Repairs
from pumice.ml.models.program import BaseProgram, with_own_memory
from pumice.ml.onnx import loops, precision, stages
from pumice.ml.onnx.converters import CONVERTERS, UNTAKEN, Context, Step
from pumice.ml.onnx.folding import HOST_READ, size_values, static_values
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode
from pumice.ml.onnx.interpreter import Interpreter
from pumice.ml.onnx.shape_arithmetic import as_argument, from_argument
from pumice.ml.onnx.subgraphs import LOOP
from pumice.ml.transforms import control
from pumice.ml.transforms.function import CompiledFunction


@dataclass(eq=False)
class _Stage:
    on_host: list[OnnxNode]  # the reads and loops that come before it starts
    inputs: list[str]  # what it is given, for its own use or a later stage's
    steps: list[Step]


class Program(BaseProgram):
    def __init__(
        self,
        graph: OnnxGraph,
        engine: Engine,
        dtype: DType | None,
        uploaded: dict[str, Matrix],
        outer: Program | None = None,
    ) -> None:
        """The graph's weights are Matrices. `dtype` is load_onnx's. With `outer`, it is the body of a loop in that.

        `uploaded` gets the other constants that the device needs, such as packed weights. A model's programs share it.
        """
        self._uploaded = uploaded
        self._inputs = [value.name for value in graph.inputs]
        self._setting = setting = Context(engine, graph.opset, 1, dtype)
        self._constants = {
            name: x if isinstance(x, Matrix) else x.astype(setting.traced(x.dtype), copy=False)
            for name, x in graph.constants.items()
        }
        graph, self._is_body = stages.with_host_reads(graph, setting), outer is not None
        graph = graph if self._is_body else stages.with_outputs(graph)
        narrow = set(graph.nodes) if dtype == FLOAT16 else precision.declared_half(graph) if dtype is None else set()
        for node in narrow if dtype is None else ():
            if node.op == "pumice.Output":  # whose type the file may have left unsaid
                node.attributes["declared"] = FLOAT16
        super().__init__(engine, Repairs() if outer is None else outer._repairs, bool(narrow))
        self._results = graph.results
        self._bodies = {
            node: Program(node.attributes["body"], engine, dtype, {}, self) for node in graph.nodes if node.op == LOOP
        }
        self._narrows |= any(body._narrows for body in self._bodies.values())
        self._stages = _stages(graph, setting, narrow)
        self._host_only = {i for i, name in enumerate(self._inputs) if name not in self._stages[0].inputs}
        self._functions = [  # They hold no reference back, so a model that is deleted frees its memory at once.
            CompiledFunction(functools.partial(Program._trace, weakref.proxy(self), number), saves_memory=True)
            for number in range(len(self._stages))
        ]

    def _compiled(self) -> list[CompiledFunction]:
        return [function for one in self._programs() for function in one._functions]

    def _programs(self) -> list[Program]:
        return [self, *(inner for body in self._bodies.values() for inner in body._programs())]

    def _run(self, inputs: Sequence[Any], arrays: Sequence[Array] = ()) -> list[Any]:
        values, first = dict(zip(self._inputs, inputs, strict=True)), self._stages[0]
        given = [values[name] for name in first.inputs]
        if first.on_host:
            fed = values | dict(zip(self._inputs, arrays, strict=False))
            given[:0] = [as_argument(_read(fed[node.inputs[0]])) for node in first.on_host]
        try:
            results: list[Any] = self._functions[0](*given)
            return list(map(_unpacked, results)) if self._is_body else results
        except OutOfMemoryError:
            self._forget()
        return self.run_eagerly(inputs)

    def run_eagerly(self, inputs: Sequence[Any], arrays: Sequence[Any] = ()) -> list[Any]:
        """The host reads an input from `arrays` if that has it as one. So even in a capture it chooses a branch."""
        values, (first, *later) = dict(zip(self._inputs, inputs, strict=True)), self._stages
        fed = {name: x for name, x in zip(self._inputs, arrays, strict=False) if isinstance(x, np.ndarray)}
        values |= {node.outputs[0]: fed[node.inputs[0]] for node in first.on_host if node.inputs[0] in fed}
        unread = [node for node in first.on_host if node.inputs[0] not in fed]
        return self._run_stages([replace(first, on_host=unread), *later], values, inputs)

    def _run_stages(self, remaining: Sequence[_Stage], values: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
        for number, stage in enumerate(remaining):
            if context.tracer is not None and not self._is_body and (name := _condition(stage, values)):
                return self._branch(name, remaining[number:], values)
            made = self._host_work(stage, self._host_inputs(stage, values), is_eager=True)
            values.update(zip((name for node in stage.on_host for name in node.outputs), made, strict=True))
            self._interpret(stage, values, always_raises=True)
        return self._returned(values, inputs)

    def _branch(self, name: str, remaining: Sequence[_Stage], values: dict[str, Any]) -> list[Matrix]:
        """The caller's capture cannot read a condition. It gets a branch, and each side is the rest of the model."""
        control.require_no_gradient("an If on data", self._on_device())
        shape = values[name].shape

        def side(when: bool, packed: dict[str, Any]) -> list[Matrix]:
            known = {key: _unpacked(x) for key, x in packed.items()}
            return self._run_stages(remaining, known | {name: np.full(shape, when)}, list(known.values()))

        then, otherwise = (functools.partial(side, when) for when in (True, False))
        return control.branch(values[name], then, otherwise, {key: _packed(x) for key, x in values.items()})

    def _returned(self, values: dict[str, Any], given: Sequence[Any]) -> list[Any]:
        results = [values[name] for name in self._results]
        if self._is_body:  # Nothing writes its results, so they may share memory.
            return results
        return with_own_memory(results, [*tensors(given), *self._on_device()])

    def _host_inputs(self, stage: _Stage, values: dict[str, Any]) -> list[list[Any]]:
        return [[values.get(name, self._constants.get(name)) for name in node.inputs] for node in stage.on_host]

    def _host_work(self, stage: _Stage, inputs: Sequence[Sequence[Any]], is_eager: bool) -> list[Any]:
        """The outputs of its reads and loops, in one list."""
        made = []
        for node, given in zip(stage.on_host, inputs, strict=True):
            if node.op == HOST_READ:
                made.append(_read(given[0]))
                continue
            if context.tracer is not None and loops.needs_node(node, given):
                control.require_no_gradient("a Loop that ends on data", self._on_device())
                made += loops.add_node(node, self._bodies[node]._run, given, self._setting)
                continue
            # A sequence has another length in each turn, and each length would be another recording.
            body, has_sequence = self._bodies[node], any(isinstance(x, list) for x in given)
            made += loops.run(node, body.run_eagerly if is_eager or has_sequence else body._run, given, self._setting)
        return made

    def _interpret(self, stage: _Stage, values: dict[str, Any], always_raises: bool) -> None:
        def narrowing(node: OnnxNode) -> NodeNarrowing:
            return NodeNarrowing(self._repairs, node.name, node.outputs[0], always_raises)

        self._follow_repairs()
        Interpreter(self._engine, self._constants, self._uploaded, narrowing).run(stage.steps, values)

    def _on_device(self) -> list[Matrix]:
        held = (x for one in self._programs() for x in (*one._constants.values(), *one._uploaded.values()))
        return [x for x in held if isinstance(x, Matrix)]

    def _trace(self, number: int, *given: Any) -> list[Any] | None:
        """It is given what the stage's reads and loops have made, and then its inputs."""
        stage = self._stages[number]
        names = [*(name for node in stage.on_host for name in node.outputs), *stage.inputs]
        values = dict(zip(names, map(_unpacked, given), strict=True))
        self._interpret(stage, values, always_raises=False)
        if number + 1 == len(self._stages):
            results = self._returned(values, given)
            return list(map(_packed, results)) if self._is_body else results
        following = self._stages[number + 1]

        def work(inputs: Sequence[Sequence[Any]]) -> list[Any]:
            unpacked = [list(map(_unpacked, one)) for one in inputs]
            return list(map(_packed, self._host_work(following, unpacked, is_eager=False)))

        inputs = [list(map(_packed, one)) for one in self._host_inputs(following, values)]
        operands = [_packed(_dense(x) if isinstance(x := values[name], Matrix) else x) for name in following.inputs]
        control.with_host_work(work, inputs, self._functions[number + 1], *operands)
        return None


def _condition(stage: _Stage, values: dict[str, Any]) -> str | None:
    """The first bool that the stage reads from the device."""
    reads = {node.inputs[0]: values.get(node.inputs[0]) for node in stage.on_host if node.op == HOST_READ}
    return next((name for name, x in reads.items() if isinstance(x, Matrix) and (x.dtype, x.size) == (BOOL, 1)), None)


def _read(x: Any) -> Any:
    return x.numpy() if isinstance(x, Matrix) else x


def _packed(x: Any) -> Any:
    """A value as a compiled function takes and gives it."""
    return x if x is None or x is UNTAKEN or isinstance(x, Matrix | list) else as_argument(x)


def _unpacked(x: Any) -> Any:
    return from_argument(x) if isinstance(x, tuple) else x


def _dense(x: Matrix) -> Matrix:
    return x if x._spec.is_dense and sizes.are_zero(x._spec.offset) else x.clone()


def _stages(graph: OnnxGraph, setting: Context, narrow: Set[OnnxNode]) -> list[_Stage]:
    static = static_values(graph, graph.constants.keys() - graph.weights)
    deciding = size_values(graph, static)

    def step(node: OnnxNode) -> Step:
        omitted = (
            frozenset(i for i, name in enumerate(node.outputs) if not name) if "" in node.outputs else setting.omitted
        )
        converter, own = CONVERTERS[node.op], replace(setting, outputs=len(node.outputs), omitted=omitted)
        made = Step(node, converter, converter.bound(converter.run, node, own), may_narrow=node in narrow)
        if converter.fold is not None and static.issuperset(node.inputs):
            made.fold = converter.bound(converter.fold, node, own)
            made.decides_sizes = not deciding.isdisjoint(node.outputs)
        return made

    cut: list[_Stage] = []
    needed = set(graph.results)
    for nodes in reversed(stages.cut(graph, static)):
        on_host = [node for node in nodes if node.op in stages.ON_HOST]
        steps = [step(node) for node in nodes if node.op not in stages.ON_HOST]
        for one in reversed(steps):
            one.frees = tuple({*one.node.inputs, *one.node.outputs} - needed)
            needed.update(one.node.inputs)
        needed.difference_update(name for node in nodes for name in node.outputs)
        cut.append(_Stage(on_host, sorted(name for name in needed if name and name not in graph.constants), steps))
        needed.update(name for node in on_host for name in node.inputs)
    return cut[::-1]
