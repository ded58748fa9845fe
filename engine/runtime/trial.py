"""One operator on a tiny input, with an optional path and without, to judge what the driver makes of that path."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pumice.engine.hooks.context import only_hooks
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dtypes import encoded
from pumice.engine.ir.formulas import substitute
from pumice.engine.ir.fused import Fused
from pumice.engine.ir.spec import BOOL, FLOAT32, Array, DType, Spec, ceil_divide, round_up
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering, PackingRecipe
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.engine.lowering.tuning import Choice, Tuning
from pumice.engine.runtime import timing
from pumice.engine.vulkan.devices import Device
from pumice.engine.vulkan.verdicts import Outcome

_TINY = 1 << 17  # elements in all of an operator's tensors
_TOLERANCE = 0.02  # as a share of the largest value; two right kernels differ by a few roundings to 16 bits
_FAR_SLOWER, _NOTICEABLE_SECONDS = 10, 2e-4
_RACES = 3  # A path is slow only if it loses them all, since another program may hold the device up in one.
_NOT_OPTIONAL = {"float16", "float64", "storage8", "nan_preservation"}
_SPECIAL_VALUES = np.array([np.nan, np.inf, -np.inf, 0, 1, -1], np.float32)


class _Planner:
    """Lowers for a device with fewer features, and takes the given choices wherever it can."""

    red_zone = 0

    def __init__(self, device: Device, without: Sequence[str], choices: Sequence[Choice] = ()) -> None:
        self.device = replace(device, features=device.features.difference(without))
        self.tuning = Tuning(device.key)
        self.tuning.disabled, self.tuning.forced = set(), {f"{one.family}/{one.chosen}" for one in choices}
        self.packing_recipes: dict[Hashable, PackingRecipe] = {}

    def require_dtype(self, dtype: DType) -> None:
        pass

    def check_driver(self, plan: Plan) -> None:
        pass


@dataclass(frozen=True)
class Trial:
    device: Device
    feature: str
    optional: Plan
    portable: Plan
    memories: Sequence[Array]  # the bytes of each input

    def judge(self, open_engine: Callable[[Device], Any]) -> tuple[Outcome, str]:
        """It runs on an engine of its own, so that a lost device takes nothing of the user's with it."""
        contract, specs = self.optional.contract, self.optional.inputs
        assert contract is not None
        wanted = contract.expected(specs, list(map(Spec.as_array, specs, self.memories)))
        with only_hooks(), contextlib.closing(open_engine(self.device)) as engine:
            try:
                got = self._run(engine, self.optional)
            except RuntimeError as error:
                return "failed", str(error).partition("\n")[0]
            difference = _difference(got, wanted)
            if not difference and timing.race(engine, [self.optional], 0)[0] < _NOTICEABLE_SECONDS:
                return "passed", ""  # Nothing that the portable kernel does could change that, so it is not compiled.
            portable = self._run(engine, self.portable)
            if difference and _difference(got, portable):
                return "wrong", difference
            if difference:
                return "unsure", f"{difference}, as on the portable path; `pumice selftest` can tell more"
            for _ in range(_RACES):
                ours, theirs = timing.race(engine, [self.optional, self.portable], 0)
                if ours < max(_FAR_SLOWER * theirs, _NOTICEABLE_SECONDS):
                    return "passed", ""
        return "slow", f"{ours * 1e3:.2f} ms, against {theirs * 1e3:.2f} on the portable path"

    def _run(self, engine: Any, plan: Plan) -> list[Array]:
        inputs = [placed(engine, *one) for one in zip(plan.inputs, self.memories, strict=True)]
        results = launch_once(engine, plan, inputs, 0)
        return [view.spec.as_array(engine.transfers.download(view.address, view.spec.extent)) for view in results]


def placed(engine: Any, spec: Spec, memory: Array) -> View:
    """A tensor with any strides, on a copy of these bytes."""
    engine.require_dtype(spec.dtype)
    storage = engine.allocate(spec.extent)
    engine.transfers.upload(storage.address, memory)
    return View(storage, spec)


def launch_once(engine: Any, plan: Plan, inputs: Sequence[View], blank: int) -> list[View]:
    """Run a plan into outputs that are filled with the byte `blank`. Returns those, and the inputs that it writes."""
    assert plan.contract is not None
    engine.link([plan])
    outputs = [placed(engine, spec, np.full(spec.extent, blank, np.uint8)) for spec in plan.outputs]
    with engine.queue.lock:
        engine.launch(plan, inputs, outputs)
    return [*outputs, *(inputs[i] for i in plan.contract.writes)]


