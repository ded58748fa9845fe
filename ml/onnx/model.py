"""OnnxModel: onnxruntime's interface for arrays, and a module for Matrices."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.hooks.context import context
from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.engine.runtime.graph import Graph as CapturedGraph
from pumice.ml.core import arguments, autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Module
from pumice.ml.nn.parameter import Parameter
from pumice.ml.onnx import feeds, patterns, precision, schedule, support
from pumice.ml.onnx.converters import Context
from pumice.ml.onnx.files import ModelFile
from pumice.ml.onnx.graph import Graph, NodeArg, read_graph
from pumice.ml.onnx.program import Program
from pumice.ml.onnx.simplify import simplify, size_values, static_values


def _load(file: ModelFile, engine: Engine, floats: DType | None) -> tuple[Graph, Context]:
    graph = read_graph(file)
    if problems := support.unsupported(graph):
        raise file.error("it uses what Pumice does not support:\n  " + "\n  ".join(problems))
    place = Context(engine, graph.opset, 1, floats)
    graph.weights -= size_values(graph, static_values(graph, graph.constants.keys()))
    for name, array in graph.constants.items():
        graph.constants[name] = array.astype(place.stored(array.dtype), copy=False)
    try:
        simplify(graph, place)
        patterns.recognise(graph)
        simplify(graph, place)
    except (ValueError, TypeError) as error:
        raise file.error(str(error)) from None
    return graph, place


def _chosen_dtype(dtype: DTypeLike | None) -> DType | None:
    chosen = None if dtype is None else arguments.as_dtype("load_onnx", dtype)
    if chosen is not None and chosen not in (FLOAT16, FLOAT32):
        raise ValueError(f"load_onnx: dtype must be None, 'float16' or 'float32', not {dtype!r}")
    return chosen


class OnnxModel(Module):
    """What `load_onnx` returns. Its parameters are the file's float initializers, under their own names."""

    def __init__(self, path: str | os.PathLike[str] | bytes, dtype: DTypeLike | None, engine: Engine | None) -> None:
        super().__init__()
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"load_onnx: engine must be a pm.Engine or None, not {engine!r}")
        if context.recording is not None:
            raise RuntimeError(
                "load_onnx cannot be called inside pm.capture. Load the model outside, and call it inside."
            )
        chosen, file = _chosen_dtype(dtype), ModelFile(path)
        self.engine = engine = engine or default_engine()
        engine.require_dtype(FLOAT32 if chosen is None else chosen)
        graph, self._place = _load(file, engine, None if chosen is None else FLOAT32)
        self._inputs, self._outputs, self._limits = graph.inputs, graph.outputs, feeds.index_limits(graph)
        schedule.add_fetches(graph)
        narrow, wide = precision.choose(graph) if chosen is FLOAT16 else (set(), None)
        if wide is not None:
            precision.share_narrowing(graph, wide)
        statistics = {name for node in graph.nodes if node.op == "BatchNormalization" for name in node.inputs[3:]}
        weights: dict[str, Matrix] = {}
        for name, array in graph.constants.items():
            if name in graph.weights:
                weight = Matrix(engine.upload(array))
                weight = weight.astype(FLOAT16) if name in narrow else weight
                weights[name] = weight if name in statistics else Parameter(weight)
                # Not through register_parameter, since these names have dots.
                (self._buffers if name in statistics else self._parameters)[name] = weights[name]
        self._program = Program(graph, self._place, weights, wide)
        self._training = False
        # The weights' values are on the device now, and the rest is enough to make the Program again.
        graph.constants.update(dict.fromkeys(weights, np.empty(0)))
        self._recipe = graph, wide, self._place.floats

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("engine", "_place", "_program")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        graph, wide, floats = self._recipe
        weights = dict((*self.named_parameters(), *self.named_buffers()))
        engine = next((weight.engine for weight in weights.values()), None) or default_engine()
        place = Context(engine, graph.opset, 1, floats)
        vars(self).update(engine=engine, _place=place, _program=Program(graph, place, weights, wide))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def graphs(self) -> Iterator[CapturedGraph]:
        """The captured graphs that are kept."""
        return self._program.graphs()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The named outputs, or all of them, as arrays. `run_options` is accepted and not used."""
        wanted = self._places(output_names)
        if not isinstance(input_feed, Mapping):
            raise TypeError(
                f"run: input_feed must be a dict from input names to arrays, not {type(input_feed).__name__}"
            )
        feeds.check_names(self._inputs, input_feed)
        arrays = [feeds.as_array(value, input_feed[value.name]) for value in self._inputs]
        for i, rows, node in self._limits:
            feeds.check_indices(self._inputs[i], arrays[i], rows, node)
        arrays = [array.astype(self._place.stored(array.dtype), copy=False) for array in arrays]
        with autograd.no_grad():
            results = self._program.run([Matrix(self.engine.upload(array)) for array in arrays], False, arrays)
        return [np.asarray(results[i].numpy(), self._outputs[i].dtype) for i in wanted]

    def _places(self, output_names: Sequence[str] | None) -> Sequence[int]:
        if output_names is not None and not isinstance(output_names, list | tuple):
            raise TypeError(
                f"run: output_names must be a list of names or None, not {type(output_names).__name__}. "
                "Call run(None, {name: array})."
            )
        names = [value.name for value in self._outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise ValueError(f"run: there is no output {unknown[0]!r}. The model gives {', '.join(map(repr, names))}.")
        return [names.index(name) for name in output_names] if output_names else range(len(names))

    def forward(self, /, *args: Matrix, **kwargs: Matrix) -> Any:
        """Takes the inputs in order or by name, and gives a Matrix, or a tuple if the model has several outputs."""
        given = dict(zip((value.name for value in self._inputs), args, strict=False))
        if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
            names = ", ".join(repr(value.name) for value in self._inputs)
            raise TypeError(
                f"the model takes {names}, each once, but got {len(args)} in order and {list(kwargs)} by name"
            )
        given |= kwargs
        feeds.check_names(self._inputs, given)
        inputs = [self._checked(value, given[value.name]) for value in self._inputs]
        learns = autograd.mode.enabled and any(x.requires_grad for x in (*inputs, *self.parameters()))
        if learns or context.recording is not None:
            results = self._program.run(inputs, True)
        else:
            with autograd.no_grad():
                results = self._program.run(inputs, False)
        return results[0] if len(results) == 1 else tuple(results)

    def _checked(self, value: NodeArg, x: Matrix) -> Matrix:
        if not isinstance(x, Matrix):
            raise TypeError(
                f"input {value.name!r} must be a Matrix, not {type(x).__name__}. "
                "Make one with pm.matrix(...), or call run(None, {name: array})."
            )
        if x.engine is not self.engine:
            raise ValueError(f"input {value.name!r} is on {x.engine}, but the model was loaded on {self.engine}")
        assert value.dtype is not None
        if x.dtype != (stored := self._place.stored(value.dtype)):
            feeds.check_dtype(value, x.dtype)
        feeds.check_shape(value, x.shape)
        return x.astype(stored)

    def extra_repr(self) -> str:
        sides = (", ".join(f"{v.name}: {feeds.described(v)}" for v in side) for side in (self._inputs, self._outputs))
        return " -> ".join(sides)
