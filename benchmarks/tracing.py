"""What recording without data costs on ResNet-18 at batch 1, captured and eager.

    python benchmarks/tracing.py [--side N] [--rounds N]

Each call is timed on the host to completion. Rounds with and without a trace alternate, and the medians are compared.
The traced rounds write to the temporary folder, and the last is read back to see that it holds every call.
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

if __package__:
    from . import networks
else:
    import networks

ROUND_SECONDS, MOST_CALLS, FEWEST_CALLS, WARM_CALLS = 0.1, 200, 5, 3


def _seconds(call: Callable[[], Any], count: int) -> list[float]:
    engine, times = pm.default_engine(), []
    for _ in range(count):
        started = time.perf_counter()
        call()
        engine.synchronize()
        times.append(time.perf_counter() - started)
    return times


def _measure(call: Callable[[], pm.Matrix], rounds: int, path: Path) -> dict[str, Any]:
    want = call().numpy()
    count = min(max(round(ROUND_SECONDS / min(_seconds(call, WARM_CALLS))), FEWEST_CALLS), MOST_CALLS)
    times: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(rounds):
        for traced in (False, True):
            with pm.trace(path, data=False) if traced else contextlib.nullcontext():
                np.testing.assert_array_equal(call().numpy(), want)  # a trace describes each plan at its first use
                times[traced] += _seconds(call, count)
    if sum(one.contract == "conv2d" for one in pm.Trace.load(path)) != 20 * (count + 1):
        raise RuntimeError("the trace does not hold every convolution")
    off, on = (statistics.median(times[traced]) for traced in (False, True))
    mean_off, mean_on = (statistics.mean(times[traced]) for traced in (False, True))
    return {
        "off_ms": round(off * 1e3, 4),
        "traced_ms": round(on * 1e3, 4),
        "cost_percent": round((on / off - 1) * 100, 1),
        "mean_cost_percent": round((mean_on / mean_off - 1) * 100, 1),  # only some runs of a short graph are timed
        "calls": rounds * count,
    }


def run(side: int = 224, rounds: int = 12) -> Iterator[dict[str, Any]]:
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
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    device, rows = pm.default_engine().device, list(run(options.side, options.rounds))
    print(f"{device.name}, {device.driver}")
    for row in [rows[0].keys(), *(row.values() for row in rows)]:
        print(" | ".join(map(str, row)))


if __name__ == "__main__":
    main()
