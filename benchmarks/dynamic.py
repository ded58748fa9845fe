"""A captured network at one size, from a dynamic executable and a fixed one, and what planning that takes."""

import math
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import choices
import measure
import numpy as np

import pumice as pm
from pumice.engine.runtime import specialization


def row(name: str, dtype: str) -> dict[str, Any]:
    model, wait = measure.our_network(name, dtype), pm.default_engine().synchronize
    side = measure.input_shape(name)[2]
    first, second, x = (
        pm.matrix(measure.noise((1, 3, side + a, side + b)), dtype) for a, b in ((64, 32), (32, 64), (0, 0))
    )
    dynamic = pm.capture(model)
    dynamic(first), dynamic(second), pm.capture(model)(x), wait()  # after this no kernel is compiled
    pm.default_engine().plans.clear()
    started = time.perf_counter()
    (fixed := pm.capture(model))(x), wait()
    planning = time.perf_counter() - started
    with mock.patch.object(specialization, "HOT", math.inf):
        times = [[measure.timed(lambda f=f: f(x), wait, 0.1)[0] for f in (dynamic, fixed)] for _ in range(3)]
        difference = measure.error(dynamic(x), fixed(x))
    measure.require_close(f"{name} {dtype}", difference, measure.ALLOWED[dtype])
    slow, fast = map(float, np.min(times, 0))
    return {
        "network": name,
        "dtype": dtype,
        "fixed ms": fast,
        "dynamic ms": slow,
        "ratio": slow / fast,
        "planning ms": 1e3 * planning,
        "difference": difference,
    }


def run() -> Iterator[dict[str, Any]]:
    with pm.no_grad():
        for name in filter(choices.wanted, ("resnet50", "mobilenet_v2", "unet")):
            yield from (row(name, dtype) for dtype in measure.ALLOWED)
