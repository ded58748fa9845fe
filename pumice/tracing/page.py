"""`pumice view`: a trace as one page. The files in viewer/ draw it, and put the trace's text only in text nodes."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import os
import string
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from pumice.engine.traces.archive import TraceError
from pumice.engine.traces.checking import within
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.records import Layout
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Group, Stored
from pumice.ml.io.files import atomic_write
from pumice.tracing import judging, pictures
from pumice.tracing.check import check, limits_for
from pumice.tracing.reports import Written, notes, signature, target
from pumice.tracing.show import operator_times

_ALL_PIXELS, _MOST_PIXELS, _FEWEST_PIXELS = 12_000_000, 65_536, 64
_ERROR_MAPS = 16
_PER_PICTURE = 4096  # bytes, besides its pixels


def write_page(contents: Contents, path: str | os.PathLike[str], checked: bool) -> Written:
    path = target(contents, path)
    folder = Path(__file__).with_name("viewer")
    page, style, script = ((folder / name).read_text("utf-8") for name in ("page.html", "style.css", "viewer.js"))
    # With no "<" in it, nothing in the data can end its element.
    data = json.dumps(_Describer(contents).describe(checked), separators=(",", ":"), allow_nan=False)
    text = string.Template(page).substitute(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        data=data.replace("<", "\\u003c"),
    )
    with atomic_write(path) as file:
        file.write(text.encode())
    return Written((str(path),))


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


class _Table:
    """Things that many dispatches share, each described once."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable, describe: Callable[[], Any]) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.rows)
            self.rows.append(describe())
        return self._numbers[key]


class _Describer:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.plans, self.kernels, self.sources, self.tensors = _Table(), _Table(), _Table(), _Table()
        self.numbers = {group: number for number, group in enumerate(contents.groups)}
        tensors = {
            pair
            for group in contents.groups
            for layouts, stored in ((group.plan.inputs, group.inputs), (group.plan.results, group.outputs))
            for pair in zip(layouts, stored or (), strict=False)
        }
        self.pixels = min(max(_ALL_PIXELS // max(len(tensors), 1), _FEWEST_PIXELS), _MOST_PIXELS)
        pictured = sum(_PER_PICTURE + min(layout.size, self.pixels) * 6 for layout, _ in tensors)
        contents.require(pictured + 2048 * len(contents.groups), "its page")

    def describe(self, checked: bool) -> dict[str, Any]:
        contents = self.contents
        remarks, findings = list(notes(contents)), []
        if checked and contents.about.data:
            try:
                findings = self.findings()
                remarks += [] if findings else ["check found nothing wrong."]
            except TraceError as error:  # The rest is still worth seeing.
                remarks.append(f"Not checked: {error}".replace(str(contents.path), contents.path.name))
        flagged = {finding["group"] for finding in findings[:_ERROR_MAPS]}
        groups = [self.group(group, self.numbers[group] in flagged) for group in contents.groups]
        return {
            "name": contents.path.name,
            "about": plain(contents.about),
            "devices": plain(contents.devices),
            "notes": remarks,
            "operators": plain(operator_times(contents)),
            "findings": findings,
            "groups": groups,
            **{name: getattr(self, name).rows for name in ("plans", "kernels", "sources", "tensors")},
        }

    def findings(self) -> list[dict[str, Any]]:
        contents, found = self.contents, []
        report = check(contents)
        titled = [("Wrong" if i else "First wrong", finding) for i, finding in enumerate(report.wrong)]
        if report.first_non_finite:
            titled.insert(1, ("First NaN or infinity", report.first_non_finite))
        titled += [("Unfinished", report.unfinished)] if report.unfinished else []
        for i, (title, finding) in enumerate(titled):
            group, maps = contents.dispatches[finding.dispatch].group, []
            if i < _ERROR_MAPS and any(finding is one for one in report.wrong):
                with judging.blamed(contents, group):
                    inputs, outputs = judging.values(contents, group)
                    limits = limits_for(contents, group, inputs) or []
                    rights = [within(got, *limit) for got, limit in zip(outputs, limits, strict=True)]
                    maps = [pictures.error_map(right, _MOST_PIXELS) for right in rights if not right.all()]
            found.append({"group": self.numbers[group], "title": title, "problem": finding.problem, "maps": maps})
        return found

    def group(self, group: Group, flagged: bool) -> dict[str, Any]:
        described = {
            **self.launch(group),
            "index": group.index,
            "sources": [self.sources.number(m.source, functools.partial(plain, m.source)) for m in group.members],
            "forwards": [member.forward and member.forward.index for member in group.members],
            "makers": [[self.numbers[maker] for maker in makers] for makers in group.makers],
            "packings": [self.launch(packing) for packing in group.packings],
            "run": group.run,
            "inputs": self.pictured(group, group.plan.inputs, group.inputs, flagged),
            "outputs": self.pictured(group, group.plan.results, group.outputs, flagged),
        }
        return {key: value for key, value in described.items() if value is not None}

    def launch(self, group: Group) -> dict[str, Any]:
        return {
            "plan": self.plans.number(group.plan, lambda: self.plan(group)),
            "times": group.times and [round(seconds * 1e6, 3) for seconds in group.times],
            "barriers": group.barriers,
            "measured": group.measured,
        }

    def plan(self, group: Group) -> dict[str, Any]:
        plan = group.plan

        def kernel(number: int) -> int:
            record = group.kernels[number]
            return self.kernels.number(id(record), lambda: plain(record))

        return {
            "name": plan.name,
            "members": [f"{signature(member)}, version {member.version}" for member in group.members],
            "inputs": list(map(str, plan.inputs)),
            "outputs": list(map(str, plan.results)),
            "commands": [{**plain(command), "kernel": kernel(command.kernel)} for command in plan.commands],
            "tuning": plain(plan.tuning),
            "flops": plan.flops,
            "bytes": plan.bytes,
        }

    def pictured(
        self, group: Group, layouts: Sequence[Layout], stored: Sequence[Stored] | None, flagged: bool
    ) -> list[int] | None:
        if stored is None:
            return None
        pixels = _MOST_PIXELS if flagged else self.pixels

        def number(layout: Layout, where: Stored) -> int:
            def describe() -> dict[str, Any]:
                with judging.blamed(self.contents, group):
                    return pictures.summary(self.contents.values([layout], [where])[0], pixels)

            return self.tensors.number((layout, where, pixels), describe)

        return list(map(number, layouts, stored))
