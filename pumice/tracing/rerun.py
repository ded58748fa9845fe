"""Runs a recorded group on a device here: whole, or a part at a time to find the operator that is at fault."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pumice.engine.hooks.context import only_hooks
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.spec import Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.runtime.engine import Engine
from pumice.engine.runtime.trial import launch_once, placed
from pumice.engine.traces.checking import POISON, bounds, describe_error
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.work import Group
from pumice.engine.vulkan.devices import Device
from pumice.tracing import judging


@contextlib.contextmanager
def engine_for(contents: Contents, device: int | str | Device | None) -> Iterator[Engine]:
    with only_hooks(), contextlib.closing(Engine(device, memory_limit=contents.memory_limit)) as engine:
        yield engine


def force_variants(engine: Engine, group: Group) -> None:
    if (forced := {tuned.name for tuned in group.plan.tuning}) != engine.tuning.forced:
        engine.tuning.forced = forced
        engine.forget_plans()


def recorded_inputs(engine: Engine, contents: Contents, group: Group) -> list[View]:
    specs = [layout.spec() for layout in group.plan.inputs]
    return [placed(engine, *one) for one in zip(specs, contents.memories(specs, group.inputs or ()), strict=True)]


def run(engine: Engine, contents: Contents, contract: Contract, inputs: Sequence[View]) -> list[Array]:
    with judging.ceiling(contents):
        plan = engine.plan(contract, [view.spec for view in inputs])
    # Without the poison, an element that a kernel leaves out might be right by luck.
    return [engine.download(view) for view in launch_once(engine, plan, inputs, POISON)]


def first_wrong_member(engine: Engine, contents: Contents, group: Group, fused: Fused) -> int | None:
    """The results inside a group never reach memory, so it is run again, cut short after each member in turn.

    None if this device gets the whole group right.
    """
    given = recorded_inputs(engine, contents, group)
    specs, values = fused.specs([view.spec for view in given]), [engine.download(view) for view in given]
    values = judging.with_parts(contents, fused, specs, values)
    for number, part in enumerate(fused.parts):
        contract, places = _ending_at(fused, number, specs, len(given)) or (part.contract, part.operands)
        inputs = [
            given[i] if i < len(given) else engine.upload(values[i], specs[i].order(), specs[i].dtype) for i in places
        ]
        results = run(engine, contents, contract, inputs)
        is_last = number + 1 == len(fused.parts)
        dtypes = [one.spec().dtype for one in (group.plan.results if is_last else [group.plan.between[number]])]
        with judging.ceiling(contents):
            limits = bounds(contract, [view.spec for view in inputs], [values[i] for i in places], dtypes)
        if describe_error(results, limits):
            return number
    return None


def _ending_at(fused: Fused, last: int, specs: Sequence[Spec], count: int) -> tuple[Contract, Sequence[int]] | None:
    """The members that lead to this one, fused, and which of the `count` inputs they read. None if that is no group."""
    needed = {count + last}
    for number in reversed(range(last + 1)):
        needed.update(fused.parts[number].operands if count + number in needed else ())
    places = sorted(needed)
    chosen = [(fused.parts[i - count], specs[i : i + 1]) for i in places if i >= count]
    root = next((own[0] for part, own in chosen if part.contract.fusion == "root"), None)
    if last + 1 < len(fused.parts) and root is not None:
        (result,) = chosen[-1][1]
        if result.dtype.kind != "f" or result.strides != root.strides:
            return None
    parts = tuple(Part(part.contract, tuple(map(places.index, part.operands))) for part, _ in chosen)
    return (Fused(parts), places[: -len(parts)]) if len(parts) > 1 else None
