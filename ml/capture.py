"""pm.capture: record a function once for each signature, then replay its command buffer."""

from __future__ import annotations

import functools
import gc
import logging
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numpy as np

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.passes.planner import plan_graph
from pumice.engine.runtime.engine import default_engine, require_values
from pumice.engine.runtime.graph import Graph
from pumice.ml.core import autograd
from pumice.ml.core.guards import Guards, Variable, rebound, variables
from pumice.ml.core.matrix import Matrix
from pumice.ml.core.recorder import Recorder, slot_spec

MAX_SIGNATURES = 16  # each keeps a graph's memory
MAX_VARIANTS = 4  # of one signature: train or eval, with or without grads to add to

_NO_KEYWORDS = dict, ()
_ONE_MATRIX = (tuple, (0,)), _NO_KEYWORDS
_RECORDINGS_TO_WARN = 8  # of one signature

log = logging.getLogger("pumice")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def capture(fn: Callable[Arguments, Result]) -> Captured[Arguments, Result]:
    """Make `fn` fast by recording it, fusing what it did, and replaying that with no Python for each operator.

    Arguments and results are Matrices and plain values, alone or in tuples, lists and dicts. `fn` is recorded again
    for new shapes, strides, dtypes or plain values, when grad mode or a module that it uses changes, and when an
    enclosed or global variable that its own code reads gets a new value. Writes to Matrices and to `grad` happen on
    every call. Other Python state is read, and other side effects happen, only when it is recorded.

    >>> double = pm.capture(lambda x: x * 2)
    >>> double(pm.matrix([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    if not callable(fn):
        raise TypeError(f"capture: fn must be a function or a module, not {type(fn).__name__}")
    return Captured(fn)


def _flatten(value: Any, found: list[Matrix]) -> Any:
    """The value's shape as nested tuples, with its Matrices moved to `found`. A Matrix given twice is found once."""
    if isinstance(value, Matrix):
        for i, earlier in enumerate(found):
            if earlier is value:
                return i
        found.append(value)
        return len(found) - 1
    if isinstance(value, (tuple, list)):  # a union would be built on each call
        return type(value), tuple([_flatten(item, found) for item in value])
    if isinstance(value, dict):
        return dict, tuple([(key, _flatten(item, found)) for key, item in value.items()])
    return None, value, repr(value) if isinstance(value, int | float | np.generic) else ""  # 1, 1.0 and True differ


def _rebuild(shape: Any, matrices: Sequence[Matrix]) -> Any:
    if isinstance(shape, int):
        return matrices[shape]
    kind, parts = shape[:2]
    if kind is None:
        return parts
    if kind is dict:
        return {key: _rebuild(item, matrices) for key, item in parts}
    return getattr(kind, "_make", kind)([_rebuild(item, matrices) for item in parts])


@dataclass(eq=False)
class _Variant:
    """One recording. A grad's owner is a Matrix, or the number of an argument."""

    graph: Graph
    guards: Guards
    variables: list[Variable]
    generation: int
    shape: Any  # of the result
    differentiable: list[int]  # the results that would have had a gradient history
    grads_read: list[tuple[Matrix | int, Spec | None]]
    grads_set: list[tuple[Matrix | int, Matrix | int | None]]  # to a Matrix that the graph writes, or to a result

    def applies(self, inputs: Sequence[Matrix]) -> bool:
        if self.generation != self.graph.engine.generation or not self.guards.hold():
            return False
        if self.variables and rebound(self.variables):
            return False
        for owner, spec in self.grads_read:
            grad = (inputs[owner] if isinstance(owner, int) else owner)._grad
            if spec is not (None if grad is None else slot_spec(grad)):
                return False
        return True

    def run(self, inputs: list[Matrix]) -> Any:
        graph = self.graph
        if graph.written or graph.changed_slots:
            self._refuse_aliases(inputs)
        given = inputs
        if self.grads_read:
            owners = [inputs[owner] if isinstance(owner, int) else owner for owner, spec in self.grads_read if spec]
            given = [*inputs, *(cast(Matrix, owner._grad) for owner in owners)]
        dense: list[View] = []
        for x in given:
            dense.append(x._view if x._view.spec is graph.slots[len(dense)].spec else x.detach().clone()._view)
        results = []
        for view in graph.run(dense):
            results.append(Matrix(view))
        for i in graph.changed_slots:
            if dense[i] is not given[i]._view:
                given[i].detach().copy_(Matrix(dense[i]))
        for owner, grad in self.grads_set:
            (inputs[owner] if isinstance(owner, int) else owner)._grad = (
                results[grad] if isinstance(grad, int) else grad
            )
        if self.differentiable:
            autograd.Node(autograd.Captured(), (), [results[i] for i in self.differentiable])
        return results[0] if self.shape == 0 else _rebuild(self.shape, results)

    def _refuse_aliases(self, inputs: Sequence[Matrix]) -> None:
        """The graph works on copies of its arguments, so it would not see a write through another name."""
        graph = self.graph
        for i, x in enumerate(inputs):
            others = [other._view for j, other in enumerate(inputs) if j != i]
            if x._view.storage in graph.written or (
                i in graph.changed_slots and (x._view.storage in graph.read or any(map(x._view.overlaps, others)))
            ):
                raise CaptureError(
                    f"capture: Matrix argument {i} shares memory with another Matrix that the function uses, "
                    "and the function writes one of them. Pass a clone()."
                )


