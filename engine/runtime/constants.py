"""What a compiled graph computes from weights once, and again only after a write to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.storage import Storage, View
from pumice.engine.lowering.plan import Plan, Prepack
from pumice.engine.runtime.engine import Engine


class Constants:
    """Making it gives memory to the hoisted nodes' results, and an address to each Storage in `prepacked`."""

    def __init__(
        self,
        engine: Engine,
        hoisted: Sequence[SemanticDispatch],
        prepacked: Mapping[Storage, tuple[Prepack, View | None]],
    ) -> None:
        self.epoch = -1  # the engine's, when they were last brought up to date
        self._engine = engine
        self._hoisted = {node: engine.plan(node.contract, [view.spec for view in node.inputs]) for node in hoisted}
        self._versions: dict[SemanticDispatch, list[int]] = {}
        self._memory = [_lend(engine.allocate(y.storage.nbytes), y.storage) for node in hoisted for y in node.outputs]
        self._prepacked = []
        with engine.queue.lock:
            for storage, (prepack, source) in prepacked.items():
                # Eager calls and other graphs share the packed weight.
                packed = engine.prepacked(prepack, source := source or engine.nothing)
                self._prepacked.append((prepack, source, packed))
                _lend(packed.storage, storage)

    def plans(self) -> list[Plan]:
        """They must be linked before the first `refresh`."""
        return [*self._hoisted.values(), *(prepack.plan for prepack, _, _ in self._prepacked)]

    def refresh(self) -> None:
        """The caller holds the queue's lock."""
        engine = self._engine
        for node, plan in self._hoisted.items():
            if (versions := [view.storage.version for view in node.inputs]) != self._versions.get(node):
                engine.launch(plan, node.inputs, node.outputs, node.parts or (node,))
                for view in node.outputs:
                    view.storage.touch()
                for view in node.inputs:
                    view.storage.watched = True
                self._versions[node] = versions
        for prepack, source, packed in self._prepacked:
            engine.prepack(prepack, source, packed)
            source.storage.watched = True
        self.epoch = engine.epoch


def _lend(owner: Storage, borrower: Storage) -> Storage:
    borrower.address = owner.address
    return owner
