"""OnnxModel: onnxruntime's interface for arrays, and a module for Matrices."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.hooks.context import context
from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.engine.runtime.executable import Executable
from pumice.ml.core import autograd, guards
from pumice.ml.core.matrix import Matrix
from pumice.ml.models import feeds
from pumice.ml.models.program import Out
from pumice.ml.nn.module import IncompatibleKeys, Module
from pumice.ml.nn.parameter import Parameter
from pumice.ml.onnx import caches, padded_rows, pickles, precision, stages, support
from pumice.ml.onnx.converters import Context
from pumice.ml.onnx.folding import fold_constants
from pumice.ml.onnx.graph import NodeArg, OnnxGraph
from pumice.ml.onnx.known_shapes import share_shapes
from pumice.ml.onnx.program import Program
from pumice.ml.onnx.reading import read_graph
from pumice.ml.onnx.rewrites import with_phases_of_zeros, with_whole_softmaxes
from pumice.ml.onnx.saving import SourceFile, Template
from pumice.ml.ops.copies import in_order
from pumice.ml.ops.creation import chosen_engine, widened

_NOT_PICKLED = "engine", "_programs", "_uploaded", "_padding_check", "_latest"


class _Call(NamedTuple):
    """What `run` has made of its arguments."""

    form: object
    program: Program
    inputs: list[str]
    wanted: Sequence[int]
    outputs: list[NodeArg]


def _form_of(output_names: Any, input_feed: Any) -> object:
    """All of the arguments that the checks look at. None unless they are the usual types."""
    if type(input_feed) is not dict or not (output_names is None or type(output_names) in (list, tuple)):
        return None
    arrays = [(name, x.dtype, x.shape) for name, x in input_feed.items() if type(x) is np.ndarray]
    return (tuple(output_names or ()), arrays) if len(arrays) == len(input_feed) else None


class OnnxModel(Module):
    """What `load_onnx` returns. Its parameters are the file's weights, under their own names."""

    _template: Template | None = None  # for save_model; a pickle of release 0.1 has none

    def __init__(self, path: str | os.PathLike[str] | bytes, dtype: DTypeLike | None, engine: Engine | None) -> None:
        super().__init__()
        if context.tracer is not None:
            raise RuntimeError(
                "load_onnx cannot be called inside pm.capture. Load the model outside, and call it inside."
            )
        chosen, file = feeds.chosen_dtype("load_onnx", dtype), SourceFile(path)
        self.engine = engine = chosen_engine(engine, "load_onnx: engine")
        engine.require_dtype(FLOAT32 if chosen is None else chosen)
        self._graph, self._dtype, self._training = read_graph(file), chosen, False
        self._inputs, self._outputs = self._graph.inputs, self._graph.outputs
        if problems := support.unsupported(self._graph):
            raise file.error("it uses what Pumice does not support:\n  " + "\n  ".join(problems))
        try:
            folded = self._folded(self._graph)
        except (ValueError, TypeError) as error:
            raise file.error(str(error)) from None
        self._template = file.template(folded)
        self._upload_weights(folded)
        # By the names of the initializers that a call feeds, or by the function that rewrites the graph.
        self._programs: dict[Hashable, Program] = {frozenset(): Program(folded, engine, chosen, self._uploaded)}
        if self._graph.overridable:  # then the constants may have to be folded again
            self._graph.constants.update({name: folded.constants[name] for name in folded.weights})
            self._graph.weights = folded.weights
        else:
            self._graph = folded

    @property
    def _context(self) -> Context:
        return Context(self.engine, self._graph.opset, 1, self._dtype)

    def _folded(self, graph: OnnxGraph) -> OnnxGraph:
        graph = with_phases_of_zeros(with_whole_softmaxes(caches.without_cache_casts(graph)))
        shared = share_shapes(graph := fold_constants(graph, self._context))
        return graph if shared is None else fold_constants(shared, self._context)

    def _upload_weights(self, graph: OnnxGraph) -> None:
        for name in graph.weights:
            graph.constants[name] = (array := graph.constants[name]).astype(
                self._context.stored(array.dtype), copy=False
            )
        narrow = precision.narrow_weights(graph) if self._dtype is FLOAT16 else set()
        statistics = {name for node in graph.nodes if node.op == "BatchNormalization" for name in node.inputs[3:]}
        by_columns = caches.weights_of_steps(graph)
        for name in [name for name in graph.constants if name in graph.weights]:
            weight = Matrix(self.engine.upload(graph.constants[name]))
            weight = in_order(weight, (1, 0)) if name in by_columns else weight
            weight = weight.astype(FLOAT16) if name in narrow else weight
            graph.constants[name] = weight = weight if name in statistics else Parameter(weight)
            # Not through register_parameter, since these names have dots.
            (self._buffers if name in statistics else self._parameters)[name] = weight

    def _program(self, overrides: Sequence[NodeArg] = ()) -> Program:
        """For calls that feed these initializers too."""
        if (program := self._programs.get(names := frozenset([value.name for value in overrides]))) is None:
            graph = self._graph
            constants = {name: x for name, x in graph.constants.items() if name not in names}
            graph = replace(
                graph, inputs=[*graph.inputs, *overrides], constants=constants, weights=graph.weights - names
            )
            program = self._programs[names] = Program(self._folded(graph), self.engine, self._dtype, self._uploaded)
        return program

    def _variant(self, rewrite: Callable[[OnnxGraph], OnnxGraph]) -> Program:
        if (program := self._programs.get(rewrite)) is None:
            graph = rewrite(plain := self._plain_graph())
            program = self._programs[rewrite] = (
                self._program()
                if graph is plain
                else Program(self._folded(graph), self.engine, self._dtype, self._uploaded)
            )
        return program

    def _plain_graph(self) -> OnnxGraph:
        """For calls that feed no initializer."""
        return self._folded(self._graph) if self._graph.overridable else self._graph

    def _without_gradients(self, inputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        """A call on Matrices, in which a cache grows in place. `args` are the inputs as the caller gave them."""
        is_unpadded = self._padding_check.is_unpadded(args)
        program = self._variant(padded_rows.without_padding if is_unpadded else padded_rows.with_logs)
        return program.run(inputs, args) if context.tracer is None else program.run_eagerly(inputs, args)

    @functools.cached_property
    def _uploaded(self) -> dict[str, Matrix]:
        return {}

    @functools.cached_property
    def _padding_check(self) -> padded_rows.PaddingCheck:
        return padded_rows.PaddingCheck(self._plain_graph(), self._context)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.migrated(state) if "_recipe" in state else state, _programs={})
        engines = (weight.engine for weight in (*self.parameters(), *self.buffers()))
        vars(self).update(engine=next(engines, None) or default_engine())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """A state of release 0.1 lacks the weights of Constant nodes, which then stay, and has attention's scales."""
        graph, later = self._graph, self._graph.constant_weights
        if isinstance(state_dict, Mapping):
            state_dict = {
                name: x for name, x in state_dict.items() if name in graph.weights or name not in graph.constants
            }
        if isinstance(state_dict, Mapping) and later.isdisjoint(state_dict):
            state_dict = {**state_dict, **{name: x for name, x in self.state_dict().items() if name in later}}
        keys = super().load_state_dict(state_dict, strict)
        if self._dtype is FLOAT16:
            self._widen_large(state_dict)
        return keys

    def _widen_large(self, state_dict: Mapping[str, Any]) -> None:
        """A weight whose new values are too large for float16 is stored in float32, as the file's own would be."""
        for name, weight in self.named_parameters():
            if weight.dtype == FLOAT16 and (given := state_dict.get(name)) is not None:
                values = np.asarray(given.numpy() if isinstance(given, Matrix) else widened(given, FLOAT32), FLOAT32)
                if precision.is_too_large(values):
                    weight._view, weight._base = self.engine.upload(values), None
                    weight.grad = None if weight.grad is None else weight.grad.astype(FLOAT32)
                    guards.changed()

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the file. `run` may be given them too."""
        return list(self._graph.overridable)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def graphs(self) -> Iterator[Executable]:
        """The executables that are kept."""
        return (graph for program in dict.fromkeys(self._programs.values()) for graph in program.graphs())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        out: Out = None,
    ) -> list[Array]:
        """The named outputs, or all of them, as arrays. `run_options` is accepted and not used.

        `out` has an array to write into, or None, for each of those outputs. For a large one that saves time.
        """
        form, call = _form_of(output_names, input_feed), self._latest[0]
        with autograd.no_grad():
            if call is not None and call.form == form:
                arrays = [input_feed[name] for name in call.inputs]
            else:
                call, arrays = self._checked_call(output_names, input_feed, form)
            return call.program.run_on_arrays(arrays, call.wanted, call.outputs, out)

    def _checked_call(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], form: object
    ) -> tuple[_Call, list[Any]]:
        wanted = feeds.wanted_outputs(self._outputs, output_names, input_feed)
        overrides = [value for value in self._graph.overridable if value.name in input_feed]
        feeds.check_names(inputs := [*self._inputs, *overrides], input_feed)
        arrays = [feeds.checked(self._array, value, input_feed.get(value.name)) for value in inputs]
        program = self._program(overrides) if overrides else self._variant(stages.with_input_reads)
        call = _Call(form, program, [value.name for value in inputs], wanted, [self._outputs[i] for i in wanted])
        if form and all(x is not None and x is input_feed[name] for name, x in zip(call.inputs, arrays, strict=True)):
            self._latest[0] = call
        return call, arrays

    @functools.cached_property
    def _latest(self) -> list[_Call | None]:
        """The latest call whose arrays were right as they came. Another of its form needs no checks."""
        return [None]

    def _array(self, value: NodeArg, given: Any) -> Array:
        array = feeds.as_array(value, given)
        return array if self._dtype is None else array.astype(self._context.stored(array.dtype), copy=False)

    def forward(self, /, *args: Matrix | Array, **kwargs: Matrix | Array) -> Any:
        """Takes the inputs in order or by name, and gives a Matrix, or a tuple if the model has several outputs.

        An input of integers or bools may be an array. If a size or a branch depends on it, that saves a wait.
        """
        if kwargs or len(args) != len(self._inputs):
            args = self._in_order(args, kwargs)
        inputs, engine, checked = list[Any](args), self.engine, set()
        for i, (x, kind) in enumerate(zip(args, self._kinds, strict=True)):
            # A decoder has dozens of inputs that are declared alike and have one Spec. One check serves them all.
            if type(x) is not Matrix or x._view.storage.engine is not engine or (kind, x._view.spec) not in checked:
                inputs[i] = feeds.checked(self._checked, self._inputs[i], x)
                checked.update([(kind, x._view.spec)] if inputs[i] is x and type(x) is Matrix else [])
        learns = autograd.mode.enabled and any(x.requires_grad for x in (*self.parameters(), *feeds.tensors(inputs)))
        if learns:
            results = self._program().run_eagerly(inputs)
        else:
            with autograd.no_grad():
                results = self._without_gradients(inputs, args)
        return results[0] if len(results) == 1 else tuple(results)

    def _in_order(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        given = dict(zip([value.name for value in self._inputs], args, strict=False))
        if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
            names = ", ".join(repr(value.name) for value in self._inputs)
            raise TypeError(
                f"the model takes {names}, each once, but got {len(args)} in order and {list(kwargs)} by name"
            )
        given |= kwargs
        feeds.check_names(self._inputs, given)
        return tuple([given.get(value.name) for value in self._inputs])

    @functools.cached_property
    def _kinds(self) -> list[str]:
        return [value.type + feeds.described(value) for value in self._inputs]

    def _checked(self, value: NodeArg, x: Matrix | Array) -> Matrix:
        if isinstance(x, np.ndarray) and x.dtype.kind in "biu":
            return Matrix(self.engine.upload(feeds.as_array(value, x)))
        x = feeds.as_matrix(value.name, x, self.engine)
        assert value.dtype is not None
        if x.dtype != (stored := self._context.stored(value.dtype)):
            feeds.check_dtype(value, x.dtype)
        feeds.check_shape(value, x.shape)
        return x if x.dtype == stored else x.astype(stored)

    def extra_repr(self) -> str:
        sides = (", ".join(f"{v.name}: {feeds.described(v)}" for v in side) for side in (self._inputs, self._outputs))
        return " -> ".join(sides)
