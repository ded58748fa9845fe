"""Decides where in a few arenas each of a region's tensors and scratch buffers lies."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass

from pumice.engine.ir import sizes
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.spec import MAX_BYTES, Spec
from pumice.engine.ir.storage import NOWHERE, Storage
from pumice.engine.lowering.lowering import Target
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.engine.passes import arena
from pumice.engine.passes.schedule import Step, in_levels
from pumice.engine.vulkan.pool import footprint

# The memory budget, as multiples of the most bytes that tensors have live at once: with scratch, and with gaps too.
_WITH_SCRATCH, _IN_ALL = 1.25, 1.3
_LEAST_WORKSPACE = 1 << 20  # bytes of scratch that are never worth saving


@dataclass(frozen=True)
class Boundary:
    """What a region shares with its caller."""

    from_start: Collection[Storage]  # filled before the first step
    until_end: Set[Storage]  # read after the last
    elsewhere: Set[Storage]  # in no arena


def fit_scratch(
    target: Target, plans: Mapping[SemanticDispatch, Plan], boundary: Boundary
) -> tuple[dict[SemanticDispatch, Plan], float]:
    """Lower again, with a workspace limit, the nodes whose scratch would raise the peak. Also returns the budget."""
    steps = in_levels([Step(plan, node, node.inputs, node.results) for node, plan in plans.items()])
    at_steps, at_levels = (arena.live(_hints(_lifetimes(target, steps, boundary, by))) for by in (False, True))
    peak, fitted = max(at_steps), dict(plans)
    for step in steps:
        scratch = sum(sizes.hint(extra.extent) for extra in step.plan.extras if isinstance(extra, Spec))
        limit = max(_WITH_SCRATCH * peak - min(at_levels[min(step.level, len(at_levels) - 1)], peak), _LEAST_WORKSPACE)
        if step.node and scratch > limit:
            fitted[step.node] = make_plan(
                target, step.node.contract, step.plan.inputs, None, limit, step.plan.watches_overflow
            )
    return fitted, max(_IN_ALL * peak, _LEAST_WORKSPACE)


def plan_memory(
    target: Target, steps: Sequence[Step], boundary: Boundary, budget: float
) -> tuple[list[int], dict[Storage, tuple[int, int]]]:
    """The arenas' sizes, and each Storage's arena and offset. With symbolic sizes, these are formulas.

    It takes the first way that stays within `budget` bytes, or else the smallest.
    """
    limit, tried = min(arena.MAX_ARENA, target.device.limits.allocation // 2), []
    for by_level in (True, False):
        hints = _hints(lifetimes := _lifetimes(target, steps, boundary, by_level))
        needed, places = arena.place(hints, limit)
        if budget < sum(needed) and budget <= limit:
            needed, places = arena.squeeze(hints, int(budget)) or (needed, places)
        tried.append((lifetimes, needed, places))
        if sum(needed) <= budget:
            break
    lifetimes, needed, places = min(tried, key=lambda way: sum(way[1]))
    if not sizes.are_known(one.size for one in lifetimes.values()):
        needed, places = arena.restack(list(lifetimes.values()), places)
        if any(size > min(MAX_BYTES, target.device.limits.allocation) for size in needed):
            raise ValueError("an arena is larger than one block of device memory can be")
    return needed, dict(zip(lifetimes, places, strict=True))


def _lifetimes(
    target: Target, steps: Sequence[Step], boundary: Boundary, by_level: bool
) -> dict[Storage, arena.Lifetime]:
    """Counted in steps and not in levels, lifetimes are shorter, but reusing memory may then cost a barrier."""
    spans, time = {storage: [0, 0] for storage in boundary.from_start}, 0
    for step in steps:
        time = step.level if by_level else time + 1
        for storage in step.storages:
            spans.setdefault(storage, [time, time])[1] = time
    return {
        storage: arena.Lifetime(
            footprint(storage.nbytes, target.red_zone), first, time if storage in boundary.until_end else last
        )
        for storage, (first, last) in spans.items()
        if storage.address == NOWHERE and storage not in boundary.elsewhere
    }


def _hints(lifetimes: Mapping[Storage, arena.Lifetime]) -> list[arena.Lifetime]:
    return [arena.Lifetime(sizes.hint(one.size), one.first, one.last) for one in lifetimes.values()]
