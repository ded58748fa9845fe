"""Serves shapes that have no captured graph: decides which sizes vary, and when a stage is worth a new template."""

from __future__ import annotations

import logging
import math
import threading
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir import sizes
from pumice.engine.ir.spec import Spec
from pumice.engine.passes.planner import plan_template
from pumice.engine.runtime.template import Sized, Template
from pumice.engine.vulkan.queue import SUBMIT_SECONDS
from pumice.ml.core.guards import Guards
from pumice.ml.core.matrix import Matrix
from pumice.ml.core.recorder import Recorder
from pumice.ml.onnx.steps import Interpreter, Step
from pumice.ml.onnx.varying import Varying, VaryingInterpreter, array_of, elements_of

MAX_TEMPLATES = 8  # for each stage
# After so many, each recording waits for twice as many misses as the last, so that a stage which no template suits
# spends a vanishing share of its time on trying.
PROMPT_RECORDINGS = 4
# A template's kernels were chosen for one amount of work. They stay good within NEAR times that, and beyond it a better
# template pays only after FAR_CALLS. Past TOO_LARGE times, the scratch memory of its split sums is out of proportion.
NEAR, TOO_LARGE, FAR_CALLS = 4, 16, 64
_HISTORY = 32  # calls

log = logging.getLogger("pumice")


class Call:
    """A stage's inputs, as what a template is looked up by and the numbers that its formulas take."""

    def __init__(self, inputs: Sequence[int], values: Sequence[Any]) -> None:
        self.inputs = {i: values[i] for i in inputs}
        self.numbers: list[int] = []
        key: list[Hashable] = []
        for i, x in self.inputs.items():
            if isinstance(x, Matrix):
                if (spec := x._view.spec).offset or not spec.is_dense:
                    self.inputs[i] = x = x.detach().clone()
                    spec = x._view.spec
                self.numbers += spec.shape + spec.strides
                key += spec.dtype, len(spec.shape)
            elif x.dtype.kind == "i":
                self.numbers += x.ravel().tolist()
                key += x.dtype, x.shape
            else:
                key += x.dtype, x.shape, x.tobytes()
        self.key = tuple(key)


@dataclass(eq=False)
class Recorded:
    """A stage for all the sizes that its template's guards allow."""

    key: Hashable
    template: Template
    guards: Guards
    generation: int
    matrices: list[int]  # the values that the template's results are
    host: dict[int, Any]  # and the other outputs
    feeds: list[Varying]

    def is_stale(self) -> bool:
        return self.generation != self.template.engine.generation or not self.guards.hold()

    def run(self, sized: Sized, call: Call, values: list[Any]) -> None:
        wanted, engine = iter(sized.wanted), self.template.engine

        def settled(x: Any) -> Any:
            return array_of(x.shape, x.dtype, *[next(wanted) for _ in x.elements]) if isinstance(x, Varying) else x

        inputs = [x._view for x in call.inputs.values() if isinstance(x, Matrix)]
        inputs += [engine.upload(settled(x)) for x in self.feeds]
        for i, view in zip(self.matrices, self.template.run(sized, inputs), strict=True):
            values[i] = Matrix(view)
        for i, x in self.host.items():
            values[i] = settled(x)


@dataclass(frozen=True)
class Fit:
    recorded: Recorded
    sized: Sized
    growth: float  # the work, over that which the kernels were chosen for

    @property
    def distance(self) -> float:
        return abs(math.log(self.growth, NEAR))


