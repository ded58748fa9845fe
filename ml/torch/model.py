"""TorchModel: what `from_torch` gives."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.ir import sizes
from pumice.engine.ir.dtypes import host_dtype
from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.engine.runtime.executable import Executable
from pumice.ml.core import autograd, guards
from pumice.ml.core.matrix import Matrix
from pumice.ml.models import feeds
from pumice.ml.models.feeds import NodeArg
from pumice.ml.models.overflow import Repairs
from pumice.ml.models.program import Out
from pumice.ml.nn.module import IncompatibleKeys, Module
from pumice.ml.nn.parameter import Parameter
from pumice.ml.torch import nests, precision
from pumice.ml.torch.program import TorchProgram
from pumice.ml.torch.variant import Variant

MAX_VARIANTS = 16
_REMEMBERED_SHAPES = 1024
_lock = threading.RLock()

Names = tuple[list[str], str]  # of the arguments that `forward` takes in order, and of its `*args`


class Part(Module):
    """Holds the weights and the mode of one submodule. Only the whole model can be called."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind, self._training = kind, False

    def __getitem__(self, key: int | str) -> Any:
        return self._modules[key] if isinstance(key, str) else list(self._modules.values())[key]

    def _stored_dtype(self, dtype: DType) -> DType:
        return FLOAT32 if dtype == FLOAT16 and "running_var" in self._buffers else dtype

    def extra_repr(self) -> str:
        return self._kind


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Matrix | np.ndarray) or hasattr(value, "__torch_function__")


def _in_float32(tensor: Any) -> Any:
    return (
        tensor.detach().cfloat()
        if tensor.is_complex()
        else tensor.detach().float()
        if tensor.is_floating_point()
        else tensor
    )


