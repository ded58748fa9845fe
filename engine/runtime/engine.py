"""The Engine: one open device, with its memory, its kernels and its queue."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import math
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from pumice.engine.hooks.context import Position, context, hooked, recordings
from pumice.engine.hooks.hook import NO_ORIGIN, GraphPart, origins_of
from pumice.engine.hooks.locations import new_origin, serials, user_location
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import SemanticDispatch
from pumice.engine.ir.dtypes import dtype_of, encoded
from pumice.engine.ir.errors import CaptureError, OutOfMemoryError
from pumice.engine.ir.spec import FLOAT16, FLOAT64, UINT8, Array, DType, Spec
from pumice.engine.ir.storage import NOWHERE, Prefix, Prepacked, Storage, View
from pumice.engine.lowering import encoding
from pumice.engine.lowering.lowering import PackingRecipe
from pumice.engine.lowering.plan import Launch, Plan, Prepack, make_plan
from pumice.engine.lowering.tuning import Tuning
from pumice.engine.runtime import self_check, timing
from pumice.engine.vulkan.devices import Device, choose_device
from pumice.engine.vulkan.pipelines import Pipelines, saved_pipelines
from pumice.engine.vulkan.pool import Memory, Pool, footprint
from pumice.engine.vulkan.queue import Queue
from pumice.engine.vulkan.transfers import Transfers

MAX_PLANS = 4096
MAX_PREPACKED = 4  # kept with one storage
MAX_CONSTANTS = 64
_NONE: dict[Hashable, Prepacked] = {}
_FEATURES = {FLOAT16: "storageBuffer16BitAccess", FLOAT64: "shaderFloat64"}

log = logging.getLogger("pumice")
Made = TypeVar("Made")
_plain = functools.lru_cache(maxsize=256)(Spec.dense)


class Spare(Protocol):
    """Something that keeps device memory only to save time."""

    def give_up_memory(self) -> None: ...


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
        self.release = self.pool.returned.append  # what a dying Storage calls with its address and size
        self.transfers = Transfers(self.queue)
        self.pipelines = Pipelines(self.queue, len(saved))
        self.tuning = Tuning(self.device.key)
        self.plans: dict[tuple[Any, ...], Plan] = {}
        # A dataclass is slow to hash. So eager calls find a plan by the id of the contract that it keeps alive.
        self._linked: dict[tuple[Any, ...], Plan] = {}
        self.packing_recipes: dict[Hashable, PackingRecipe] = {}
        self.state: dict[str, Any] = {}  # for what operators keep on the device, such as the random state
        # Called after each wait for a result. Each may raise an error that a kernel has noted on the device.
        self.after_wait: list[Callable[[], None]] = []
        self.epoch = 0  # rises when something that a captured graph folded may have changed
        self.generation = 0  # rises when plans must be made again
        self.red_zone = 0  # bytes bound and allocated past each tensor, where a checker can see stray writes
        self.capacity = min(memory_limit or self.device.memory, self.device.memory)  # bytes
        self._memory_limit = memory_limit
        self._spares: set[weakref.ref[Spare]] = set()
        self._holders: set[weakref.ref[Storage]] = set()  # the storages that keep prepacked weights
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
            submission = self.queue.submit()
        self.queue.wait(submission)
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
            for holder in list(self._holders):
                if (storage := holder()) is not None:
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
        """Call this after changing `tuning`. Captured functions then plan their graphs again too."""
        self.plans.clear()
        self._linked.clear()
        self.packing_recipes.clear()
        self.generation += 1

    def require_dtype(self, dtype: DType) -> None:
        if dtype in _FEATURES and dtype.name not in self.device.features:
            raise TypeError(
                f"{dtype} needs the Vulkan feature {_FEATURES[dtype]}, which {self.device.name} lacks. Use float32."
            )

    def check_driver(self, plan: Plan) -> None:
        """Try the plan's optional paths if they are new on this driver. One that fails leaves `device.features`."""
        self_check.check(self, plan, Engine)

    def allocate(self, nbytes: int) -> Storage:
        with self.queue.lock:
            return self._storage(nbytes)

    def output(self, spec: Spec) -> View:
        """New memory for a dense Spec. The caller holds the lock."""
        return View(self._storage(spec.extent), spec)

    def _storage(self, nbytes: int) -> Storage:
        size = footprint(nbytes, self.red_zone)
        try:
            return Storage(self, nbytes, self.pool.take(size), size)
        except OutOfMemoryError:
            return Storage(self, nbytes, self._retry(f"{size:,} bytes", self.pool.take, size), size)

    def add_spare(self, spare: Spare) -> None:
        """It is asked for its memory once, before anything fails for want of some."""
        self._spares.add(weakref.ref(spare, self._spares.discard))

    def _retry(self, what: str, attempt: Callable[..., Made], *arguments: object) -> Made:
        """Free the caches, then the spares, and after each try again something that ran out of memory."""
        log.info("no room for %s on %s; freeing the caches", what, self.device.name)
        if self._spares:
            with contextlib.suppress(OutOfMemoryError):
                self.trim()
                return attempt(*arguments)
            for held in list(self._spares):
                self._spares.discard(held)
                if (spare := held()) is not None:
                    spare.give_up_memory()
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

    def upload(self, array: Array, order: Sequence[int] | None = None, dtype: DType | None = None) -> View:
        """A new tensor with the array's values, in its own dtype or in `dtype`, its axes in `order` in memory."""
        self.require_dtype(dtype := dtype_of(array) if dtype is None else dtype)
        array = encoded(array, dtype)
        spec = _plain(array.shape, dtype) if order is None else Spec.dense(array.shape, dtype, order)
        storage = self.allocate(spec.extent)
        data = (array if order is None else array.transpose(order)).ravel().view(np.uint8)
        try:
            self.transfers.upload(storage.address, data)
        except OutOfMemoryError:
            self._retry(f"an upload of {spec.extent:,} bytes", self.transfers.upload, storage.address, data)
        for hook in context.position.hooks:
            with self.queue.lock:
                hook.copied(self.queue, None, storage.address, spec.extent)
        return View(storage, spec)

    def copy(self, source: int, target: int, size: int) -> None:
        """Put a copy between two addresses in the batch. The caller holds the lock."""
        self.queue.copy(source, target, size)
        for hook in context.position.hooks:
            hook.copied(self.queue, source, target, size)

    def download(self, view: View, out: Array | None = None) -> Array:
        """The view's values, with its strides. This is where work is submitted and waited for.

        `out` receives them. It and the view must be contiguous, and alike in shape and dtype.
        """
        if context.tracer is not None:
            raise CaptureError(
                "a value cannot be read on the host inside pm.capture: nothing has run yet, and later calls would "
                "not read it again. Return the Matrix, and read it after the call."
            )
        require_values(view.storage)
        made = 0 if view.storage.version or not view.spec.size else view.storage.made
        span: tuple[Any, ...] = view.address, view.spec.extent, None, made
        if out is not None:
            span = view.address + view.spec.offset * out.itemsize, out.nbytes, np.ravel(out).view(np.uint8), made
        try:
            data = self.transfers.download(*span)
        except OutOfMemoryError:
            data = self._retry(f"a download of {view.spec.extent:,} bytes", self.transfers.download, *span)
        for check in self.after_wait:
            check()
        return view.spec.as_array(data) if out is None else out

    def plan(self, contract: Contract, inputs: Sequence[Spec], watches_overflow: bool = False) -> Plan:
        """The cached plan for a signature. It may not be linked yet."""
        key = (contract, *inputs, True) if watches_overflow else (contract, *inputs)
        if (plan := self.plans.get(key)) is None:
            plan = make_plan(self, contract, inputs, None, math.inf, watches_overflow)
            with self.queue.lock:
                if len(self.plans) >= MAX_PLANS:
                    self._linked.clear()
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

    def run(self, contract: Contract, inputs: Sequence[View]) -> Sequence[View]:
        """Put a contract in the batch, or in the capture that is being recorded. Returns its new outputs."""
        key: list[Any] = [id(contract)]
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
        if recordings and context.tracer is not None:
            recorded: Sequence[View] = context.tracer.add(self, contract, tuple(inputs))
            return recorded
        if (plan := self._linked.get(tuple(key))) is None:
            plan = self.plans.get((contract, *key[1:])) or self.plan(contract, key[1:])
            if plan.program is None:
                self.link([plan])
            if plan.contract is contract:
                self._linked[tuple(key)] = plan
        with self.queue.lock:
            outputs = []
            for spec, size in plan.footprints:
                try:  # This is `_storage`, inlined for speed.
                    storage = Storage(self, spec.extent, self.pool.take(size), size)
                except OutOfMemoryError:
                    storage = self._storage(spec.extent)
                outputs.append(View(storage, spec))
                addresses.append(storage.address)
            position = context.position if hooked else None
            if contract.writes or (position is not None and position.stepwise):
                self.launch(plan, inputs, outputs, None, addresses)
            else:  # This is all that `launch` would do.
                _held = plan.extras and self._add_extras(plan, inputs, addresses, True)
                self.queue.launch(plan.program, addresses)  # type: ignore[arg-type]
                if position is not None:
                    if position.batch is self.queue.programs:  # This is `_tell_hooks`, with no call.
                        location = position.scope.location or user_location(position.scope.path, 3)
                        origin = position.origin = location, next(serials), position.forward
                        position.pending.append((origin, len(position.batch), plan, addresses))
                    elif position.hooks:
                        _tell_hooks(position, self.queue, plan, addresses)
        return outputs

    def launch(
        self,
        plan: Plan,
        inputs: Sequence[View],
        outputs: Sequence[View],
        semantics: tuple[SemanticDispatch, ...] | None = None,
        addresses: list[int] | None = None,
    ) -> None:
        """Put a linked plan in the batch, with the given new outputs. The caller holds the lock.

        Without `semantics`, hooks see a new dispatch of the plan's contract. `addresses` are those of the inputs and
        outputs, for a caller that has them already.
        """
        contract = plan.contract
        writes = () if contract is None else contract.writes
        for i in writes:
            if type(storage := inputs[i].storage) is Prefix:
                storage.unshare()
                addresses = None
        if addresses is None:
            addresses = [view.address for view in (*inputs, *outputs)]
        if plan.extras:  # They are held until the launch is in the batch.
            _held = self._add_extras(plan, inputs, addresses, not (hooked and context.position.stepwise))
        try:
            if not (hooked and (position := context.position).hooks):
                self.queue.launch(plan.program, addresses)  # type: ignore[arg-type]
            elif semantics is None and not position.stepwise:  # A Launch is slow to make, and no hook needs one.
                self.queue.launch(plan.program, addresses)  # type: ignore[arg-type]
                _tell_hooks(position, self.queue, plan, addresses)
            else:
                self._step(_describe(plan, inputs, outputs, semantics, addresses))
        finally:  # After Ctrl-C too, since the write may be in the batch.
            for i in writes:
                inputs[i].storage.touch()

    def _add_extras(self, plan: Plan, inputs: Sequence[View], addresses: list[int], borrows: bool) -> list[Storage]:
        """Append the addresses of the plan's scratch memory and prepacked weights.

        They stay valid while the result is held, and only until something else is allocated. With `borrows`, scratch
        memory is not taken from the pool, which is wrong if a hook may allocate or measure memory meanwhile.
        """
        held = []
        for prepack in plan.prepacks:
            source = self.nothing if prepack.is_constant else inputs[prepack.source]
            known = (source.storage.prepacked or _NONE).get((prepack.key, source.base))
            if known is None or known.version != source.storage.version:  # Mostly it is fresh, which saves the call.
                known = self.prepack(prepack, source)
            held.append(known.storage)
        size, starts = plan.scratch
        scratch = 0 if not size else self.pool.lend(size) if borrows else None
        if scratch is None:
            prepacked, held = iter(held), []
            for extra in plan.extras:  # one by one, since each may be as large as the device's largest allocation
                held.append(self._storage(extra.extent) if isinstance(extra, Spec) else next(prepacked))
                addresses.append(held[-1].address)
            return held
        prepacked = iter(held)
        for start in starts:
            addresses.append(next(prepacked).address if start is None else scratch + start)
        return held

    def _step(self, launch: Launch) -> None:
        """Put one launch in the batch, between the calls of the hooks."""
        stepwise = context.stepwise
        for hook in stepwise:
            hook.before(launch)
        self.queue.launch(timing.program_of(launch.plan), launch.addresses)
        for hook in context.hooks:
            hook.launched(self.queue, launch.plan, launch.addresses, origins_of(launch))
        for hook in reversed(stepwise):
            hook.after(launch)

    def launch_graph(self, parts: Sequence[GraphPart], before: list[int], after: list[int]) -> None:
        """Put one run of a graph in the batch, with copies before and after it. The caller holds the lock.

        The copies are as Queue.launch_between takes them. If a hook must see values, the launches run one at a
        time and the parts' programs are not used.
        """
        queue = self.queue
        if not (hooked and (hooks := context.position.hooks)):
            return queue.launch_between(before, parts, after)
        self._copy_each(before)
        for hook in hooks:
            hook.graph_begins(queue, sum([len(part.launches) for part in parts]))
        for part in parts:
            if context.position.stepwise:
                self.link([launch.plan for launch in part.launches])
                for launch in part.launches:
                    self._step(launch)
            else:
                queue.launch(part.program, part.addresses)
                for hook in hooks:
                    hook.ran(queue, part)
        self._copy_each(after)

    def _copy_each(self, copies: Sequence[int]) -> None:
        for at in range(0, len(copies), 4):
            self.copy(*copies[at + 1 : at + 4])

    @functools.cached_property
    def nothing(self) -> View:
        """An empty tensor. Tables of constants have no weight to be kept with, so they are kept with this."""
        return View(Storage(self, 0), Spec.dense((0,), UINT8))

    def prepacked(self, prepack: Prepack, source: View) -> Prepacked:
        """The memory that holds the packed form of this source. Its values may be stale."""
        source, most = (self.nothing, MAX_CONSTANTS) if prepack.is_constant else (source, MAX_PREPACKED)
        storage = source.storage
        key: Hashable = prepack.key, source.base
        if storage.prepacked is None or (prepacked := storage.prepacked.get(key)) is None:
            prepacked = Prepacked(self.allocate(prepack.spec.extent))
            storage.prepacked = dict(list((storage.prepacked or {}).items())[1 - most :]) | {key: prepacked}
            # A WeakSet would run Python code when the storage dies, and Ctrl-C there would be lost.
            self._holders.add(weakref.ref(storage, self._holders.discard))
        return prepacked

    def prepack(self, prepack: Prepack, source: View, prepacked: Prepacked | None = None) -> Prepacked:
        """The packed form of the source, which is packed again if the source has been written since."""
        prepacked = prepacked or self.prepacked(prepack, source)
        sources, version = ((), 0) if prepack.is_constant else ((source,), source.storage.version)
        if prepacked.version != version:
            self.launch(prepack.plan, sources, [View(prepacked.storage, prepack.spec)])
            prepacked.version = version
        return prepacked


