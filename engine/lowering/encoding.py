"""Writes ComputeDispatches in the layout that the bridge's pm_program reads.

A command is a list of 64-bit words, given here as their low and high halves. A half may be a symbolic size, which an
executable fills in at each launch.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from pumice.engine.ir import sizes
from pumice.engine.ir.spec import ceil_divide
from pumice.engine.lowering.plan import Plan
from pumice.engine.vulkan import bridge, splitter
from pumice.engine.vulkan.devices import Device
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.engine.vulkan.pipelines import Pipelines
from pumice.engine.vulkan.queue import SUBMIT_SECONDS, Program
from pumice.shaders.reflection import Interface, magic

# Maps a plan's slot to the program's slot that holds it, and the block and byte offset to add to that address.
Locate: TypeAlias = Callable[[int], tuple[int, int, int]]

_MAX_CUT_TENSORS = 8  # a cut dispatch stores its first workgroup's index where further tensors' shifts would be
_GROUPS_PER_UNIT = 8  # the least workgroups per compute unit in one part of a cut dispatch, to keep the device busy
_RANGES = {"I": (0, 2**32), "i": (-(2**31), 2**31)}


def link(pipelines: Pipelines, plans: Iterable[Plan]) -> None:
    """Give a program to each plan, and to each plan that packs its weights."""
    wanted = {plan: None for plan in plans if plan.program is None}
    wanted = {prepack.plan: None for plan in wanted for prepack in plan.prepacks} | wanted
    pipelines.build(dispatch for plan in wanted for dispatch in plan.dispatches)
    queue = pipelines.queue
    for plan in wanted:
        halves = array("I")
        for dispatch in plan.dispatches:
            dispatch, rows_at_once = _cut(dispatch, plan.seconds, queue.device)
            halves.fromlist(command(pipelines, dispatch, lambda slot: (slot, 0, 0), rows_at_once))
        slots = len(plan.inputs) + len(plan.outputs) + len(plan.extras)
        with queue.lock:
            handle = queue.make(bridge.library().pm_program, halves.buffer_info()[0], len(halves) // 2, slots)
        plan.program = Program(queue, handle, plan.label, plan.seconds, len(plan.dispatches))


def command(pipelines: Pipelines, dispatch: ComputeDispatch, locate: Locate, rows_at_once: int = 0) -> list[Any]:
    pipeline = pipelines.get(dispatch)
    ranges: list[int] = []
    for binding in dispatch.bindings:
        slot, block, start = locate(binding.slot)
        first, width, pitch = binding.stripes
        for offset, size in splitter.pages(binding.offset, binding.size, pipelines.queue.device.limits):
            ranges += slot, first, start + offset, block, size, width, int(binding.access == "write"), pitch
    across, rows, layers = dispatch.workgroups
    push = _push(pipeline.interface, dispatch.push_constants)
    handle = pipeline.handle & 0xFFFFFFFF, pipeline.handle >> 32
    return [*handle, across, 0, rows, 0, layers, rows_at_once, *push, len(ranges) // 8, 0, *ranges]


def _cut(dispatch: ComputeDispatch, seconds: float, device: Device) -> tuple[ComputeDispatch, int]:
    """Lay out a long dispatch as rows of workgroups, and say how many rows one submit may run; 0 means all."""
    if seconds <= SUBMIT_SECONDS or not dispatch.kernel.takes_any_grid() or len(dispatch.bindings) > _MAX_CUT_TENSORS:
        return dispatch, 0
    groups = dispatch.push_constants.get("groups", 0)
    at_once = max(int(groups * SUBMIT_SECONDS / seconds), _GROUPS_PER_UNIT * device.units)
    across = min(at_once, device.limits.grid)
    rows = ceil_divide(groups, across)
    if at_once >= groups or rows > device.limits.grid:
        return dispatch, 0
    # The cut kernel is compiled separately, so that dispatches that are not cut pay nothing for the feature.
    kernel = replace(dispatch.kernel, defines=(*dispatch.kernel.defines, ("IN_PARTS", "1")))
    return replace(dispatch, kernel=kernel, workgroups=(across, rows, 1)), at_once // across


def _push(interface: Interface, values: Mapping[str, Any]) -> list[Any]:
    if all(sizes.are_known(value if isinstance(value, tuple | list) else (value,)) for value in values.values()):
        return array("I", interface.pack(values)).tolist()
    given = {name: tuple(value) if isinstance(value, Sequence) else value for name, value in values.items()}
    words: list[Any] = array("I", interface.pack({name: sizes.hint(v) for name, v in given.items()})).tolist()
    for field in interface.push:
        value = given[field.name]
        if not sizes.are_known(parts := value if type(value) is tuple else (value,)):
            form = "II" if field.format == "divisor" else field.format
            parts = (value, sizes.apply(magic, value)) if field.format == "divisor" else parts
            for offset, word in _words(form, parts):
                words[(field.offset + offset) // 4] = word
    return words


def _words(form: str, parts: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the byte offset and the formula of each 32-bit word that depends on a symbolic size."""
    offsets = [(struct.calcsize("<" + form[:i]), code) for i, code in enumerate(form) if code != "x"]
    for (offset, code), part in zip(offsets, parts, strict=True):
        if code in "fd":
            yield from ((offset + at, sizes.apply(_bits, code, part, at)) for at in range(0, struct.calcsize(code), 4))
        elif code in _RANGES and _RANGES[code][0] <= part < _RANGES[code][1]:
            yield offset, part if isinstance(part, sizes.Size) else int(part)
        else:
            int(part)  # specializes it to its hint, which is in place already


def _bits(code: str, value: float, at: int) -> int:
    return int.from_bytes(struct.pack("<" + code, value)[at : at + 4], "little")
