"""Times launches on the device, and tunes kernels with that."""

from __future__ import annotations

import ctypes as ct
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pumice.engine.plan import Plan, make_plan
from pumice.engine.queue import Program
from pumice.engine.spec import Spec
from pumice.engine.storage import Storage
from pumice.engine.tuning import Choice

if TYPE_CHECKING:
    from pumice.engine.engine import Engine

_PATTERN_BYTES = 1 << 16
_FINALISTS = 3


@dataclass(frozen=True)
class Timing:
    seconds: float
    barrier: bool  # whether one came before the dispatch


def time_launches(engine: Engine, launches: Sequence[tuple[Plan, Sequence[int]]]) -> list[list[Timing]]:
    """Run plans at their addresses as one command buffer, and time each dispatch from the end of the one before."""
    queue, tick = engine.queue, engine.device.tick
    counts = [len(plan.dispatches) for plan, _ in launches]
    barriers = (ct.c_uint8 * max(sum(counts), 1))()
    block = engine.transfers.borrow()
    with queue.lock:
        baked = queue.bake([(program_of(plan), addresses) for plan, addresses in launches])
        queue.wait(queue.submit())
        queue.launch(baked)
        started = time.perf_counter()
        queue.wait(queue.submit(barriers if tick else None, block.address))
        stamps = block.bytes[: 8 * (sum(counts) + len(counts))].view(np.int64) * tick
        if not tick:  # without timestamps, the host's clock is shared out evenly
            stamps = np.linspace(started, time.perf_counter(), len(stamps))
    engine.transfers.give_back(block)
    timings, flags, at = [], iter(barriers), 0
    for count in counts:
        timings.append([Timing(float(took), bool(next(flags))) for took in np.diff(stamps[at : at + count + 1])])
        at += count + 1
    return timings


def program_of(plan: Plan) -> Program:
    assert plan.program is not None, "the plan has not been linked"
    return plan.program


def _noise(engine: Engine, spec: Spec) -> Storage:
    """Zeros run faster than real data, and stale memory may hold subnormals, which run slower."""
    storage = engine.allocate(spec.extent)
    values = np.random.default_rng(0).uniform(-0.5, 0.5, _PATTERN_BYTES // spec.dtype.itemsize).astype(spec.dtype)
    engine.transfers.upload(storage.address, values.view(np.uint8)[: spec.extent])
    filled = _PATTERN_BYTES
    with engine.queue.lock:
        while filled < spec.extent:
            engine.queue.copy(storage.address, storage.address + filled, min(filled, spec.extent - filled))
            filled *= 2
    return storage


def race(engine: Engine, plans: Sequence[Plan]) -> list[float]:
    """The seconds that each of several plans for one signature takes."""
    operands = [_noise(engine, spec) for spec in (*plans[0].inputs, *plans[0].outputs)]

    def measure(plan: Plan, repeats: int) -> float:
        extras = [_noise(engine, extra if isinstance(extra, Spec) else extra.spec) for extra in plan.extras]
        addresses = [storage.address for storage in (*operands, *extras)]
        runs = time_launches(engine, [(plan, addresses)] * (repeats + 1))[1:]
        return statistics.median(sum(timing.seconds for timing in run) for run in runs)

    seconds = [measure(plan, 2) for plan in plans]
    for i in sorted(range(len(plans)), key=seconds.__getitem__)[:_FINALISTS]:
        seconds[i] = measure(plans[i], 7 if seconds[i] < 0.01 else 1)
    return seconds


def tune(engine: Engine, plans: Sequence[Plan]) -> dict[str, dict[str, float]]:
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
    engine.pipelines.link(plan for variants in entrants.values() for plan in variants.values())
    results = {}
    for key, variants in entrants.items():
        results[key] = seconds = dict(zip(variants, race(engine, list(variants.values())), strict=True))
        engine.tuning.timed[key] = min(seconds, key=seconds.__getitem__)
    return results
