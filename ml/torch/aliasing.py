"""Makes writes in place mean what they do in PyTorch, and drops the steps that nothing needs.

Most writes, such as `out += identity`, change a tensor that nothing reads again, and become plain operators. For the
others it matters which tensors share memory. Pumice has other layouts and leaves out copies, so around a tensor that
is really written, the steps are told to copy exactly where PyTorch does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.torch.graph import Slot, Step, TorchGraph, matrices_in, slots_in
from pumice.ml.torch.table import implements

WRITE = "pumice.write"


@implements(WRITE)
def write(target: Any, value: Any) -> Any:
    for part, new in zip(matrices_in(target), matrices_in(value), strict=True):
        part.copy_(new)
    return target


implements("pumice.rebind")(lambda target, value: value)


@implements("pumice.before_write")
def before_write(x: Any) -> Any:
    """The operand of an operator in place, whose gradient may need it as it was."""
    return x.clone() if autograd.mode.enabled and isinstance(x, Matrix) else x


def settle(graph: TorchGraph, floats: Collection[int]) -> None:
    """`floats` are the slots that hold Python floats."""
    roots, written = _find_writes(graph)
    for step in graph.steps:
        if roots[step.slot] in written:
            step.sharing = "new" if step.view_of is None else "view"
        elif step.view_of is None and any(roots.get(slot, slot) in written for slot in step.operands()):
            step.sharing = "apart"
    graph.written = written - roots.keys()
    _drop_unused(graph)
    _hold_back_floats(graph.steps, floats)


def _statistics(step: Step) -> list[int]:
    """The running ones that a norm moves."""
    return list(slots_in(step.args[3:5])) if step.op in ("batch_norm", "instance_norm") and step.args[5] else []


def _find_writes(graph: TorchGraph) -> tuple[dict[int, int], set[int]]:
    """For each result, the value that owns its memory; and the owners that are really written."""
    last = {slot: i for i, step in enumerate(graph.steps) if "sym_" not in step.op for slot in step.operands()}
    last.update(dict.fromkeys(slots_in(graph.results), len(graph.steps)))
    roots: dict[int, int] = {}
    needed_until: dict[int, int] = defaultdict(int)
    written, untracked, made = set[int](), set[int](), dict[Slot, Step]()
    for place, step in enumerate(graph.steps):
        root = step.slot if step.view_of is None else roots.get(step.view_of, step.view_of)
        if step.op == WRITE:
            # Under no_grad() the target keeps its history, which a new value would not have.
            if root in roots and needed_until[root] <= place and (step.learns or step.view_of in untracked):
                step.op, step.view_of, root = "pumice.rebind", None, step.slot
                if (copy := made.get(step.args[0])) is not None:
                    copy.op, copy.args = "pumice.rebind", [None, *copy.args]
            else:
                written.add(root)
            made.pop(step.args[0], None)
        elif step.op == "pumice.before_write":
            made[step.args[0]] = step
        written.update(roots.get(slot, slot) for slot in _statistics(step))
        if not step.learns and (step.view_of is None or step.view_of in untracked):
            untracked.add(step.slot)
        roots[step.slot] = root
        needed_until[root] = max(needed_until[root], last.get(step.slot, 0))
    return roots, written


def _drop_unused(graph: TorchGraph) -> None:
    """Assertions are about values that the host has read, so they stay only if it reads any."""

    def needed(keeps_assertions: bool) -> list[Step]:
        steps, live = [], set(slots_in(graph.results))
        for step in reversed(graph.steps):
            has_effect = step.op == WRITE or _statistics(step) or (keeps_assertions and step.op == "_assert_scalar")
            if step.slot in live or has_effect:
                step.frees = tuple({*step.operands(), step.slot} - live)
                live.update(step.operands())
                steps.append(step)
        graph.constants = {slot: x for slot, x in constants.items() if slot in live}
        return steps[::-1]

    constants = graph.constants
    steps = needed(False)
    graph.steps = needed(True) if any(step.waits for step in steps) else steps


def _hold_back_floats(steps: Sequence[Step], floats: Collection[int]) -> None:
    """A compiled stage would be recorded again for each value of a float that it is given, so its readers stay out."""
    made, earlier = set[int](), set[int]()
    for step in steps:
        step.waits = step.waits or not earlier.isdisjoint(step.operands())
        made.update([step.slot] if step.slot in floats else [])
        if step.waits:
            earlier |= made
