"""Runs an image network on small pieces, to learn how far it sees and how much device memory a pixel costs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pumice.engine.context import observe
from pumice.engine.dispatch import Launch, Observer
from pumice.engine.engine import Engine
from pumice.engine.spec import Array, ceil_divide
from pumice.engine.storage import Storage

Run = Callable[[Array], Array]  # the network, from [N, C, H, W] on the host to the same


class Gauge(Observer):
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

    A stripe across the piece is spoilt, and the result is compared. NaN passes through weights however small.
    """
    length = piece.shape[axis]
    start = length // multiple // 2 * multiple
    stripe = (slice(None),) * axis + (slice(start, start + multiple),)
    spoilt = piece.copy()
    spoilt[stripe] = np.nan if piece.dtype.kind == "f" else ~piece[stripe]
    before, after = run(piece), run(spoilt)
    differs = (before != after) & (before == before)
    changed = np.flatnonzero(differs.any(tuple(other for other in range(4) if other != axis)))
    size = before.shape[axis]
    if not changed.size:
        return 0
    if changed[0] == 0 or changed[-1] == size - 1:
        return None
    first, end = int(changed[0]) * length // size, ceil_divide((int(changed[-1]) + 1) * length, size)
    return max(start - first, end - start - multiple, 0)
