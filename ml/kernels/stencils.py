"""Lowers pooling and resizing whose weights repeat to shaders/windows/stencil.comp."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from pumice.engine.ir.sizes import apply
from pumice.engine.ir.spec import FLOAT64, Array, ceil_divide
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import axes
from pumice.ml.kernels.axes import AxisMap, Window
from pumice.ml.kernels.codegen import longest_run
from pumice.ml.kernels.planes import CHANNEL, COLUMN, Launcher, WindowWork
from pumice.ml.kernels.tiles import register_budget

_THREADS = 128
# Beyond these a kernel runs out of registers, or takes seconds to compile.
_MAX_REACH = 24
_MAX_STEP = 8
_MAX_TOTALS = 128
_MAX_LOADED = 1200
_LONG = 2600  # a Stencil.length above which kernels ran at a third of the speed on an H200


@dataclass(frozen=True)
class Band:
    """One axis's repeating weights, in the form that bands.glsl describes. They do not depend on the axis's length."""

    phases: int
    step: int
    first: int
    numbers: tuple[tuple[float, ...], ...]
    lead: int = 0
    trail: int = 0

    @property
    def reach(self) -> int:
        return len(self.numbers[0])

    def patch(self, periods: int) -> int:
        return (periods - 1) * self.step + self.reach

    def matrix(self, targets: int, sources: int) -> Array:
        """The matrix of weights that the kernel would apply on an axis of that length."""
        matrix = np.zeros((targets, sources))
        for target in range(targets):
            row = target % self.phases
            if target < self.lead or target >= targets - self.trail:
                row = self.phases + target if target < self.lead else target - targets
            for source, number in enumerate(self.numbers[row], self.start(target)):
                if 0 <= source < sources and self.numbers[target % self.phases][source - self.start(target)]:
                    matrix[target, source] = number
        return matrix

    def start(self, target: int) -> int:
        return target // self.phases * self.step + self.first


def _matrix(axis: AxisMap, transposed: bool) -> Array:
    outputs, inputs, weights = axis.entries()
    matrix = np.zeros((axis.outputs, axis.inputs))
    np.add.at(matrix, (outputs, inputs), weights)
    return matrix.T if transposed else matrix


def _same(a: Array, b: Array) -> bool:
    return bool(np.abs(a - b).max(initial=0) < 4e-16)


@functools.lru_cache(256)
def _band_of_model(model: AxisMap, period: tuple[int, int], transposed: bool) -> Band | None:
    """Read the Band off the matrix of `model`, an axis that is just long enough for its two edges not to meet."""
    matrix = _matrix(model, transposed)
    (targets, sources), (phases, step) = matrix.shape, period[::-1] if transposed else period
    middle = targets // phases // 2
    block = matrix[middle * phases : (middle + 1) * phases]
    used = np.flatnonzero(block.any(0))
    if not used.size or used[-1] - used[0] >= _MAX_REACH:
        return None
    usual = block[:, used[0] : used[-1] + 1]
    band = Band(phases, step, int(used[0]) - middle * step, tuple(map(tuple, usual.tolist())))
    plain = band.matrix(targets, sources)
    odd = [target for target in range(targets) if not _same(plain[target], matrix[target])]
    lead = max((target + 1 for target in odd if target < middle * phases), default=0)
    trail = max((targets - target for target in odd if target >= middle * phases), default=0)
    edges = tuple(
        tuple(
            float(matrix[target, source]) if 0 <= source < sources else number
            for source, number in enumerate(band.numbers[target % phases], band.start(target))
        )
        for target in (*range(lead), *range(targets - trail, targets))
    )
    band = replace(band, numbers=band.numbers + edges, lead=lead, trail=trail)
    return band if _same(band.matrix(targets, sources), matrix) else None


def _weights(axis: AxisMap, transposed: bool) -> Band | None:
    period = axis.period
    if period is None or max(period) > _MAX_STEP or axis.width > _MAX_REACH:
        return None
    periods = ceil_divide(4 * axis.width, period[1]) + 8 - min(axis.outputs // period[0], axis.inputs // period[1])
    model = axes.resized(axis, periods)
    model = replace(model, inputs=int(model.inputs), outputs=int(model.outputs))  # all symbolic lengths share it
    if max(model.inputs, model.outputs) > 1024:  # a crop of a long axis, or wide padding
        return None
    band = _band_of_model(model, period, transposed)
    return band if band and apply(_holds, band, model, transposed, axis.inputs, axis.outputs) else None


@functools.lru_cache(256)
def _holds(band: Band, model: AxisMap, transposed: bool, inputs: int, outputs: int) -> bool:
    """Whether the band is right for this length. On an axis that is shorter than the model, the edges may meet."""
    if inputs >= model.inputs:
        return True
    matrix = _matrix(replace(model, inputs=inputs, outputs=outputs), transposed)
    return band.lead + band.trail <= len(matrix) and _same(band.matrix(*matrix.shape), matrix)


def _taps(axis: AxisMap, transposed: bool) -> Band | None:
    assert isinstance(axis, Window)
    if axis.period is None:
        return None
    only_padding = axis.before >= axis.kernel or (axis.outputs - 1) * axis.stride - axis.before >= axis.inputs
    if axis.dilation > 1 or only_padding or axis.kernel > _MAX_REACH or axis.stride > _MAX_STEP:
        return None
    if not transposed:
        return Band(1, axis.stride, -axis.before, (tuple(range(1, axis.kernel + 1)),))
    first, last = (
        ceil_divide(axis.before - axis.kernel + 1, axis.stride),
        (axis.stride - 1 + axis.before) // axis.stride,
    )
    taps = [[i + axis.before - o * axis.stride for o in range(first, last + 1)] for i in range(axis.stride)]
    return Band(axis.stride, 1, first, tuple(tuple((0 <= t < axis.kernel) * (t + 1) for t in row) for row in taps))


@dataclass(frozen=True)
class Stencil:
    down: Band
    across: Band
    lanes: int
    rows: int  # periods in a tile
    columns: int

    def __str__(self) -> str:
        return f"stencil/{self.lanes}x{self.rows * self.down.phases}x{self.columns * self.across.phases}"

    @property
    def totals(self) -> int:
        return self.lanes * self.rows * self.down.phases * self.columns * self.across.phases

    @property
    def loaded(self) -> int:
        return self.lanes * self.down.patch(self.rows) * self.across.patch(self.columns)

    @property
    def owned(self) -> int:
        """How many elements of x a tile advances by."""
        return self.lanes * self.rows * self.down.step * self.columns * self.across.step

    @property
    def length(self) -> int:
        """An estimate of the length of the unrolled code."""
        return self.down.patch(self.rows) * self.down.reach * self.totals

    def runs(self, work: WindowWork) -> tuple[int, int]:
        return work.runs(self.lanes, self.columns * self.across.step, self.columns * self.across.phases)

    def spills(self, device: Device, work: WindowWork) -> bool:
        """Whether its totals, their places and one row of x leave too few registers for the rest."""
        totals = self.totals * (2 * (2 if work.x.dtype == FLOAT64 else 1) + (work.places is not None))
        row = self.lanes * self.across.patch(self.columns) * work.x.dtype.itemsize // 4
        return totals + row + 20 > register_budget(device, _THREADS)

    def scatters(self, work: WindowWork) -> bool:
        """Whether an invocation stores several runs side by side: the gaps in each store halve the speed."""
        return (
            not work.channels_adjoin and self.lanes == 1 and self.columns * self.across.phases > self.runs(work)[1] > 1
        )

    def lower(self, on: Lowering, work: WindowWork) -> None:
        self.launcher(work).dispatch(on, "stencil")

    def launcher(self, work: WindowWork, tiles: tuple[int, int] = (1, 1), reserved: int = 0) -> Launcher:
        """The launcher for a kernel whose unit of work is a block of `tiles` tiles, down and across."""
        tile, runs = (self.rows * self.down.phases, self.columns * self.across.phases), self.runs(work)
        axis = CHANNEL if self.lanes > 1 else COLUMN
        launcher = Launcher(work, self.lanes, (tiles[0] * tile[0], tiles[1] * tile[1]), runs, axis, reserved)
        suffix = "lf" if work.x.dtype == FLOAT64 else ""
        for name, band, size, targets in zip(
            ("ROW", "COLUMN"), (self.down, self.across), tile, work.y.shape[2:], strict=True
        ):
            own: dict[str, int | str] = {
                "TILE": size,
                "PHASES": band.phases,
                "STEP": band.step,
                "FIRST": band.first,
                "REACH": band.reach,
                "LEAD": band.lead,
                "TRAIL": band.trail,
                "LAST_PHASE": targets % band.phases if band.trail else 0,
                "BAND": ",".join(f"{float(number)!r}{suffix}" for row in band.numbers for number in row),
            }
            launcher.defines |= {f"{name}_{key}": value for key, value in own.items()}
        launcher.defines["COLUMN_SKEW"] = self.across.first % (runs[0] // self.lanes)
        launcher.defines["WINDOW_WIDTH"] = work.columns.width
        launcher.defines["THREADS"] = _THREADS
        return launcher


def bands(work: WindowWork) -> tuple[Band, Band] | None:
    """The bands down the rows and across the columns, if the weights repeat along both."""
    find = _weights if work.operation == "sum" else _taps
    if (across := find(work.columns, work.transposed)) is None or (down := find(work.rows, work.transposed)) is None:
        return None
    return down, across


def periods_in_a_run(work: WindowWork, across: Band) -> int:
    """The fewest periods that fill a whole run along a row, in whichever of x and y has more elements."""
    run: int = 16 // work.x.dtype.itemsize
    return run // math.gcd(run, max(across.phases, across.step))


def variants(work: WindowWork) -> list[Stencil]:
    """The stencils for this work, with the likely fastest first. There are none unless the weights repeat."""
    if (both := bands(work)) is None:
        return []
    down, across = both
    packed = min(longest_run(view.spec, CHANNEL) for view in (work.x, work.y))
    if work.channels_adjoin or packed > 1:
        shapes = itertools.product({packed, min(packed, 4)}, (1, 2, 4))
    else:
        least = periods_in_a_run(work, across)
        shapes = itertools.product([1], {max(least // 2, 1), least, 2 * least})
    heights = (1,) if work.y.shape[2] == 1 and work.x.shape[2] == 1 else (1, 2, 4, 8)
    found = [Stencil(down, across, lanes, rows, columns) for lanes, columns in sorted(shapes) for rows in heights]
    return sorted(
        (one for one in found if one.totals <= _MAX_TOTALS and one.loaded <= _MAX_LOADED),
        key=lambda one: _cost(one, work),
    )


def _cost(one: Stencil, work: WindowWork) -> float:
    """Estimate a stencil's cost: its accesses for each byte moved, with penalties fitted to timings on an H200."""
    x_run, y_run = one.runs(work)
    cost = (one.loaded / x_run + one.totals / y_run + 4) / (one.owned + one.totals)
    cost *= 1 + (one.totals + one.loaded / 2) / 96  # large tiles leave registers for few invocations
    if one.across.reach > 4 and one.down.phases > 1:
        cost *= math.sqrt(one.down.patch(one.rows) / one.rows)  # each row is filtered across, so tall is cheaper
    if work.places is not None and work.operation != "route" and one.down.reach > one.down.step:
        # A tile of one row compares the shared inputs twice, and with a line of eight NVIDIA's compiler spills
        # registers.
        cost *= 1.5 if one.rows == 1 or one.lanes * one.columns == 8 else 1
    longest = _LONG // 2 if work.operation != "sum" else _LONG if one.down.phases == 1 else 7 * _LONG // 4
    return cost * (3 if one.scatters(work) else 1) * (3 if one.length > longest else 1)


def suits(one: Stencil, work: WindowWork) -> bool:
    """Whether it is likely to beat the kernels that read their taps from tables."""
    wide = min(one.down.reach, one.across.reach) > 8
    singly = not work.channels_adjoin and one.lanes == 1 and one.across.phases > 2 * one.runs(work)[1]
    return isinstance(work.columns, Window) or not (wide or singly or one.scatters(work))
