"""Builds each kernel's pipeline once, and hands plans to the bridge as programs."""

import contextlib
import ctypes as ct
import logging
import math
import os
import threading
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pumice.engine import bridge, splitter
from pumice.engine.devices import Device
from pumice.engine.dispatch import ComputeDispatch
from pumice.engine.plan import Helper, Plan
from pumice.engine.queue import SUBMIT_SECONDS, Program, Queue
from pumice.engine.spec import ceil_divide
from pumice.shaders import cache
from pumice.shaders.kernel import Kernel
from pumice.shaders.reflection import Interface, reflect
from pumice.shaders.shaderc import ShaderError

MAX_SAVED_BYTES = 64 << 20  # a driver's cache only grows, and is read whole at each start
_MAX_CUT_TENSORS = 8  # a cut dispatch keeps its first workgroup where the shifts of any more would be
_GROUPS_PER_UNIT = 8  # in one part of a cut dispatch; fewer would leave the device idle

log = logging.getLogger("pumice")


@dataclass(frozen=True)
class Pipeline:
    handle: int
    interface: Interface


def device_key(device: Device) -> str:
    return f"{device.name} {device.driver}"


def saved_pipelines(device: Device) -> bytes:
    return cache.load("pipelines", device_key(device)) or b""


class Pipelines:
    def __init__(self, queue: Queue, saved_bytes: int) -> None:
        self.built: dict[Kernel, Pipeline] = {}
        self._building: dict[Kernel, threading.Lock] = {}
        self._queue = queue
        self._saved_bytes = saved_bytes

    def link(self, plans: Iterable[Plan]) -> None:
        """Give each plan, and each of its helpers, a program."""
        wanted = {plan: None for plan in plans if plan.program is None}
        wanted = {e.plan: None for plan in wanted for e in plan.extras if isinstance(e, Helper)} | wanted
        self.build(dispatch for plan in wanted for dispatch in plan.dispatches)
        for plan in wanted:
            plan.program = self._program(plan)

    def build(self, dispatches: Iterable[ComputeDispatch]) -> None:
        """Put their kernels in `built`. New ones are compiled side by side."""
        missing = {dispatch.kernel: dispatch for dispatch in dispatches if dispatch.kernel not in self.built}
        if len(missing) > 1:
            # Python starts no workers once the main thread has ended. What is left is built, or fails again, below.
            with contextlib.suppress(RuntimeError):
                from concurrent.futures import ThreadPoolExecutor  # slow to import

                with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1, 16)) as workers:
                    list(workers.map(self._pipeline, missing.values()))
        for dispatch in missing.values():
            self._pipeline(dispatch)

    def _pipeline(self, dispatch: ComputeDispatch) -> Pipeline:
        kernel, built = dispatch.kernel, self.built
        if (pipeline := built.get(kernel)) is None:
            self._queue.require_open()
            with self._building.setdefault(kernel, threading.Lock()):
                pipeline = built[kernel] = built.get(kernel) or self._build(dispatch)
        return pipeline

    def _build(self, dispatch: ComputeDispatch) -> Pipeline:
        kernel, limits = dispatch.kernel, self._queue.device.limits
        log.debug("building the kernel %s", kernel.name)
        spirv = kernel.spirv()
        interface = reflect(spirv)
        for number, writable in interface.writable.items():
            if writable and dispatch.bindings[number].access != "write":
                raise ShaderError(f"{kernel.name} may write {dispatch.bindings[number].name}, which is bound to read")
        if interface.shared_bytes > limits.shared_memory or math.prod(interface.local_size) > limits.invocations:
            raise ShaderError(
                f"{kernel.name} needs {interface.shared_bytes} bytes of shared memory and {interface.local_size} "
                f"invocations; the device allows {limits.shared_memory} and {limits.invocations}"
            )
        counts = array("I", [splitter.page_count(b.size, limits) for b in dispatch.bindings])
        handle = ct.c_uint64()
        self._queue.call_unlocked(
            bridge.library().pm_pipeline,
            spirv,
            len(spirv) // 4,
            *counts.buffer_info(),
            kernel.subgroup,
            ct.byref(handle),
        )
        return Pipeline(handle.value, interface)

    def _cut(self, dispatch: ComputeDispatch, seconds: float) -> tuple[int, int, int] | None:
        """The line of workgroups as rows, of which a submit takes a few: their length, their number, and how many."""
        device, groups = self._queue.device, dispatch.push_constants.get("groups", 0)
        if not dispatch.kernel.follows_a_line() or len(dispatch.bindings) > _MAX_CUT_TENSORS:
            return None
        at_once = max(int(groups * SUBMIT_SECONDS / seconds), _GROUPS_PER_UNIT * device.units)
        across = min(at_once, device.limits.grid)
        rows = ceil_divide(groups, across)
        return (across, rows, at_once // across) if at_once < groups and rows <= device.limits.grid else None

    def _program(self, plan: Plan) -> Program:
        queue, words = self._queue, array("Q")
        for dispatch in plan.dispatches:
            cut = self._cut(dispatch, plan.seconds) if plan.seconds > SUBMIT_SECONDS else None
            # A kernel of its own, so that dispatches that are not cut pay nothing for it.
            kernel = replace(dispatch.kernel, defines=(*dispatch.kernel.defines, ("IN_PARTS", "1"))) if cut else None
            pipeline = self._pipeline(replace(dispatch, kernel=kernel) if kernel else dispatch)
            ranges = [
                (binding.slot, offset, size, binding.access == "write")
                for binding in dispatch.bindings
                for offset, size in splitter.pages(binding.offset, binding.size, queue.device.limits)
            ]
            words.extend((pipeline.handle, *((cut[0], cut[1], cut[2] << 32 | 1) if cut else dispatch.workgroups)))
            words.frombytes(pipeline.interface.pack(dispatch.push_constants))
            words.extend((len(ranges), *(word for one in ranges for word in one)))
        slots = len(plan.inputs) + len(plan.outputs) + len(plan.extras)
        with queue.lock:
            handle = queue.make(bridge.library().pm_program, *words.buffer_info(), slots)
        program = Program(queue, handle, plan.label, plan.seconds, len(plan.dispatches), slots)
        program.plan = plan
        return program

    def save(self) -> None:
        """Keep the driver's compiled code for the next process."""
        fetch, size = bridge.library().pm_pipeline_cache, ct.c_size_t()
        self._queue.call(fetch, None, ct.byref(size))
        if self.built and size.value > self._saved_bytes:
            data = ct.create_string_buffer(size.value)
            if self._queue.call(fetch, data, ct.byref(size)) == 0:
                kept = data.raw[: size.value] if size.value <= MAX_SAVED_BYTES else b""
                cache.store("pipelines", device_key(self._queue.device), kept)
                self._saved_bytes = size.value
