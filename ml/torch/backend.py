"""The back end for `torch.compile(model, backend="pumice")`. Tensors come from the host and go back to it.

Dynamo gives it one graph for each stretch between graph breaks, with the weights among the inputs, and checks the
guards itself. With gradients a call runs on Pumice's tape, behind one node of PyTorch's.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx

from pumice.engine.hooks.context import hooked
from pumice.engine.ir.dtypes import host_dtype
from pumice.engine.runtime.engine import default_engine
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.models.program import read_together
from pumice.ml.torch import residents, tracing
from pumice.ml.torch.program import TorchProgram
from pumice.ml.torch.residents import Hashing, Resident
from pumice.ml.torch.translate import Translator, array_of, order_of
from pumice.ml.torch.watching import address_of

MAX_PROGRAMS = 256  # of one graph, which may serve every layer of a class, each with its own weights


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
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if ctx.results is None:
            raise RuntimeError("backward has already freed this graph. Pass retain_graph=True to the first call.")
        engine, keeps = ctx.results[0].engine, torch._C._autograd._get_current_graph_task_keep_graph()
        seeds = [None if grad is None else Matrix(engine.upload(array_of(grad))) for grad in grads]
        start = Matrix(engine.upload(np.zeros((), np.float32)))
        autograd.Node(_Seeds(seeds), ctx.results, (start,))
        found = {id(leaf): grad for leaf, grad in autograd.propagate(start, start, keeps)}
        ctx.results = ctx.results if keeps else None
        return None, None, None, *_tensors([found.pop(id(x), None) for x in ctx.inputs], ctx.dtypes)


def _module_path(source: str) -> str:
    """Dynamo names a module by an expression, such as L['self']._modules['layers'][0]."""
    words = re.findall(r"\w+", source.removeprefix("L['self']").removeprefix("L['fn']").removeprefix("L"))
    return ".".join(word for word in words if word not in ("_modules", "getattr", "self"))


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # which changes no value, only what is kept
            return _Interpreter(args[0]).run(*args[1:])
        return super().call_function(target, args, kwargs)


class _Compiled:
    def __init__(self, module: Any, examples: Sequence[Any], hashing: Hashing) -> None:
        self._hashing = hashing
        known = torch._guards.TracingContext.get()
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._weights, self._others, fakes = list[int](), list[int](), []
        for place, (x, node) in enumerate(zip(examples, placeholders, strict=True)):
            is_weight = isinstance(x, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get(
                "_dynamo_static_input_type"
            )
            (self._weights if is_weight else self._others).append(place)
            if isinstance(x, torch.Tensor):
                if x.device.type != "cpu":
                    raise ValueError(f"the pumice back end takes tensors on the CPU, but {node.name} is on {x.device}")
                sizes = known.tensor_to_context.get(x)
                x = known.fake_mode.from_tensor(x, symbolic_context=sizes, source=getattr(sizes, "tensor_source", None))
            fakes.append(x)
        self._views: dict[int, _View] = {}
        self._dtypes: list[Any] = []
        self._orders: dict[int, Any] = {}  # of the results that others are views of
        with torch.set_grad_enabled(torch.is_grad_enabled()), known.fake_mode, fx_traceback.preserve_node_meta():
            traced = make_fx(lambda *inputs: self._trace(module, inputs), pre_dispatch=True)(*fakes)
        self._graph = Translator(known.fake_mode, None, _module_path).translate(traced, None, torch.is_grad_enabled())
        self._programs: dict[tuple[Any, ...], tuple[TorchProgram, list[Resident]]] = {}
        self._written = sorted(self._graph.written - self._graph.constants.keys())
        # Whether a call with the weights of the last one does no harm, should they turn out to have changed.
        is_static = all(type(n) is int for place in self._weights for n in fakes[place].shape)
        self._can_start_early = is_static and not (self._written or self._graph.reads_values)

    def _trace(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        """The module's results, then the bases and the geometry of those that are views."""
        before = torch.is_grad_enabled()
        with tracing.faithfully():
            results = list(_Interpreter(module).run(*inputs))
        self._count, self._learns = (
            len(results),
            before or torch.is_grad_enabled() or any(getattr(y, "requires_grad", False) for y in results),
        )
        self._leaves_grad_mode = None if torch.is_grad_enabled() == before else not before

        def storage(x: Any) -> int | None:
            return x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else None

        owners = {storage(x): place for place, x in reversed(list(enumerate(inputs)))}
        storages = list(map(storage, results))
        for i, (y, own) in enumerate(zip(results[:], storages, strict=True)):
            if own is None or (own not in owners and storages.count(own) == 1):
                continue
            if own not in owners:
                sharing = [x for x, other in zip(results, storages, strict=False) if other == own]
                base = max((x if x._base is None else x._base for x in sharing), key=lambda x: x.requires_grad)
                if base._base is not None or not torch._prims_common.is_non_overlapping_and_dense_or_false(base):
                    continue
                owners[own], self._orders[len(results)] = len(inputs) + len(results), order_of(base)
                results.append(base)
            whole = [*inputs, *results][owners[own]]
            geometry = [y.storage_offset() - whole.storage_offset(), *y.shape, *y.stride()]
            self._views[i] = _View(owners[own], slice(len(results), len(results) + len(geometry)), y.requires_grad)
            results[i] = None
            results += geometry
        self._dtypes = [getattr(y, "dtype", None) for y in results]
        return results

    def _program(self, key: tuple[Any, ...], copies: list[Resident]) -> TorchProgram:
        """The key is the engine, and the ids of the weights."""
        with residents.lock:
            if (known := self._programs.get(key)) is None or known[1] != copies:
                alive = residents.alive()
                kept = [item for item in self._programs.items() if alive.issuperset(item[1][1])]
                self._programs = dict(kept[1 - MAX_PROGRAMS :])
                slots = {place: one.matrix for place, one in zip(self._weights, copies, strict=True)}
                dtypes = {place: host_dtype(x.dtype) for place, x in slots.items()}
                program = TorchProgram(self._graph, self._others, slots.copy, dtypes, key[0], "")
                known = self._programs[key] = program, copies
        return known[0]

    def _run_early(self, key: tuple[Any, ...], weights: list[Any], others: list[Any]) -> list[Any] | None:
        """Starts the device, and looks for changed weights while it works. None if the call must be made again."""
        if not self._can_start_early or hooked or (known := self._programs.get(key)) is None:
            return None
        (program, copies), engine = known, key[0]
        results = program.run(others)
        if not residents.changed(copies, weights, self._hashing):
            return results
        with contextlib.suppress(IndexError, ValueError):  # what the device has found wrong with the old weights
            engine.synchronize()
        return None

    def __call__(self, *given: Any) -> list[Any]:
        engine, inputs, written = default_engine(), list(given), self._written
        for place in self._others:
            if isinstance(x := given[place], torch.Tensor):
                inputs[place] = Matrix(engine.upload(array_of(x)))
        learning = [i for i, x in enumerate(given if self._learns else ()) if getattr(x, "requires_grad", False)]
        if written and _shares_memory(given, written):
            raise ValueError(
                "the pumice back end cannot write to an input that shares memory with another. Pass a clone()."
            )
        weights = [given[place] for place in self._weights]
        key = engine, *map(id, weights)
        if learning or (results := self._run_early(key, weights, [inputs[place] for place in self._others])) is None:
            copies = dict(zip(self._weights, residents.follow(weights, engine, self._hashing), strict=True))
            program = self._program(key, list(copies.values()))
            for place, one in copies.items():
                inputs[place] = one.matrix
            leaves = [inputs[place] for place in learning]
            for place in set(learning).intersection(self._others):
                inputs[place].requires_grad = True
                if place in self._graph.written:
                    inputs[place] = inputs[place].clone()
            results = (program.run_eagerly if learning else program.run)([inputs[place] for place in self._others])
            results += [inputs[place].detach() if place in copies else inputs[place] for place in written]
        dtypes = [*self._dtypes, *(given[place].dtype for place in written)]
        tracked = [i for i, y in enumerate(results) if isinstance(y, Matrix) and y.requires_grad]
        if tracked:
            with torch.enable_grad():
                made = _OnTape.apply(
                    leaves, [results[i] for i in tracked], [dtypes[i] for i in tracked], *(given[p] for p in learning)
                )
            for i, y in zip(tracked, made, strict=True):
                results[i] = y
        results = _tensors(results, dtypes)
        for place, value in zip(written, results[len(self._dtypes) :], strict=True):
            with torch.set_grad_enabled(
                value.requires_grad and not (given[place].is_leaf and given[place].requires_grad)
            ):
                given[place].copy_(value)
            if place in copies:
                copies[place].settle(given[place], self._hashing)
        self._restore_views(given, results)
        if self._leaves_grad_mode is not None:
            torch.set_grad_enabled(self._leaves_grad_mode)
        return results[: self._count]

    def _restore_views(self, given: Sequence[Any], results: list[Any]) -> None:
        for i, order in self._orders.items():
            results[i] = (
                results[i].permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
            )
        for i, view in self._views.items():
            base, (offset, *numbers) = [*given, *results][view.base], results[view.geometry]
            base, rank = base if view.is_tracked else base.detach(), len(numbers) // 2
            results[i] = base.as_strided(numbers[:rank], numbers[rank:], base.storage_offset() + offset)


def _shares_memory(given: Sequence[Any], places: Sequence[int]) -> bool:
    counts = Counter(address_of(x) for x in given if isinstance(x, torch.Tensor) and x.numel())
    return any(counts[address_of(given[place])] > 1 for place in places)


def compile_graph(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What the entry point names. `options` are those of torch.compile."""
    options = {"hash_weights": None, **(options or {})}
    if len(options) > 1:
        raise ValueError(f"the pumice back end has only the option 'hash_weights', not {list(options)[1]!r}")
    return _Compiled(module, example_inputs, options["hash_weights"]).__call__
