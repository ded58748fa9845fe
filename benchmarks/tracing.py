"""What recording without data costs on ResNet-18: captured and eager at batch 1, and in an eager training step.

    python benchmarks/tracing.py [--side N] [--rounds N]

Calls are timed on the host to completion: each alone, or in a row with no wait between them. A round is one trace, in
which turns of a few calls alternate with turns for which it is switched off. A host's speed drifts by more than the
cost, within a second, so the median is that of each turn's ratio to the next. The mean is of all calls. The first call
of a trace, which describes each plan, is given apart. The traces go to the temporary folder, and the last is read back
to see that it holds every call. "Functions" is the eager network with pm.relu and pm.max_pool2d in place of layers.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import statistics
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pumice as pm
from pumice.engine.hooks.context import hooked, only_hooks

if __package__:
    from . import networks
else:
    import networks

TURNS, CALLS, WARM_SECONDS = 50, 4, 0.6  # a GPU takes that long to raise its clocks
TRAINING_BATCH = 32
CASES = (  # each with its calls in a row
    *((mode, dtype, 1) for mode in ("captured", "eager", "functions") for dtype in ("float32", "float16")),
    ("eager", "float16", 50),
    ("training", "float32", 1),
    ("training", "float32", 10),
)


def _seconds(call: Callable[[], Any], count: int, row: int = 1) -> list[float]:
    engine, times = pm.default_engine(), []
    for _ in range(count):
        started = time.perf_counter()
        for _ in range(row):
            call()
        engine.synchronize()
        times.append((time.perf_counter() - started) / row)
    return times


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    queue = pm.default_engine().queue
    tap, queue.tap, blocks = queue.tap, None, set(hooked)
    hooked.clear()  # as in a process with no trace
    with only_hooks():
        yield
    queue.tap = tap
    hooked.update(blocks)


def _measure(call: Callable[[], pm.Matrix], row: int, rounds: int, path: Path) -> dict[str, Any]:
    turns, count = (TURNS, CALLS) if row == 1 else (TURNS // 2, 1)
    if pm.default_engine().device.kind == "cpu":
        turns, count, row = 1, 1, min(row, 2)
    gc.collect()  # the last trace that was read back, which would else stop one turn for a long time
    want, warm = call().numpy(), time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < warm:
        _seconds(call, 1, row)
    first, on, off = [], [], []
    for _ in range(rounds):
        with pm.trace(path, data=False):
            first += _seconds(call, 1)
            for _ in range(turns):
                on.append(_seconds(call, count, row))
                with _switched_off():
                    off.append(_seconds(call, count, row))
            np.testing.assert_array_equal(call().numpy(), want)
    trace, calls = pm.Trace.load(path), turns * count * row
    if sum(one.contract == "conv2d" and one.group.seconds is not None for one in trace) != 20 * (calls + 2):
        raise RuntimeError("the trace does not hold every convolution with its time")
    return {
        "in_a_row": row,
        "off_ms": round(float(np.median(off)) * 1e3, 4),
        "traced_ms": round(float(np.median(on)) * 1e3, 4),
        "cost_percent": round(float(np.median(np.median(on, axis=1) / np.median(off, axis=1)) - 1) * 100, 1),
        "mean_cost_percent": round(float(np.mean(on) / np.mean(off) - 1) * 100, 1),  # only some repeats are timed
        "first_call_ms": round(statistics.median(first) * 1e3, 1),
        "calls": rounds * calls,
    }


def _call(mode: str, dtype: str, side: int) -> Callable[[], pm.Matrix]:
    nn = types.SimpleNamespace(**vars(pm.nn))
    if mode == "functions":
        nn.ReLU = lambda inplace: pm.relu
        nn.MaxPool2d = lambda size, stride, padding: lambda x: pm.max_pool2d(x, size, stride, padding)
    pm.manual_seed(0)
    model, batch = networks.resnet18(nn).astype(dtype), TRAINING_BATCH if mode == "training" else 1
    x = pm.matrix(np.random.default_rng(0).uniform(0, 1, (batch, 3, side, side)), dtype)
    if mode != "training":
        return functools.partial(pm.capture(model.eval()) if mode == "captured" else model.eval(), x)
    labels = pm.matrix(np.arange(batch))
    optimizer = pm.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)  # so that every step has the same loss

    def step() -> pm.Matrix:
        optimizer.zero_grad()
        loss = pm.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def run(side: int = 224, rounds: int = 5) -> Iterator[dict[str, Any]]:
    for mode, dtype, row in CASES:
        if dtype == "float32" or dtype in pm.default_engine().device.features:
            trains = mode == "training"
            with contextlib.nullcontext() if trains else pm.no_grad(), tempfile.TemporaryDirectory() as folder:
                found = _measure(_call(mode, dtype, side), row, 1 if trains else rounds, Path(folder, "run.pmtrace"))
            yield {"network": "ResNet-18", "dtype": dtype, "mode": mode, **found}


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
