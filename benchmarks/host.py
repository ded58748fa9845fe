"""What the host pays: for an eager operator and an eager network, to launch a captured graph, and to start."""

import functools
import statistics
import subprocess
import sys
import time

import choices
import measure
import torch

import pumice as pm

ALLOWED = {"float32": 1e-3, "float16": 0.2}  # of the output's scale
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


def eager_network(name, dtype):
    """From the call to its completion. PyTorch has the better of its layouts."""
    ours, x = measure.our_network(name, dtype), measure.noise(measure.input_shape(name))
    given, kind, theirs = pm.matrix(x, dtype), measure.use_precision(dtype), []
    for layout in measure.LAYOUTS:
        model, tensor = measure.their_network(name, kind, layout), torch.from_numpy(x).to(measure.DEVICE, kind)
        call = functools.partial(model, tensor.contiguous(memory_format=layout))
        theirs.append(measure.timed(call, measure.synchronize)[0])
    measure.require_close(f"{name} {dtype}", measure.error(ours(given), call()), ALLOWED[dtype])
    ms = measure.timed(lambda: ours(given), pm.default_engine().synchronize, 0.6)[0]
    return {"eager network": name, "dtype": dtype, "ms": ms, "PyTorch ms": min(theirs), "×": min(theirs) / ms}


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
            rows.append({"work": f"launch {name}", "µs": microseconds(lambda fast=fast, given=given: fast(given), 4)})
        names = filter(choices.wanted, ("resnet18", "resnet50", "mobilenet_v2"))
        dtypes = ["float32"] if measure.is_small() else ALLOWED
        networks = [eager_network(name, dtype) for name in names for dtype in dtypes]
    starts = [subprocess.check_output([sys.executable, "-c", START], text=True).split() for _ in range(3)]
    parts = "import, with NumPy", "open the device (the driver's start)", "first convolution, warm caches"
    rows += [{"work": part, "µs": 1e6 * min(float(start[i]) for start in starts[1:])} for i, part in enumerate(parts)]
    return rows + networks
