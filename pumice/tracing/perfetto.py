"""`pumice export --perfetto`: Chrome trace JSON, with a track of operators and one of kernels for each engine."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

from pumice.engine.traces.reader import Contents
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Group
from pumice.ml.io.files import atomic_write
from pumice.tracing.reports import Written, signature, target

_OPERATORS, _KERNELS = 1, 2


def export(contents: Contents, path: str | os.PathLike[str]) -> Written:
    with atomic_write(target(contents, path)) as file:
        file.write(b'{"displayTimeUnit":"ns","traceEvents":[')
        for i, event in enumerate(_events(contents)):
            file.write(b",\n" * bool(i) + json.dumps(event, allow_nan=False).encode())
        file.write(b"]}\n")
    return Written((os.fspath(path),))


def _events(contents: Contents) -> Iterator[dict[str, Any]]:
    processes = {id(device): number for number, device in enumerate(contents.devices, 1)}
    for device in contents.devices:
        about = {"ph": "M", "pid": processes[id(device)]}
        yield {**about, "name": "process_name", "args": {"name": device.name}}
        for track, name in (_OPERATORS, "operators"), (_KERNELS, "kernels"):
            yield {**about, "tid": track, "name": "thread_name", "args": {"name": name}}
    for group in contents.groups:
        process, first = processes[id(group.device)], group.members[0]
        details = {
            "dispatch": group.index,
            "members": list(map(signature, group.members)),
            "module": first.module,
            "source": str(first.source),
            "forward": first.forward and first.forward.index,
            "variants": [tuned.name for tuned in group.plan.tuning],
            "measured": group.measured,
        }
        yield _span(group.name, "operator", process, _OPERATORS, group.start, sum(group.times or ()), details)
        yield from _kernels(group, process)


def _kernels(group: Group, process: int) -> Iterator[dict[str, Any]]:
    for record in group.dispatches:
        details = {
            "dispatch": group.index,
            "workgroups": record.workgroups,
            "barrier": record.barrier,
            "push_constants": plain(record.push_constants),
        }
        start = group.start if record.start is None else record.start
        yield _span(record.kernel, "kernel", process, _KERNELS, start, record.seconds or 0, details)


def _span(
    name: str, category: str, process: int, track: int, start: float, seconds: float, details: dict[str, Any]
) -> dict[str, Any]:
    """Both ends are rounded to the nanosecond, so that neighbours that touch do not overlap."""
    first, last = round(start * 1e9), round((start + seconds) * 1e9)
    times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
    return {"ph": "X", "name": name, "cat": category, "pid": process, "tid": track, **times, "args": details}
