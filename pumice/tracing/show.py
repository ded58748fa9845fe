"""`pumice show`: the operators and their kernels as a tree, and the time by operator."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pumice.engine.traces.reader import Contents
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import ComputeRecord, Group
from pumice.tracing.reports import Report, counted, duration, notes, signature


@dataclass(frozen=True)
class OperatorTime:
    operator: str  # fused groups count as operators of their own
    calls: int
    seconds: float | None
    tflops: float | None
    gb_per_second: float | None


def operator_times(contents: Contents) -> list[OperatorTime]:
    by_name: dict[str, list[Group]] = {}
    for group in contents.groups:
        by_name.setdefault(group.name, []).append(group)
    rows = []
    for name, groups in by_name.items():
        timed = [group for group in groups if group.times is not None]
        seconds = sum(group.seconds or 0 for group in timed)
        tflops = sum(group.plan.flops for group in timed) / seconds / 1e12 if seconds else None
        bandwidth = sum(group.plan.bytes for group in timed) / seconds / 1e9 if seconds else None
        rows.append(OperatorTime(name, len(groups), seconds if timed else None, tflops, bandwidth))
    return sorted(rows, key=lambda row: -(row.seconds or 0))


class ShowReport(Report):
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.operators = operator_times(contents)

    def lines(self, tree: bool = True) -> Iterator[str]:
        contents, about = self._contents, self._contents.about
        yield (
            f"{contents.path.name}: {counted(len(contents.dispatches), 'dispatch')}, "
            f"{'with' if about.data else 'without'} data; Pumice {about.pumice} on {about.system}, {about.created}"
        )
        for device in contents.devices:
            yield f"{device.name}: {device.vendor}, {device.kind}, driver {device.driver}"
        for device, verdict in contents.verdicts:
            if verdict.outcome != "passed":
                subject = f"{device.name}: self-check of {verdict.feature} in {verdict.path}"
                yield f"{subject}: {verdict.outcome} ({verdict.detail})"
        yield from notes(contents)
        if tree:
            yield ""
            yield from self._tree()
        total = sum(row.seconds or 0 for row in self.operators)
        yield from ("", f"{'time':>11} {'share':>6} {'calls':>7} {'TFLOP/s':>9} {'GB/s':>9}  operator")
        for row in self.operators:
            rates = f"{row.tflops:>9.3g} {row.gb_per_second:>9.4g}" if row.seconds else f"{'':>19}"
            share = (row.seconds or 0) / (total or 1)
            yield f"{duration(row.seconds):>11} {share:>6.1%} {row.calls:>7,} {rates}  {row.operator}"

    def _tree(self) -> Iterator[str]:
        above: list[str] = []
        for group in self._contents.groups:
            path = [] if group.run is None else [f"captured graph, run {group.run}"]
            path += [name for name in group.members[0].module.split(".", 16) if name]
            shared = sum(above[:depth] == path[:depth] for depth in range(1, len(path) + 1))
            yield from ("  " * depth + path[depth] for depth in range(shared, len(path)))
            above, indent = path, "  " * len(path)
            for member in group.members:
                source = member.source
                fused = "+ " if member is not group.members[0] else ""
                link = f"  backward of #{member.forward.index}" if member.forward else "  backward" * member.is_backward
                where = f"{os.path.basename(source.file)}:{source.line}"
                yield f"{indent}{fused}#{member.index} {signature(member)}  {where}{link}"
            for record in group.dispatches:
                yield f"{indent}    {_kernel_line(record, group)}"
            for tuned in group.plan.tuning:
                yield f"{indent}    variant {tuned.name}"

    def json(self, tree: bool = True) -> dict[str, Any]:
        contents = self._contents
        summary = {
            "ok": True,
            "version": contents.version,
            **plain(contents.about),
            "complete": contents.complete,
            "notes": list(notes(contents)),
            "devices": plain(contents.devices),
            "verdicts": [{"device": device.name, **plain(verdict)} for device, verdict in contents.verdicts],
            "operators": plain(self.operators),
        }
        if not tree:
            return summary
        plans = {group.plan for group in contents.groups}
        sizes = {plan: len(str(plain(plan))) for plan in plans}
        texts = sum(
            sizes[group.plan] + sum(len(str(plain(member.source))) for member in group.members)
            for group in contents.groups
        )
        contents.require(8 * texts, "listing every dispatch as JSON")
        dispatches = [
            {
                "dispatch": member.index,
                "contract": member.contract,
                "version": member.version,
                "attributes": plain(member.attributes),
                "inputs": plain(member.inputs),
                "outputs": plain(member.outputs),
                **plain(member.source),
                "backward": member.is_backward,
                "forward": member.forward and member.forward.index,
                "group": number,
            }
            for number, group in enumerate(contents.groups)
            for member in group.members
        ]
        groups = [
            {
                "members": [member.index for member in group.members],
                "captured_run": group.run,
                "seconds": group.seconds,
                "measured": group.measured,
                "tuning": plain(group.plan.tuning),
                "dispatches": plain(group.dispatches),
            }
            for group in contents.groups
        ]
        return {**summary, "dispatches": dispatches, "groups": groups}


def _kernel_line(record: ComputeRecord, group: Group) -> str:
    sides = [", ".join(b.name for b in record.bindings if b.access == access) for access in ("read", "write")]
    flags = ["packs weights"] * record.packs + ["after a barrier"] * bool(record.barrier)
    took = ("" if group.measured or record.seconds is None else "about ") + duration(record.seconds)
    grid = "×".join(map(str, record.workgroups))
    return ", ".join([f"kernel {record.kernel}({sides[0]} -> {sides[1]})", f"{grid} workgroups", took, *flags])
