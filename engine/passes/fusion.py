"""Merges the nodes that one kernel can compute: chains of pointwise operators, and a root with its neighbours.

A root is a product, a convolution or the like. The pointwise nodes after it become its epilogue, and are applied as it
stores. A concat before it becomes its prologue: the root reads the concat's inputs where they lie. So does pointwise
work that is no other root's epilogue, which is then applied as the root loads.
"""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace

from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import Format
from pumice.engine.ir.formulas import is_fixed
from pumice.engine.ir.fused import MAX_PARTS, Fused, Part
from pumice.engine.ir.graph import Graph
from pumice.engine.ir.sizes import all_same
from pumice.engine.ir.spec import FLOAT16, FLOAT64, INT8, UINT8
from pumice.engine.ir.storage import Storage, View

MAX_OPERANDS = 7  # that the pointwise parts of a group read from memory


def fuse(graph: Graph) -> Graph:
    """An output of the graph, or a value that two groups read, still reaches memory."""
    read_later = {view.storage for node in graph.nodes for view in node.inputs}
    return replace(
        graph, nodes=_Fuser(graph.nodes, graph.kept()).groups(), hoisted=_Fuser(graph.hoisted, read_later).groups()
    )


def merged(members: Sequence[SemanticDispatch]) -> SemanticDispatch:
    """The members are in order, and each but the last has one output, which only later members read."""
    if len(members) == 1:
        return members[0]
    inputs = _outside_inputs(members)
    values = [*inputs, *(member.outputs[0] for member in members[:-1])]
    parts = [
        Part(member.contract, tuple(next(i for i, v in enumerate(values) if v.same(view)) for view in member.inputs))
        for member in members
    ]
    return replace(members[-1], contract=Fused(tuple(parts)), inputs=tuple(inputs), parts=tuple(members))


def _outside_inputs(members: Sequence[SemanticDispatch]) -> list[View]:
    inside = {member.outputs[0].storage for member in members[:-1]}
    views = (view for member in members for view in member.inputs if view.storage not in inside)
    return list({(view.storage, view.spec, view.base): view for view in views}.values())


def _is_narrowed(node: SemanticDispatch) -> bool:
    return node.narrowing is not None and node.outputs[0].dtype == FLOAT16


