"""A graph ready to run: its stages, each replayed for a shape that repeats, and run from a template otherwise."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import Array
from pumice.engine.runtime.graph import Graph as CapturedGraph
from pumice.ml.capture import capture
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import precision, schedule
from pumice.ml.onnx.converters import CONVERTERS, Context
from pumice.ml.onnx.graph import Graph, Node
from pumice.ml.onnx.replays import Replay, Replays
from pumice.ml.onnx.simplify import SHAPE_READERS, size_values, static_values
from pumice.ml.onnx.steps import Interpreter, Step
from pumice.ml.onnx.templates import Call, Templates

_SHARE_OF_MEMORY = 4  # captured graphs that are not in use keep at most one part in this many


@dataclass(eq=False)
class Stage:
    steps: list[Step]
    fetches: list[tuple[int, int]]  # a Matrix's value, and its array's
    inputs: list[int]  # what earlier stages made
    outputs: list[int]
    frees: list[int]
    replays: Replays
    templates: Templates


class Program:
    def __init__(self, graph: Graph, place: Context, weights: Mapping[str, Matrix], wide: Set[Node] | None) -> None:
        """`wide` is None unless the graph is being narrowed to float16."""
        self._values: list[Any] = [None, *(weights.get(name, array) for name, array in graph.constants.items())]
        numbers = {name: i for i, name in enumerate(["", *graph.constants])}
        first = len(numbers)
        for name in (*(value.name for value in graph.inputs), *(n for node in graph.nodes for n in node.outputs)):
            numbers.setdefault(name, len(numbers))
        self._values += [None] * (len(numbers) + 1 - first)  # the last is for outputs that are left out
        self._inputs = [numbers[value.name] for value in graph.inputs]
        self._results = [numbers[name] for name in graph.results]
        self._interpreter = Interpreter(place.engine, first, {})
        static = static_values(graph, graph.constants.keys() - graph.weights)
        sizes = size_values(graph, static)

        def step(node: Node) -> Step:
            converter, own = CONVERTERS[node.op], replace(place, outputs=len(node.outputs))
            run = converter.bound(converter.run, node, own)
            given = [i for i, name in enumerate(node.inputs) if name]
            made = Step(
                node,
                run if wide is None else precision.adapted(run, node, node in wide),
                inputs=tuple(numbers[name] for name in node.inputs),
                outputs=tuple(numbers[name] or len(numbers) for name in node.outputs),
                sizes=tuple(i for i in given if i in converter.sizes and i not in converter.either),
                matrices=tuple(i for i in given if i not in converter.sizes + converter.either),
                numbers_from=len(node.inputs) if converter.numbers_from is None else converter.numbers_from,
            )
            if converter.fold is not None and (node.op in SHAPE_READERS or static.issuperset(node.inputs)):
                made.fold = converter.bound(converter.fold, node, own)
                made.decides_sizes = not sizes.isdisjoint(node.outputs)
                made.work = None if made.decides_sizes else converter.work
            return made

        cut = schedule.stages(graph, static)
        room = place.engine.device.memory // _SHARE_OF_MEMORY // len(cut)
        self.stages: list[Stage] = []
        needed = set(self._results)
        for nodes in reversed(cut):
            steps = [step(node) for node in nodes if node.op != schedule.FETCH]
            fetches = [(numbers[n.inputs[0]], numbers[n.outputs[0]]) for n in nodes if n.op == schedule.FETCH]
            later = set(needed)
            needed.update(source for source, _ in fetches)
            made, read = {i for one in steps for i in one.outputs}, {i for one in steps for i in one.inputs}
            outputs = sorted(made & needed)
            for one in reversed(steps):
                one.frees = tuple({i for i in (*one.inputs, *one.outputs) if i >= first and i not in needed})
                needed.update(one.inputs)
            inputs = sorted(i for i in read - made if i >= first)
            needed -= made
            frees = [i for i in (*inputs, *outputs) if i not in later]
            templates = Templates(self._interpreter, self._values, steps, outputs)
            self.stages.insert(0, Stage(steps, fetches, inputs, outputs, frees, Replays(room), templates))

    def graphs(self) -> Iterator[CapturedGraph]:
        return (g for stage in self.stages for replay in stage.replays.kept.values() for g in replay.captured.graphs())

    def run(self, inputs: Sequence[Matrix], eager: bool, arrays: Sequence[Array] = ()) -> list[Matrix]:
        """`arrays` are the inputs' values, if the host has them."""
        try:
            return self._run(inputs, eager, arrays)
        except OutOfMemoryError:
            if eager:
                raise
        for stage in self.stages:
            stage.replays.clear()
        return self._run(inputs, True, arrays)

    def _run(self, inputs: Sequence[Matrix], eager: bool, arrays: Sequence[Array]) -> list[Matrix]:
        values, fed = self._values.copy(), dict(zip(self._inputs, arrays, strict=False))
        for i, x in zip(self._inputs, inputs, strict=True):
            values[i] = x
        signature: Hashable = tuple([x.shape for x in inputs])
        for stage in self.stages:
            if eager or not stage.steps:
                self._interpreter.run(stage.steps, values)
            elif (replay := stage.replays.find(signature)) is not None:
                self._run_replay(stage, signature, replay, values)
            else:
                self._run_uncaptured(stage, signature, values)
            for source, target in stage.fetches:
                values[target] = array = fed[source] if source in fed else values[source].numpy()
                signature = signature, array.tobytes()
            for i in stage.frees:
                values[i] = None
        return [values[i] for i in self._results]

    def _run_uncaptured(self, stage: Stage, signature: Hashable, values: list[Any]) -> None:
        # A template has no records of its dispatches to show to a trace.
        call = None if context.hooks else Call(stage.inputs, values)
        fit = None if call is None else stage.templates.find(call)
        replay = stage.replays.earn(signature, fit is not None, functools.partial(self._replay, stage))
        if replay is not None:
            self._run_replay(stage, signature, replay, values)
        elif call is not None and (fit := stage.templates.improved(call, fit)) is not None:
            fit.recorded.run(fit.sized, call, values)
        else:
            self._interpreter.run(stage.steps, values)

    def _replay(self, stage: Stage) -> Replay:
        interpreter, constants, steps, outputs = self._interpreter, self._values, stage.steps, stage.outputs
        host: dict[int, Any] = {}

        def record(matrices: dict[int, Matrix]) -> dict[int, Matrix]:
            assert context.recording is not None
            values, context.recording.is_frugal = constants.copy(), True
            for i, value in (*host.items(), *matrices.items()):
                values[i] = value
            interpreter.run(steps, values)
            host.update({i: values[i] for i in outputs if not isinstance(values[i], Matrix)})
            return {i: values[i] for i in outputs if isinstance(values[i], Matrix)}

        return Replay(capture(record), host)

    def _run_replay(self, stage: Stage, signature: Hashable, replay: Replay, values: list[Any]) -> None:
        if not replay.nbytes:
            replay.host.update({i: values[i] for i in stage.inputs if not isinstance(values[i], Matrix)})
        try:
            made = replay.captured({i: values[i] for i in stage.inputs if isinstance(values[i], Matrix)})
        except BaseException:
            stage.replays.drop(signature)
            raise
        for i in stage.outputs:
            values[i] = made[i] if i in made else replay.host[i]
        if not replay.nbytes:
            stage.replays.measure(replay)
