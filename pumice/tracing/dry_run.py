"""A dry run of a selftest, which finds its kernels so that they can be compiled in parallel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from pumice.engine.lowering.plan import Launch, Plan
from pumice.engine.runtime.engine import Engine
from pumice.engine.traces.checking import Checker
from pumice.engine.vulkan import bridge
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.engine.vulkan.queue import Program
from pumice.shaders.kernel import KernelVariant


class DryChecker(Checker):
    """Lists the launches and checks nothing."""

    def before(self, launch: Launch) -> None:
        pass

    def after(self, launch: Launch) -> None:
        self.launches.append(launch)


class DryEngine(Engine):
    """Runs nothing. Each kernel that it is asked for is built for the real engine instead, in the background."""

    def __init__(self, real: Engine) -> None:
        super().__init__(real.device)
        self._real = real
        self._seen: set[KernelVariant] = set()
        self._workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))

    def link(self, plans: Collection[Plan]) -> None:
        for plan in plans:
            if plan.program is None:
                self.link([prepack.plan for prepack in plan.prepacks])
                for dispatch in plan.dispatches:
                    if dispatch.kernel not in self._seen:
                        self._seen.add(dispatch.kernel)
                        self._workers.submit(self._build, dispatch)
                slots = len(plan.inputs) + len(plan.outputs) + len(plan.extras)
                with self.queue.lock:
                    handle = self.queue.make(bridge.library().pm_program, None, 0, slots)
                plan.program = Program(self.queue, handle, "", 0)

    def _build(self, dispatch: ComputeDispatch) -> None:
        with contextlib.suppress(RuntimeError, MemoryError):  # The real test meets the error again, and reports it.
            self._real.pipelines.build([dispatch])

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        super().close()
