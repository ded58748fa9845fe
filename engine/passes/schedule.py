"""Lowers a region's nodes to steps, and sorts those into levels, so that one barrier serves a whole level."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.formulas import is_fixed
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.lowering.plan import Plan, Prepack
from pumice.engine.passes.hoist import has_fixed_size


@dataclass(eq=False)
class Step:
    """A plan with its operands. `extras` has an entry for each of the plan's: scratch memory, or a packed weight."""

    plan: Plan
    node: SemanticDispatch | None  # none for the packing of an operand
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]  # the new ones
    extras: tuple[Storage, ...] = ()
    level: int = 0

    @property
    def written(self) -> tuple[View, ...]:
        return self.node.outputs if self.node else self.outputs

    @property
    def storages(self) -> list[Storage]:
        return [*(view.storage for view in (*self.inputs, *self.outputs)), *self.extras]


@dataclass(eq=False)
class Schedule:
    steps: list[Step] = field(default_factory=list)
    # What is packed once, outside the graph: for the Storage that stands for the result, how and from which weight.
    prepacked: dict[Storage, tuple[Prepack, View | None]] = field(default_factory=dict)


def schedule(
    graph: Graph, plans: Mapping[SemanticDispatch, Plan], records: Mapping[SemanticDispatch, View]
) -> Schedule:
    """A weight that the graph leaves alone is packed outside it. Another operand is packed by a step, once a value.

    `records` are the error records of the plans that watch for overflow.
    """
    result, written = Schedule(), graph.written()
    hoisted = {view.storage for node in graph.hoisted for view in node.outputs}
    packed: dict[Storage | None, dict[Hashable, Storage]] = defaultdict(dict)

    def packing_of(prepack: Prepack, source: View | None) -> Storage:
        known, key = packed[source.storage if source else None], (prepack.key, source.base if source else 0)
        if key not in known:
            known[key] = storage = Storage(None, prepack.spec.extent)
            is_weight = source is None or (
                (source.storage.address != NOWHERE or source.storage in hoisted)
                and source.storage not in written
                and has_fixed_size(source)
            )
            if is_weight and is_fixed(prepack.key):
                result.prepacked[storage] = prepack, source
            else:
                result.steps.append(
                    Step(prepack.plan, None, (source,) if source else (), (View(storage, prepack.spec),))
                )
        return known[key]

    for node in graph.nodes:
        extras = tuple(
            Storage(None, extra.extent)
            if isinstance(extra, Spec)
            else packing_of(extra, None if extra.is_constant else node.inputs[extra.source])
            for extra in plans[node].extras
        )
        if node in records:
            extras = (records[node].storage, *extras[1:])
        result.steps.append(Step(plans[node], node, node.inputs, node.results, extras))
        for view in node.outputs:
            packed.pop(view.storage, None)
    result.steps = in_levels(result.steps)
    return result


def in_levels(steps: Sequence[Step]) -> list[Step]:
    """Give each step the lowest level that its operands allow, and sort them by it.

    Steps that each make a slice of one Storage do not wait for one another.
    """
    written_at: dict[Storage, int] = {}
    used_at: dict[Storage, int] = {}
    for step in steps:
        targets, storages = [view.storage for view in step.written], step.storages
        read, changed = (*(view.storage for view in step.inputs), *step.extras), () if step.outputs else targets
        waits = [*(written_at.get(storage, 0) for storage in read), *(used_at.get(storage, 0) for storage in changed)]
        step.level = 1 + max(waits, default=0)
        written_at.update({storage: max(step.level, written_at.get(storage, 0)) for storage in targets})
        used_at.update({storage: max(step.level, used_at.get(storage, 0)) for storage in storages})
    # A step with no operands, such as a fill, would hold its memory from the start. It waits until it is needed.
    needed_at: dict[Storage, int] = {}
    for step in steps:
        for view in step.inputs:
            needed_at[view.storage] = min(step.level, needed_at.get(view.storage, step.level))
    for step in steps:
        if not (step.inputs or step.extras):
            step.level = max(step.level, min(needed_at.get(view.storage, 0) for view in step.outputs) - 1)
    # The next step overlaps only a plan's last dispatch, so long plans go first.
    return sorted(steps, key=lambda step: (step.level, -len(step.plan.dispatches)))
