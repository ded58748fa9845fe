"""A model's graph as a compiled function of Matrices, which is recorded again when float16 has overflowed."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from pumice.engine.hooks.context import context
from pumice.engine.ir.dtypes import host_dtype
from pumice.engine.ir.spec import UINT8, Array, Spec, round_up
from pumice.engine.ir.storage import View
from pumice.engine.runtime.engine import Engine
from pumice.engine.runtime.executable import Executable
from pumice.ml.core.matrix import Matrix, require_out
from pumice.ml.models.feeds import NodeArg, as_output, each, numpy_dtype
from pumice.ml.models.overflow import Repairs
from pumice.ml.transforms.function import CompiledFunction

_SMALL = 1 << 18  # bytes of a result that take less time to copy once more than to wait for
Out: TypeAlias = Sequence[Array | None] | None  # the arrays that `run` writes its outputs into


class BaseProgram(ABC):
    _host_only: Container[int] = ()  # the places of the inputs that the device never reads

    def __init__(self, engine: Engine, repairs: Repairs, narrows: bool) -> None:
        """It `narrows` if some of its nodes may run in float16."""
        self._engine, self._repairs, self._narrows, self._revision = engine, repairs, narrows, repairs.revision

    @abstractmethod
    def _compiled(self) -> Iterable[CompiledFunction]:
        """Every function that it records."""

    @abstractmethod
    def _run(self, inputs: Sequence[Any], arrays: Sequence[Array] = ()) -> list[Any]:
        """One compiled call. `arrays` has the inputs on the host too, if they came from there."""

    @abstractmethod
    def run_eagerly(self, inputs: Sequence[Any]) -> list[Any]:
        """Node by node, on the autograd tape or into the caller's capture."""

    def graphs(self) -> Iterator[Executable]:
        return (graph for function in self._compiled() for graph in function.graphs())

    def run(self, inputs: Sequence[Matrix], arrays: Sequence[Any] = ()) -> list[Matrix]:
        """Compiled, with no gradients. It does not wait, so an overflow is raised at the next read."""
        self._repairs.has_unread_results = self._narrows
        return self._run(inputs, arrays)

    def run_on_arrays(
        self, arrays: Sequence[Array], wanted: Sequence[int], declared: Sequence[NodeArg], out: Out = None
    ) -> list[Array]:
        """As `run`, but a call in which float16 overflowed is made again. `declared` has each wanted output."""
        targets = _targets(out, declared)
        repairs, upload = self._repairs, lambda one: Matrix(self._engine.upload(one))
        inputs = [x if i in self._host_only else each(upload, x) for i, x in enumerate(arrays)]
        if repairs.has_unread_results:
            try:
                self._engine.synchronize()
            finally:
                repairs.has_unread_results = False
        while True:
            revision = repairs.revision
            try:
                results = self._run(inputs, arrays)
                outputs = _read([results[i] for i in wanted], declared, targets)
                if repairs.revision == revision:
                    return outputs
            except (ValueError, MemoryError):  # a size or an index that was computed from an infinity
                if repairs.revision == revision:
                    raise

    def _follow_repairs(self) -> None:
        """Make the recording in progress depend on the repairs so far. Those from before one can never run again."""
        if context.tracer is None:
            return
        context.tracer.guards.add(self._repairs, "revision")
        if self._revision != self._repairs.revision:
            self._revision, self._repairs.rounds = self._repairs.revision, self._repairs.rounds + 1
            self._forget()

    def _forget(self) -> None:
        for function in self._compiled():
            function.forget()


def _targets(out: Out, declared: Sequence[NodeArg]) -> Sequence[Array | None]:
    if out is None:
        return [None] * len(declared)
    if not isinstance(out, list | tuple) or len(out) != len(declared):
        kind, got = (
            (ValueError, f"{len(out)} entries") if isinstance(out, list | tuple) else (TypeError, type(out).__name__)
        )
        names = [value.name for value in declared]
        raise kind(f"run: out must be a list with an array or None for each of the outputs {names}, not {got}")
    return out


def _read(results: Sequence[Matrix], declared: Sequence[NodeArg], targets: Sequence[Array | None]) -> list[Array]:
    """In the declared dtypes. No target is written unless all of them fit."""
    for y, value, target in zip(results, declared, targets, strict=True):
        if target is not None and not isinstance(y, Matrix):
            raise TypeError(f"run: the out for {value.name!r} must be None, since that is a {value.type}")
        if target is not None:
            require_out(f"run: the out for {value.name!r}", target, y.shape, numpy_dtype(value.dtype or y.dtype))
    arrays, small = [], read_together([y for y, target in zip(results, targets, strict=True) if target is None])
    for y, value, target in zip(results, declared, targets, strict=True):
        if target is None:
            target = as_output(value, y, small)
        elif target.dtype == host_dtype(y.dtype):
            y.numpy(out=target)
        else:
            target[...] = y.numpy()
        arrays.append(target)
    return arrays


def read_together(results: Sequence[Any]) -> dict[int, Array]:
    """The values of the small Matrices, by their ids, for one wait in place of one each."""
    views = {id(y): y._view for y in results if isinstance(y, Matrix) and 0 < y._spec.extent <= _SMALL}
    if len(views) < 2:
        return {}
    engine = next(iter(views.values())).storage.engine
    *starts, size = itertools.accumulate((round_up(view.spec.extent, 8) for view in views.values()), initial=0)
    with engine.queue.lock:
        whole = View(engine.allocate(size), Spec.dense((size,), UINT8))
        for view, start in zip(views.values(), starts, strict=True):
            engine.copy(view.address, whole.address + start, view.spec.extent)
    data = engine.download(whole)
    return {key: view.spec.as_array(data[at:]).copy() for (key, view), at in zip(views.items(), starts, strict=True)}


def with_own_memory(results: Sequence[Any], others: Iterable[Any]) -> list[Any]:
    """Gives each Matrix among the results memory of its own, even one that is an input, a weight or another result."""
    taken, owned = {x._view.storage for x in others if isinstance(x, Matrix)}, list(results)
    for i, y in enumerate(results):
        if isinstance(y, Matrix):
            owned[i] = y.clone() if y._view.storage in taken else y
            taken.add(y._view.storage)
    return owned
