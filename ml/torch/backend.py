"""The back end for `torch.compile(model, backend="pumice")`. Tensors come from the host and go back to it.

Dynamo gives it one graph for each stretch between graph breaks, with the weights among the inputs, and checks the
guards itself. With gradients a call runs on Pumice's tape, behind one node of PyTorch's.
"""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch._dynamo import eval_frame, external_utils
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx

from pumice.engine.hooks.context import hooked
from pumice.engine.hooks.locations import is_internal
from pumice.engine.ir.dtypes import host_dtype
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.program import read_together
from pumice.ml.ops.noise import manual_seed
from pumice.ml.torch import residents, tracing
from pumice.ml.torch.program import TorchProgram
from pumice.ml.torch.residents import Hashing, Resident
from pumice.ml.torch.translate import Translator, array_of, order_of
from pumice.ml.torch.watching import address_of

_Key: TypeAlias = tuple[Any, ...]  # an engine, and the ids of the weights

MAX_PROGRAMS = 256  # of one graph, which may serve every layer of a class, each with its own weights
# An error that the device finds names the line that made the call, which is outside these.
is_internal.update({one.__file__: True for one in (eval_frame, external_utils, torch.nn.modules.module)})


def _tensors(values: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """With each Matrix read into a tensor."""
    tensors, small = list(values), read_together(values) if len(values) > 1 else {}
    for i, (x, dtype) in enumerate(zip(values, dtypes, strict=True)):
        if isinstance(x, Matrix):
            y = torch.from_numpy(np.asarray(small[id(x)], host_dtype(x.dtype)) if id(x) in small else x.numpy())
            tensors[i] = y if y.dtype is dtype else (torch.view_as_complex(y) if dtype.is_complex else y).to(dtype)
    return tensors


class _View(NamedTuple):
    """A result that shares memory with an input or with another result, as the code after a graph break may need."""

    base: int  # among the inputs and then the graph's results
    geometry: slice  # of the graph's results: its offset, sizes and strides
    is_tracked: bool


class _Bound(NamedTuple):
    """A graph with one set of weights."""

    key: _Key
    program: TorchProgram
    copies: list[Resident]
    references: list[Any]  # to the weights. They drop this, with its memory, when one of those is freed.
    glances: list[residents.Glance]  # the latest, if any


class _Seeds(autograd.Rule):
    """Starts one backward pass from several results."""

    name = "torch.compile"

    def __init__(self, grads: Sequence[Matrix | None]) -> None:
        self._grads = grads

    def backward(self, node: autograd.Node) -> autograd.Gradients:
        return self._grads


class _OnTape(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, inputs: list[Any], results: list[Any], dtypes: list[Any], *tensors: Any) -> tuple[Any, ...]:
        ctx.inputs, ctx.results, ctx.dtypes = inputs, results, [x.dtype for x in tensors]
        ctx.set_materialize_grads(False)
        return tuple(_tensors(results, dtypes))

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # A compiled training step would trace Pumice itself.
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the pumice back end has no gradients of gradients. Leave out create_graph=True, or call the module "
                "uncompiled for that term."
            )
        if any(y is None and grad is not None for y, grad in zip(ctx.results, grads, strict=True)):
            raise RuntimeError("backward has already freed this graph. Pass retain_graph=True to the first call.")
        keeps, found = torch._C._autograd._get_current_graph_task_keep_graph(), {}
        if reached := [i for i, grad in enumerate(grads) if grad is not None]:
            engine = ctx.results[reached[0]].engine
            seeds = [Matrix(engine.upload(array_of(grads[i]))) for i in reached]
            start = Matrix(engine.upload(np.zeros((), np.float32)))
            autograd.Node(_Seeds(seeds), [ctx.results[i] for i in reached], (start,))
            found = {id(leaf): grad for leaf, grad in autograd.propagate(start, start, keeps)}
        if not keeps:  # Another pass may start from the other results, as with two heads.
            ctx.results = [y if grad is None else None for y, grad in zip(ctx.results, grads, strict=True)]
        return None, None, None, *_tensors([found.pop(id(x), None) for x in ctx.inputs], ctx.dtypes)


def _module_path(source: str) -> str:
    """Dynamo names a module by an expression, such as L['self']._modules['layers'][0]."""
    words = re.findall(r"\w+", source.removeprefix("L['self']").removeprefix("L['fn']").removeprefix("L"))
    return ".".join(word for word in words if word not in ("_modules", "getattr", "self"))


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # which changes no value, only what is kept
            return _Interpreter(args[0]).run(*args[1:])
        # These three are how Dynamo spells the reading and the setting of `data`.
        if (name := getattr(target, "__name__", "")) == "_get_data_attr":
            return args[0].detach()
        if target is torch.Tensor.set_:
            args[0].data = args[1]
        if target is torch.Tensor.set_ or name == "_lower_version_count_by_1":
            return args[0]
        return super().call_function(target, args, kwargs)


