"""`pumice replay`: lowers each recorded dispatch for a device here, and runs it on the recorded inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pumice.engine.ir.fused import Fused
from pumice.engine.ir.spec import Array
from pumice.engine.traces.checking import describe_error, first_wrong, within
from pumice.engine.traces.contracts import rebuild
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.work import Group
from pumice.engine.vulkan.devices import Device
from pumice.tracing import judging, rerun
from pumice.tracing.reports import Finding, Report, counted, listed, notes


@dataclass(frozen=True)
class ReplayReport(Report):
    device: str
    recorded_on: tuple[str, ...]
    against: str  # "recording" or "reference"
    replayed: int  # semantic dispatches
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def lines(self) -> Iterator[str]:
        yield from listed("First difference", self.findings)
        yield from self.notes
        count = counted(len(self.findings), "difference") if self.findings else "no difference"
        yield (
            f"Replayed {counted(self.replayed, 'dispatch')} from {' and '.join(self.recorded_on) or 'no device'} on "
            f"{self.device}: {count} from the {self.against}."
        )


def replay(
    contents: Contents, device: int | str | Device | None, allow_kernels: bool, reference: bool, same_variants: bool
) -> ReplayReport:
    judging.require_data(contents, "replay")
    groups = [group for group in contents.groups if group.inputs is not None]
    contracts = {}
    for plan, group in {group.plan: group for group in groups[::-1]}.items():  # refuse before anything runs
        with judging.blamed(contents, group), judging.ceiling(contents):
            contracts[plan] = rebuild(plan, allow_kernels)
    findings: list[Finding] = []
    with rerun.engine_for(contents, device) as engine:
        for group in groups:
            if same_variants:
                rerun.force_variants(engine, group)
            with judging.blamed(contents, group):
                (inputs, recorded), contract = judging.values(contents, group), contracts[group.plan]
                # First, so that operands that make no sense together fail in NumPy and not on the device.
                limits = judging.limits_of(contents, group, contract, inputs)
                replayed = rerun.run(engine, contents, contract, rerun.recorded_inputs(engine, contents, group))
                if limits is not None and (reference or not recorded):
                    problem = describe_error(replayed, limits)
                else:
                    problem = _difference(group, replayed, recorded, limits)
                member = None
                if problem and not findings and limits is not None and isinstance(contract, Fused):
                    member = rerun.first_wrong_member(engine, contents, group, contract)
            if problem:
                findings.append(Finding.of(group, problem, member))
    return ReplayReport(
        engine.device.name,
        tuple(dict.fromkeys(one.name for one in contents.devices)),
        "reference" if reference else "recording",
        sum(len(group.members) for group in groups),
        tuple(findings),
        notes(contents),
    )


def _difference(
    group: Group, replayed: Sequence[Array], recorded: Sequence[Array], limits: judging.Limits | None
) -> str | None:
    """Each side may use the contract's whole allowance, in opposite directions."""
    for number, (here, there) in enumerate(zip(replayed, recorded, strict=False)):
        dtype = group.plan.results[number].dtype
        if limits is None:
            same = judging.alike(here, there, dtype)
        else:
            want, room = limits[number]
            right_here, right_there = within(here, want, room), within(there, want, room)
            same = judging.alike(here, there, dtype, 2 * room) | (right_here & right_there)
        if not same.all():
            count, at = first_wrong(same)
            text = f"output {number} differs in {count}; at {list(at)} it is {here[at]!s} here, and was {there[at]!s}"
            if limits is None:
                return text
            blame = "the recording is" if right_here[at] else "this device is" if right_there[at] else "both are"
            return f"{text}. The reference is {want[at]!s}, so {blame} wrong"
    return None
