"""The autograd tape: operators leave Nodes, and `propagate` walks them from the newest to the oldest."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pumice.engine.hooks.context import TOP, context
from pumice.engine.hooks.locations import scope_named, user_location
from pumice.engine.ir.dispatch import Origin
from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.spec import Spec
from pumice.ml.core import copy_on_write
from pumice.ml.core.matrix import Matrix

Gradients = Sequence[Matrix | None]


class _Mode(threading.local):
    enabled = True


mode = _Mode()
_numbers = itertools.count()


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Record no gradients on this thread inside the block. Also a decorator."""
    outer, mode.enabled = mode.enabled, False
    try:
        yield
    finally:
        mode.enabled = outer


class Rule:
    """The gradient of an operator or a view."""

    name: ClassVar[str]
    saves: ClassVar[tuple[int, ...]] = ()  # the inputs that `backward` may read
    saves_outputs: ClassVar[bool] = False
    # A write in place to a saved value makes `backward` fail. A rule that saves a value which PyTorch's does not must
    # allow the write, and sets this: its saved values are then copied before one.
    survives_writes: ClassVar[bool] = False

    def backward(self, node: Node) -> Gradients:
        """Return a gradient for each input that `node.needs`, computed with other operators.

        Each may be broadcast to a larger shape, or have another float dtype; `propagate` sums and converts it.
        """
        raise NotImplementedError(f"{self.name} has no gradient. Call it under no_grad(), or on detach()ed inputs.")

    def runs_user_code(self) -> bool:
        """Whether `backward` may. If not, its dispatches all have the line that started the backward pass."""
        return not type(self).__module__.startswith("pumice.")


class Selection(Rule):
    """The gradient of a part of one input, such as a slice. Its `backward` gives a new Matrix."""

    def add_to(self, total: Matrix, grad: Matrix) -> None:
        """Add the part's gradient in place, so that taking a Matrix apart costs no more than its size."""
        raise NotImplementedError


class Node:
    __slots__ = ("_saved", "grads", "needs", "number", "origin", "rule", "sources", "specs")

    def __init__(self, rule: Rule, inputs: Sequence[Matrix], outputs: Sequence[Matrix]) -> None:
        self.rule = rule
        self.number = next(_numbers)
        self.origin: Origin | None = None  # that of the forward dispatch; set under a capture or a trace
        self.specs: list[Spec] = []
        self.needs: list[bool] = []
        # For each input, this is the input if it is a leaf, or else the node that made it. Holding other inputs would
        # keep their memory from being freed.
        self.sources: list[Matrix | tuple[Node, int] | None] = []
        self.grads: list[Matrix | None] = [None] * len(outputs)  # the outputs' gradients, set during `backward`
        saved: dict[int, tuple[Matrix, int]] = {}
        for i, x in enumerate(inputs):
            self.specs.append(x._view.spec)
            self.needs.append(x._requires_grad)
            self.sources.append(None if not x._requires_grad else x if x._node is None else (x._node, x._which))
            if i in rule.saves:
                saved[i] = Matrix(x._view), x._view.storage.version
        for which, y in enumerate(outputs):
            if rule.saves_outputs:
                saved[~which] = Matrix(y._view), y._view.storage.version
            if y._view.spec.dtype.kind == "f":
                y._requires_grad, y._node, y._which = True, self, which
        self._saved: dict[int, tuple[Matrix, int]] | None = saved
        if rule.survives_writes:
            for value, _ in saved.values():
                copy_on_write.add(value)

    @property
    def grad(self) -> Matrix:
        """The gradient of the first output."""
        assert self.grads[0] is not None
        return self.grads[0]

    def input(self, i: int) -> Matrix:
        assert self._saved is not None
        value, version = self._saved[i]
        if value._view.storage.version != version:
            which = f"input {i}" if i >= 0 else "result"
            raise RuntimeError(
                f"backward: {self.rule.name} needs its {which}, {value._spec}, as it was, but that has been written "
                "in place since. Write to a clone(), or call backward before the write."
            )
        return value

    def output(self, i: int = 0) -> Matrix:
        return self.input(~i)

    def saved_values(self) -> list[Matrix]:
        return [value for value, _ in (self._saved or {}).values()]

    def overwrite(self, values: Sequence[Matrix]) -> None:
        """Count these saved values as written, though their memory stays as it is."""
        if self._saved and not self.rule.survives_writes:
            for i, (value, _) in self._saved.items():
                if any(value is one for one in values):
                    self._saved[i] = value, -1

    def move_output(self, target: Matrix) -> None:
        """Note that the only output was written into `target`, so that a later write there changes the output."""
        if self._saved and self.rule.saves_outputs:
            self._saved[~0] = Matrix(target._view), target._view.storage.version
            if self.rule.survives_writes:
                copy_on_write.add(self._saved[~0][0])

    def free(self) -> None:
        """Drop the saved values. A node that saved none stays usable, as a view of a weight must for the next step."""
        if self._saved:
            self._saved, self.sources = None, []


