"""Runs torch.export on a module, for one call."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import pickle
import random
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import DimConstraints

from pumice.engine.hooks.locations import is_internal
from pumice.engine.ir.spec import DType
from pumice.ml.models.feeds import NodeArg
from pumice.ml.torch import attributes, kept_state, nests, tracing
from pumice.ml.torch.conditions import Conditions, Formula
from pumice.ml.torch.long_formulas import ShortFormulas
from pumice.ml.torch.translate import TORCH_FOLDER, Translator, dtype_of, formula_of
from pumice.ml.torch.variant import Variant

log = logging.getLogger("pumice")

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_TYPE_NAMES = {"float32": "float", "float64": "double"}  # as onnxruntime has them
# PyTorch's functions that ask about sizes only to choose a layout or a kernel of its own.
_ABOUT_LAYOUT = (
    "contiguous", "channels_last", "memory_format", "stride", "non_overlapping", "should_swap",
    "_reshape_view_helper", "_view_unbacked", "meta_copy_",
)  # fmt: skip


def _is_traced(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, *_SYMBOLIC))


def _tensor(example: Any) -> Any:
    return example.detach() if isinstance(example, torch.Tensor) else torch.from_numpy(np.array(example))


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives plain tuples of tensors."""

    def __init__(self, module: Any, call: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors: Any) -> Any:
        with attributes.Snapshot(self.module):
            return self.call(tensors)