def _tell_hooks(position: Position, queue: Queue, plan: Plan, addresses: Sequence[int]) -> None:
    """Of an eager launch that has entered the batch."""
    if plan.contract is None:
        origin = NO_ORIGIN
    else:  # This is `new_origin`, inlined for speed.
        location = position.scope.location or user_location(position.scope.path, 4)
        origin = position.origin = location, next(serials), position.forward
    for hook in position.hooks:
        pending = hook.launched_eagerly(queue, plan, addresses, origin)
    if pending is not None and len(position.hooks) == 1:
        position.batch, position.pending = queue.programs, pending


def _describe(
    plan: Plan,
    inputs: Sequence[View],
    outputs: Sequence[View],
    semantics: tuple[SemanticDispatch, ...] | None,
    addresses: Sequence[int],
) -> Launch:
    """A launch as hooks see it, where the inputs that are written in place count as outputs too."""
    contract = plan.contract
    operands = tuple(inputs), (*outputs, *(inputs[i] for i in (contract.writes if contract else ())))
    if semantics is None:
        semantics = (SemanticDispatch(contract, *operands, new_origin()),) if contract else ()
    return Launch(plan, semantics, *operands, tuple(addresses))


def require_values(storage: Storage) -> None:
    if storage.address == NOWHERE and (storage.tracer is None or storage.tracer is not context.tracer):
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
    engine: Engine | None = context.engine
    if engine is not None:
        return engine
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
