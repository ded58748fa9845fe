"""The Engine: one open device, with its memory, its kernels and its queue."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from pumice.engine.hooks.context import context, listening, observing, recordings
from pumice.engine.hooks.listener import HELPER
from pumice.engine.hooks.origins import here, note_launch
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.errors import CaptureError, OutOfMemoryError
from pumice.engine.ir.spec import FLOAT16, FLOAT64, UINT8, Array, DType, Spec
from pumice.engine.ir.storage import NOWHERE, Prepacked, Storage, View
from pumice.engine.lowering import encoding
from pumice.engine.lowering.lowering import PackingRecipe
from pumice.engine.lowering.plan import Launch, Plan, Prepack, make_plan
from pumice.engine.lowering.tuning import Tuning
from pumice.engine.runtime import timing
from pumice.engine.vulkan.devices import Device, choose_device
from pumice.engine.vulkan.pipelines import Pipelines, device_key, saved_pipelines
from pumice.engine.vulkan.pool import Memory, Pool, footprint
from pumice.engine.vulkan.queue import Queue
from pumice.engine.vulkan.transfers import Transfers

MAX_PLANS = 16384
MAX_PREPACKED = 4  # kept with one storage
MAX_CONSTANTS = 64
_FEATURES = {FLOAT16: "storageBuffer16BitAccess", FLOAT64: "shaderFloat64"}

log = logging.getLogger("pumice")
Made = TypeVar("Made")
_plain = functools.lru_cache(maxsize=256)(Spec.dense)


class Engine:
    """One open device.

    `device` is an index or part of a name; without it PUMICE_DEVICE decides, and without that the best device is
    taken. `memory_limit` caps the bytes of device memory. As a context manager, the engine is this thread's default
    inside the block and is closed at its end.
    """

    def __init__(self, device: int | str | Device | None = None, *, memory_limit: int | None = None) -> None:
        if memory_limit is not None:
            if isinstance(memory_limit, bool) or not isinstance(memory_limit, numbers.Integral) or memory_limit <= 0:
                raise ValueError(f"memory_limit must be a positive whole number of bytes, not {memory_limit!r}")
            memory_limit = int(memory_limit)
        self.device = choose_device(device)
        saved = saved_pipelines(self.device)
        self.queue = Queue(self.device, saved)
        self.pool = Pool(self.queue, memory_limit)
        self.transfers = Transfers(self.queue)
        self.pipelines = Pipelines(self.queue, len(saved))
        self.tuning = Tuning(device_key(self.device))
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.packing_recipes: dict[Hashable, PackingRecipe] = {}
        self.state: dict[str, Any] = {}  # for what operators keep on the device, such as the random state
        # Called after each wait for a result. Each may raise an error that a kernel has noted on the device.
        self.after_wait: list[Callable[[], None]] = []
        self.epoch = 0  # rises when something that a captured graph folded may have changed
        self.generation = 0  # rises when plans must be made again
        self.red_zone = 0  # bytes bound and allocated past each tensor, where a checker can see stray writes
        self._memory_limit = memory_limit
        self._holders: weakref.WeakSet[Storage] = weakref.WeakSet()  # storages that keep derived tensors
        self._closer = weakref.finalize(self, _close, self.queue, self.pipelines)
        _engines.add(self)
        log.debug("opened %s (%s)", self.device.name, self.device.driver)

    def __repr__(self) -> str:
        return f"Engine({self.device.name!r})"

    def __enter__(self) -> Engine:
        context.outer_engines, context.engine = (*context.outer_engines, context.engine), self
        return self

    def __exit__(self, *exception: object) -> None:
        context.outer_engines, context.engine = context.outer_engines[:-1], context.outer_engines[-1]
        self.close()

    def close(self) -> None:
        """Give everything back to the driver. Using the engine or its Matrices afterwards is an error."""
        self._closer()

    def synchronize(self) -> None:
        """Wait until everything asked for so far is done."""
        with self.queue.lock:
            ticket = self.queue.submit()
        self.queue.wait(ticket)
        for check in self.after_wait:
            check()

    def memory(self) -> Memory:
        """Bytes of device memory: `used` now, `reserved` from the driver, and the `peak` of that."""
        with self.queue.lock:
            self.queue.require_open()
            return self.pool.memory()

    def trim(self) -> None:
        """Give the driver back what is not needed: packed weights, and blocks that hold nothing. This may wait."""
        with self.queue.lock:
            self.queue.require_open()
            for storage in list(self._holders):
                storage.prepacked = None
            gc.collect()
            self.transfers.trim()
            self.pool.trim()

    def tune(self) -> dict[str, dict[str, float]]:
        """Time the kernel variants of the work that has run so far, and use the fastest from now on.

        The choices are kept on disk for this device and driver. Returns the seconds of each variant that was timed.
        """
        results = timing.tune(self, list(self.plans.values()))
        if results:
            self.tuning.save()
            self.forget_plans()
        return results

    def forget_plans(self) -> None:
        """After a change to `tuning`. Captured functions plan their graphs again too."""
        self.plans.clear()
        self.packing_recipes.clear()
        self.generation += 1

    def require_dtype(self, dtype: DType) -> None:
        if dtype in _FEATURES and dtype.name not in self.device.features:
            raise TypeError(
                f"{dtype} needs the Vulkan feature {_FEATURES[dtype]}, which {self.device.name} lacks. Use float32."
            )

    def allocate(self, nbytes: int) -> Storage:
        with self.queue.lock:
            return self._storage(nbytes)

    def output(self, spec: Spec) -> View:
        """New memory for a dense Spec. The caller holds the lock."""
        return View(self._storage(spec.extent), spec)

    def footprint(self, nbytes: int) -> int:
        return footprint(nbytes, self.red_zone)

    def _storage(self, nbytes: int) -> Storage:
        size = footprint(nbytes, self.red_zone)
        try:
            return Storage(self, nbytes, self.pool.take(size), size)
        except OutOfMemoryError:
            return Storage(self, nbytes, self._retry(f"{size:,} bytes", self.pool.take, size), size)

    def _retry(self, what: str, attempt: Callable[..., Made], *arguments: object) -> Made:
        """The second and last try at something that found no memory."""
        log.info("no room for %s on %s; freeing the caches", what, self.device.name)
        try:
            self.trim()
            return attempt(*arguments)
        except OutOfMemoryError as error:
            memory, limit = self.memory(), self._memory_limit
            ceiling = f"the device has {self.device.memory:,}" if limit is None else f"memory_limit is {limit:,}"
            raise OutOfMemoryError(
                f"no room for {what} on {self.device.name}: {memory.used:,} are in use, {memory.reserved:,} "
                f"are reserved, and {ceiling} ({error}). Free some Matrices, or use smaller batches or tiles."
            ) from None

    def upload(self, array: Array, order: Sequence[int] | None = None) -> View:
        """A new tensor with the array's values, its axes in `order` in memory."""
        self.require_dtype(array.dtype)
        spec = _plain(array.shape, array.dtype) if order is None else Spec.dense(array.shape, array.dtype, order)
        storage = self.allocate(spec.extent)
        data = (array if order is None else array.transpose(order)).ravel().view(np.uint8)
        try:
            self.transfers.upload(storage.address, data)
        except OutOfMemoryError:
            self._retry(f"an upload of {spec.extent:,} bytes", self.transfers.upload, storage.address, data)
        for listener in context.listeners:
            with self.queue.lock:
                listener.copied(self.queue, None, storage.address, spec.extent)
        return View(storage, spec)

    def download(self, view: View) -> Array:
        """The view's values, with its strides. This is where work is submitted and waited for."""
        if context.recording is not None:
            raise CaptureError(
                "a value cannot be read on the host inside pm.capture: nothing has run yet, and later calls would "
                "not read it again. Return the Matrix, and read it after the call."
            )
        require_values(view.storage)
        place = view.address, view.spec.extent
        try:
            data = self.transfers.download(*place)
        except OutOfMemoryError:
            data = self._retry(f"a download of {view.spec.extent:,} bytes", self.transfers.download, *place)
        for check in self.after_wait:
            check()
        return view.spec.show(data)

    def plan(self, contract: Contract, inputs: Sequence[Spec]) -> Plan:
        """Memoised. The plan may not be linked yet."""
        key = (contract, *inputs)
        if (plan := self.plans.get(key)) is None:
            plan = make_plan(self, contract, inputs)
            with self.queue.lock:
                if len(self.plans) >= MAX_PLANS:
                    for oldest in list(self.plans)[: MAX_PLANS // 4]:
                        del self.plans[oldest]
                self.plans[key] = plan
        return plan

    def link(self, plans: Collection[Plan]) -> None:
        """Compile what these plans need in order to run."""
        try:
            encoding.link(self.pipelines, plans)
        except OutOfMemoryError:
            self._retry("new kernels", encoding.link, self.pipelines, plans)

    def run(self, contract: Contract, inputs: Sequence[View], has_backward: bool = False) -> Sequence[View]:
        """Put a contract in the batch, or in the capture that is being recorded. Returns its new outputs.

        If it `has_backward`, a trace or a capture leaves its origin in the thread's place.
        """
        key: list[Any] = [contract]
        addresses = []
        for view in inputs:
            storage = view.storage
            if storage.engine is not self:
                raise ValueError(
                    f"{contract.name}: the operands belong to two engines, {self} and {storage.engine}. "
                    "Move one with pm.matrix(x.numpy(), engine=...)."
                )
            if storage.address == NOWHERE:
                require_values(storage)
            key.append(view.spec)
            addresses.append(storage.address + view.base)
        if recordings and context.recording is not None:
            return context.recording.add(self, contract, tuple(inputs))
        plan = self.plans.get(tuple(key)) or self.plan(contract, key[1:])
        if plan.program is None:
            self.link([plan])
        queue = self.queue
        with queue.lock:
            outputs = []
            for spec, size in plan.footprints:
                try:  # `_storage`, without the call
                    storage = Storage(self, spec.extent, self.pool.take(size), size)
                except OutOfMemoryError:
                    storage = self._storage(spec.extent)
                outputs.append(View(storage, spec))
                addresses.append(storage.address)
            if observing and context.observers:
                self.launch(plan, inputs, outputs)
                return outputs
            if plan.extras:
                _extras = self._add_extras(plan, inputs, addresses)  # held until the launch is in the batch
            queue.launch(plan.program, addresses)  # type: ignore[arg-type]
            if contract.writes:
                for i in contract.writes:
                    inputs[i].storage.touch()
            if listening:
                note_launch(queue, has_backward)
        return outputs

    def _add_extras(self, plan: Plan, inputs: Sequence[View], addresses: list[int]) -> list[Storage]:
        """The addresses are good while the result is held, and only until something else is allocated."""
        held = []
        for prepack in plan.prepacks:
            held.append(self.prepack(prepack, inputs[prepack.source]).storage)
        size, starts = plan.scratch
        if (gap := self.pool.lend(size) if size else 0) is None:
            held = self._extras(plan, inputs)
            addresses += [storage.address for storage in held]
            return held
        prepacked = iter(held)
        for start in starts:
            addresses.append(next(prepacked).address if start is None else gap + start)
        return held

    def _extras(self, plan: Plan, inputs: Sequence[View]) -> list[Storage]:
        return [
            self._storage(extra.extent)
            if isinstance(extra, Spec)
            else self.prepack(extra, inputs[extra.source]).storage
            for extra in plan.extras
        ]

    def launch(
        self,
        plan: Plan,
        inputs: Sequence[View],
        outputs: Sequence[View],
        semantics: tuple[SemanticDispatch, ...] | None = None,
    ) -> None:
        """Put a linked plan in the batch, with the outputs given. The caller holds the lock."""
        extras = self._extras(plan, inputs)
        addresses = [view.address for view in (*inputs, *outputs)] + [storage.address for storage in extras]
        written = [inputs[i] for i in plan.contract.writes] if plan.contract else []
        if context.observers or (context.listeners and plan.contract):
            operands = tuple(inputs), (*outputs, *written)
            if semantics is None:
                origin = here(self.queue) if plan.contract and context.listeners else None
                semantics = (SemanticDispatch(plan.contract, *operands, origin),) if plan.contract else ()
            self.launch_observed(Launch(plan, semantics, *operands, tuple(addresses)))
        else:
            self.queue.launch(timing.program_of(plan), addresses)
            for listener in context.listeners:
                listener.noted(self.queue, HELPER)
        for view in written:
            view.storage.touch()

    def launch_observed(self, launch: Launch) -> None:
        for observer in context.observers:
            observer.before(launch)
        self.queue.launch(timing.program_of(launch.plan), launch.addresses)
        for listener in context.listeners:
            listener.launched(self.queue, launch.plan, launch.addresses, [one.origin for one in launch.semantics])
        for observer in reversed(context.observers):
            observer.after(launch)

    @functools.cached_property
    def nothing(self) -> View:
        """What constants are derived from, and so kept with."""
        return View(Storage(self, 0), Spec.dense((0,), UINT8))

    def prepacked(self, prepack: Prepack, source: View) -> Prepacked:
        """Where the helper's result for this source is kept. It may be stale."""
        source, most = (self.nothing, MAX_CONSTANTS) if prepack.is_constant else (source, MAX_PREPACKED)
        storage = source.storage
        key: Hashable = prepack.key, source.base
        if storage.prepacked is None or (prepacked := storage.prepacked.get(key)) is None:
            prepacked = Prepacked(self.allocate(prepack.spec.extent))
            storage.prepacked = dict(list((storage.prepacked or {}).items())[1 - most :]) | {key: prepacked}
            self._holders.add(storage)
        return prepacked

    def prepack(self, prepack: Prepack, source: View, prepacked: Prepacked | None = None) -> Prepacked:
        """The helper's result, computed again if the source has been written since."""
        prepacked = prepacked or self.prepacked(prepack, source)
        sources, version = ((), 0) if prepack.is_constant else ((source,), source.storage.version)
        if prepacked.version != version:
            self.launch(prepack.plan, sources, [View(prepacked.storage, prepack.spec)])
            prepacked.version = version
        return prepacked


def require_values(storage: Storage) -> None:
    if storage.address == NOWHERE and (storage.recording is None or storage.recording is not context.recording):
        raise CaptureError(
            "this Matrix has no values: it was made inside a pm.capture that failed, or that another thread is "
            "still recording. Compute it again outside."
        )


def _close(queue: Queue, pipelines: Pipelines) -> None:
    with queue.lock:
        with contextlib.suppress(RuntimeError, MemoryError):  # a lost device has nothing to save
            pipelines.save()
        queue.close()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_default: Engine | None = None
_choosing = threading.Lock()


def default_engine() -> Engine:
    """The engine of the innermost `with Engine()` on this thread; else one for the process, opened on first use."""
    global _default
    if context.engine is not None:
        return context.engine
    if _default is not None and _default.queue.failure is None:
        return _default
    with _choosing:
        if _default is None or _default.queue.failure is not None:
            _default = Engine()
        return _default


def _abandon_all() -> None:
    global _choosing
    _choosing = threading.Lock()
    for engine in _engines:
        engine.queue.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
