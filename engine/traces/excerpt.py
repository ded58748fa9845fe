"""Writes one group of a trace as a trace of its own."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, BinaryIO

from pumice.engine.traces.archive import ArchiveWriter, encode
from pumice.engine.traces.reader import Contents
from pumice.engine.traces.schema import plain
from pumice.engine.traces.work import Group

_APART = 1 << 32  # between the made-up addresses, so that no two operands overlap


def write_excerpt(contents: Contents, group: Group, file: BinaryIO) -> None:
    """Only the bytes that its tensors span are stored. The group must have its inputs."""
    archive, plan = ArchiveWriter(file), group.plan

    def add(device: int | None, *events: Any) -> None:
        archive.add_events(encode({"device": device, "time": 0, "events": events}).encode())

    add(None, ("about", plain(contents.about)))
    commands = tuple(dataclasses.replace(command, kernel=i) for i, command in enumerate(plan.commands))
    origins = [
        (i, member.serial, member.forward.serial if member.forward else 2**62 if member.is_backward else -1)
        for i, member in enumerate(group.members)
    ]
    slots = len(plan.inputs) + len(plan.outputs) + len(plan.extras)
    events: list[Any] = [
        ("device", plain(group.device)),
        *(("kernel", plain(group.kernels[command.kernel])) for command in plan.commands),
        *(("source", plain(member.source)) for member in group.members),
        ("plan", plain(dataclasses.replace(plan, commands=commands))),
        ("launch", 0, origins, [slot * _APART for slot in range(slots)]),
    ]
    for kind, layouts, stored in ("inputs", plan.inputs, group.inputs), ("outputs", plan.results, group.outputs):
        if stored is not None:
            memories = contents.memories([layout.spec() for layout in layouts], stored)
            events.append((kind, [(archive.add_tensor(memory), 0) for memory in memories]))
    if group.times is not None and group.device.tick:
        ticks = itertools.accumulate((round(seconds / group.device.tick) for seconds in group.times), initial=0)
        events.append(("times", 0, [(0, 0)], 0, list(ticks), group.barriers))
    add(0, *events)
    add(None, ("end", None))
    archive.finish()