class _Caller:
    """Calls a module with its own nests, inside an export."""

    def __init__(self, module: Any, layout: Any, positional: int, hooks: dict[str, list[Any]]) -> None:
        self._module, self._layout, self._positional, self._hooks = module, layout, positional, hooks
        self.results: Any = None  # their layout
        self.assigned: dict[str, int] = {}  # the weights that get a new value, with its place among the results
        self.leaves_doubt = False
        self.lost_state: str | None = None

    def once(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        if mode := get_proxy_mode():
            mode.tracer._filter_traceback_frames = _telling_frames
        leaves, call = self._call(tensors)
        self.leaves_doubt = call.leaves_doubt()
        return tuple(leaves)

    def repeatedly(self, tensors: Sequence[Any]) -> None:
        self.lost_state = kept_state.lost_state(lambda: self._call([x.clone() for x in tensors])[1])
        raise InterruptedError  # No graph is needed.

    def _call(self, tensors: Sequence[Any]) -> tuple[list[Any], kept_state.Call]:
        def state(value: Any) -> tuple[Any, list[int]]:
            inside: list[Any] = []
            return nests.flatten(value, _is_traced, inside), list(map(id, inside))

        module, named = self._module, nests.rebuild(self._layout, tensors)
        before, items = {name: state(value) for name, value in named.items()}, list(named.items())
        weights = [
            (f"{path}.{name}".lstrip("."), table, name, x)
            for path, one in module.named_modules(remove_duplicate=False)
            for table in (one._parameters, one._buffers)
            for name, x in table.items()
            if x is not None
        ]
        generators, call = _host_generators(), kept_state.Call(module, tensors)
        with tracing.faithfully() as mode:
            for path, _, _, x in weights:
                for hook in self._hooks.get(path, ()):
                    tracing.add_hook(x, hook)
            with call, ShortFormulas():
                result = module(*(x for _, x in items[: self._positional]), **dict(items[self._positional :]))
        if _host_generators() != generators and any(one.training for one in module.modules()):
            raise RuntimeError(
                "it draws from Python's or NumPy's random numbers, and a graph would repeat that one draw"
            )
        leaves: list[Any] = []
        buffers = dict(module.named_buffers(remove_duplicate=False))
        changed = {name: value for name, value in named.items() if state(value) != before[name]}
        self.results = nests.flatten((result, changed), _is_traced, leaves)
        for path, table, name, old, new in [(*one, one[1][one[2]]) for one in weights if one[2] in one[1]]:
            is_assigned = any(new is x for x in mode.given_data) or (new is not old and path in buffers)
            if is_assigned and new is not None and tracing.have_one_shape(new, old):  # which the exporter would lose
                self.assigned[path], table[name] = len(leaves), old
                leaves.append(new.detach())
        call.finish((result, changed))
        return leaves, call


def _telling_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    """The exporter keeps only the frames named `forward`. This adds what those call in their own files."""
    files, kept = set[str](), []
    for frame in stack:
        if frame.name == "forward":
            files.add(frame.filename)
        if frame.filename in files:
            kept.append(frame)
    return traceback.StackSummary.from_list(kept)


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class Source:
    """A module's code and structure, which can be exported again for another call."""

    def __init__(self, module: Any, floats: DType | None) -> None:
        self.name, self._floats = type(module).__name__, floats
        self._hooks = {name: list((x._backward_hooks or {}).values()) for name, x in module.named_parameters()}
        self.written: list[str] = []  # the plain attributes that the first export writes in place. They become buffers.
        self.frozen: dict[tuple[bool, ...], list[str]] = {}  # the parameters that `train` freezes, by the modes
        self.examples: list[Any] | None = None  # of the first call, once that has been exported
        try:
            self._module = attributes.blank_copy(module)
        except Exception:  # It may hold anything, such as a lock or a computed weight.
            log.debug("from_torch: the module cannot be copied, so it is kept", exc_info=True)
            self._module = module

    def keep(self, examples: Sequence[Any]) -> None:
        """Remember the shapes and dtypes of the first call."""
        self.examples = [torch.empty_like(_tensor(x)) for x in examples]

    def export(self, modes: tuple[bool, ...], layout: Any, positional: int, examples: Sequence[Any]) -> Variant:
        """The examples are tensors or arrays."""
        tensors = list(map(_tensor, examples))
        # A size of 1 in an example stays free in the first attempt. The second fixes those, and the third all sizes.
        for is_free, frees_ones in ((True, True), (True, False), (False, False)):
            caller = _Caller(self._module, layout, positional, self._hooks)
            with self._in_modes(modes), _quiet(), shape_config.patch(backed_size_oblivious=frees_ones):
                try:
                    program = self._program(caller.once, tensors, is_free)
                except Exception as error:
                    log.debug("from_torch: an export failed", exc_info=True)
                    failure = error
                    continue
                if caller.leaves_doubt:
                    self._require_no_lost_state(_Caller(self._module, layout, positional, {}), tensors)
                variant = self._variant(program, modes, layout, positional, caller)
                written = self._written_attributes(program, variant)
            if written:
                self.written += written
                return self.export(modes, layout, positional, examples)
            names = [value.name for value in variant.inputs]
            if not variant.conditions.broken(names, self.shapes_of(tensors)):
                return variant
        reason = str(failure).strip().partition("\n")[0].rstrip(".") or type(failure).__name__
        raise ValueError(
            f"from_torch: PyTorch cannot export this {self.name}{' in training mode' * any(modes)}{_place(failure)}: "
            f"{reason}. It must run on these inputs, and take no branch that depends on their values."
        ) from failure

    def _program(self, call: Callable[[Sequence[Any]], Any], tensors: Sequence[Any], is_free: bool) -> Any:
        free = (tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors),)
        with torch.inference_mode(False), torch.enable_grad(), _without_solving():
            # An export that fails leaves the sizes of its examples marked as free.
            tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            shapes = free if is_free and tensors else None
            return torch.export.export(_Flat(self._module, call), tuple(tensors), dynamic_shapes=shapes, strict=False)

    def _require_no_lost_state(self, caller: _Caller, tensors: Sequence[Any]) -> None:
        with contextlib.suppress(Exception):
            self._program(caller.repeatedly, tensors, False)
        if caller.lost_state:
            raise ValueError(f"from_torch: this {self.name} {caller.lost_state}.")

    def _written_attributes(self, program: Any, variant: Variant) -> list[str]:
        """The module's tensors that the graph writes, but that are constants of this one graph."""
        specs = program.graph_signature.input_specs
        slots = variant.graph.written & variant.graph.constants.keys()
        targets = [specs[slot].target for slot in slots if slot < len(specs)]
        memories = {program.constants[target].untyped_storage() for target in targets}
        held = attributes.tensors_in(self._module) if memories else {}
        names = [name for name, x in held.items() if x.untyped_storage() in memories]
        for name in names:
            if self.examples is not None or name.rpartition(".")[0] not in dict(self._module.named_modules()):
                raise ValueError(
                    f"from_torch: this {self.name} writes to {name!r} in place. Register that as a buffer."
                )
        return names

    @staticmethod
    def shapes_of(tensors: Sequence[Any]) -> list[tuple[int, ...]]:
        """As Matrices have them."""
        return [(*x.shape, 2) if x.is_complex() else tuple(x.shape) for x in tensors]

    def retyped(self, arrays: Sequence[Any]) -> list[Any]:
        """Arrays as the module takes them. Pumice holds a bfloat16 module's inputs in float32."""
        floats = {x.dtype for x in self._module.parameters() if x.is_floating_point()}
        tensors = [torch.from_numpy(array) for array in arrays]
        only = floats.pop() if len(floats) == 1 else None
        if only == torch.bfloat16 or (only is not None and self._floats is not None):
            return [x.to(only) if x.is_floating_point() else x for x in tensors]
        return tensors

    @contextlib.contextmanager
    def _in_modes(self, modes: tuple[bool, ...]) -> Iterator[None]:
        """A module's own `train` may keep parts in eval mode, so it decides where all modes are the same."""
        module = self._module
        learning = {name: x for name, x in module.named_parameters() if x.requires_grad}
        with tracing.lock, attributes.Snapshot(module):
            try:
                with kept_state.NoWrites(module, modes[0]):
                    module.train(modes[0])
                self.frozen[modes] = [name for name, x in learning.items() if not x.requires_grad]
            finally:
                for x in (x for x in learning.values() if not x.requires_grad):
                    x.requires_grad = True
            for one, mode in zip(module.modules(), modes, strict=True) if len(set(modes)) > 1 else ():
                one.training = mode
            for path, _, name in (name.rpartition(".") for name in self.written):
                owner = module.get_submodule(path)
                owner.register_buffer(name, vars(owner).pop(name), persistent=False)
            yield

    def _variant(self, program: Any, modes: tuple[bool, ...], layout: Any, positional: int, caller: _Caller) -> Variant:
        values = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"]
        slots, weights, constants = [], {}, {}
        for slot, spec in enumerate(program.graph_signature.input_specs):
            if spec.kind == InputKind.USER_INPUT:
                slots.append(slot)
            elif spec.kind == InputKind.CONSTANT_TENSOR:
                constants[slot] = program.constants[spec.target]
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                weights[slot] = spec.target.removeprefix("module.")
        fake_mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
        translator = Translator(fake_mode, self._floats, lambda path: path.removeprefix("module").lstrip("."))
        assigned = {slot: caller.assigned[name] for slot, name in weights.items() if name in caller.assigned}
        try:
            graph = translator.translate(program.graph_module, constants, assigned=assigned)
        except NotImplementedError as error:
            raise ValueError(f"from_torch: {error}") from None
        names = {i: "_".join(map(str, keys)) for i, keys in nests.paths(layout)}
        inputs = [_described(names[i], values[slot]) for i, slot in enumerate(slots)]
        results, made, outputs = caller.results, program.graph.output_node().args[0], dict[int, NodeArg]()
        for i, keys in dict(nests.paths(results.items[0][1])).items():
            if isinstance(value := getattr(made[i], "meta", {}).get("val"), torch.Tensor):
                is_named = any(isinstance(key, str) for key in keys)
                name = ".".join(map(str, keys)) if is_named else made[i].name
                is_taken = any(name == one.name for one in outputs.values())
                outputs[i] = _described(f"{name}_{i}" if is_taken else name, value)
        dtypes = {
            slot: dtype
            for slot, value in enumerate(values)
            if isinstance(value, torch.Tensor) and (dtype := dtype_of(value.dtype, self._floats)) is not None
        }
        conditions = _conditions(fake_mode, [values[slot] for slot in slots], inputs, translator.not_one)
        outputs = dict(sorted(outputs.items()))
        return Variant(modes, layout, positional, inputs, conditions, graph, slots, weights, dtypes, results, outputs)


