"""What must not take a process down. Each function runs in a process of its own, behind shim.cpp."""

import asyncio
import atexit
import contextlib
import ctypes as ct
import dataclasses
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import pumice as pm
from pumice.engine.lowering import encoding
from pumice.engine.runtime import commands, region, timing
from pumice.engine.vulkan import bridge, drivers, queue
from pumice.shaders import shaderc

OUT_OF_HOST_MEMORY, OUT_OF_MEMORY, DEVICE_LOST, UNKNOWN, NOT_READY, TIMEOUT = -1, -2, -4, -13, 1, 2
FOR_EVER = 1 << 40
STARTING = ["vkCreateInstance", "vkEnumeratePhysicalDevices"]
STARTING += ["vkEnumerateDeviceExtensionProperties", "vkEnumerateInstanceExtensionProperties"]
CAN_BE_LOST = ["vkCreateDevice", "vkDeviceWaitIdle", "vkGetFenceStatus", "vkQueueSubmit", "vkWaitForFences"]

shim = ct.CDLL(os.environ["SHIM"])
shim.shim_name.restype, shim.shim_calls.restype, shim.shim_open.restype = ct.c_char_p, ct.c_long, ct.c_bool
shim.shim_fail.argtypes = ct.c_int, ct.c_long, ct.c_long, ct.c_int
NAMES = [name.decode() for name in itertools.takewhile(bool, map(shim.shim_name, itertools.count()))]


def shimmed(loaders=drivers.loaders):
    with contextlib.closing(loaders()) as real:
        yield from (os.environ["SHIM"] for loader in real if shim.shim_open(os.fsencode(loader)))


def calls(name):
    return shim.shim_calls(NAMES.index(name))


@contextlib.contextmanager
def failing(name, result, skip=0, count=FOR_EVER):
    shim.shim_fail(NAMES.index(name), skip, count, result)
    try:
        yield
    finally:
        shim.shim_fail(NAMES.index(name), 0, 0, 0)


def work(engine):
    """Reaches every kind of call: transfers, an eager launch, a captured one and a timed one."""
    x = pm.matrix([1.0, 2.0], engine=engine)
    assert (x + 1).tolist() == [2, 3]
    assert pm.capture(lambda x: x + 1)(x).tolist() == [2, 3]
    plan = next(iter(engine.plans.values()))
    timing.time_launches(engine, [(plan, [x._view.address, engine.allocate(8).address])])
    del x
    engine.trim()


