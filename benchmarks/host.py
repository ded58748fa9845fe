"""What the host pays: for an eager operator and an eager network, to launch a captured graph, and to start."""

import functools
import math
import statistics
import subprocess
import sys
import time

import choices
import measure
import torch

import pumice as pm

START = """
import time
started = time.perf_counter()
import pumice as pm
imported = time.perf_counter()
pm.default_engine()
opened = time.perf_counter()
assert pm.conv2d(pm.ones((1, 8, 8, 8)), pm.ones((8, 8, 3, 3))).numpy().max() == 72
print(imported - started, opened - imported, time.perf_counter() - opened)
"""


def microseconds(call, count):
    """For each of `count` calls in a row, with their submits but not the wait for the device."""
    times, end = [], time.perf_counter() + 0.3
    while len(times) < 5 or time.perf_counter() < end:
        pm.default_engine().synchronize()
        started = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - started) / count)
    return 1e6 * statistics.median(times)


def launches(fast, given):
    """Of four launches after a wait: their mean, the first, which finds the caches cold, and the others' mean."""
    rounds, end = [], time.perf_counter() + 0.3
    while len(rounds) < 5 or time.perf_counter() < end:
        pm.default_engine().synchronize()
        stamps = [time.perf_counter()]
        for _ in range(4):
            fast(given)
            stamps.append(time.perf_counter())
        rounds.append(((stamps[4] - stamps[0]) / 4, stamps[1] - stamps[0], (stamps[4] - stamps[1]) / 3))
    return [1e6 * statistics.median(column) for column in zip(*rounds, strict=True)]


def eager_network(name, dtype):
    """From the call to its completion. A shared host's speed drifts, so each side has its best of several turns."""
    ours, x, kind = (
        measure.our_network(name, dtype),
        measure.noise(measure.input_shape(name)),
        measure.use_precision(dtype),
    )
    given, tensor = pm.matrix(x, dtype), torch.from_numpy(x).to(measure.DEVICE, kind)
    peers = [
        functools.partial(measure.their_network(name, kind, layout), tensor.contiguous(memory_format=layout))
        for layout in measure.LAYOUTS
    ]
    measure.require_close(f"{name} {dtype}", measure.error(ours(given), peers[0]()), measure.ALLOWED[dtype])
    ms = theirs = math.inf
    for peer in peers * 3:
        theirs = min(theirs, measure.timed(peer, measure.synchronize, 0.1)[0])
        ms = min(ms, measure.timed(lambda: ours(given), pm.default_engine().synchronize, 0.1)[0])
    return {"eager network": name, "dtype": dtype, "ms": ms, "PyTorch ms": theirs, "×": theirs / ms}


def run():
    x, w, c = pm.ones((1, 8, 8, 8)), pm.ones((8, 8, 3, 3)), pm.ones(8)
    x = pm.conv2d(x, w, padding=1)
    calls = {
        "x + x": lambda: x + x,
        "relu": lambda: pm.relu(x),
        "conv2d": lambda: pm.conv2d(x, w, padding=1),
        "batch_norm": lambda: pm.batch_norm(x, c, c, c, c),
        "max_pool2d": lambda: pm.max_pool2d(x, 3, 2, 1),
        "interpolate": lambda: pm.interpolate(x, scale_factor=2.0, mode="bilinear"),
    }
    with pm.no_grad(), torch.no_grad():
        rows = [{"work": f"eager {name}", "µs": microseconds(call, 192)} for name, call in calls.items()]
        for name in ("resnet18", "resnet50"):
            fast, given = pm.capture(measure.our_network(name, "float32")), pm.ones(measure.input_shape(name))
            works = f"launch {name}", "the first after a wait", "each later one"
            rows += [{"work": work, "µs": took} for work, took in zip(works, launches(fast, given), strict=True)]
        names = filter(choices.wanted, ("resnet18", "resnet50", "mobilenet_v2"))
        dtypes = ["float32"] if measure.is_small() else measure.ALLOWED
        networks = [eager_network(name, dtype) for name in names for dtype in dtypes]
    starts = [subprocess.check_output([sys.executable, "-c", START], text=True).split() for _ in range(3)]
    parts = "import, with NumPy", "open the device (the driver's start)", "first convolution, warm caches"
    rows += [{"work": part, "µs": 1e6 * min(float(start[i]) for start in starts[1:])} for i, part in enumerate(parts)]
    return rows + networks
