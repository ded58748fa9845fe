"""CompiledFunction: a Python function of Matrices, with the recordings that serve its calls."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.spec import Shape, Spec
from pumice.engine.ir.storage import NOWHERE, View
from pumice.engine.runtime.engine import require_values
from pumice.engine.runtime.executable import Executable
from pumice.engine.runtime.specialization import Specializer, best_fit
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.copies import in_order
from pumice.ml.transforms import nests
from pumice.ml.transforms.caches import cache_layouts
from pumice.ml.transforms.recording import Replay, dense_spec, record
from pumice.ml.transforms.state.python_state import NeedsRealInts, PythonState

MAX_SIGNATURES = 16  # with a fixed recording, each of which keeps its memory
MAX_VARIANTS = 8  # of one signature: train or eval, with or without grads to add to, and other Python state
_FEWEST_VARIANTS = 4  # are kept even when memory is short, since a training loop may go round them
MAX_DYNAMIC = 8
_SHARE_OF_MEMORY = 4  # the recordings besides the newest keep at most one part in this many of the device's
_MATRIX = frozenset((Matrix,))

log = logging.getLogger("pumice.compiler")


class Continuation(NamedTuple):
    """What a graph gives that ends by reading a size: the call that does the rest."""

    function: CompiledFunction
    args: tuple[Any, ...]


class _Call(NamedTuple):
    layout: nests.Layout
    inputs: Sequence[Matrix]
    ints: Sequence[int]


class CompiledFunction:
    """Arguments and results are Matrices and plain values, alone or in containers."""

    is_continuation = False  # Then it returns its own Continuation, so that a long chain of them needs no recursion.
    _follows_python = False  # whether a recording notes the Python state that it reads and writes

    def __init__(self, fn: Callable[..., Any], saves_memory: bool = False) -> None:
        self._fn, self._saves_memory = fn, saves_memory
        self._fixed: dict[Hashable, list[Replay]] = {}  # the oldest signature first, each with its newest first
        self._dynamic: list[tuple[Hashable, Replay]] = []  # the newest first
        # The arguments whose own strides and offset are recorded. The others are copied first if they are not dense.
        self._exact: frozenset[int] = frozenset()
        # By the key of a dynamic call: the arguments that are caches, with the order of axes that lets each grow.
        self._cache_layouts: dict[Hashable, dict[int, Shape]] = {}
        self._specializer = Specializer()
        self._needs_real_ints = False
        self._opens_logs = True  # until it proves to need a cache itself, and not only the values in its log
        self._lock = threading.RLock()

    def graphs(self) -> Iterator[Executable]:
        """The executables that are kept: the dynamic ones, then the fixed ones, each with the newest last."""
        replays = [replay for _, replay in reversed(self._dynamic)]
        return (one.executable for one in (*replays, *(one for kept in self._fixed.values() for one in kept[::-1])))

    def forget(self) -> None:
        """Drop every recording, with its memory."""
        self._fixed, self._dynamic, self._cache_layouts = {}, [], {}

    def give_up_memory(self) -> None:
        """Drop the recordings that keep arenas."""
        self._fixed = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recordings and context.tracer is not None:
            return self._fn(*args, **kwargs)
        layout: nests.Layout
        inputs: Sequence[Matrix]
        if not kwargs and (args[0].__class__ is Matrix if len(args) == 1 else _are_distinct_matrices(args)):
            layout, inputs, ints = None, args, ()  # None is quicker to make and to hash than their layout
            key: list[Any] = [autograd.mode.enabled]
        else:
            leaves = nests.Leaves(self._follows_python, self._opens_logs)
            layout, inputs, ints = leaves.flatten_call(args, kwargs), leaves.matrices, tuple(leaves.numbers)
            key = [layout, autograd.mode.enabled, ints, None if inputs else context.engine]
        views: list[View] = []
        for x in inputs:
            view = x._view
            spec, storage = view.spec, view.storage
            if storage.address == NOWHERE:
                require_values(storage)
            if (spec.offset or not spec.is_dense) and len(views) not in self._exact:
                view = x.detach().clone()._view
                spec = view.spec
            views.append(view)
            if x._base is not None and x._base._node is not x._base_node:
                x._follow_base()
            key += spec, storage.engine, x._requires_grad, x._node is None
        try:
            kept = self._fixed.get(signature := tuple(key), ())
        except TypeError as error:
            raise TypeError(
                f"capture: arguments must be Matrices or hashable values ({error}). Wrap arrays with pm.matrix(...)."
            ) from None
        sized = None
        for replay in kept:
            if replay.applies(inputs):
                break
        else:
            if kept:
                del kept, replay  # so that their memory can be given up
            layout = layout or nests.layout_of_matrices(len(args))
            with self._lock:
                if (found := self._find_or_record(_Call(layout, inputs, ints), signature, views)) is None:
                    return self(*args, **kwargs)
            replay, sized = found
        if replay.writes and replay.meets_aliases(inputs):
            return self._fn(*args, **kwargs)
        if replay.is_plain and sized is None:
            y = Matrix(replay.executable.run(views)[0])
            if replay.recording.differentiable:
                autograd.Node(autograd.CaptureBoundary(), (), (y,))
            return y
        result = replay.run(inputs, views, sized, args, kwargs)
        while type(result) is Continuation and not self.is_continuation:
            result.function.is_continuation = True
            result = result.function(*result.args)
        return result

    def _find_or_record(self, call: _Call, signature: Hashable, views: list[View]) -> tuple[Replay, Any] | None:
        """None if the recording has shown that an argument is needed in another layout, so the call must start again.

        For a dynamic recording, it may put copies of caches in `views`.
        """
        if kept := next((one for one in self._fixed.get(signature, ()) if one.applies(call.inputs)), None):
            return kept, None  # Another thread has just recorded it.
        kinds = [
            (view.spec.dtype, len(view.spec.shape), view.storage.engine, x._requires_grad, x._node is None)
            for x, view in zip(call.inputs, views, strict=True)
        ]
        key = call.layout, autograd.mode.enabled, None if kinds else context.engine, *kinds
        usable = {one.executable: one for other, one in self._dynamic if other == key and one.applies(call.inputs)}
        given, fit = views.copy(), best_fit(usable, numbers := _numbers(call.ints, views))
        if fit is None and (layouts := self._cache_layouts.get(key)):
            for i in layouts.keys() - self._exact:
                views[i] = in_order(Matrix(views[i]), layouts[i])._view
            fit = best_fit(usable, numbers := _numbers(call.ints, views))
        # With fixed sizes, a cache would be copied in each call.
        is_hot = fit is not None and not fit.executable.extends and self._specializer.is_hot(signature)
        if fit is not None and not is_hot and self._specializer.accepts(fit, numbers):
            return usable[fit.executable], fit.sized
        if not (is_hot or self._needs_real_ints) and (
            chosen := self._specializer.symbols_for(key, numbers, len(call.ints))
        ):
            symbols, stand_ins = chosen
            try:
                ints, specs = _stand_ins([view.spec for view in views], len(call.ints), stand_ins, symbols.inputs())
                if (replay := self._record(call, views, specs, ints, symbols, key)) is None:
                    return None
                if (sized := replay.executable.sized(numbers)) is not None:
                    others = [item for item in self._dynamic if not item[1].is_stale()]
                    self._dynamic = [(key, replay), *others[: MAX_DYNAMIC - 1]]
                    return replay, sized
            except NeedsRealInts:
                self._needs_real_ints = True
            except Exception as error:  # One that is not about symbolic sizes comes again below.
                if os.environ.get("PUMICE_STRICT_SIZES"):
                    raise
                log.debug("a call is recorded with fixed sizes, since symbolic ones failed", exc_info=error)
            finally:
                symbols.close()
        try:
            replay = self._record(call, given, [view.spec for view in given], call.ints, None, key)
        except OutOfMemoryError:
            if fit is None:
                raise
            self._specializer.cool()
            return usable[fit.executable], fit.sized  # which needs less, since it copies no argument or result
        if replay is None:
            return None
        self._keep(signature, replay)
        views[:] = given
        return replay, None

    def _record(
        self,
        call: _Call,
        views: Sequence[View],
        specs: Sequence[Spec],
        ints: Sequence[int],
        symbols: Any,
        key: Hashable,
    ) -> Replay | None:
        state = PythonState() if self._follows_python else None
        recording = record(self._fn, call.layout, call.inputs, specs, ints, state, symbols is not None)
        seen = {i for i in recording.seen_through() if i < len(views)}
        self._exact |= seen
        self._opens_logs &= not recording.needs_caches
        known, replay = self._cache_layouts.get(key, {}), None
        if found := {i: order for i, order in cache_layouts(recording.graph).items() if i not in known.keys() | seen}:
            self._cache_layouts[key] = known | found
        try:
            if not (found or recording.needs_caches) and all(views[i] is call.inputs[i]._view for i in seen):
                replay = Replay(recording, symbols, self._saves_memory)
            return replay
        finally:
            if replay is None and state is not None and recording.left_behind:
                state.discard()

    def _keep(self, signature: Hashable, replay: Replay) -> None:
        fixed = {key: [old for old in kept if not old.is_stale()] for key, kept in self._fixed.items()}
        variants = fixed.pop(signature, [])[: MAX_VARIANTS - 1]
        others = [item for item in fixed.items() if item[1]][1 - MAX_SIGNATURES :]
        sizes = [_memory(kept) for _, kept in others]
        budget = replay.executable.engine.capacity // _SHARE_OF_MEMORY
        while others and sum(sizes) + _memory(variants) > budget:
            del others[0], sizes[0]
        while len(variants) >= _FEWEST_VARIANTS and _memory(variants) > budget:
            del variants[-1]
        self._fixed = dict([*others, (signature, [replay, *variants])])
        replay.executable.engine.add_spare(self)


def _are_distinct_matrices(args: Sequence[Any]) -> bool:
    return _MATRIX.issuperset(map(type, args)) and len(set(map(id, args))) == len(args) > 0


def _numbers(ints: Sequence[int], views: Sequence[View]) -> tuple[int, ...]:
    """The values of a dynamic executable's unknowns."""
    numbers, spec, own = list(ints), None, list[int]()
    for view in views:
        if view.spec is not spec:  # A decoder has dozens of caches with one Spec.
            spec = view.spec
            own = [*spec.shape, *spec.strides, spec.offset]
        numbers += own
    return tuple(numbers)


def _memory(replays: Sequence[Replay]) -> int:
    return sum(arena.nbytes for replay in replays for arena in replay.executable.arenas)


def _stand_ins(
    specs: Sequence[Spec], count: int, chosen: Sequence[int], unknowns: Sequence[int]
) -> tuple[Sequence[int], list[Spec]]:
    """The ints and the Specs to record with, given a symbol or a constant for each of the call's numbers."""
    symbolic, used, at = [], list(chosen[:count]), count
    for spec in specs:
        shape, strides, offset = (
            chosen[at : at + spec.rank],
            chosen[at + spec.rank : at + 2 * spec.rank],
            chosen[at + 2 * spec.rank],
        )
        at += 2 * spec.rank + 1
        if dense_spec(spec) is spec:
            symbolic.append(Spec.dense(shape, spec.dtype, spec.order()))
        else:
            symbolic.append(Spec(tuple(shape), tuple(strides), spec.dtype, offset))
        used += *symbolic[-1].shape, *symbolic[-1].strides, symbolic[-1].offset
    for unknown, formula in zip(unknowns, used, strict=True):
        if unknown != formula:  # Comparing them is what adds the guard.
            raise AssertionError("a stand-in differs from the argument that it stands for")
    return chosen[:count], symbolic
