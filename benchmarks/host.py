"""What the host pays: for an eager operator, to launch a captured graph, and to start."""

import statistics
import subprocess
import sys
import time

import measure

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


def run():
    x, w = pm.ones((1, 8, 8, 8)), pm.ones((8, 8, 3, 3))
    x = pm.conv2d(x, w, padding=1)
    with pm.no_grad():
        calls = {"x + x": lambda: x + x, "relu": lambda: pm.relu(x), "conv2d": lambda: pm.conv2d(x, w, padding=1)}
        rows = [{"work": f"eager {name}", "µs": microseconds(call, 192)} for name, call in calls.items()]
        for name in ("resnet18", "resnet50"):
            fast, given = pm.capture(measure.our_network(name, "float32")), pm.ones(measure.input_shape(name))
            rows.append({"work": f"launch {name}", "µs": microseconds(lambda fast=fast, given=given: fast(given), 4)})
    starts = [subprocess.check_output([sys.executable, "-c", START], text=True).split() for _ in range(3)]
    parts = "import, with NumPy", "open the device (the driver's start)", "first convolution, warm caches"
    return rows + [
        {"work": part, "µs": 1e6 * min(float(start[i]) for start in starts[1:])} for i, part in enumerate(parts)
    ]
