"""`pumice check`: each recorded result against its contract's reference, on the recorded inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.engine.traces.checking import describe_error, first_wrong
from pumice.engine.traces.contracts import has_user_code, rebuild
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Group
from pumice.tracing import judging
from pumice.tracing.reports import Finding, Report, counted, listed, notes


@dataclass(frozen=True)
class CheckReport(Report):
    checked: int  # semantic dispatches
    wrong: tuple[Finding, ...]
    first_non_finite: Finding | None
    unfinished: Finding | None  # it was running when the trace ended
    unchecked: tuple[int, ...]  # users' own kernels, which have no reference
    device_lost: bool
    notes: tuple[str, ...]

    @property
    def first_wrong(self) -> Finding | None:
        return self.wrong[0] if self.wrong else None

    @property
    def ok(self) -> bool:
        return not (self.wrong or self.first_non_finite or self.device_lost)

    def json(self) -> dict[str, Any]:
        return {**super().json(), "first_wrong": plain(self.first_wrong)}

    def lines(self) -> Iterator[str]:
        yield from listed("First wrong", self.wrong)
        if self.first_non_finite:
            yield from self.first_non_finite.lines("First NaN or infinity")
        if self.unfinished:
            yield from self.unfinished.lines("Unfinished")
        yield from self.notes
        if self.unchecked:
            yield f"Not checked: {counted(len(self.unchecked), 'dispatch')} of a user's kernel, with no reference."
        wrong = counted(len(self.wrong), "wrong result") if self.wrong else "no wrong result"
        yield f"Checked {counted(self.checked, 'dispatch')} against float64 references: {wrong}."


def check(contents: Contents) -> CheckReport:
    judging.require_data(contents, "check")
    checked, wrong, unchecked = 0, [], []
    non_finite = unfinished = None
    for group in contents.groups:
        if group.inputs is None or group.outputs is None:
            unfinished = unfinished or Finding.of(group, "the trace ends before its results")
            continue
        with judging.blamed(contents, group):
            inputs, outputs = judging.values(contents, group)
            if non_finite is None and (problem := _turns_non_finite(group, inputs, outputs)):
                non_finite = Finding.of(group, problem)
            if (limits := limits_for(contents, group, inputs)) is None:
                unchecked.append(group.index)
                continue
            checked += len(group.members)
            if problem := describe_error(outputs, limits):
                tainted = "" if all(np.isfinite(x).all() for x in inputs) else " (an input holds NaN or infinity)"
                wrong.append(Finding.of(group, problem + tainted))
    lost = contents.lost is not None
    return CheckReport(checked, tuple(wrong), non_finite, unfinished, tuple(unchecked), lost, notes(contents))


def limits_for(contents: Contents, group: Group, inputs: Sequence[Array]) -> judging.Limits | None:
    return None if has_user_code(group.plan) else judging.limits_of(contents, group, rebuild(group.plan), inputs)


def _turns_non_finite(group: Group, inputs: Sequence[Array], outputs: Sequence[Array]) -> str | None:
    """Says where a dispatch made a NaN or infinity. One that it was given, as in a mask, does not count."""
    if all(np.isfinite(y).all() for y in outputs):
        return None
    given = [*inputs, np.array([n for part in group.plan.parts for n in _floats(tuple(part.attributes.values()))])]
    if any(np.isnan(x).any() for x in given):
        return None
    had_infinity = any(np.isinf(x).any() for x in given)
    for number, y in enumerate(outputs):
        if not (fine := ~np.isnan(y) if had_infinity else np.isfinite(y)).all():
            count, at = first_wrong(fine)
            made = (
                "no input holds NaN, but output {} does"
                if had_infinity
                else "its inputs are finite, but output {} is not"
            )
            return f"{made.format(number)}, in {count}; at {list(at)} it is {y[at]!s}"
    return None


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, tuple):
        for item in value:
            yield from _floats(item)
    elif value in ("inf", "-inf", "nan") or (isinstance(value, float) and not math.isfinite(value)):
        yield float(value)
