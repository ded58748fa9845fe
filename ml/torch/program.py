"""A TorchGraph with its weights, as a function of Matrices that compiles as any captured function does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir.dtypes import BFLOAT16
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.overflow import NodeNarrowing, Repairs
from pumice.ml.models.program import BaseProgram, with_own_memory
from pumice.ml.torch import aliasing as aliasing  # for its operators, which a loaded model needs too
from pumice.ml.torch import precision, stages
from pumice.ml.torch.graph import Step, TorchGraph
from pumice.ml.torch.stages import Stage
from pumice.ml.transforms.function import CompiledFunction


class TorchProgram(BaseProgram):
    def __init__(
        self,
        graph: TorchGraph,
        inputs: Sequence[int],
        weights: Callable[[], Mapping[int, Matrix]],
        dtypes: Mapping[int, DType],
        engine: Engine,
        name: str,
        repairs: Repairs | None = None,
    ) -> None:
        """`inputs` are the slots of the arguments, and `weights` gives the values of the others. The graph takes
        them in `dtypes`. With `repairs` it is narrowed to float16. `name` starts the module paths.
        """
        super().__init__(engine, repairs or Repairs(), repairs is not None)
        self._weights, self._dtypes, self._name = weights, dtypes, name
        self._constants = {slot: Matrix(engine.upload(array)) for slot, array in graph.constants.items()}
        self._read_as_stored = precision.read_as_stored(graph)
        self._whole = whole = stages.whole(graph, inputs)
        self._stages = stages.cut(graph, set(whole.held)) if graph.reads_values else [whole]
        self._functions = {  # They hold no reference back, so a model that is deleted frees its memory at once.
            stage: CompiledFunction(functools.partial(TorchProgram._trace, weakref.proxy(self), stage), True)
            for stage in self._stages
            if stage.is_compiled
        }

    def _compiled(self) -> Iterable[CompiledFunction]:
        return self._functions.values()

    def _held(self) -> dict[int, Matrix]:
        return {**self._constants, **self._weights()}

    def _run(self, inputs: Sequence[Any], arrays: Sequence[Array] = ()) -> list[Any]:
        with autograd.no_grad():
            if self._stages[0] is self._whole:
                return self._run_stage(self._whole, inputs)
            held, values = self._held(), dict(zip(self._whole.takes, inputs, strict=True))
            for stage in self._stages:
                given = [values[slot] for slot in stage.takes]
                results = self._run_stage(stage, given) if stage.is_compiled else self._call(stage, held, given)
                values.update(zip(stage.gives, results, strict=False))
                for slot in stage.frees:
                    del values[slot]
            return with_own_memory(results, (*inputs, *held.values()))

    def _run_stage(self, stage: Stage, inputs: Sequence[Any]) -> list[Any]:
        try:
            results: list[Any] = self._functions[stage](*inputs)
            return results
        except OutOfMemoryError:
            self._forget()
        return self._trace(stage, *inputs)

    def run_eagerly(self, inputs: Sequence[Any]) -> list[Any]:
        return self._call(self._whole, self._held(), inputs, always_raises=True)

    def _converted(self, slot: int, x: Any) -> Any:
        if slot not in self._dtypes or (slot in self._read_as_stored and x.dtype == BFLOAT16):
            return x
        return x.astype(self._dtypes[slot])

    def _trace(self, stage: Stage, *inputs: Any) -> list[Any]:
        return self._call(stage, self._held(), inputs)

    def _call(
        self, stage: Stage, held: Mapping[int, Matrix], inputs: Sequence[Any], always_raises: bool = False
    ) -> list[Any]:
        def narrowing(step: Step) -> NodeNarrowing:
            file, line, _, path = step.location
            name = f"{path or f'{file}:{line}'} ({step.op})"
            return NodeNarrowing(self._repairs, name, f"{step.slot} {name}", always_raises)

        self._follow_repairs()
        given = {slot: held[slot] for slot in stage.held} | dict(zip(stage.takes, inputs, strict=True))
        values = {slot: self._converted(slot, x) for slot, x in given.items()}
        converted = {slot: values[slot] for slot in stage.graph.written if values.get(slot) is not given.get(slot)}
        outer, root = context.engine, context.position.scope.path
        try:
            context.engine = self._engine  # for the operators that have no operand
            root = root.removesuffix("TorchModel") + self._name if not root or root.endswith("TorchModel") else root
            results = stage.graph.run(values, root, narrowing if self._narrows else None)
        finally:
            context.engine = outer
        for slot, x in converted.items():
            given[slot].copy_(x)
        return with_own_memory(results, given.values()) if stage is self._whole else results