def each_call_fails(thorough):
    """The only errors are the documented ones; the engine goes on, or a new one does; and nothing leaks."""
    for name in STARTING:
        with failing(name, OUT_OF_HOST_MEMORY), pytest.raises(pm.NoDriverError):
            pm.devices()
    before = {name: calls(name) for name in NAMES}
    with pm.Engine() as engine:
        work(engine)
    counts = {name: calls(name) - before[name] for name in NAMES if name not in STARTING}
    assert all(counts.values()), counts
    for name, count in counts.items():
        skips = range(count) if thorough == "True" else sorted({0, count // 2, count - 1})
        for skip, result in itertools.product(skips, [OUT_OF_MEMORY, *[DEVICE_LOST] * (name in CAN_BE_LOST)]):
            print(name, skip, result, flush=True)
            engine, wanted = None, pm.OutOfMemoryError if result == OUT_OF_MEMORY else pm.DeviceLostError
            with failing(name, result, skip):
                try:
                    work(engine := pm.Engine())
                except wanted as error:
                    assert name in str(error) or name[2:].lower() in str(error).lower() or "vk::" in str(error)
                if engine is not None and (result == DEVICE_LOST or name == "vkGetPipelineCacheData"):
                    engine.close()
                    engine = None
            with engine or pm.Engine() as engine:
                work(engine)
            assert not (said := bridge.validation_messages()), said


def one_refusal_is_retried():
    for name in ("vkAllocateMemory", "vkCreateComputePipelines", "vkQueueSubmit", "vkCreateDescriptorPool"):
        for skip in range(3):
            with pm.Engine(), failing(name, OUT_OF_MEMORY, skip, 1):
                count = pm.matrix([0.0, 0.0])
                for turn in (1, 2):
                    count += 1
                    assert count.tolist() == [turn] * 2


def a_refused_batch_runs_once_later():
    count = pm.matrix([0.0, 0.0])
    for turn, (result, error) in enumerate([(OUT_OF_MEMORY, MemoryError), (UNKNOWN, RuntimeError)], 1):
        count += 1
        with failing("vkQueueSubmit", result), pytest.raises(error):
            count.numpy()
        assert count.tolist() == [turn] * 2


def a_batch_refused_in_the_background_runs_once_later():
    count, xs = pm.zeros(1), [pm.ones(n) for n in range(2, 8)]
    add = pm.capture(lambda x: count.copy_(count + x.sum()).clone())
    totals = [add(x) for x in xs[:-1]]  # with no wait, so the bridge's thread submits the later ones
    count.engine.queue.has_ended(count.engine.queue.submitted)  # They have all reached the driver now.
    with failing("vkQueueSubmit", OUT_OF_MEMORY):
        totals.append(add(xs[-1]))
        with pytest.raises(MemoryError):
            totals[-1].numpy()
    assert [total.item() for total in totals] == [2, 5, 9, 14, 20, 27] and count.item() == 27


def the_device_is_lost():
    x = pm.matrix([1.0, 2.0])
    fast = pm.capture(lambda x: x + 1)
    y = pm.exp(fast(x))
    uses = [y.numpy, lambda: x + 1, lambda: fast(x), lambda: pm.matrix(1, engine=x.engine), x.engine.synchronize]
    with failing("vkWaitForFences", DEVICE_LOST, count=1):
        for use in uses:
            with pytest.raises(pm.DeviceLostError, match=r"last dispatches were: .*add.*, exp\. .*new Engine"):
                use()
    assert "shape=(2,)" in repr(y)
    assert fast(pm.matrix([5.0, 6.0])).tolist() == [6, 7]


def long_work_is_cut():
    random = np.random.default_rng(0)
    engine = pm.default_engine()
    a, b = (
        pm.matrix(random.integers(-3, 4, shape), "float32") for shape in ((engine.device.units * 4099, 32), (32, 64))
    )
    functions = [lambda: a @ b, lambda: a + 1, lambda: a.sum(1), pm.capture(lambda: pm.relu(a @ b))]
    wanted = [function().numpy() for function in functions]
    queue.SUBMIT_SECONDS = encoding.SUBMIT_SECONDS = commands.SUBMIT_SECONDS = region.SUBMIT_SECONDS = 1e-9
    engine.forget_plans()
    for function, values in zip(functions * 2, wanted * 2, strict=True):
        before = calls("vkQueueSubmit")
        y = function()
        engine.synchronize()
        assert calls("vkQueueSubmit") - before > 3
        assert np.array_equal(y.numpy(), values)
    plan = next(plan for plan in engine.plans.values() if plan.label == "add")
    y = engine.allocate(a._spec.extent)
    assert len(timing.time_launches(engine, [(plan, [a._view.address, y.address])])[0]) == 1
    assert not (said := bridge.validation_messages()), said
    with failing("vkQueueSubmit", OUT_OF_MEMORY, skip=2, count=1), pytest.raises(pm.DeviceLostError):
        (a + 1).numpy()


def a_wait_polls_before_it_sleeps():
    queue._SPIN_NANOSECONDS = 2**32 - 1
    with pm.Engine(dataclasses.replace(pm.default_engine().device, kind="discrete")):
        x, before = pm.matrix([1.0, 2.0]), calls("vkWaitForFences")
        assert x.tolist() == [1, 2] and calls("vkWaitForFences") == before
        with failing("vkGetFenceStatus", DEVICE_LOST), pytest.raises(pm.DeviceLostError):
            x.numpy()


def once_waiting(action):
    """Runs on another thread as soon as this one waits for the device, which shows that the wait holds no GIL."""
    before = calls("vkWaitForFences")

    def watch():
        while calls("vkWaitForFences") == before:
            time.sleep(0.001)
        action()

    threading.Thread(target=watch).start()


def ctrl_c_stops_a_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    count = pm.matrix([0.0, 0.0])
    for turn, wait in enumerate([count.numpy, count.engine.synchronize], 1):
        count += 1
        with failing("vkWaitForFences", TIMEOUT), pytest.raises(KeyboardInterrupt):
            once_waiting(lambda: os.kill(os.getpid(), signal.SIGINT))
            wait()
        assert count.tolist() == [turn] * 2


def ctrl_c_stops_the_compiler():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    files = {"a.comp": '#version 460\n#include "b.glsl"\nvoid main() {}', "b.glsl": "const int b = 1;\n"}
    wanted = shaderc.compile_glsl("a.comp", files, {})
    for turn in range(1, 20):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, turn * 2e-4)
            while True:
                assert shaderc.compile_glsl("a.comp", files, {}) == wanted


def ctrl_c_anywhere_leaves_the_engine_right():
    def interrupt(*_):
        raise KeyboardInterrupt

    random, engine, kept = np.random.default_rng(0), pm.default_engine(), {}
    fast = pm.capture(lambda x: x + 1)

    def step(turn):
        size = 64 * int(random.integers(1, 9))
        x = pm.matrix(np.full(size, turn, "float32")) + 1
        kept[turn % 7] = turn + 2, fast(x)
        engine.allocate(size << int(random.integers(16)))
        if turn % 5 == 0:
            assert (x.numpy() == turn + 1).all()

    for turn in range(50):
        step(turn)
    signal.signal(signal.SIGALRM, interrupt)
    for first in range(0, 4000, 10):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
            for turn in range(first, first + 10):
                step(turn)
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert all((y.numpy() == value).all() for value, y in kept.values())
    assert not (said := bridge.validation_messages()), said


def others_go_on_during_a_wait():
    x = pm.matrix([1.0, 2.0]) + 1
    with failing("vkWaitForFences", TIMEOUT):
        once_waiting(lambda: (x + 1, shim.shim_fail(NAMES.index("vkWaitForFences"), 0, 0, 0)))
        assert x.tolist() == [2, 3]
    with failing("vkWaitForFences", TIMEOUT), pytest.raises(RuntimeError, match="closed"):
        once_waiting(x.engine.close)
        (x + 1).numpy()


def the_event_loop_goes_on():
    async def main():
        x = pm.matrix([1.0, 2.0])
        # A later submit asks which fences have ended, and a wait for one of those would return at once.
        with failing("vkWaitForFences", TIMEOUT), failing("vkGetFenceStatus", NOT_READY):
            tasks = [asyncio.ensure_future((x + i).numpy_async()) for i in range(5)]
            done, _ = await asyncio.wait(tasks, timeout=0.05)
            assert not done
            tasks.pop().cancel()
        assert [array.tolist() for array in await asyncio.gather(*tasks)] == [[1 + i, 2 + i] for i in range(4)]

    asyncio.run(main())


def add_one():
    print((pm.matrix([1.0, 2.0]) + 1).tolist(), flush=True)


def fork():
    warnings.simplefilter("ignore", DeprecationWarning)
    early = multiprocessing.get_context("fork").Process(target=add_one)
    early.start()
    early.join()
    x, fast = pm.matrix([1.0, 2.0]) + 1, pm.capture(lambda x: x + 1)
    y = fast(x)
    if not (child := os.fork()):
        signal.alarm(60)  # a child that hangs must not outlive the test
        for use in (y.numpy, lambda: x + 1, lambda: pm.exp(x), lambda: fast(x), pm.Engine, pm.devices, add_one):
            with pytest.raises(RuntimeError, match="'spawn'"):
                use()
        x.engine.close()
        sys.exit(7)
    assert (early.exitcode, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == (0, 7)
    print(y.tolist())


def exit_with_work_in_flight():
    x = pm.ones((256, 256))
    fast = pm.capture(lambda: x @ x)
    fast()

    def for_ever(action):
        with contextlib.suppress(RuntimeError):
            for turn in itertools.count():
                action(turn)

    def compile_another(turn):
        shaderc.compile_glsl("a.comp", {"a.comp": f"#version 460\nvoid main() {{ float a = {turn}; }}"}, {})

    for action in (lambda _: fast().numpy(), lambda _: x + 1, compile_another):
        threading.Thread(target=for_ever, args=[action], daemon=True).start()
    for _ in range(10):
        fast()


def work_after_the_main_thread_has_ended():
    def late():
        threading.main_thread().join()
        print(pm.capture(lambda x: (x + 1).sum())(pm.matrix([1.0, 2.0])).item())

    pm.default_engine()
    threading.Thread(target=late).start()


def work_in_an_exit_handler():
    atexit.register(add_one)


if __name__ == "__main__":
    logging.getLogger("pumice").setLevel(logging.ERROR)
    drivers.loaders = shimmed
    queue._SPIN_NANOSECONDS = 0  # so that a wait on a GPU reaches vkWaitForFences too
    globals()[sys.argv[1]](*sys.argv[2:])
