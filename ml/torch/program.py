"""A TorchGraph with its weights, as a function of Matrices that compiles as any captured function does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.overflow import NodeNarrowing, Repairs
from pumice.ml.models.program import BaseProgram, with_own_memory
from pumice.ml.torch.graph import Step, TorchGraph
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
        self._graph, self._slots, self._weights, self._dtypes, self._name = graph, inputs, weights, dtypes, name
        self._fixed = {slot: Matrix(engine.upload(array)) for slot, array in graph.constants.items()}
        self._function = CompiledFunction(functools.partial(TorchProgram._call, weakref.proxy(self)), saves_memory=True)

    def _compiled(self) -> list[CompiledFunction]:
        return [self._function]

    def _run(self, inputs: Sequence[Any], arrays: Sequence[Array] = ()) -> list[Any]:
        with autograd.no_grad():
            if not self._graph.reads_values:
                try:
                    results: list[Any] = self._function(*inputs)
                    return results
                except OutOfMemoryError:
                    self._forget()
            return self._call(*inputs)

    def run_eagerly(self, inputs: Sequence[Any]) -> list[Any]:
        return self._call(*inputs, always_raises=True)

    def _call(self, *inputs: Any, always_raises: bool = False) -> list[Any]:
        def narrowing(step: Step) -> NodeNarrowing:
            file, line, _, path = step.location
            name = f"{path or f'{file}:{line}'} ({step.op})"
            return NodeNarrowing(self._repairs, name, f"{step.slot} {name}", always_raises)

        self._follow_repairs()
        given = {**self._fixed, **self._weights(), **dict(zip(self._slots, inputs, strict=True))}
        values = {slot: x.astype(self._dtypes[slot]) if slot in self._dtypes else x for slot, x in given.items()}
        converted = {slot: values[slot] for slot in self._graph.written if values[slot] is not given[slot]}
        outer, root = context.engine, context.position.scope.path
        try:
            context.engine = self._engine  # for the operators that have no operand
            root = root.removesuffix("TorchModel") + self._name if not root or root.endswith("TorchModel") else root
            results = self._graph.run(values, root, narrowing if self._narrows else None)
        finally:
            context.engine = outer
        for slot, x in converted.items():
            given[slot].copy_(x)
        return with_own_memory(results, given.values())
