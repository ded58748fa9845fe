"""Runs an image network on small pieces, to learn how far it sees and how much device memory a pixel costs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pumice.engine.hooks.context import observe
from pumice.engine.hooks.hook import Hook
from pumice.engine.ir.dtypes import BFLOAT16, info
from pumice.engine.ir.spec import FLOAT16, Array, ceil_divide
from pumice.engine.ir.storage import Storage
from pumice.engine.lowering.plan import Launch
from pumice.engine.runtime.engine import Engine
from pumice.tiling.seams import largest_finite

_HALVES = (FLOAT16, BFLOAT16)
Run = Callable[[Array], Array]  # Runs the network on a host array of [N, C, H, W].


class Gauge(Hook):
    """Notes the most device memory in use, what is written in place, and the coarsest float dtype that is stored."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.start = self.peak = engine.memory().used
        self.written: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.eps = 0.0  # of float16 or bfloat16, if a result has either

    def after(self, launch: Launch) -> None:
        self.peak = max(self.peak, self._engine.memory().used)
        self.eps = max([self.eps, *(float(info(view.dtype).eps) for view in launch.outputs if view.dtype in _HALVES)])
        self.written.update(view.storage for view in launch.outputs[len(launch.plan.outputs) :] if view.storage.pooled)


@dataclass(frozen=True)
class Cost:
    """What a network needs of device memory, in bytes."""

    once: int  # Paid once, as for packed weights.
    passing: float  # Paid for each pixel of a tile, while the tile runs.
    kept: float  # Paid for each pixel of each shape of tile, by a model that keeps captured graphs.


@dataclass(frozen=True)
class Rounding:
    """How far rounding alone can move a network's result."""

    share: float  # Of the largest value.
    largest: float


def try_out(run: Run, engine: Engine, piece: Array) -> Rounding:
    """Run the network once, and refuse it if that changes its state."""
    with observe(Gauge(engine)) as gauge:
        result = run(piece)
    if gauge.written:
        raise ValueError(
            "tiled: the model changes its own state as it runs, as batch norm and dropout do in training, so each tile "
            "would meet another model. Call model.eval() first."
        )
    return Rounding(max(1e-2, 4 * gauge.eps) if gauge.eps else 1e-4, largest_finite(result))


def measure_cost(run: Run, engine: Engine, first: Array, second: Array) -> tuple[Cost, Rounding]:
    """The pieces must differ in shape. The first shows what is paid once, and the second what each shape costs."""
    start = engine.memory().used
    rounding = try_out(run, engine, first)
    with observe(Gauge(engine)) as gauge:
        run(second)
        run(second)  # An ONNX model captures a shape that it sees twice.
    pixels, kept = second.shape[2] * second.shape[3], max(engine.memory().used - gauge.start, 0)
    cost = Cost(max(gauge.start - start, 0), max(gauge.peak - gauge.start, second.nbytes) / pixels, kept / pixels)
    return cost, rounding


def measure_reach(run: Run, piece: Array, axis: int, multiple: int) -> int | None:
    """How many pixels the network sees along axis 2 or 3, or None if it sees across the whole piece.

    A stripe at each end is set to NaN in turn, to see how far the result changes. NaN passes through any weight.
    """
    length, before, reach = piece.shape[axis], run(piece), 0
    size = before.shape[axis]
    for stripe, inward in ((slice(multiple), 1), (slice(length - multiple, None), -1)):
        spoilt, where = piece.copy(), (slice(None),) * axis + (stripe,)
        spoilt[where] = np.nan if piece.dtype.kind == "f" else ~piece[where]
        try:
            after = run(spoilt)
        except IndexError:  # The network looks its pixels up in a table, which has no row for NaN.
            spoilt[where] = np.roll(piece, 1, 5 - axis)[where]
            after = run(spoilt)
        differs = (before != after) & (before == before)
        changed = np.flatnonzero(differs.any(tuple(other for other in range(4) if other != axis))[::inward])
        if changed.size and changed[-1] == size - 1:
            return None
        if changed.size:
            reach = max(reach, ceil_divide((int(changed[-1]) + 1) * length, size) - multiple)
    return reach
