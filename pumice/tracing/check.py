"""`pumice check`: each recorded result against its contract's reference, on the recorded inputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.fused import Fused
from pumice.engine.ir.spec import Array, Shape
from pumice.engine.traces.checking import describe_error, first_wrong
from pumice.engine.traces.contracts import has_user_code, rebuild
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.records import PartRecord
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Group
from pumice.engine.vulkan.devices import devices
from pumice.tracing import judging, rerun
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
        if self.first_wrong and not self.first_wrong.culprit:
            yield "To tell which of the first group's operators is at fault, check on a device that repeats the fault."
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
    checked, wrong, unchecked = 0, list[Finding](), []
    non_finite = unfinished = None
    for group in contents.groups:
        if group.inputs is None or group.outputs is None:
            unfinished = unfinished or Finding.of(group, "the trace ends before its results")
            continue
        with judging.blamed(contents, group):
            inputs, outputs = judging.values(contents, group)
            non_finite = non_finite or _non_finite_in(contents, group, inputs, outputs)
            if (limits := limits_for(contents, group, inputs)) is None:
                unchecked.append(group.index)
                continue
            checked += len(group.members)
            if problem := describe_error(outputs, limits):
                tainted = "" if all(np.isfinite(x).all() for x in inputs) else " (an input holds NaN or infinity)"
                wrong.append(Finding.of(group, problem + tainted, None if wrong else _wrong_member(contents, group)))
    lost = contents.lost is not None
    return CheckReport(checked, tuple(wrong), non_finite, unfinished, tuple(unchecked), lost, notes(contents))


def limits_for(contents: Contents, group: Group, inputs: Sequence[Array]) -> judging.Limits | None:
    return None if has_user_code(group.plan) else judging.limits_of(contents, group, rebuild(group.plan), inputs)


def _wrong_member(contents: Contents, group: Group) -> int | None:
    """This needs the device and the driver that the trace was made on. The rest of a check needs none."""
    if isinstance(fused := rebuild(group.plan), Fused):
        with contextlib.suppress(RuntimeError, MemoryError):
            for device in devices():
                if (device.name, device.driver) == (group.device.name, group.device.driver):
                    with rerun.engine_for(contents, device) as engine:
                        rerun.force_variants(engine, group)
                        return rerun.first_wrong_member(engine, contents, group, fused)
    return None


def first_non_finite(contents: Contents) -> Finding | None:
    """The same finding as a whole check gives, in far less time."""
    for group in contents.groups:
        with judging.blamed(contents, group):
            if finding := _non_finite_in(contents, group, *judging.values(contents, group)):
                return finding
    return None


def _non_finite_in(
    contents: Contents, group: Group, inputs: Sequence[Array], outputs: Sequence[Array]
) -> Finding | None:
    if (found := _turns_non_finite(group.plan.parts, inputs, outputs)) is None:
        return None
    problem, at = found
    if len(group.members) == 1 or has_user_code(group.plan):
        return Finding.of(group, problem)
    fused = rebuild(group.plan)
    assert isinstance(fused, Fused)
    values = judging.with_parts(contents, fused, fused.specs([one.spec() for one in group.plan.inputs]), inputs)
    # Only the members whose NaN or infinity reaches this element count. Another's may be masked out.
    member, reaching = None, {len(values)}
    for number, part in reversed(list(enumerate(group.plan.parts))):
        if (place := len(inputs) + number) in reaching:
            given, made = [values[i] for i in part.operands], values[place : place + 1] or outputs
            if fused.parts[number].contract.fusion == "pointwise":
                given, made = ([np.broadcast_to(x, made[0].shape)[at] for x in side] for side in (given, made))
            reaching.update(i for i, x in zip(part.operands, given, strict=True) if not np.isfinite(x).all())
            member = number if _turns_non_finite([part], given, made) else member
    # The last member's result is the device's own, which a faulty kernel may have spoilt anywhere.
    if member == len(group.members) - 1 and describe_error(outputs, limits_for(contents, group, inputs) or ()):
        member = None
    return Finding.of(group, problem, member)


def _turns_non_finite(
    parts: Sequence[PartRecord], inputs: Sequence[Array], outputs: Sequence[Array]
) -> tuple[str, Shape] | None:
    """Says where a dispatch made a NaN or infinity. One that it was given, as in a mask, does not count."""
    if all(np.isfinite(y).all() for y in outputs):
        return None
    given = [*inputs, np.array([n for part in parts for n in _floats(tuple(part.attributes.values()))])]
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
            return f"{made.format(number)}, in {count}; at {list(at)} it is {y[at]!s}", at
    return None


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, tuple):
        for item in value:
            yield from _floats(item)
    elif value in ("inf", "-inf", "nan") or (isinstance(value, float) and not math.isfinite(value)):
        yield float(value)