class CaptureBoundary(Rule):
    """Marks a captured function's results, whose history stayed inside it."""

    name = "capture"

    def backward(self, node: Node) -> Gradients:
        raise CaptureError(
            "backward cannot pass through a captured function from outside. "
            "Call backward inside the captured function, or call the function without pm.capture."
        )


def _fitted(grad: Matrix, spec: Spec) -> Matrix:
    """Sum a gradient over the axes that were broadcast, and convert it to the input's dtype."""
    if grad.shape != spec.shape:
        padded = (1,) * (grad.ndim - spec.rank) + spec.shape
        if axes := [axis for axis, n in enumerate(padded) if n != grad.shape[axis]]:
            grad = grad.sum(axes, keepdims=True)
        grad = grad.reshape(spec.shape)
    return grad if grad.dtype == spec.dtype else grad.astype(spec.dtype)


def propagate(result: Matrix, grad: Matrix, retain_graph: bool) -> list[tuple[Matrix, Matrix]]:
    """Run the backward pass, and return each leaf that the result came from with its gradient."""
    waiting: list[tuple[int, Node]] = []
    arrived: dict[Node, list[Matrix | None]] = {}
    leaves: dict[int, tuple[Matrix, Matrix]] = {}
    private: set[int | tuple[Node, int]] = set()  # the sources whose gradient so far nothing else holds

    def key(source: Matrix | tuple[Node, int]) -> int | tuple[Node, int]:
        return id(source) if isinstance(source, Matrix) else source

    def so_far(source: Matrix | tuple[Node, int]) -> Matrix | None:
        if isinstance(source, Matrix):
            return leaves[id(source)][1] if id(source) in leaves else None
        return arrived[source[0]][source[1]] if source[0] in arrived else None

    def send(source: Matrix | tuple[Node, int], grad: Matrix) -> None:
        if (earlier := so_far(source)) is not None:
            grad = earlier + grad
            private.add(key(source))
        if isinstance(source, Matrix):
            leaves[id(source)] = source, grad
            return
        node, which = source
        if node not in arrived:
            arrived[node] = [None] * len(node.grads)
            heapq.heappush(waiting, (-node.number, node))
        arrived[node][which] = grad

    def gradients(node: Node) -> Gradients:
        if isinstance(node.rule, Selection) and (source := node.sources[0]) is not None:
            if key(source) in private and (total := so_far(source)) is not None:
                node.rule.add_to(total, node.grad)
                return ()
            private.add(key(source))
        return node.rule.backward(node)

    position = context.position
    scope, forward, line = position.scope, position.forward, None
    with no_grad():
        send(result if result._node is None else (result._node, result._which), grad)
        while waiting:
            _, node = heapq.heappop(waiting)
            if node._saved is None:
                raise RuntimeError(
                    f"backward: the tape was freed at {node.rule.name} by an earlier backward. "
                    "Compute the result again, or pass retain_graph=True to the first call."
                )
            try:
                node.grads = arrived.pop(node)
                if node.origin is not None:  # a backward has the module path of its forward
                    (_, _, _, path), position.forward, _ = node.origin
                    line = line or user_location(path)[:3]
                    position.scope = scope_named(TOP, path, None if node.rule.runs_user_code() else line)
                for source, spec, one in zip(node.sources, node.specs, gradients(node), strict=False):
                    if source is not None and one is not None:
                        send(source, _fitted(one, spec))
            finally:
                node.grads, position.scope, position.forward = [None] * len(node.grads), scope, forward
            if not retain_graph:
                node.free()
    return list(leaves.values())
