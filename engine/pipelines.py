"""Builds each kernel's pipeline once, and hands plans to the bridge as programs."""

import ctypes as ct
import math
import os
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from pumice.engine import bridge, splitter
from pumice.engine.devices import Device
from pumice.engine.dispatch import ComputeDispatch
from pumice.engine.plan import Helper, Plan
from pumice.engine.queue import Program, Queue
from pumice.shaders import cache
from pumice.shaders.kernel import Kernel
from pumice.shaders.reflection import Interface, reflect
from pumice.shaders.shaderc import ShaderError

MAX_SAVED_BYTES = 64 << 20  # a driver's cache only grows, and is read whole at each start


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
        self._queue = queue
        self._saved_bytes = saved_bytes

    def link(self, plans: Iterable[Plan]) -> None:
        """Give each plan, and each of its helpers, a program. New kernels are compiled side by side."""
        wanted = {plan: None for plan in plans if plan.program is None}
        wanted = {e.plan: None for plan in wanted for e in plan.extras if isinstance(e, Helper)} | wanted
        missing = {d.kernel: d for plan in wanted for d in plan.dispatches if d.kernel not in self.built}
        if len(missing) > 1:
            from concurrent.futures import ThreadPoolExecutor  # slow to import

            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1, 16)) as workers:
                list(workers.map(self._build, missing.values()))
        elif missing:
            self._build(*missing.values())
        for plan in wanted:
            plan.program = self._program(plan)

    def _build(self, dispatch: ComputeDispatch) -> None:
        kernel, limits = dispatch.kernel, self._queue.device.limits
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
        counts = array("I", [len(splitter.pages(b.offset, b.size, limits)) for b in dispatch.bindings])
        handle = ct.c_uint64()
        self._queue.call_unlocked(
            bridge.library().pm_pipeline,
            spirv,
            len(spirv) // 4,
            *counts.buffer_info(),
            kernel.subgroup,
            ct.byref(handle),
        )
        self.built[kernel] = Pipeline(handle.value, interface)

    def _program(self, plan: Plan) -> Program:
        queue, words = self._queue, array("Q")
        for dispatch in plan.dispatches:
            pipeline = self.built[dispatch.kernel]
            ranges = [
                (binding.slot, offset, size, binding.access == "write")
                for binding in dispatch.bindings
                for offset, size in splitter.pages(binding.offset, binding.size, queue.device.limits)
            ]
            words.extend((pipeline.handle, *dispatch.workgroups))
            words.frombytes(pipeline.interface.pack(dispatch.push_constants))
            words.extend((len(ranges), *(word for one in ranges for word in one)))
        slots = len(plan.inputs) + len(plan.outputs) + len(plan.extras)
        with queue.lock:
            handle = queue.make(bridge.library().pm_program, *words.buffer_info(), slots)
        program = Program(queue, handle, plan.label, plan.seconds)
        program.commands = len(plan.dispatches)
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
