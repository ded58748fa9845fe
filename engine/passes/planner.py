"""Turns a Recording into a Graph or a Template: drops dead work, folds constants, fuses, orders, and plans memory."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from pumice.engine.ir import sizes
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.spec import MAX_BYTES, UINT8, Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.lowering.plan import Launch, Plan, Prepack, make_plan
from pumice.engine.passes import arena
from pumice.engine.passes.fusion import Group, fuse
from pumice.engine.passes.recording import Recording
from pumice.engine.runtime.graph import Folded, Graph, Packed
from pumice.engine.runtime.template import Place, Template

if TYPE_CHECKING:
    from pumice.engine.runtime.engine import Engine

Lifetimes: TypeAlias = dict[Storage, arena.Lifetime]
_ANY = Spec.dense((), UINT8)  # for a view that stands for its storage
# For a frugal graph, as shares of the most bytes that its tensors have live at once: with scratch, and in all.
_WITH_SCRATCH, _IN_ALL = 1.25, 1.3
_LEAST_ROOM = 1 << 20  # bytes of scratch that are never worth saving
_SMALL = 1 << 12  # elements: a constant this small is worth keeping, whatever it was made from


@dataclass(eq=False)
class _Step:
    plan: Plan
    semantics: tuple[SemanticDispatch, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    extras: tuple[Storage, ...]
    level: int = 0

    @property
    def written(self) -> tuple[View, ...]:
        return (*self.outputs, *(self.inputs[i] for i in (self.plan.contract.writes if self.plan.contract else ())))

    @property
    def storages(self) -> list[Storage]:
        return [*(view.storage for view in (*self.inputs, *self.outputs)), *self.extras]


def plan_graph(engine: Engine, recording: Recording, results: Sequence[View], escaped: Set[Storage]) -> Graph:
    """`results` are copied out after each run. `escaped` storage is still in use outside, and gets its own memory."""
    kept = {view.storage for view in results} | escaped
    folds, groups, changed = _grouped(recording, kept)
    plans = {group: engine.plan(group.contract, [view.spec for view in group.inputs]) for group in (*folds, *groups)}
    slots = [view.storage for view in recording.slots]
    lasting = kept | (changed & set(slots))
    limit = _economize(engine, groups, plans, slots, lasting) if recording.is_frugal else math.inf
    engine.link(plans.values())

    with engine.queue.lock:
        for storage in [view.storage for fold in folds for view in fold.outputs]:
            _give_memory(engine, storage)
        steps, packed = _steps(engine, groups, plans, changed)
        for storage in escaped:
            _give_memory(engine, storage)
        _order(steps)
        lifetimes, needed, places = _place(engine, functools.partial(_lifetimes, engine, steps, slots, lasting), limit)
        arenas = [engine.allocate(size) for size in needed]
        for storage, (which, offset) in zip(lifetimes, places, strict=True):
            storage.address = arenas[which].address + offset
        launches = [
            Launch(
                step.plan,
                step.semantics,
                step.inputs,
                step.written,
                (*(view.address for view in (*step.inputs, *step.outputs)), *(extra.address for extra in step.extras)),
            )
            for step in steps
        ]
        folded = [Folded(plans[fold], fold) for fold in folds]
        return Graph(engine, launches, recording.slots, results, changed, [*folded, *packed], arenas)


def plan_template(
    engine: Engine, symbols: sizes.Symbols, recording: Recording, results: Sequence[View], wanted: Sequence[Any]
) -> Template:
    """For a recording with symbolic sizes, which writes none of its slots and makes all of its results."""
    outputs = list(dict.fromkeys(view.storage for view in results))
    folds, groups, changed = _grouped(recording, set(outputs))
    plan = functools.cache(functools.partial(make_plan, engine))  # the engine's own cache is for plans that can run
    plans = {group: plan(group.contract, tuple(view.spec for view in group.inputs)) for group in groups}
    given = [*(view.storage for view in recording.slots), *outputs]
    limit = _economize(engine, groups, plans, given, set(given)) if recording.is_frugal else math.inf
    folded = [Folded(engine.plan(fold.contract, [view.spec for view in fold.inputs]), fold) for fold in folds]
    with engine.queue.lock:
        for storage in [view.storage for fold in folds for view in fold.outputs]:
            _give_memory(engine, storage)
        steps, packed = _steps(engine, groups, plans, changed)
    outside = [*(one.plan for one in folded), *(one.prepack.plan for one in packed)]
    engine.pipelines.build(d for one in (*outside, *(step.plan for step in steps)) for d in one.dispatches)
    engine.link(outside)
    _order(steps)

    places = {storage: Place(number) for number, storage in enumerate(given)}

    def inner(by_level: bool) -> Lifetimes:
        return {s: span for s, span in _lifetimes(engine, steps, (), set(), by_level).items() if s not in places}

    lifetimes, _, offsets = _place(engine, inner, limit - sum(sizes.hint(storage.nbytes) for storage in given))
    arenas, offsets = arena.restack(list(lifetimes.values()), offsets)
    if any(size > min(MAX_BYTES, engine.device.limits.allocation) for size in arenas):
        raise ValueError("an arena is larger than one block can be")
    places |= {storage: Place(len(given) + at[0], at[1]) for storage, at in zip(lifetimes, offsets, strict=True)}
    launches = [
        (step.plan, [*step.inputs, *step.outputs, *(View(extra, _ANY) for extra in step.extras)]) for step in steps
    ]
    new = [*(storage.nbytes for storage in outputs), *arenas]
    written = {storage for storage in changed if storage.pooled}
    return Template(engine, symbols, launches, places, new, results, written, [*folded, *packed], wanted)


def _grouped(recording: Recording, kept: Set[Storage]) -> tuple[list[Group], list[Group], set[Storage]]:
    """The work on constants, the rest, and what is written in place."""
    dispatches = _live(recording.dispatches, kept)
    changed = {view.storage for dispatch in dispatches if dispatch.contract.writes for view in dispatch.outputs}
    constant, varying = _split_constants(dispatches, kept | changed)
    return fuse(constant, {view.storage for one in varying for view in one.inputs}), fuse(varying, kept), changed


def _is_fixed(view: View) -> bool:
    """Whether it is the same at every launch of a template."""
    return sizes.are_known((*view.shape, *view.strides, view.spec.offset, view.base))


def _live(dispatches: Sequence[SemanticDispatch], kept: Set[Storage]) -> list[SemanticDispatch]:
    needed, live = set(kept), []
    for dispatch in reversed(dispatches):
        if dispatch.contract.writes or any(view.storage in needed for view in dispatch.outputs):
            needed.update(view.storage for view in dispatch.inputs)
            live.append(dispatch)
    return live[::-1]


def _split_constants(
    dispatches: Sequence[SemanticDispatch], unfit: Set[Storage]
) -> tuple[list[SemanticDispatch], list[SemanticDispatch]]:
    """Pointwise work on weights that the graph does not write, such as folding batch norm, and the rest."""
    constant: list[SemanticDispatch] = []
    varying: list[SemanticDispatch] = []
    folded: set[Storage] = set()
    for dispatch in dispatches:
        is_constant = (
            dispatch.contract.fusion == "pointwise"
            and all(view.storage.address != NOWHERE or view.storage in folded for view in dispatch.inputs)
            and not any(view.storage in unfit for view in (*dispatch.inputs, *dispatch.outputs))
            and all(map(_is_fixed, (*dispatch.inputs, *dispatch.outputs)))
            and dispatch.outputs[0].spec.size <= max([_SMALL, *(view.spec.size for view in dispatch.inputs)])
        )
        (constant if is_constant else varying).append(dispatch)
        if is_constant:
            folded.update(view.storage for view in dispatch.outputs)
    return constant, varying


def _give_memory(engine: Engine, storage: Storage) -> None:
    owner = engine.allocate(storage.nbytes)
    storage.address, storage.pooled, owner.pooled = owner.address, owner.pooled, 0


def _steps(
    engine: Engine, groups: Sequence[Group], plans: dict[Group, Plan], changed: Set[Storage]
) -> tuple[list[_Step], list[Packed]]:
    """Weights that the graph leaves alone are packed outside it; others are packed by a step, once for each value."""
    steps: list[_Step] = []
    packed: dict[Hashable, Packed] = {}
    fresh: dict[Storage, dict[Hashable, Storage]] = defaultdict(dict)

    def prepacked(prepack: Prepack, source: View) -> Storage:
        source = engine.nothing if prepack.is_constant else source
        key = source.storage, prepack.key, source.base
        is_kept = source.storage.address != NOWHERE and source.storage not in changed and _is_fixed(source)
        if is_kept or prepack.is_constant:
            if key not in packed:
                packed[key] = Packed(prepack, source, engine.prepacked(prepack, source))
            return packed[key].prepacked.storage
        if key not in fresh[source.storage]:
            fresh[source.storage][key] = storage = Storage(engine, prepack.spec.extent)
            steps.append(_Step(prepack.plan, (), (source,), (View(storage, prepack.spec),), ()))
        return fresh[source.storage][key]

    for group in groups:
        extras = tuple(
            Storage(engine, extra.extent) if isinstance(extra, Spec) else prepacked(extra, group.inputs[extra.source])
            for extra in plans[group].extras
        )
        steps.append(_Step(plans[group], group.semantics, group.inputs, group.outputs, extras))
        for view in steps[-1].written:
            fresh.pop(view.storage, None)
    return steps, list(packed.values())


def _order(steps: list[_Step]) -> None:
    """Sort steps into levels whose members do not depend on each other, so that one barrier serves them all."""
    written_at: dict[Storage, int] = {}
    used_at: dict[Storage, int] = {}
    for step in steps:
        targets = [view.storage for view in step.written]
        waits = [*(written_at.get(storage, 0) for storage in step.storages), *(used_at.get(s, 0) for s in targets)]
        step.level = 1 + max(waits, default=0)
        written_at.update(dict.fromkeys(targets, step.level))
        used_at.update({storage: max(step.level, used_at.get(storage, 0)) for storage in step.storages})
    # The next step overlaps only a plan's last dispatch, so long plans go first.
    steps.sort(key=lambda step: (step.level, -len(step.plan.dispatches)))


def _lifetimes(
    engine: Engine, steps: Sequence[_Step], slots: Sequence[Storage], kept: Set[Storage], by_level: bool
) -> Lifetimes:
    """Of the storage that has no memory. Counted in steps they are shorter, but then reuse may cost a barrier."""
    spans, time = {storage: [0, 0] for storage in slots}, 0
    for step in steps:
        time = step.level if by_level else time + 1
        for storage in step.storages:
            spans.setdefault(storage, [time, time])[1] = time
    return {
        storage: arena.Lifetime(engine.footprint(storage.nbytes), first, time if storage in kept else last)
        for storage, (first, last) in spans.items()
        if storage.address == NOWHERE
    }


def _hints(lifetimes: Lifetimes) -> list[arena.Lifetime]:
    return [arena.Lifetime(sizes.hint(one.size), one.first, one.last) for one in lifetimes.values()]


def _place(
    engine: Engine, lifetimes_of: Callable[[bool], Lifetimes], limit: float
) -> tuple[Lifetimes, list[int], list[tuple[int, int]]]:
    """The first way that takes at most `limit` bytes, or else the smallest: its lifetimes, arenas and places."""
    largest = min(arena.MAX_ARENA, engine.device.limits.allocation // 2)
    tried = []
    for by_level in (True, False):
        examples = _hints(lifetimes := lifetimes_of(by_level))
        needed, places = arena.place(examples, largest)
        if limit < sum(needed) and limit <= largest:
            needed, places = arena.squeeze(examples, int(limit)) or (needed, places)
        tried.append((lifetimes, needed, places))
        if sum(needed) <= limit:
            break
    return min(tried, key=lambda way: sum(way[1]))


def _economize(
    engine: Engine, groups: Sequence[Group], plans: dict[Group, Plan], slots: Sequence[Storage], kept: Set[Storage]
) -> float:
    """Plan again, with less room, the groups whose scratch would raise the peak. Returns the bytes to aim for."""
    by_group = {group: _Step(plans[group], (), group.inputs, group.outputs, ()) for group in groups}
    _order(steps := list(by_group.values()))
    at_steps, at_levels = (arena.live(_hints(_lifetimes(engine, steps, slots, kept, by))) for by in (False, True))
    peak = max(at_steps)
    for group, step in by_group.items():
        scratch = sum(sizes.hint(extra.extent) for extra in step.plan.extras if isinstance(extra, Spec))
        room = max(_WITH_SCRATCH * peak - min(at_levels[min(step.level, len(at_levels) - 1)], peak), _LEAST_ROOM)
        if scratch > room:
            plans[group] = make_plan(engine, group.contract, step.plan.inputs, workspace_limit=room)
    return max(_IN_ALL * peak, _LEAST_ROOM)