class TorchModel(Part):
    """What `from_torch` returns. It has the module's arguments, results, submodules and weights, under their names."""

    _source: Any  # an export.Source, or None in a model from a file or a pickle

    def __init__(self, module: Any, args: Any, kwargs: Any, dtype: DType | None, engine: Engine) -> None:
        from pumice.ml.torch import export

        self._start(type(module).__name__, export.parameter_names(module), dtype, engine)
        self._source = export.Source(module, None if dtype is None else FLOAT32)
        examples: list[Any] = []
        layout = nests.flatten(self._named(args, kwargs), _is_tensor, examples)
        parts = {id(one): self if one is module else Part(type(one).__name__) for one in module.modules()}
        self._hold(list(parts.values())[1:], [self._source.export((False,) * len(parts), layout, len(args), examples)])
        self._source.keep(examples)
        self._copy_weights(module, parts)
        self._freeze(self._variants[0].modes)

    @classmethod
    def without_source(
        cls, kind: str, names: Names, parts: list[Part], variants: list[Variant], dtype: DType | None, engine: Engine
    ) -> TorchModel:
        """One that cannot export again. The caller gives it and its parts their children and weights."""
        model = object.__new__(cls)
        model._start(kind, names, dtype, engine)
        model._hold(parts, variants)
        return model

    def _start(self, kind: str, names: Names, dtype: DType | None, engine: Engine) -> None:
        Part.__init__(self, kind)
        self._parameter_names, self._dtype, self._repairs = names, dtype, Repairs() if dtype is FLOAT16 else None
        self._source = None
        self._reset(engine)

    def _hold(self, parts: list[Part], variants: list[Variant]) -> None:
        """It is not among its own parts, so that its memory is freed as soon as it is dropped."""
        self._parts, self._variants = parts, variants
        self._inputs, self._outputs = variants[0].inputs, list(variants[0].outputs.values())

    def _reset(self, engine: Engine) -> None:
        """What a pickle leaves out."""
        vars(self).update(engine=engine, _programs={}, _fitting={}, _seen=(-1, (), False))

    engine: Engine
    _programs: dict[Variant, TorchProgram]
    _fitting: dict[tuple[Any, ...], str | None]  # for a variant and shapes, why it does not hold
    _seen: tuple[int, tuple[bool, ...], bool]  # at this count of changes: the modes, and whether a parameter learns

    def _copy_weights(self, module: Any, parts: Mapping[int, Part]) -> None:
        from pumice.ml.torch.translate import array_of, weight_of

        tensors = dict(
            (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        )

        tensors |= {name: operator.attrgetter(name)(module) for name in self._source.written}
        narrow: set[str] = set()
        if self._dtype is FLOAT16:
            narrow = precision.narrow_weights(self._variants[0], lambda name: array_of(tensors[name]))
        halves, made = {id(tensors[name]) for name in narrow}, dict[int, Matrix]()

        def copied(tensor: Any, is_parameter: bool) -> Matrix:
            if id(tensor) not in made:
                x = weight_of(tensor if self._dtype is None else _in_float32(tensor), self.engine)
                x = x.astype(FLOAT16) if id(tensor) in halves and x.dtype.kind == "f" else x
                made[id(tensor)] = Parameter(x, tensor.requires_grad) if is_parameter else x
            return made[id(tensor)]

        # Not through setattr, which refuses a name that one of Module's methods has.
        for one in module.modules():
            part = parts[id(one)]
            part._modules.update({name: parts[id(child)] for name, child in one._modules.items() if child is not None})
            part._parameters.update({name: x if x is None else copied(x, True) for name, x in one._parameters.items()})
            part._buffers.update({name: x if x is None else copied(x, False) for name, x in one._buffers.items()})
            part._unsaved.update(one._non_persistent_buffers_set)
        for name in self._source.written:
            path, _, last = name.rpartition(".")
            part = parts[id(module.get_submodule(path))]
            part._buffers[last] = copied(tensors[name], False)
            part._unsaved.add(last)

    def _freeze(self, modes: tuple[bool, ...]) -> None:
        """As the module's own `train` does, the first time that it is in these modes."""
        names = self._source.frozen.get(modes, ())
        for name, x in self.named_parameters() if names else ():
            x.requires_grad &= name not in names

    def _weights(self, variant: Variant) -> dict[int, Matrix]:
        found = {}
        for slot, name in variant.weights.items():
            part: Any = self
            *path, last = name.split(".")
            for key in path:
                part._watch()
                part = part._modules[key]
            part._watch()
            if not isinstance(part, Part) or (x := part._parameters.get(last, part._buffers.get(last))) is None:
                raise ValueError(f"{name} or its layer was replaced. Change the PyTorch module, and convert it again.")
            found[slot] = x
        return found

    # Choosing a variant

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, in one order however they were given."""
        names, rest = self._parameter_names
        named = {names[i] if i < len(names) else f"{rest}_{i - len(names)}": x for i, x in enumerate(args)}
        if twice := named.keys() & kwargs.keys():
            raise TypeError(f"the model got {twice.pop()!r} both in order and by name")
        for name in sorted(kwargs, key=lambda name: (names.index(name) if name in names else len(names), name)):
            named[name] = kwargs[name]
        return named

    def _state(self) -> tuple[tuple[bool, ...], bool]:
        if self._seen[0] != (count := guards.Changes.count) or context.tracer is not None:
            parts = self, *self._parts
            learns = any(x is not None and x._requires_grad for one in parts for x in one._parameters.values())
            vars(self)["_seen"] = count, tuple([one.training for one in parts]), learns
        return self._seen[1:]

    def _misfit(self, variant: Variant, inputs: Sequence[Any]) -> str | None:
        for value, x in zip(variant.inputs, inputs, strict=True):
            assert value.dtype is not None
            held = host_dtype(x.dtype)  # A module's bfloat16 is float32 here.
            if held != value.dtype and not (self._dtype is not None and (held, value.dtype.kind) == (FLOAT32, "f")):
                feeds.check_dtype(value, x.dtype)
        shapes = [x.shape for x in inputs]
        if context.tracer is not None:
            return variant.conditions.broken([value.name for value in variant.inputs], shapes)
        if (found := self._fitting.get(key := (variant, *shapes), "")) == "":
            if len(self._fitting) >= _REMEMBERED_SHAPES:
                self._fitting.clear()
            found = self._fitting[key] = variant.conditions.broken([value.name for value in variant.inputs], shapes)
        return found

    def _variant(self, modes: tuple[bool, ...], layout: Any, positional: int, inputs: Sequence[Any]) -> Variant:
        """One that holds for this call. If there is none, the module is exported again."""
        reason = None
        for variant in self._variants:
            if variant.modes == modes and variant.layout == layout:
                if (misfit := self._misfit(variant, inputs)) is None:
                    return variant
                reason = reason or misfit
        if reason is None and all(variant.layout != layout for variant in self._variants):
            names = ", ".join(repr(name) for name, _ in self._variants[0].layout.items)
            reason = f"the model was converted for the arguments {names}, with the example's nests and plain values"
        reason = reason or "the model was not converted with its submodules in these modes"
        if self._source is None:
            raise ValueError(f"{reason}. A loaded model runs only such calls as were made before it was saved.")
        blanks = [np.zeros(sizes.hint(x.shape), host_dtype(x.dtype)) for x in inputs]

        def export() -> Variant:
            made: Variant = self._source.export(modes, layout, positional, self._source.retyped(blanks))
            return made

        try:
            if context.tracer is None:
                variant = export()
            else:  # where the capture does not follow what PyTorch does
                with ThreadPoolExecutor(1) as pool:
                    variant = pool.submit(export).result()
        except ValueError as error:
            is_new_mode = all(one.modes != modes for one in self._variants)
            raise ValueError(str(error) if is_new_mode else f"{reason}. Converting it again failed: {error}") from error
        if (misfit := self._misfit(variant, inputs)) is not None:
            raise ValueError(misfit)
        with _lock:
            if all(one.modes != modes for one in self._variants):
                self._freeze(modes)
            self._variants.append(variant)
            if len(self._variants) > MAX_VARIANTS:
                self._programs.pop(self._variants.pop(1), None)
                self._fitting.clear()
        return variant

    def _program(self, variant: Variant) -> TorchProgram:
        if (program := self._programs.get(variant)) is None:
            model: Any = weakref.proxy(self)
            weights = functools.partial(TorchModel._weights, model, variant)
            program = TorchProgram(
                variant.graph, variant.slots, weights, variant.dtypes, self.engine, self._kind, self._repairs
            )
            self._programs[variant] = program
        return program

    # Calls

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """As the module's, with a Matrix for each tensor."""
        named, inputs = self._named(args, kwargs), list[Any]()
        layout = nests.flatten(named, _is_tensor, inputs)
        for i, x in enumerate(inputs):
            if not isinstance(x, Matrix) or x.engine is not self.engine:
                feeds.as_matrix("_".join(map(str, dict(nests.paths(layout))[i])), x, self.engine)  # which raises
        modes, learns = self._state()
        variant = self._variant(modes, layout, len(args), inputs)
        learns = autograd.mode.enabled and (learns or any(x.requires_grad for x in inputs))
        program = self._program(variant)
        leaves = program.run_eagerly(inputs) if learns or context.tracer is not None else program.run(inputs)
        result, changed = nests.rebuild(
            variant.results, leaves, nests.foreigners(layout) if self._source is None else {}
        )
        for name, value in changed.items():
            nests.overwrite(named[name], value)
        return result

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        out: Out = None,
    ) -> list[Array]:
        """As onnxruntime's: the named tensors of the result, or all of them, as arrays."""
        wanted, first = feeds.wanted_outputs(self._outputs, output_names, input_feed), self._variants[0]
        feeds.check_names(self._inputs, input_feed)
        arrays = [feeds.as_array(_any_shape(value), input_feed[value.name]) for value in self._inputs]
        if self._dtype is not None:
            arrays = [array.astype(FLOAT32, copy=False) if array.dtype.kind == "f" else array for array in arrays]
        variant = self._variant(self._state()[0], first.layout, first.positional, arrays)
        places = list(variant.outputs)
        if len(places) != len(self._outputs):
            raise ValueError("run: in this mode the module gives other outputs. Call eval(), or call it on Matrices.")
        return self._program(variant).run_on_arrays(
            arrays, [places[i] for i in wanted], [self._outputs[i] for i in wanted], out
        )

    def get_inputs(self) -> list[NodeArg]:
        """The tensors among the example's arguments."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def graphs(self) -> Iterator[Executable]:
        """The executables that are kept."""
        return (graph for program in self._programs.values() for graph in program.graphs())

    # State

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """A tied weight may come under only one of its names, as safetensors files have it."""
        if isinstance(state_dict, Mapping):
            own = self.state_dict()
            given = {own[name]._view: x for name, x in state_dict.items() if name in own}
            unsaved = {name for name, _ in self.named_buffers()} - own.keys()  # which release 0.1 saved
            unsaved.update(name for name in state_dict if str(name).endswith("_extra_state"))  # which is no tensor
            tied = {name: given[x._view] for name, x in own.items() if x._view in given}
            state_dict = tied | {name: x for name, x in state_dict.items() if name not in unsaved}
        return super().load_state_dict(state_dict, strict)

    def _all_variants(self) -> list[Variant]:
        """For a file or a pickle, which cannot export again. It gains the example's call with a batch of 1, and in
        training mode. Where PyTorch cannot export one of those, such a call says so later.
        """
        first = self._variants[0]
        if self._source is not None:
            examples, batch = self._source.examples, next((x.shape[0] for x in first.inputs if x.shape), None)
            has_batch = [x.shape[:1] == [batch] for x in first.inputs]
            singles = [x[:1] if has else x for x, has in zip(examples, has_batch, strict=True)]
            for modes, given in (first.modes, singles), ((True,) * len(first.modes), examples):
                shapes, names = self._source.shapes_of(given), [value.name for value in first.inputs]
                alike = [one for one in self._variants if (one.modes, one.layout) == (modes, first.layout)]
                if all(one.conditions.broken(names, shapes) for one in alike):
                    with contextlib.suppress(ValueError):
                        self._variants.append(self._source.export(modes, first.layout, first.positional, given))
        return self._variants

    def __getstate__(self) -> dict[str, Any]:
        self._all_variants()
        left_out = "engine", "_programs", "_fitting", "_seen"
        return {name: value for name, value in vars(self).items() if name not in left_out} | {"_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset(default_engine())

    def __deepcopy__(self, memo: dict[int, Any]) -> TorchModel:
        made = memo[id(self)] = object.__new__(type(self))
        shared = {"_source": self._source, "_variants": list(self._variants)}
        left_out = "engine", "_programs", "_fitting", *shared
        vars(made).update(copy.deepcopy({k: x for k, x in vars(self).items() if k not in left_out}, memo), **shared)
        made._reset(self.engine)
        return made

    def extra_repr(self) -> str:
        sides = (", ".join(f"{v.name}: {feeds.described(v)}" for v in side) for side in (self._inputs, self._outputs))
        return f"{self._kind}, {' -> '.join(sides)}"


def _any_shape(value: NodeArg) -> NodeArg:
    return NodeArg(value.name, value.type, value.shape, value.dtype, has_rank=False)
