"""What the commands' results share: how a dispatch is named, as text and as JSON."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pumice.engine.ir.graph import is_blank
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Dispatch, Group

_LISTED = 8  # findings after the first, in text


def printable(text: str) -> str:
    """A name from a trace must not steer the terminal, or pass for a line of the report."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "no time"
    unit, scale = ("s", 1) if abs(seconds) >= 1 else ("ms", 1e3) if abs(seconds) >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.{1 if unit == 'µs' else 2}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def signature(dispatch: Dispatch) -> str:
    attributes = [f"{name}={value}" for name, value in dispatch.attributes.items() if not is_blank(value)]
    shown = ", ".join([*map(str, dispatch.inputs), *(text[:120] for text in attributes)])
    return f"{dispatch.contract}({shown}) -> {', '.join(map(str, dispatch.outputs))}"


class Report:
    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return True

    def lines(self) -> Iterable[str]:
        raise NotImplementedError

    def json(self) -> dict[str, Any]:
        """What the command prints with --json."""
        return {"ok": self.ok, **plain(self)}

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines()))


@dataclass(frozen=True)
class Written(Report):
    files: tuple[str, ...]

    def lines(self) -> Iterator[str]:
        return (f"Wrote {file}" for file in self.files)


def target(contents: Contents, path: str | os.PathLike[str]) -> Path:
    if os.path.exists(path) and os.path.samefile(path, contents.path):
        raise ValueError(f"{path} is the trace itself. Name another file to write.")
    return Path(path)


@dataclass(frozen=True)
class DispatchSummary:
    """A semantic dispatch, and where the program made it."""

    dispatch: int
    contract: str
    signature: str
    module: str
    file: str
    line: int
    text: str
    forward: DispatchSummary | None

    @staticmethod
    def of(dispatch: Dispatch, follow: bool = True) -> DispatchSummary:
        source = dispatch.source
        forward = DispatchSummary.of(dispatch.forward, False) if follow and dispatch.forward else None
        return DispatchSummary(
            dispatch.index,
            dispatch.contract,
            signature(dispatch),
            source.module,
            source.file,
            source.line,
            source.text,
            forward,
        )

    def lines(self) -> Iterator[str]:
        yield f"#{self.dispatch} {self.signature}"
        yield f"    {f'in {self.module}, ' if self.module else ''}at {self.file}:{self.line}  {self.text}".rstrip()
        if one := self.forward:
            yield f"    backward of #{one.dispatch} {one.contract}, at {one.file}:{one.line}  {one.text}".rstrip()


@dataclass(frozen=True)
class Finding:
    """About one launch. `dispatch` is the first of its members, which are several when fused."""

    dispatch: int
    contract: str
    problem: str
    kernels: tuple[str, ...]
    variants: tuple[str, ...]  # as PUMICE_DISABLE takes them
    members: tuple[DispatchSummary, ...]
    culprit: DispatchSummary | None  # the member that first goes wrong, if that is known

    @staticmethod
    def of(group: Group, problem: str, member: int | None = None) -> Finding:
        records = sorted(group.dispatches, key=lambda record: record.packs)
        kernels = tuple(dict.fromkeys(record.kernel + " (packs weights)" * record.packs for record in records))
        variants = tuple(dict.fromkeys(tuned.name for tuned in group.plan.tuning))
        members = tuple(map(DispatchSummary.of, group.members))
        culprit = members[0] if len(members) == 1 else None if member is None else members[member]
        return Finding(group.index, group.name, problem, kernels, variants, members, culprit)

    def lines(self, title: str) -> Iterator[str]:
        inside = (
            self.culprit and len(self.members) > 1 and f"#{self.culprit.dispatch} {self.culprit.contract}, fused in "
        )
        yield f"{title}: {inside or ''}#{self.dispatch} {self.contract}"
        yield f"  {self.problem}"
        variants = f"; variant {', '.join(self.variants)}" if self.variants else ""
        yield f"  kernel {', '.join(self.kernels) or 'none'}{variants}"
        for member in self.members:
            yield from (f"  {line}" for line in member.lines())


def listed(title: str, findings: tuple[Finding, ...]) -> Iterator[str]:
    """The first in full, and the others by number."""
    if findings:
        yield from findings[0].lines(title)
    if rest := findings[1:]:
        names = ", ".join(f"#{finding.dispatch} {finding.contract}" for finding in rest[:_LISTED])
        yield f"After it: {names}" + (f" and {len(rest) - _LISTED:,} more" if len(rest) > _LISTED else "")


def notes(contents: Contents) -> tuple[str, ...]:
    """How the recording ended, if not well."""
    found = [] if contents.complete else [f"{contents.path.name} is cut short: its process or its copying was stopped."]
    if contents.lost:
        found.append(f"The device was lost: {contents.lost}")
    elif contents.error:
        found.append(f"The program raised {contents.error}")
    return tuple(found)