class Templates:
    def __init__(
        self, interpreter: Interpreter, constants: Sequence[Any], steps: Sequence[Step], outputs: Sequence[int]
    ) -> None:
        """`constants` are the program's values before any node has run."""
        self.kept: tuple[Recorded, ...] = ()  # the last used first
        self._interpreter, self._constants, self._steps, self._outputs = interpreter, constants, steps, outputs
        self._history: deque[tuple[Hashable, list[int]]] = deque(maxlen=_HISTORY)
        self._recordings, self._misses = 0, 0.0  # the misses are those since the last recording
        self._recording = threading.Lock()

    def find(self, call: Call) -> Fit | None:
        """The first template that is near, or else the nearest."""
        best = None
        for recorded in self.kept:
            if recorded.is_stale():
                self.kept, self._recordings = (), 0
                return self.find(call)
            if recorded.key == call.key and (fit := _fit(recorded, call)) is not None:
                if fit.distance <= 1:
                    if recorded is not self.kept[0]:
                        self._keep(recorded)
                    return fit
                if fit.growth <= TOO_LARGE and (best is None or fit.distance < best.distance):
                    best = fit
        self._history.append((call.key, call.numbers))
        return best

    def improved(self, call: Call, fit: Fit | None) -> Fit | None:
        """What to run for a call that `find` gave `fit` for. None means node by node."""
        if fit is None or fit.distance > 1:
            self._misses += 1 if fit is None else 1 / FAR_CALLS
            history = [numbers for key, numbers in self._history.copy() if key == call.key]
            is_due = self._misses >= 2 ** max(self._recordings + 1 - PROMPT_RECORDINGS, 0)
            if is_due and len(history) > 1 and self._recording.acquire(blocking=False):
                try:
                    self._recordings, self._misses = self._recordings + 1, 0
                    self._keep(recorded := self._record(call, history))
                    fit = _fit(recorded, call)
                except Exception as error:  # one that is not about symbolic sizes comes again, from the plain path
                    log.debug("a stage runs node by node, since it could not be made a template", exc_info=error)
                finally:
                    self._recording.release()
        # A dispatch this long has to be cut, and hides the host's time anyway.
        return None if fit is None or max(fit.sized.seconds, default=0) > SUBMIT_SECONDS else fit

    def _keep(self, recorded: Recorded) -> None:
        self.kept = (recorded, *(other for other in self.kept if other is not recorded))[:MAX_TEMPLATES]

    def _record(self, call: Call, history: Sequence[Sequence[int]]) -> Recorded:
        engine, symbols, recorder = self._interpreter.engine, sizes.Symbols(), Recorder()
        generation, context.recording, recorder.is_frugal = engine.generation, recorder, True
        try:
            values = list(self._constants)
            for i, stand_in in _stand_ins(call, history, symbols, recorder).items():
                values[i] = stand_in
            interpreter = VaryingInterpreter(self._interpreter, recorder)
            interpreter.run(self._steps, values)
            made = {i: _own(values[i], recorder) for i in self._outputs if isinstance(values[i], Matrix)}
            host = {i: values[i] for i in self._outputs if i not in made}
            context.recording = None
            arrays = [x for x in (*interpreter.feeds, *host.values()) if isinstance(x, Varying)]
            wanted = [element for x in arrays for element in x.elements]
            template = plan_template(engine, symbols, recorder, [y._view for y in made.values()], wanted)
            return Recorded(call.key, template, recorder.guards, generation, list(made), host, interpreter.feeds)
        finally:
            context.recording = None
            recorder.end()
            symbols.close()


def _fit(recorded: Recorded, call: Call) -> Fit | None:
    if (sized := recorded.template.sized(call.numbers)) is None:
        return None
    before, now = recorded.template.seconds, sum(sized.seconds)
    return Fit(recorded, sized, now / before if now and before else 1)


def _stand_ins(
    call: Call, history: Sequence[Sequence[int]], symbols: sizes.Symbols, recorder: Recorder
) -> Mapping[int, Any]:
    """Sizes that have never changed are constants, and those that have always been equal are one unknown.

    So are 0 and 1, which change what broadcasts and which axes have strides.
    """
    unknowns = [symbols.unknown(n) for n in call.numbers]
    firsts: dict[tuple[int, ...], int] = {}
    at = 0

    def taken(count: int) -> list[int]:
        nonlocal at
        chosen = []
        for i in range(at, at := at + count):
            seen, n = tuple(numbers[i] for numbers in (*history, call.numbers)), call.numbers[i]
            chosen.append(n if n < 2 or len(set(seen)) == 1 else firsts.setdefault(seen, unknowns[i]))
            _tie(unknowns[i], chosen[-1])
        return chosen

    stand_ins: dict[int, Any] = {}
    for i, x in call.inputs.items():
        if isinstance(x, Matrix):
            spec = Spec.dense(taken(x.ndim), x.dtype, x._spec.order())
            for stride in spec.strides:
                _tie(unknowns[at], stride)
                at += 1
            stand_ins[i] = Matrix(recorder.slot(x.engine, spec))
        else:
            stand_ins[i] = array_of(x.shape, x.dtype, *taken(len(elements_of(x)))) if x.dtype.kind == "i" else x
    return stand_ins


def _tie(unknown: int, formula: int) -> None:
    """Comparing them is what adds the guard."""
    if unknown != formula:
        raise AssertionError("a stand-in differs from the input that it stands for")


def _own(y: Matrix, recorder: Recorder) -> Matrix:
    """Dense, at the start of memory that the template fills."""
    view = y._view
    is_made = view.storage.recording is recorder and all(view.storage is not slot.storage for slot in recorder.slots)
    return y if is_made and view.spec.is_dense and sizes.are_zero(view.base, view.spec.offset) else y.detach().clone()
