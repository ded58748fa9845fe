"""Control flow inside a graph: branches, loops, and sizes that depend on data.

Each is one node, a HostStep. Its body is a compiled function of its own, so a body whose sizes change from turn to turn
has a few recordings, as any function has. A body is given what it needs as operands: it may use weights from outside,
but no Matrix or size that the enclosing function has computed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.hooks.locations import new_origin
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.graph import HostStep
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import View
from pumice.ml.core import autograd
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.copies import in_order
from pumice.ml.transforms import nests
from pumice.ml.transforms.function import CompiledFunction, Continuation
from pumice.ml.transforms.tracer import MatrixTracer

Body = Callable[..., Sequence[Matrix]]


def loop(count: int, body: Body, carried: Sequence[Matrix], *operands: Any, while_first: bool = False) -> list[Matrix]:
    """`carried = body(i, carried, *operands)` for each i below `count`, which may be symbolic.

    The carried values keep their shapes and dtypes. With `while_first`, the loop also ends once the first of them is
    false, which costs a wait in each turn.
    """
    if context.tracer is None:
        return take_turns(count, body, carried, *operands, while_first=while_first)
    return loop_node(count, CompiledFunction(body), carried, *operands, while_first=while_first)


def loop_node(count: int, body: Body, carried: Sequence[Matrix], *operands: Any, while_first: bool) -> list[Matrix]:
    """As `loop` under a tracer, for a body that is compiled already. It is called as it is in each turn."""
    return _add(_Loop, (count, list(carried), operands), carried, (body,), while_first)


def branch(condition: Matrix, then: Body, otherwise: Body, *operands: Any) -> list[Matrix]:
    """`then(*operands)` if the condition is true, and else `otherwise(*operands)`, whose results have the same shapes.

    The host waits for the condition. For one that depends on sizes alone, use Python's `if`.
    """
    if (outer := context.tracer) is None:
        return list((then if condition.item() else otherwise)(*operands))
    try:
        like = _results_like(then, operands)
    except (ValueError, IndexError):  # A side may be wrong for operands that never take it.
        like = _results_like(otherwise, operands)
    outer.use(condition.engine)
    return _add(_Branch, (condition, operands), like, (CompiledFunction(then), CompiledFunction(otherwise)))


def _results_like(body: Body, operands: Any) -> Sequence[Matrix]:
    """Traces the body only to learn the shapes of its results."""
    with MatrixTracer().active() as tracer:
        leaves = nests.Leaves()
        layout = leaves.flatten(operands)
        stand_ins = [Matrix(tracer.input(x.engine, x._spec)) for x in leaves.matrices]
        return body(*nests.rebuild(layout, stand_ins, leaves.numbers))


def with_host_work(work: Callable[[Any], Any], given: Any, rest: CompiledFunction, *operands: Any) -> None:
    """End the graph: call `work(given)` on the host, and give the result of `rest(*what that returns, *operands)`.

    The work may read Matrices, and call compiled functions whose results have sizes that nothing could foresee. The
    ints that it returns are arguments of `rest`, so those that vary become its symbolic sizes.
    """
    _add(_ReadSizes, (given, operands), (), (rest,), work)


def take_turns(
    count: int, body: Callable[..., Sequence[Any]], carried: Sequence[Any], *operands: Any, while_first: bool = False
) -> list[Any]:
    """What a loop does when it runs. Called as host work, it may carry anything, and of other shapes in each turn."""
    for i in range(count):
        if while_first and not carried[0].item():
            break
        carried = body(i, list(carried), *operands)
    return list(carried)


@dataclass(frozen=True, eq=False)
class _Step(HostStep):
    layout: nests.Layout  # of its operands
    functions: tuple[Any, ...]
    setting: Any

    def operands(self, inputs: Sequence[View], numbers: Sequence[int]) -> Any:
        return nests.rebuild(self.layout, list(map(Matrix, inputs)), numbers)

    def bodies(self) -> Iterable[str]:
        compiled = (function for function in self.functions if isinstance(function, CompiledFunction))
        return (str(executable.graph) for function in compiled for executable in function.graphs())


class _Loop(_Step):
    name = "loop"

    def run(self, inputs: Sequence[View], numbers: Sequence[int], like: Sequence[Spec]) -> list[View]:
        count, carried, operands = self.operands(inputs, numbers)
        results = take_turns(count, self.functions[0], carried, *operands, while_first=self.setting)
        return _as_outputs("loop: every turn", results, like, inputs)


class _Branch(_Step):
    name = "branch"

    def run(self, inputs: Sequence[View], numbers: Sequence[int], like: Sequence[Spec]) -> list[View]:
        condition, operands = self.operands(inputs, numbers)
        return _as_outputs("branch: both sides", self.functions[not condition.item()](*operands), like, inputs)


class _ReadSizes(_Step):
    name, is_last = "read_sizes", True

    def run(self, inputs: Sequence[View], numbers: Sequence[int], like: Sequence[Spec]) -> Continuation:
        given, operands = self.operands(inputs, numbers)
        return Continuation(self.functions[0], (*self.setting(given), *operands))


def _as_outputs(subject: str, results: Sequence[Matrix], like: Sequence[Spec], inputs: Sequence[View]) -> list[View]:
    """The later regions take each for new memory with the Spec that was recorded."""
    if (got := [(y.dtype, y.shape) for y in results]) != (wanted := [(spec.dtype, spec.shape) for spec in like]):
        raise ValueError(f"{subject} must give the same dtypes and shapes, but give {wanted} and {got}")
    taken, views = {view.storage for view in inputs}, []
    for y, spec in zip(results, like, strict=True):
        views.append(in_order(y.detach(), spec.order(), copy=y._spec is not spec or y._view.storage in taken)._view)
        taken.add(y._view.storage)
    return views


def require_no_gradient(name: str, matrices: Iterable[Matrix]) -> None:
    if autograd.mode.enabled and any(x.requires_grad for x in matrices):
        raise NotImplementedError(f"{name} has no gradient inside a capture. Call it under no_grad().")


def _add(
    kind: type[_Step], operands: Any, like: Sequence[Matrix], functions: tuple[Any, ...], setting: Any = None
) -> list[Matrix]:
    tracer, leaves = context.tracer, nests.Leaves()
    layout = leaves.flatten(operands)
    require_no_gradient(kind.name, leaves.matrices)
    tracer.note_used(leaves.matrices)
    inputs = tuple(x._view for x in leaves.matrices)
    outputs = tuple(tracer.new(y.engine, y._spec.like()) for y in like)
    tracer.nodes.append(
        SemanticDispatch(kind(tuple(leaves.numbers), layout, functions, setting), inputs, outputs, new_origin())
    )
    return list(map(Matrix, outputs))
