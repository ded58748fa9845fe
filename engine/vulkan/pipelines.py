"""Builds each kernel's pipeline once, and keeps the driver's compiled code on disk."""

import contextlib
import ctypes as ct
import logging
import math
import os
import threading
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from pumice.engine.vulkan import bridge, splitter
from pumice.engine.vulkan.devices import Device
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.engine.vulkan.queue import Queue
from pumice.shaders import cache
from pumice.shaders.kernel import KernelVariant
from pumice.shaders.reflection import Interface, reflect
from pumice.shaders.shaderc import ShaderError

MAX_SAVED_BYTES = 64 << 20  # a driver's cache only grows, and is read whole at each start
_FEW = 4  # So many cached kernels load sooner than threads start.

log = logging.getLogger("pumice")


@dataclass(frozen=True)
class Pipeline:
    handle: int
    interface: Interface


def saved_pipelines(device: Device) -> bytes:
    return cache.load("pipelines", device.key) or b""


class Pipelines:
    def __init__(self, queue: Queue, saved_bytes: int) -> None:
        self.built: dict[KernelVariant, Pipeline] = {}
        self._building: dict[KernelVariant, threading.Lock] = {}
        self.queue = queue
        self._saved_bytes = saved_bytes

    def build(self, dispatches: Iterable[ComputeDispatch]) -> None:
        """Put their kernels in `built`. New ones are compiled side by side."""
        missing = {dispatch.kernel: dispatch for dispatch in dispatches if dispatch.kernel not in self.built}
        if len(missing) > _FEW or (len(missing) > 1 and not all(kernel.is_cached() for kernel in missing)):
            # Python starts no workers once the main thread has ended. What is left is built, or fails again, below.
            with contextlib.suppress(RuntimeError):
                from concurrent.futures import ThreadPoolExecutor  # slow to import

                with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1, 16)) as workers:
                    list(workers.map(self.get, missing.values()))
        for dispatch in missing.values():
            self.get(dispatch)

    def get(self, dispatch: ComputeDispatch) -> Pipeline:
        kernel, built = dispatch.kernel, self.built
        if (pipeline := built.get(kernel)) is None:
            self.queue.require_open()
            with self._building.setdefault(kernel, threading.Lock()):
                pipeline = built[kernel] = built.get(kernel) or self._build(dispatch)
        return pipeline

    def _build(self, dispatch: ComputeDispatch) -> Pipeline:
        kernel, limits = dispatch.kernel, self.queue.device.limits
        log.debug("building the kernel %s", kernel.name)
        spirv = kernel.spirv()
        interface = reflect(spirv)
        for resource in interface.resources:
            if resource.writable and (binding := dispatch.bindings[resource.binding]).access != "write":
                raise ShaderError(f"{kernel.name} may write {binding.name}, which is bound to read")
        if interface.shared_bytes > limits.shared_memory or math.prod(interface.local_size) > limits.invocations:
            raise ShaderError(
                f"{kernel.name} needs {interface.shared_bytes} bytes of shared memory and {interface.local_size} "
                f"invocations; the device allows {limits.shared_memory} and {limits.invocations}"
            )
        counts = array("I", [splitter.page_count(b.size, limits) for b in dispatch.bindings])
        handle = ct.c_uint64()
        self.queue.call_unlocked(
            bridge.library().pm_pipeline,
            spirv,
            len(spirv) // 4,
            *counts.buffer_info(),
            kernel.subgroup,
            ct.byref(handle),
        )
        return Pipeline(handle.value, interface)

    def save(self) -> None:
        """Keep the driver's compiled code for the next process."""
        fetch, size = bridge.library().pm_pipeline_cache, ct.c_size_t()
        self.queue.call(fetch, None, ct.byref(size))
        if self.built and size.value > self._saved_bytes:
            data = ct.create_string_buffer(size.value)
            if self.queue.call(fetch, data, ct.byref(size)) == 0:
                kept = data.raw[: size.value] if size.value <= MAX_SAVED_BYTES else b""
                cache.store("pipelines", self.queue.device.key, kept)
                self._saved_bytes = size.value