class _Compiled:
    def __init__(self, module: Any, examples: Sequence[Any], hashing: Hashing) -> None:
        self._hashing = hashing
        known = torch._guards.TracingContext.get()
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        # Dynamo keeps some tensors in the graph, such as an optimizer's state. They follow the arguments here.
        attributes = {node: attrgetter(node.target)(module) for node in module.graph.nodes if node.op == "get_attr"}
        self._held = {node: x for node, x in attributes.items() if isinstance(x, torch.Tensor)}
        self._weights, self._others, fakes = list[int](), list[int](), []
        for place, (node, x) in enumerate((*zip(placeholders, examples, strict=True), *self._held.items())):
            is_static = node in self._held or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            (self._weights if is_static or isinstance(x, torch.nn.Parameter) else self._others).append(place)
            if isinstance(x, torch.Tensor):
                if x.device.type != "cpu":
                    raise ValueError(f"the pumice back end takes tensors on the CPU, but {node.name} is on {x.device}")
                sizes = known.tensor_to_context.get(x)
                x = known.fake_mode.from_tensor(x, symbolic_context=sizes, source=getattr(sizes, "tensor_source", None))
            fakes.append(x)
        self._views: dict[int, _View] = {}
        self._dtypes: list[Any] = []
        self._axes: dict[int, list[int]] = {}  # of the results that are not row-major: how to permute each back
        with torch.set_grad_enabled(torch.is_grad_enabled()), known.fake_mode, fx_traceback.preserve_node_meta():
            traced = make_fx(lambda *inputs: self._trace(module, inputs), pre_dispatch=True)(*fakes)
        self._graph = Translator(known.fake_mode, None, _module_path).translate(traced, None, torch.is_grad_enabled())
        self._programs: dict[_Key, _Bound] = {}
        self._written = sorted(self._graph.written - self._graph.constants.keys())
        # Whether a call with the weights of the last one does no harm, should they turn out to have changed.
        is_fixed = all(type(n) is int for place in self._weights for n in fakes[place].shape)
        self._can_start_early = is_fixed and not (
            self._written or self._given_data or self._graph.reads_values or self._graph.draws
        )

    def _trace(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        """The module's results, the new `data` of inputs, and then the bases and the geometry of the views."""

        def storage(x: Any) -> int | None:
            return x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else None

        before = torch.is_grad_enabled()
        owners = {storage(x): place for place, x in reversed(list(enumerate(inputs)))}
        with tracing.faithfully() as mode:
            held = dict(zip(self._held, inputs[(count := len(inputs) - len(self._held)) :], strict=True))
            results = list(_Interpreter(module).run(*inputs[:count], initial_env=held))
        self._count, self._learns = (
            len(results),
            before or torch.is_grad_enabled() or any(getattr(y, "requires_grad", False) for y in results),
        )
        self._leaves_grad_mode = None if torch.is_grad_enabled() == before else not before
        self._given_data = [place for place, x in enumerate(inputs) if any(x is one for one in mode.given_data)]
        results += [inputs[place].detach() for place in self._given_data]
        storages = list(map(storage, results))
        for i, (y, own) in enumerate(zip(results[:], storages, strict=True)):
            if own is None or (own not in owners and storages.count(own) == 1):
                continue
            if own not in owners:
                sharing = [x for x, other in zip(results, storages, strict=False) if other == own]
                base = max((x if x._base is None else x._base for x in sharing), key=lambda x: x.requires_grad)
                if base._base is not None or not torch._prims_common.is_non_overlapping_and_dense_or_false(base):
                    continue
                owners[own] = len(inputs) + len(results)
                results.append(base)
            whole = [*inputs, *results][owners[own]]
            if y.dtype != whole.dtype:  # A view as another dtype becomes a copy.
                continue
            geometry = [y.storage_offset() - whole.storage_offset(), *y.shape, *y.stride()]
            self._views[i] = _View(owners[own], slice(len(results), len(results) + len(geometry)), y.requires_grad)
            results[i] = None
            results += geometry
        for i, y in enumerate(results):  # The code that follows may view them as only PyTorch's layout allows.
            if isinstance(y, torch.Tensor) and (order := list(order_of(y))) != sorted(order):
                with torch.set_grad_enabled(y.requires_grad):
                    results[i], self._axes[i] = y.permute(order), [order.index(axis) for axis in range(y.ndim)]
        self._dtypes = [getattr(y, "dtype", None) for y in results]
        return results

    def _program(self, key: _Key, weights: list[Any], copies: list[Resident]) -> TorchProgram:
        with residents.lock:
            if (known := self._programs.get(key)) is None or known.copies != copies:
                for old in list(self._programs)[: 1 - MAX_PROGRAMS]:
                    self._programs.pop(old, None)
                slots = {place: one.matrix for place, one in zip(self._weights, copies, strict=True)}
                dtypes = {place: host_dtype(x.dtype) for place, x in slots.items()}
                program = TorchProgram(self._graph, self._others, slots.copy, dtypes, key[0], "")
                references = [weakref.ref(x, functools.partial(self._programs.pop, key)) for x in weights]
                known = self._programs[key] = _Bound(key, program, copies, references, [])
        return known.program

    def __call__(self, *given: Any) -> list[Any]:
        given, engine = (*given, *self._held.values()) if self._held else given, default_engine()
        others = [given[place] for place in self._others]
        others = [Matrix(engine.upload(array_of(x))) if isinstance(x, torch.Tensor) else x for x in others]
        learning = [i for i, x in enumerate(given) if getattr(x, "requires_grad", False)] if self._learns else []
        if learning or (results := self._run_early(engine, given, others)) is None:
            results = self._run(engine, given, others, learning)
        if self._axes or self._views:
            self._restore_views(given, results)
        for i, place in enumerate(self._given_data, self._count):
            given[place].data = results[i]
        if self._leaves_grad_mode is not None:
            torch.set_grad_enabled(self._leaves_grad_mode)
        return results[: self._count]

    def _weights_of(self, engine: Engine, given: Sequence[Any]) -> tuple[list[Any], _Key]:
        weights = [given[place] for place in self._weights]
        return weights, (engine, *map(id, weights))

    def _run_early(self, engine: Engine, given: Sequence[Any], others: list[Any]) -> list[Any] | None:
        """Starts the device, and looks at the weights while it works. None if the call must be made again."""
        if not self._can_start_early or hooked:
            return None
        programs = list(self._programs.values())
        known = programs[0] if len(programs) == 1 else self._programs.get(self._weights_of(engine, given)[1])
        if known is None or known.key[0] is not engine:
            return None
        results = known.program.run(others)
        weights, key = self._weights_of(engine, given)
        if key == known.key and self._are_unchanged(known, weights):
            return _tensors(results, self._dtypes)
        with contextlib.suppress(IndexError, ValueError):  # what the device has found wrong with the old weights
            engine.synchronize()
        return None

    def _are_unchanged(self, known: _Bound, weights: list[Any]) -> bool:
        with residents.lock:
            if known.glances and known.glances[0].holds(weights):
                return True
            if residents.changed(known.copies, weights, self._hashing):
                return False
            if self._hashing is None:
                known.glances[:] = [residents.Glance(known.copies, weights)]
            return True

    def _run(self, engine: Engine, given: Sequence[Any], others: list[Any], learning: list[int]) -> list[Any]:
        """`learning` are the places of the inputs that need gradients."""
        if (written := self._written) and _shares_memory(given, written):
            raise ValueError(
                "the pumice back end cannot write to an input that shares memory with another. Pass a clone()."
            )
        if self._graph.draws:  # So torch.manual_seed counts, and a checkpoint's second run draws the same again.
            manual_seed(torch.randint(1 << 62, (), device="cpu").item())
        weights, key = self._weights_of(engine, given)
        copies = dict(zip(self._weights, residents.follow(weights, engine, self._hashing), strict=True))
        program = self._program(key, weights, list(copies.values()))
        inputs = dict(zip(self._others, others, strict=True)) | {place: one.matrix for place, one in copies.items()}
        leaves = [inputs[place] for place in learning]
        for place in set(learning).intersection(self._others):
            inputs[place].requires_grad = True
            if place in written:
                inputs[place] = inputs[place].clone()
        for place in copies.keys() & written:  # in case the call fails before the host has the new values
            copies[place].unsettle()
        results = (program.run_eagerly if learning else program.run)([inputs[place] for place in self._others])
        results += [inputs[place].detach() if place in copies else inputs[place] for place in written]
        dtypes = [*self._dtypes, *(given[place].dtype for place in written)]
        if tracked := [i for i, y in enumerate(results) if isinstance(y, Matrix) and y.requires_grad]:
            with torch.enable_grad():
                made = _OnTape.apply(
                    leaves, [results[i] for i in tracked], [dtypes[i] for i in tracked], *(given[p] for p in learning)
                )
            for i, y in zip(tracked, made, strict=True):
                results[i] = y
        results = _tensors(results, dtypes)
        for place, value in zip(written, results[len(self._dtypes) :], strict=True):
            target = given[place]
            with torch.set_grad_enabled(value.requires_grad and not (target.is_leaf and target.requires_grad)):
                target.copy_(value)
            if place in copies:
                copies[place].settle(target, self._hashing)
        return results

    def _restore_views(self, given: Sequence[Any], results: list[Any]) -> None:
        for i, axes in self._axes.items():
            with torch.set_grad_enabled(results[i].requires_grad):
                results[i] = results[i].permute(axes)
        for i, view in self._views.items():
            base, (offset, *numbers) = [*given, *results][view.base], results[view.geometry]
            base, rank = base if view.is_tracked else base.detach(), len(numbers) // 2
            results[i] = base.as_strided(numbers[:rank], numbers[rank:], base.storage_offset() + offset)


def _shares_memory(given: Sequence[Any], places: Sequence[int]) -> bool:
    counts = Counter(address_of(x) for x in given if isinstance(x, torch.Tensor) and x.numel())
    return any(counts[address_of(given[place])] > 1 for place in places)


def compile_graph(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What the entry point names. `options` are those of torch.compile. Its `mode` is for Inductor, and is not used."""
    options = {"hash_weights": None, **(options or {})}
    if len(options) > 1:
        raise ValueError(f"the pumice back end has only the option 'hash_weights', not {list(options)[1]!r}")
    return _Compiled(module, example_inputs, options["hash_weights"]).__call__
