"""Groups SemanticDispatches that one kernel can do together: pointwise chains, and an anchor with its neighbours."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.fused import MAX_PARTS, Fused, Part
from pumice.engine.ir.sizes import all_same
from pumice.engine.ir.spec import FLOAT64
from pumice.engine.ir.storage import Storage, View

MAX_OPERANDS = 7  # that the pointwise parts of a group read from memory


@dataclass(frozen=True, eq=False)
class Group:
    """What becomes one launch."""

    contract: Contract
    semantics: tuple[SemanticDispatch, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]  # the new ones


def group_of(members: Sequence[SemanticDispatch]) -> Group:
    """The members are in order, and each but the last has one output, which only later members read."""
    last = members[-1]
    outputs = () if last.contract.writes else last.outputs
    if len(members) == 1:
        return Group(last.contract, (last,), last.inputs, outputs)
    inputs = _outside_inputs(members)
    values = [*inputs, *(member.outputs[0] for member in members[:-1])]
    parts = [
        Part(member.contract, tuple(next(i for i, v in enumerate(values) if v.same(view)) for view in member.inputs))
        for member in members
    ]
    return Group(Fused(tuple(parts)), tuple(members), tuple(inputs), outputs)


def _outside_inputs(members: Sequence[SemanticDispatch]) -> list[View]:
    inside = {member.outputs[0].storage for member in members[:-1]}
    views = (view for member in members for view in member.inputs if view.storage not in inside)
    return list({(view.storage, view.spec, view.base): view for view in views}.values())


def fuse(dispatches: Sequence[SemanticDispatch], kept: Set[Storage]) -> list[Group]:
    """Groups in an order that gives the same results. Whatever is `kept`, or read twice, still reaches memory."""
    return _Fuser(dispatches, kept).groups()


class _Fuser:
    def __init__(self, dispatches: Sequence[SemanticDispatch], kept: Set[Storage]) -> None:
        self.dispatches, self.kept = dispatches, kept
        self.maker: dict[Storage, int] = {}
        self.readers: dict[Storage, list[int]] = defaultdict(list)
        self.writers: dict[Storage, list[int]] = defaultdict(list)  # in place
        self.depth: list[int] = []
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

    def groups(self) -> list[Group]:
        taken: set[int] = set()
        groups = []
        for root in reversed(range(len(self.dispatches))):
            if root not in taken:
                members = self.grow(root) if self.dispatches[root].contract.fusion == "pointwise" else [root]
                members = [*self.join_before(members), *members]
                taken.update(members)
                groups.append(group_of([self.dispatches[i] for i in members]))
        return groups[::-1]

    def grow(self, root: int) -> list[int]:
        """Latest first, so that all of a candidate's readers have had their chance to join."""
        members, anchors, shape = [root], [], self.dispatches[root].outputs[0].shape
        waiting = sorted({-i for i in self.makers(root)})
        seen = set(waiting)
        while waiting:
            i = -heapq.heappop(waiting)
            dispatch = self.dispatches[i]
            fits = dispatch.contract.fusion in ("pointwise", "root") and all_same(dispatch.outputs[0].shape, shape)
            if not (fits and self.can_move(i, members)):
                continue
            if dispatch.contract.fusion == "root":
                anchors.append(i)
            elif len(members) < MAX_PARTS and len(self.operands([i, *members])) <= MAX_OPERANDS:
                members.insert(0, i)
                for new in {-j for j in self.makers(i)} - seen:
                    seen.add(new)
                    heapq.heappush(waiting, new)
        # The deepest anchor is the one that the group would wait for anyway.
        for i in sorted(anchors, key=lambda i: -self.depth[i]):
            anchor, last = self.dispatches[i], self.dispatches[root]
            made = anchor.outputs[0]
            operands = [view.spec for view in self.operands(members) if not view.same(made)]
            fits = (
                len(last.outputs) == 1 and not last.contract.writes and all_same(last.outputs[0].strides, made.strides)
            )
            if fits and self.keeps_precision(made, members) and anchor.contract.takes_epilogue(made.spec, operands):
                return [i, *members]
        return members

    def join_before(self, members: Sequence[int]) -> list[int]:
        """The join, if any, that only the group's anchor reads, and that it can do without."""
        anchor = self.dispatches[members[0]]
        if anchor.contract.fusion != "root" or (i := self.maker.get(anchor.inputs[0].storage)) is None:
            return []
        join = self.dispatches[i]
        if join.contract.fusion != "join" or len(self.readers[join.outputs[0].storage]) > 1:
            return []
        parts, inputs = ([view.spec for view in one.inputs] for one in (join, anchor))
        return [i] if self.can_move(i, members) and anchor.contract.takes_prologue(parts, *inputs) else []

    def keeps_precision(self, made: View, members: Sequence[int]) -> bool:
        """An anchor's kernel sums in one type, and stores a float."""
        dtypes = [self.dispatches[i].outputs[0].dtype for i in members]
        return dtypes[-1].kind == "f" and all(
            (dtype == FLOAT64) == (made.dtype == FLOAT64) for dtype in dtypes if dtype.kind == "f"
        )

    def operands(self, members: Sequence[int]) -> list[View]:
        return _outside_inputs([self.dispatches[i] for i in members])

    def can_move(self, i: int, members: Sequence[int]) -> bool:
        """Whether dispatch i can run at the root's place, with its result left in registers."""
        dispatch, root = self.dispatches[i], members[-1]
        made = dispatch.outputs[0]
        if len(dispatch.outputs) > 1 or made.storage in self.kept or made.storage in self.writers:
            return False
        for reader in self.readers[made.storage]:
            views = [view for view in self.dispatches[reader].inputs if view.storage is made.storage]
            if reader not in members or not all(view.same(made) for view in views):
                return False
        for view in dispatch.inputs:
            for writer in self.writers.get(view.storage, ()):
                # The root may write the very element that it has just read, but no other.
                if i < writer < root or (writer == root and not any(map(view.same, self.dispatches[root].outputs))):
                    return False
        return True