class Captured(Generic[Arguments, Result]):
    """What `capture` returns."""

    def __init__(self, fn: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._variants: dict[Hashable, list[_Variant]] = {}
        self._recording = threading.RLock()
        self._rebindings = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator of a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(fn := self._fn, types.FunctionType):
            # pickle finds a function by its name, and a decorator has put this object under that name.
            found: object = sys.modules.get(fn.__module__)
            for name in fn.__qualname__.split("."):
                found = getattr(found, name, None)
            if found is self:
                fn.__qualname__ += ".__wrapped__"
        return Captured, (self._fn,)

    def graphs(self) -> Iterator[Graph]:
        """Those that are kept, the newest last."""
        return (variant.graph for variants in self._variants.values() for variant in variants)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if recordings and context.recording is not None:
            return self._fn(*args, **kwargs)
        inputs: list[Matrix] = []
        shape: Any = _ONE_MATRIX
        if len(args) == 1 and not kwargs and args[0].__class__ is Matrix:
            inputs.append(args[0])
            key: list[Any] = [None, autograd.mode.enabled]  # quicker to hash than its shape
        else:
            shape = _flatten(args, inputs), _flatten(kwargs, inputs) if kwargs else _NO_KEYWORDS
            key = [shape, autograd.mode.enabled]
        for x in inputs:
            storage, spec = x._view.storage, x._view.spec
            if storage.address == NOWHERE:
                require_values(storage)
            if spec.offset or not spec.is_dense:
                spec = slot_spec(x)
            key += spec, storage.engine, x._requires_grad, x._node is None
        signature = tuple(key) if inputs else (*key, context.engine)
        variant = self._find(signature, inputs)
        if variant is None:
            with self._recording:
                variant = self._find(signature, inputs) or self._keep(signature, _record(self._fn, shape, inputs))
        result: Result = variant.run(inputs)
        return result

    def _find(self, signature: Hashable, inputs: Sequence[Matrix]) -> _Variant | None:
        try:
            variants = self._variants.get(signature, ())
        except TypeError as error:
            raise TypeError(
                f"capture: arguments must be Matrices or hashable values ({error}). Wrap arrays with pm.matrix(...)."
            ) from None
        for variant in variants:
            if variant.applies(inputs):
                return variant
        return None

    def _keep(self, signature: Hashable, variant: _Variant) -> _Variant:
        usable = [
            old
            for old in self._variants.get(signature, [])
            if old.generation == variant.generation and not old.guards.lost()
        ]
        if usable and (names := ", ".join(rebound(usable[-1].variables))):
            self._rebindings += 1
            if self._rebindings == _RECORDINGS_TO_WARN:
                log.warning(
                    "pm.capture records %s again whenever %s changes, which is slow. Pass the value as a Matrix.",
                    getattr(self._fn, "__name__", "a function"),
                    names,
                )
        others = [item for item in self._variants.items() if item[0] != signature]
        self._variants = dict([*others[1 - MAX_SIGNATURES :], (signature, [*usable[1 - MAX_VARIANTS :], variant])])
        return variant


def _record(fn: Callable[..., Any], shape: Any, inputs: Sequence[Matrix]) -> _Variant:
    recorder = context.recording = Recorder()
    try:
        watched = variables(fn)
        result_shape, results, differentiable = _call(recorder, fn, shape, inputs)
        context.recording = None
        its_own = set(rebound(watched))  # such as a count of calls
        watched = [variable for variable in watched if variable[0] not in its_own]
        numbers = {id(argument): i for i, argument in enumerate(recorder.arguments)}
        grads_read, grads_set = [], []
        for use in recorder.grads.values():
            owner: Matrix | int = numbers.get(id(use.matrix), use.matrix)
            if use.read:
                grads_read.append((owner, None if use.stand_in is None else use.stand_in._spec))
            grad: Matrix | int | None = use.matrix._grad
            if use.read and grad is use.stand_in:
                continue
            if isinstance(owner, int) and isinstance(grad, Matrix):
                results.append(grad._view)
                grad = len(results) - 1
            grads_set.append((owner, grad))
            use.matrix._grad = use.stand_in = None
        _restore_grads(recorder)
        escaped = _escaped(recorder, [grad for _, grad in grads_set if isinstance(grad, Matrix)])
        engine = recorder.engine or (results[0].storage.engine if results else default_engine())
        for result in results:
            recorder._use(result.storage.engine)
        graph = plan_graph(engine, recorder, results, escaped)
        return _Variant(
            graph, recorder.guards, watched, engine.generation, result_shape, differentiable, grads_read, grads_set
        )
    finally:
        context.recording = None
        _restore_grads(recorder)
        recorder.end()


def _call(
    recorder: Recorder, fn: Callable[..., Any], shape: Any, inputs: Sequence[Matrix]
) -> tuple[Any, list[View], list[int]]:
    """A function of its own, so that the result and its tape are gone when it returns."""
    for x in inputs:
        recorder.arguments.append(stand_in := recorder.stand_in(x))
        stand_in._requires_grad, stand_in._grad = x._requires_grad, x._grad
        if x._node is not None:
            autograd.Node(autograd.Captured(), (), [stand_in])
    results: list[Matrix] = []
    result_shape = _flatten(
        fn(*_rebuild(shape[0], recorder.arguments), **_rebuild(shape[1], recorder.arguments)), results
    )
    _refuse_hidden(result_shape, recorder)
    for y in results:
        require_values(y._view.storage)
    dense = [y.detach() if y._spec is slot_spec(y) else y.detach().clone() for y in results]
    return result_shape, [y._view for y in dense], [i for i, y in enumerate(results) if y._requires_grad]


def _refuse_hidden(shape: Any, recorder: Recorder) -> None:
    """An object that is returned is returned again by later calls, which would overwrite the Matrices in it."""
    if isinstance(shape, int):
        return
    kind, parts = shape[:2]
    if kind is not None:
        for part in parts:
            _refuse_hidden(part[1] if kind is dict else part, recorder)
    elif not callable(parts):
        inside: list[Matrix] = []
        _flatten(gc.get_referents(parts), inside)
        if any(x._view.storage.recording is recorder for x in inside):
            raise TypeError(
                f"capture: the function returns a Matrix inside a {type(parts).__name__}. "
                "Return Matrices alone, or in tuples, named tuples, lists and dicts."
            )


def _restore_grads(recorder: Recorder) -> None:
    """Recording has no effects; the run that follows it has them."""
    for use in recorder.grads.values():
        use.matrix._grad = use.before
    recorder.grads.clear()
    recorder.arguments.clear()


def _escaped(recorder: Recorder, grads: Sequence[Matrix]) -> set[Storage]:
    """Storage that Python still holds, and that each run will therefore write in a place of its own."""
    expected = {grad._view.storage for grad in grads if grad._view.storage.recording is recorder}
    if any(x._view.storage not in expected for x in recorder.survivors()):
        gc.collect()
    held = {x._view.storage for x in recorder.survivors()}
    if (held - expected) and (recorder.guards.lost() or any(storage.version for storage in held - expected)):
        raise CaptureError(
            "capture: the function keeps state in a Matrix that it makes, so every call would start from the same "
            "values. Make the Matrix outside the function, and update it in place: state.copy_(new) or state += step."
        )
    return held
