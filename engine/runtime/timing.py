"""Times launches on the device, and tunes kernels with that."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Protocol

import numpy as np

from pumice.engine.ir.dtypes import encoded
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Prepacked, Storage, View
from pumice.engine.lowering.lowering import Target
from pumice.engine.lowering.plan import Plan, Prepack, make_plan
from pumice.engine.lowering.tuning import Choice
from pumice.engine.vulkan.queue import Program, Queue
from pumice.engine.vulkan.transfers import Transfers

_PATTERN_BYTES = 1 << 16
_HOPELESS = 2  # a variant that takes this many times as long as the best is not timed again
_MAX_LAUNCHES = 1500


class Runner(Target, Protocol):
    """What timing needs of an Engine."""

    queue: Queue
    transfers: Transfers

    @property
    def nothing(self) -> View: ...
    def allocate(self, nbytes: int) -> Storage: ...
    def link(self, plans: Collection[Plan]) -> None: ...
    def prepack(self, prepack: Prepack, source: View) -> Prepacked: ...


@dataclass(frozen=True)
class Timing:
    seconds: float
    barrier: bool  # whether one came before the dispatch


def time_launches(engine: Runner, launches: Sequence[tuple[Plan, Sequence[int]]]) -> list[list[Timing]]:
    """Run plans at their addresses as one command buffer, and time each dispatch from the end of the one before."""
    queue, tick = engine.queue, engine.device.tick
    counts = [len(plan.dispatches) for plan, _ in launches]
    with queue.lock:
        recorded = queue.record([(program_of(plan), addresses) for plan, addresses in launches])
        queue.wait(queue.submit())
        queue.launch(recorded)
        started = time.perf_counter()
        queue.send(timed=bool(tick))
        queue.wait(queue.submitted)
        if tick:
            _, ticks, barriers = json.loads(f"[{queue.times(queue.submitted).splitlines()[1]}]")
            stamps = np.array(ticks) * tick
        else:  # Without timestamps, every dispatch gets an equal share of the time on the host.
            stamps, barriers = np.linspace(started, time.perf_counter(), sum(counts) + len(counts)), "0" * sum(counts)
    timings, flags, at = [], iter(barriers), 0
    for count in counts:
        timings.append([Timing(float(took), next(flags) == "1") for took in np.diff(stamps[at : at + count + 1])])
        at += count + 1
    return timings


def program_of(plan: Plan) -> Program:
    assert plan.program is not None, "the plan has not been linked"
    return plan.program


def _noise(engine: Runner, spec: Spec) -> Storage:
    """Random operands, because zeros run faster than real data, and subnormals in stale memory run slower."""
    storage = engine.allocate(spec.extent)
    values = encoded(np.random.default_rng(0).uniform(-0.5, 0.5, _PATTERN_BYTES // spec.dtype.itemsize), spec.dtype)
    engine.transfers.upload(storage.address, values.view(np.uint8)[: spec.extent])
    filled = _PATTERN_BYTES
    with engine.queue.lock:
        while filled < spec.extent:
            engine.queue.copy(storage.address, storage.address + filled, min(filled, spec.extent - filled))
            filled *= 2
    return storage


def race(engine: Runner, plans: Sequence[Plan], seconds: float = 0.02) -> list[float]:
    """The seconds that each of several plans for one signature takes, measured for about that long.

    The plans take turns within one command buffer, since a GPU that waits for the host lowers its clocks.
    """
    operands = [_noise(engine, spec) for spec in (*plans[0].inputs, *plans[0].outputs)]
    specs = [[extra if isinstance(extra, Spec) else extra.spec for extra in plan.extras] for plan in plans]
    extras = [  # the plans share them
        _noise(engine, max(filter(None, column), key=lambda spec: spec.extent)) for column in zip_longest(*specs)
    ]
    with engine.queue.lock:  # Tables of constants hold addresses and counts, so they get their real values.
        slots = [
            [
                engine.prepack(extra, engine.nothing).storage
                if isinstance(extra, Prepack) and extra.is_constant
                else one
                for extra, one in zip(plan.extras, extras, strict=False)
            ]
            for plan in plans
        ]
    launches = [(plan, [one.address for one in (*operands, *own)]) for plan, own in zip(plans, slots, strict=True)]

    def turns(entrants: Sequence[int], count: int) -> dict[int, float]:
        runs = time_launches(engine, [launches[i] for i in entrants] * count)
        took = [sum(timing.seconds for timing in run) for run in runs][len(entrants) * (count // 2) :]
        return {i: float(np.median(took[turn :: len(entrants)])) for turn, i in enumerate(entrants)}

    times = turns(range(len(plans)), 2)
    rivals = [i for i, took in times.items() if took <= _HOPELESS * min(times.values())]
    count = min(int(seconds / max(sum(times[i] for i in rivals), 1e-9)), _MAX_LAUNCHES // len(rivals))
    if count > 2 and min(times.values()):
        steady = turns(rivals, count)
        speedup = min(steady.values()) / min(times.values())
        times = {i: steady.get(i, took * speedup) for i, took in times.items()}
    return list(times.values())


def tune(engine: Runner, plans: Sequence[Plan]) -> dict[str, dict[str, float]]:
    """Time every variant of each choice that these plans made by rule. Returns the seconds by bucket and variant."""
    open_choices: dict[str, tuple[Plan, Choice]] = {
        choice.key: (plan, choice)
        for plan in plans
        for choice in plan.choices
        if choice.key not in engine.tuning.timed and len(choice.variants) > 1
    }
    entrants = {
        key: {
            variant: make_plan(engine, plan.contract, plan.inputs, {key: variant})
            for variant in engine.tuning.allowed(choice.family, choice.variants)
        }
        for key, (plan, choice) in open_choices.items()
        if plan.contract is not None
    }
    engine.link([plan for variants in entrants.values() for plan in variants.values()])
    results, winners = {}, []
    for key, variants in entrants.items():
        results[key] = seconds = dict(zip(variants, race(engine, list(variants.values())), strict=True))
        engine.tuning.timed[key] = min(seconds, key=seconds.__getitem__)
        winners.append(variants[engine.tuning.timed[key]])
    # A winner may be another method altogether, with choices of its own.
    return results | tune(engine, winners) if results else results