class _Fuser:
    def __init__(self, dispatches: Sequence[SemanticDispatch], kept: Set[Storage]) -> None:
        self.dispatches, self.kept = dispatches, kept
        self.maker: dict[Storage, int] = {}
        self.readers: dict[Storage, list[int]] = defaultdict(list)
        self.writers: dict[Storage, list[int]] = defaultdict(list)  # in place
        self.depth: list[int] = []
        self.grown: dict[int, list[int]] = {}  # groups that were offered as a prologue, by their last member
        for i, dispatch in enumerate(dispatches):
            self.depth.append(1 + max((self.depth[j] for j in self.makers(i)), default=0))
            for view in dispatch.inputs:
                self.readers[view.storage].append(i)
            for view in dispatch.outputs:
                if dispatch.contract.writes:
                    self.writers[view.storage].append(i)
                else:
                    self.maker[view.storage] = i

    def makers(self, i: int) -> list[int]:
        return [self.maker[view.storage] for view in self.dispatches[i].inputs if view.storage in self.maker]

    def groups(self) -> tuple[SemanticDispatch, ...]:
        taken: set[int] = set()
        groups = []
        for last in reversed(range(len(self.dispatches))):
            if last not in taken:
                is_pointwise = self.dispatches[last].contract.fusion == "pointwise"
                members = (self.grown.get(last) or self.grow(last)) if is_pointwise else [last]
                members = [*self.prologue(members), *members]
                taken.update(members)
                groups.append(merged([self.dispatches[i] for i in members]))
        return tuple(reversed(groups))

    def grow(self, last: int) -> list[int]:
        """Latest first, so that all of a candidate's readers have had their chance to join."""
        members, roots, shape = [last], [], self.dispatches[last].outputs[0].shape
        waiting = sorted({-i for i in self.makers(last)})
        seen = set(waiting)
        while waiting:
            i = -heapq.heappop(waiting)
            dispatch = self.dispatches[i]
            fits = dispatch.contract.fusion in ("pointwise", "root") and all_same(dispatch.outputs[0].shape, shape)
            if not (fits and self.can_move(i, members)):
                continue
            if dispatch.contract.fusion == "root":
                roots.append(i)
            elif len(members) < MAX_PARTS and len(self.operands([i, *members])) <= MAX_OPERANDS:
                members.insert(0, i)
                for new in {-j for j in self.makers(i)} - seen:
                    seen.add(new)
                    heapq.heappush(waiting, new)
        if not (roots and is_fixed([self.dispatches[i].contract for i in members])):
            return members  # An epilogue's numbers are compiled in, so a symbolic one would be specialized.
        # The deepest root is the one that the group would wait for anyway.
        for i in sorted(roots, key=lambda i: -self.depth[i]):
            root, final = self.dispatches[i], self.dispatches[last]
            made = root.outputs[0]
            operands = [view.spec for view in self.operands(members) if not view.same(made)]
            fits = (
                len(final.outputs) == 1
                and not final.contract.writes
                and all_same(final.outputs[0].strides, made.strides)
            )
            if fits and self.keeps_precision(made, members) and root.contract.takes_epilogue(made.spec, operands):
                return [i, *members]
        return members

    def prologue(self, members: Sequence[int]) -> list[int]:
        """The join or the pointwise chain, if any, that only the group's root reads, and that it can compute itself."""
        root = self.dispatches[members[0]]
        if root.contract.fusion != "root" or (i := self.maker.get(root.inputs[0].storage)) is None:
            return []
        maker, inputs = self.dispatches[i], [view.spec for view in root.inputs]
        is_offered = maker.contract.fusion in ("join", "pointwise") and len(self.readers[root.inputs[0].storage]) == 1
        if not (is_offered and self.can_move(i, members)):
            return []
        if maker.contract.fusion == "join":
            return [i] if root.contract.takes_prologue([view.spec for view in maker.inputs], *inputs) else []
        chain = self.grown[i] = self.grow(i)
        final = self.dispatches[members[-1]]
        is_possible = (
            self.dispatches[chain[0]].contract.fusion == "pointwise"
            and root.contract.takes_pointwise_prologue([view.spec for view in self.operands(chain)], *inputs)
            and is_fixed([self.dispatches[j].contract for j in chain])
            and all(self.can_move(j, [*chain, *members]) for j in chain)
            and (not _is_narrowed(maker) or _is_narrowed(final))  # or nothing would watch the prologue for overflow
        )
        return chain if is_possible else []

    def keeps_precision(self, made: View, members: Sequence[int]) -> bool:
        """A root's kernel sums in one type, and stores its own dtype, a float that GLSL has, or from integers bytes."""
        dtypes = [self.dispatches[i].outputs[0].dtype for i in members]
        is_float = dtypes[-1].kind == "f" and (dtypes[-1] == made.dtype or not isinstance(dtypes[-1], Format))
        stores = is_float or (made.dtype.kind == "i" and dtypes[-1] in (INT8, UINT8))
        return stores and all((dtype == FLOAT64) == (made.dtype == FLOAT64) for dtype in dtypes if dtype.kind == "f")

    def operands(self, members: Sequence[int]) -> list[View]:
        return _outside_inputs([self.dispatches[i] for i in members])

    def can_move(self, i: int, members: Sequence[int]) -> bool:
        """Whether dispatch i can run at the last member's place, with its result left in registers."""
        dispatch, last = self.dispatches[i], members[-1]
        made = dispatch.outputs[0]
        if len(dispatch.outputs) > 1 or made.storage in self.kept or made.storage in self.writers:
            return False
        for reader in self.readers[made.storage]:
            views = [view for view in self.dispatches[reader].inputs if view.storage is made.storage]
            if reader not in members or not all(view.same(made) for view in views):
                return False
        for view in dispatch.inputs:
            writers = self.writers.get(view.storage, [])
            if (at := bisect.bisect(writers, i)) < len(writers):
                writer = writers[at]
                # The last member may write the very element that it has just read, but no other.
                if writer < last or (writer == last and not any(map(view.same, self.dispatches[last].outputs))):
                    return False
        return True
