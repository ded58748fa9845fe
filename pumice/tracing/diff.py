"""`pumice diff`: where two traces part, in structure or in value, and where their times differ most."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.spec import Array
from pumice.engine.traces.checking import first_wrong, within
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Group
from pumice.tracing import judging
from pumice.tracing.check import limits_for
from pumice.tracing.reports import Finding, Report, duration, notes, signature

_CHANGES = 10


@dataclass(frozen=True)
class Difference:
    kind: str  # "structure" or "value"
    problem: str
    a: Finding | None  # none where that trace has ended
    b: Finding | None


@dataclass(frozen=True)
class TimeChange:
    """Summed over every call of one operator, with one signature, in one module."""

    contract: str
    module: str
    inputs: str
    dispatch: int  # the first of them in A
    calls: int
    a: float
    b: float


@dataclass(frozen=True)
class DiffReport(Report):
    first: Difference | None
    compared_values: bool
    time_changes: tuple[TimeChange, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.first is None

    def lines(self) -> Iterator[str]:
        if self.first is None:
            yield "The same structure" + (
                ", and the same values within rounding." if self.compared_values else ". Values need data in both."
            )
        else:
            yield f"First difference, in {self.first.kind}: {self.first.problem}"
            for name, side in ("A", self.first.a), ("B", self.first.b):
                yield from (line for i, line in enumerate(side.lines(name) if side else ()) if i != 1)
        yield from self.notes
        if self.time_changes:
            yield from ("", "Largest changes in time", f"{'A':>12} {'B':>12} {'change':>8} {'calls':>6}  operator")
        for one in self.time_changes:
            share = f"{one.b / one.a - 1:+.0%}" if one.a else ""
            name = f"#{one.dispatch} {one.contract}({one.inputs}) {one.module}".rstrip()
            yield f"{duration(one.a):>12} {duration(one.b):>12} {share:>8} {one.calls:>6}  {name}"


def diff(a: Contents, b: Contents) -> DiffReport:
    first, with_values = None, a.about.data and b.about.data
    for one, other in itertools.zip_longest(_in_program_order(a), _in_program_order(b)):
        kind, problem = "structure", _structure(one, other)
        if problem is None and with_values and one and other:
            kind, problem = "value", _values(a, one, b, other)
        if problem:
            sides = [Finding.of(group, problem) if group else None for group in (one, other)]
            first = Difference(kind, problem, sides[0], sides[1])
            break
    return DiffReport(first, with_values, _time_changes(a, b), (*notes(a), *notes(b)))


def _in_program_order(contents: Contents) -> Iterator[Group]:
    """Within a captured graph, the order of independent work depends on the device."""
    for run, groups in itertools.groupby(contents.groups, lambda group: group.run):
        yield from sorted(groups, key=lambda group: 0 if run is None else group.members[-1].serial)


def _structure(a: Group | None, b: Group | None) -> str | None:
    if a is None or b is None:
        return "A ends here, and B goes on" if a is None else "B ends here, and A goes on"
    if a.name != b.name:
        return f"A runs {a.name}, and B runs {b.name}"
    for one, other in zip(a.members, b.members, strict=False):
        kinds = [[(x.dtype, x.shape) for x in (*side.inputs, *side.outputs)] for side in (one, other)]
        if kinds[0] != kinds[1] or plain(one.attributes) != plain(other.attributes):
            return f"A runs {signature(one)}, and B runs {signature(other)}"
        if one.version != other.version:
            return f"A has version {one.version} of {one.contract}, and B has version {other.version}"
    wiring = [(len(side.plan.inputs), [part.operands for part in side.plan.parts]) for side in (a, b)]
    return None if wiring[0] == wiring[1] else f"the parts of {a.name} are given other operands"


def _values(a: Contents, one: Group, b: Contents, other: Group) -> str | None:
    """Says how the values differ by more than the differences of the inputs explain."""
    if one.outputs is None or other.outputs is None:
        return (
            None if one.outputs == other.outputs else f"{'A' if one.outputs is None else 'B'} ends before its results"
        )
    stored = [(side.inputs, side.outputs, side.plan.inputs, side.plan.results) for side in (one, other)]
    if stored[0] == stored[1]:
        return None
    with judging.blamed(a, one):
        (inputs_a, outputs_a), (inputs_b, outputs_b) = judging.values(a, one), judging.values(b, other)
        for number, (x, y) in enumerate(zip(inputs_a, inputs_b, strict=True)):
            if not (one.makers[number] and other.makers[number]) and not (same := _equal(x, y)).all():
                return _described(f"input {number}, which came from outside the trace,", x, y, same)
        if all(_equal(x, y).all() for x, y in zip(outputs_a, outputs_b, strict=True)):
            return None
        limits_a = limits_for(a, one, inputs_a)
    with judging.blamed(b, other):
        limits_b = limits_for(b, other, inputs_b)
        for number, (x, y) in enumerate(zip(outputs_a, outputs_b, strict=True)):
            dtype = one.plan.results[number].dtype
            if limits_a is None or limits_b is None:
                same = judging.alike(x, y, dtype)
            else:
                (want_a, room_a), (want_b, room_b) = limits_a[number], limits_b[number]
                drift = np.abs(finite(want_a) - finite(want_b))
                both_right = within(x, want_a, room_a) & within(y, want_b, room_b)
                same = both_right | judging.alike(x, y, dtype, drift + room_a + room_b)
            if not same.all():
                return _described(f"output {number}", x, y, same)
    return None


def _equal(x: Array, y: Array) -> Array:
    return np.asarray((x == y) | (np.isnan(x) & np.isnan(y)))


def _described(name: str, x: Array, y: Array, same: Array) -> str:
    count, at = first_wrong(same)
    return f"{name} differs in {count}; at {list(at)} it is {x[at]!s} in A and {y[at]!s} in B"


def _time_changes(a: Contents, b: Contents) -> tuple[TimeChange, ...]:
    """Dispatches are matched by operator, module and inputs, so a difference in structure affects no others."""
    sides: list[dict[tuple[str, str, str], list[Group]]] = [{}, {}]
    for side, contents in zip(sides, (a, b), strict=True):
        for group in contents.groups:
            if group.times is not None:
                first = group.members[0]
                side.setdefault((group.name, first.module, ", ".join(map(str, first.inputs))), []).append(group)
    changes = []
    for key, groups in sides[0].items():
        if pairs := list(zip(groups, sides[1].get(key, ()), strict=False)):
            seconds = [sum(group.seconds or 0 for group in side) for side in zip(*pairs, strict=True)]
            changes.append(TimeChange(*key, groups[0].index, len(pairs), seconds[0], seconds[1]))
    changes.sort(key=lambda change: -abs(change.b - change.a))
    return tuple(change for change in changes[:_CHANGES] if change.a != change.b)