def _difference(got: Sequence[Array], wanted: Sequence[Array]) -> str:
    """Says where the results disagree, or nothing."""
    for ours, theirs in zip(got, wanted, strict=True):
        with np.errstate(all="ignore"):
            a, b = ours.astype(np.float64).ravel(), theirs.astype(ours.dtype).astype(np.float64).ravel()
            room = _TOLERANCE * np.abs(b[np.isfinite(b)]).max(initial=0)
            if (wrong := np.flatnonzero(~np.isclose(a, b, 0, room, equal_nan=True))).size:
                return f"{wrong.size:,} of {a.size:,} values are off, such as {a[wrong[0]]:.4g} for {b[wrong[0]]:.4g}"
    return ""


def of_plan(device: Device, plan: Plan, path: str) -> Trial | None:
    """The trial of one of the plan's paths, or None if it needs no optional feature."""
    contract, specs = substitute((plan.contract, plan.inputs), lambda size: size.hint)

    def lowered(contract: Contract, specs: Sequence[Spec], without: Sequence[str] = ()) -> Plan | None:
        """The plan, if these operands are valid and it takes the path."""
        with contextlib.suppress(ValueError, TypeError, LookupError):
            made = make_plan(_Planner(device, without, plan.choices), contract, specs)
            return made if path in made.optional_paths() else None
        return None

    # Features are taken away until the path goes. One that builds on another sorts after it, and so goes first.
    features = sorted(device.features - _NOT_OPTIONAL, reverse=True)
    needed = (name for count, name in enumerate(features, 1) if not lowered(contract, specs, features[:count]))
    if (feature := next(needed, None)) is None:
        return None
    tiny = next(filter(None, (lowered(*one) for one in _simplest_first(contract, specs))), plan)
    while sum(spec.size for spec in (*tiny.inputs, *tiny.outputs)) > _TINY:
        assert tiny.contract is not None
        if (smaller := next(filter(None, (lowered(tiny.contract, s) for s in _halved(tiny.inputs))), None)) is None:
            break
        tiny = smaller
    assert tiny.contract is not None
    portable = make_plan(_Planner(device, features), tiny.contract, tiny.inputs)
    random = np.random.default_rng(0)
    return Trial(device, feature, tiny, portable, [_noise(random, spec) for spec in tiny.inputs])


def _simplest_first(contract: Contract, specs: Sequence[Spec]) -> Iterator[tuple[Contract, Sequence[Spec]]]:
    """A fused group's root alone, since an epilogue could hide an error or magnify a rounding, and then the whole."""
    if isinstance(contract, Fused):
        values = contract.specs(specs)
        for part in contract.parts:
            if part.contract.fusion == "root":
                yield part.contract, [values[i] for i in part.operands]
    yield contract, specs


def _halved(specs: Sequence[Spec]) -> Iterator[list[Spec]]:
    """Smaller operands, not all of them valid. Equal sizes stay equal, and sizes that depend on one another may be
    halved together. The largest goes first, but an innermost one stays longer, so that a loop takes a few turns."""
    innermost = {n for spec in specs for n, stride in zip(spec.shape, spec.strides, strict=True) if stride == 1}
    sizes = {n for spec in specs for n in spec.shape if n > 3}
    for size in sorted(sizes, key=lambda n: -n / (4 if n in innermost else 1)):
        for alignment in (32, 8, 1):  # A kernel may need its sizes to stay multiples of these.
            halves = {n: round_up(ceil_divide(n, 2), math.gcd(n, alignment)) for n in sizes if n >= size}
            for chosen in ({size: halves[size]}, halves) if halves[size] < size else ():
                yield [spec.like([chosen.get(n, n) for n in spec.shape]) for spec in specs]


def _noise(random: np.random.Generator, spec: Spec) -> Array:
    count = spec.extent // spec.dtype.itemsize
    if spec.dtype.kind == "f":
        values = encoded(random.uniform(-1, 1, count), spec.dtype)
    elif spec.dtype.itemsize > 1:  # Wide integers are mostly indices and lengths, for which 1 is valid.
        values = np.ones(count, spec.dtype)
    else:
        values = random.integers(0, 2 if spec.dtype == BOOL else 256, count, np.uint8)
    return values.view(np.uint8)


@dataclass(frozen=True)
class _NanProbe(Contract):
    name = "nan_probe"

    def infer(self, x: Spec) -> Spec:
        return Spec.dense((x.size, 8), FLOAT32)

    def reference(self, x: Array) -> Array:
        return np.stack(
            [np.isnan(x), np.isinf(x), x < 0, ~np.isnan(x), x * 0, np.maximum(x, 0), x - np.inf, np.exp(x)], 1
        )

    def lower(self, on: Lowering, x: View, y: View) -> None:
        on.dispatch("nan_probe", reads={"x": x}, writes={"y": y}, push={"count": x.spec.size}, threads=x.spec.size)


def of_nan(device: Device) -> Trial:
    specs, feature = [Spec.dense(_SPECIAL_VALUES.shape, FLOAT32)], "nan_preservation"
    optional, portable = (make_plan(_Planner(device, without), _NanProbe(), specs) for without in ([], [feature]))
    return Trial(device, feature, optional, portable, [_SPECIAL_VALUES.view(np.uint8)])
