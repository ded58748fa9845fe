"""What recording without data costs on ResNet-18 at batch 1, captured and eager.

    python benchmarks/tracing.py [--side N] [--rounds N]

Each call is timed on the host to completion. A round is one trace of 200 calls, in turns of four with as many calls for
which it is switched off: a host's speed drifts by more than the cost, within a second. The first call of a trace, which
describes each plan, is given apart. The traces go to the temporary folder, and the last is read back to see that it
holds every call.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pumice as pm
from pumice.engine.context import attended

if __package__:
    from . import networks
else:
    import networks

TURNS, CALLS, WARM_SECONDS = 50, 4, 0.6  # a GPU takes that long to raise its clocks


def _seconds(call: Callable[[], Any], count: int) -> list[float]:
    engine, times = pm.default_engine(), []
    for _ in range(count):
        started = time.perf_counter()
        call()
        engine.synchronize()
        times.append(time.perf_counter() - started)
    return times


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    queue = pm.default_engine().queue
    tap, queue.tap = queue.tap, None
    with attended((), ()):
        yield
    queue.tap = tap


def _measure(call: Callable[[], pm.Matrix], rounds: int, path: Path) -> dict[str, Any]:
    turns, calls = (1, 2) if pm.default_engine().device.kind == "cpu" else (TURNS, CALLS)
    want, warm = call().numpy(), time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < warm:
        _seconds(call, 1)
    times: dict[bool, list[float]] = {False: [], True: []}
    first = []
    for _ in range(rounds):
        with pm.trace(path, data=False):
            first += _seconds(call, 1)
            for _ in range(turns):
                times[True] += _seconds(call, calls)
                with _switched_off():
                    times[False] += _seconds(call, calls)
            np.testing.assert_array_equal(call().numpy(), want)
    trace = pm.Trace.load(path)
    if sum(one.contract == "conv2d" and one.group.seconds is not None for one in trace) != 20 * (turns * calls + 2):
        raise RuntimeError("the trace does not hold every convolution with its time")
    off, on = (statistics.median(times[traced]) for traced in (False, True))
    mean_off, mean_on = (statistics.mean(times[traced]) for traced in (False, True))
    return {
        "off_ms": round(off * 1e3, 4),
        "traced_ms": round(on * 1e3, 4),
        "cost_percent": round((on / off - 1) * 100, 1),
        "mean_cost_percent": round((mean_on / mean_off - 1) * 100, 1),  # only some repeats are timed
        "first_call_ms": round(statistics.median(first) * 1e3, 1),
        "calls": len(times[True]),
    }


def run(side: int = 224, rounds: int = 5) -> Iterator[dict[str, Any]]:
    dtypes = ("float32", "float16")[: 1 + ("float16" in pm.default_engine().device.features)]
    for mode, dtype in itertools.product(("captured", "eager"), dtypes):
        pm.manual_seed(0)
        model = networks.resnet18(pm.nn).eval().astype(dtype)
        x = pm.matrix(np.random.default_rng(0).uniform(0, 1, (1, 3, side, side)), dtype)
        call = functools.partial(pm.capture(model) if mode == "captured" else model, x)
        with pm.no_grad(), tempfile.TemporaryDirectory() as folder:
            row = _measure(call, rounds, Path(folder, "run.pmtrace"))
        yield {"network": "ResNet-18", "dtype": dtype, "mode": mode, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=224, help="of the image")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device, rows = pm.default_engine().device, list(run(options.side, options.rounds))
    print(f"{device.name}, {device.driver}")
    for row in [rows[0].keys(), *(row.values() for row in rows)]:
        print(" | ".join(map(str, row)))


if __name__ == "__main__":
    main()
