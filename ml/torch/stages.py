"""Cuts a graph at the steps for which the host waits, so that each stretch between them can be compiled."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pumice.ml.torch.graph import Slot, TorchGraph, slots_in

_FEWEST = 3  # operators in a compiled stage. Fewer cost less as they are.


@dataclass(eq=False)
class Stage:
    graph: TorchGraph
    takes: Sequence[int]  # the slots of its arguments
    held: Sequence[int]  # those of the weights and constants that it reads
    gives: Sequence[int] = ()  # those of its results, unless they are the whole graph's
    frees: Sequence[int] = ()  # the arguments that no later stage reads
    is_compiled: bool = True


def _reads(graph: TorchGraph) -> set[int]:
    """The values from outside."""
    read = {*slots_in(graph.results), *(slot for step in graph.steps for slot in step.operands())}
    return read - {step.slot for step in graph.steps}


def whole(graph: TorchGraph, inputs: Sequence[int]) -> Stage:
    return Stage(graph, inputs, sorted(_reads(graph).difference(inputs)))


def cut(graph: TorchGraph, held: Collection[int]) -> list[Stage]:
    """`held` are the slots of the weights and constants."""
    stages, needed = list[Stage](), set[int]()
    runs = [(waits, list(steps)) for waits, steps in itertools.groupby(graph.steps, lambda step: step.waits)]
    for waits, steps in reversed(runs):
        gives = [step.slot for step in steps if step.slot in needed]
        part = replace(graph, steps=steps, results=list(map(Slot, gives)) if stages else graph.results)
        reads = _reads(part)
        takes = sorted(reads.difference(held))
        work = sum(step.dtype is not None and step.view_of is None for step in steps)
        frees = sorted(set(takes) - needed)
        stages.append(Stage(part, takes, sorted(reads - set(takes)), gives, frees, not waits and work >= _FEWEST))
        needed.update(takes)
    return stages[::-1]
