"""The gradient of a torch.autograd.Function, which is the trace of its own backward."""

from collections.abc import Sequence
from typing import Any

from pumice.engine.hooks.context import context
from pumice.engine.ir.spec import Spec
from pumice.ml.core.autograd import Node, Rule, mode
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import creation
from pumice.ml.torch.table import implements


class _OwnBackward(Rule):
    name, survives_writes = "autograd.Function", True

    def __init__(self, body: Any, problem: str, kept: Sequence[Any], outputs: Sequence[Spec]) -> None:
        """The Matrices among `kept` are the node's first inputs."""
        self._body, self._problem, self._outputs = body, problem, outputs
        self._others = {i: x for i, x in enumerate(kept) if not isinstance(x, Matrix)}
        self.saves = tuple(range(len(kept) - len(self._others)))  # type: ignore[misc]

    def backward(self, node: Node) -> list[Matrix | None]:
        if self._body is None:
            raise NotImplementedError(
                f"backward: {self._problem}. Write it with plain operators and detach(), or freeze what comes before."
            )
        kept = [node.input(i) for i in self.saves]
        engine = next(grad.engine for grad in node.grads if grad is not None)
        grads = [
            creation.zeros(spec.shape, spec.dtype, engine=engine) if grad is None else grad
            for grad, spec in zip(node.grads, self._outputs, strict=True)
        ]
        for i, x in self._others.items():
            kept.insert(i, x)
        written = self._body.written  # Other nodes may have the same gradients and saved values.
        grads = [grad.clone() for grad in grads] if 0 in written else grads
        kept = [x.clone() if slot in written else x for slot, x in enumerate(kept, 1)]
        outer, context.engine = context.engine, engine  # for the operators that have no operand
        try:
            return [*[None] * len(self.saves), *self._body(grads, *kept)]
        finally:
            context.engine = outer


implements("pumice.begin_backward")(lambda outputs: [creation.zeros((), y.dtype).expand(y.shape) for y in outputs])


@implements("pumice.own_gradient")
def own_gradient(
    outputs: Sequence[Matrix], inputs: Sequence[Matrix], body: Any, kept: Sequence[Any], problem: str
) -> list[Matrix]:
    """The results of a Function.

    `body` takes the list of their gradients and then `kept`, and gives those of the inputs. It is None if the backward
    could not be converted, and `problem` then says why.
    """
    results = [y.detach() for y in outputs]
    if mode.enabled and any(x.requires_grad for x in inputs):
        saved = [x.detach() for x in kept if isinstance(x, Matrix)]
        Node(_OwnBackward(body, problem, kept, [y._spec for y in results]), [*saved, *inputs], results)
    return results
