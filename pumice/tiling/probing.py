"""Runs an image network on small pieces, to learn how far it sees and how much device memory a pixel costs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.engine.ir.spec import Array, ceil_divide
from pumice.engine.ir.storage import Storage
from pumice.engine.lowering.plan import Launch
from pumice.engine.runtime.engine import Engine

Run = Callable[[Array], Array]  # the network, from [N, C, H, W] on the host to the same


class Gauge(Hook):
    """Notes the most device memory in use, and what is written in place."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.start = self.peak = engine.memory().used
        self.written: weakref.WeakSet[Storage] = weakref.WeakSet()

    def after(self, launch: Launch) -> None:
        self.peak = max(self.peak, self._engine.memory().used)
        self.written.update(view.storage for view in launch.outputs[len(launch.plan.outputs) :] if view.storage.pooled)


@dataclass(frozen=True)
class Cost:
    """Bytes of device memory."""

    once: int  # such as packed weights
    passing: float  # for each pixel of a tile, while it runs
    kept: float  # for each pixel of each shape of tile, by a model that captures itself


def require_stateless(run: Run, engine: Engine, piece: Array) -> None:
    with observe(Gauge(engine)) as gauge:
        run(piece)
    if gauge.written:
        raise ValueError(
            "tiled: the model changes its own state as it runs, as batch norm and dropout do in training, so each tile "
            "would meet another model. Call model.eval() first."
        )


def measure_cost(run: Run, engine: Engine, first: Array, second: Array) -> Cost:
    """The pieces have two shapes, so that what is paid once is paid by the first."""
    start = engine.memory().used
    require_stateless(run, engine, first)
    with observe(Gauge(engine)) as gauge:
        run(second)
        run(second)  # an ONNX model captures a shape that it sees twice
    pixels, kept = second.shape[2] * second.shape[3], max(engine.memory().used - gauge.start, 0)
    return Cost(max(gauge.start - start, 0), max(gauge.peak - gauge.start, second.nbytes) / pixels, kept / pixels)


def measure_reach(run: Run, piece: Array, axis: int, multiple: int) -> int | None:
    """How many pixels away a pixel still counts, along axis 2 or 3. None if that is further than the piece can show.

    A stripe at each end is spoilt in turn, and the result is compared. NaN passes through weights however small.
    """
    length, before, reach = piece.shape[axis], run(piece), 0
    size = before.shape[axis]
    for stripe, inward in ((slice(multiple), 1), (slice(length - multiple, None), -1)):
        spoilt, where = piece.copy(), (slice(None),) * axis + (stripe,)
        spoilt[where] = np.nan if piece.dtype.kind == "f" else ~piece[where]
        differs = (before != run(spoilt)) & (before == before)
        changed = np.flatnonzero(differs.any(tuple(other for other in range(4) if other != axis))[::inward])
        if changed.size and changed[-1] == size - 1:
            return None
        if changed.size:
            reach = max(reach, ceil_divide((int(changed[-1]) + 1) * length, size) - multiple)
    return reach