def _place(error: Exception) -> str:
    """The innermost line of the module's own code."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if not is_internal[one.filename]]
    own = [one for one in frames if not one.filename.startswith((TORCH_FOLDER, "<"))]
    return f", at {own[-1].filename}:{own[-1].lineno}" if own else ""


def parameter_names(module: Any) -> tuple[list[str], str]:
    """Those that `forward` takes in order, and that of its `*args`."""
    parameters = inspect.signature(module.forward).parameters.values()
    rest = next((one.name for one in parameters if one.kind is one.VAR_POSITIONAL), "args")
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)], rest


def _sizes(value: Any) -> list[Any]:
    sizes = [sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in value.shape]
    return [*sizes, sympy.Integer(2)] if value.is_complex() else sizes


def _described(name: str, value: Any) -> NodeArg:
    if (dtype := dtype_of(value.dtype)) is None:
        raise TypeError(f"from_torch: {name!r} is {value.dtype}, which a Matrix cannot hold. Use torch.int32.")
    shape: list[int | str | None] = [int(n) if n.is_number else str(n) for n in _sizes(value)]
    return NodeArg(name, f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name)})", shape, dtype, True)


def _conditions(fake_mode: Any, values: Sequence[Any], inputs: Sequence[NodeArg], not_one: Sequence[Any]) -> Conditions:
    shapes = [_sizes(value) for value in values]
    words = {
        n: sympy.Symbol(f"{one.name}.shape[{axis}]")
        for one, shape in reversed(list(zip(inputs, shapes, strict=True)))
        for axis, n in enumerate(shape)
        if n.is_Symbol
    }
    if not words:
        return Conditions([[int(n) for n in shape] for shape in shapes], [])
    known = fake_mode.shape_env
    wanted = [sympy.Ne(n.node.expr, 1) for n in not_one]
    for guard in known.guards:
        place = getattr(guard.sloc.framework_loc, "name", ""), getattr(guard.sloc.framework_loc, "filename", "")
        if not (place[1].startswith(torch.__path__[0]) and any(word in place[0] for word in _ABOUT_LAYOUT)):
            wanted.append(known.replace(guard.expr))
    if not shape_config.backed_size_oblivious:  # Then PyTorch assumes this without a guard.
        wanted += [sympy.Ge(sympy.Symbol(symbol.name), 2) for symbol in words]
    guards, hints = {}, getattr(known, "backed_var_to_val", None) or known.var_to_val
    by_name = {symbol.name: word for symbol, word in words.items()}
    for condition in dict.fromkeys(wanted):
        symbols = condition.free_symbols
        if condition is not sympy.true and all(symbol.name in by_name for symbol in symbols):
            try:
                text = str(condition)
                for name in sorted(by_name, key=len, reverse=True):
                    text = text.replace(name, str(by_name[name]))
                guards[formula_of(condition)] = text
            except KeyError:
                guards |= {("Equality", s.name, int(hints[s])): f"{words[s]} == {hints[s]}" for s in symbols}

    def size(n: Any) -> Formula:
        with contextlib.suppress(KeyError):
            if n.free_symbols <= words.keys():
                return formula_of(n)
        return int(n.xreplace(hints))

    return Conditions([[size(n) for n in shape] for shape in shapes], list(guards.items()))


@contextlib.contextmanager
def _without_solving() -> Iterator[None]:
    """The exporter solves its guards only to word its advice, and fails on some with nested divisions."""
    solve, thread = DimConstraints.solve, threading.get_ident()
    DimConstraints.solve = lambda self: None if threading.get_ident() == thread else solve(self)
    try:
        yield
    finally:
        DimConstraints.solve = solve


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, and prints the graph of an attempt that fails."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.ERROR) if not log.isEnabledFor(logging.DEBUG) else level)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
