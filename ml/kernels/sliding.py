"""Lowers a resize or an average whose weights repeat and whose filter is wide to shaders/windows/sliding.comp."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import FLOAT16, FLOAT64, ceil_divide, round_up
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import stencils
from pumice.ml.kernels.codegen import longest_run
from pumice.ml.kernels.planes import CHANNEL, WindowWork
from pumice.ml.kernels.stencils import Band, Stencil
from pumice.ml.kernels.tiles import register_budget

_MAX_PERIODS = 64  # the most periods in a strip
_MAX_KEPT = 100  # the most elements that an invocation keeps in registers
_MAX_SHARED = 32 << 10  # bytes; with more, too few workgroups run at once
_MAX_BATCH = 7


def _span(band: Band) -> int:
    """How many periods read one row."""
    return ceil_divide(band.reach, band.step)


def _taps(band: Band) -> int:
    return max(sum(map(bool, row)) for row in band.numbers[: band.phases])


def _grows(band: Band) -> bool:
    return band.phases > band.step


def _kept(band: Band) -> int:
    """How many rows stay in registers: rows of x if the image grows, and otherwise rows of y."""
    return band.reach if _grows(band) else _span(band) * band.phases


def _weights(band: Band) -> int:
    """How many weights the vertical filter has in one period."""
    return _kept(band) * (band.phases if _grows(band) else band.step)


@dataclass(frozen=True)
class Sliding:
    tile: Stencil  # one period's tile, which moves down a strip
    batch: int  # the periods that shared memory holds at once
    tiles: int  # the tiles across a workgroup
    depth: int  # planes in a workgroup
    periods: int  # the most periods in a strip

    def __str__(self) -> str:
        return f"sliding/{self.tile.lanes}x{self.columns}x{self.batch}/{self.tiles}x{self.depth}"

    @property
    def columns(self) -> int:
        return self.tile.columns * self.tile.across.phases

    def pays(self, work: WindowWork) -> bool:
        """Whether this beats a stencil. With a short filter a stencil is as fast, unless it enlarges float16, where
        memory leaves it half the time for arithmetic."""
        down = self.tile.down
        return _taps(down) > 6 or (_grows(down) and (_taps(down) > 4 or work.x.dtype == FLOAT16))

    def counts(self, work: WindowWork) -> tuple[int, int]:
        """The number of workgroups across the width, and through the planes."""
        images, channels, _, width = work.y.shape
        planes = images * (channels // self.tile.lanes)
        return ceil_divide(width, self.tiles * self.columns), ceil_divide(planes, self.depth)

    def shared_bytes(self, work: WindowWork) -> int:
        """The bytes of shared memory that the shader's `staged` and `table` take."""
        tile, down, across = self.tile, self.tile.down, self.tile.across
        run = tile.runs(work)[0] // tile.lanes
        own, loads = (
            tile.columns * across.step // run,
            ceil_divide(across.first % run + across.patch(tile.columns), run),
        )
        cells = self.batch * down.step * own * (self.tiles + (loads - 1) // own) * self.depth
        table = round_up(_MAX_PERIODS + _span(down) - 1, self.batch) * round_up(_weights(down), 4) * 4
        return round_up(cells * max(run * tile.lanes * work.x.dtype.itemsize, 4), 16) + table

    def fits(self, on: Lowering, work: WindowWork) -> bool:
        """Whether this shape fits in shared memory and in registers, as counted on an M1."""
        tile, down = self.tile, self.tile.down
        in_flight = self.batch * down.step if tile.lanes == 1 else max(down.step, 2)
        copies = 1.5 if _grows(down) and self.batch < _span(down) else 1  # The kept rows move after such a batch.
        kept = copies * _kept(down) * tile.totals / down.phases
        registers = kept + _weights(down) + in_flight * tile.lanes * tile.across.patch(tile.columns)
        has_room = self.shared_bytes(work) <= min(on.device.limits.shared_memory, _MAX_SHARED)
        return has_room and registers + 44 <= register_budget(on.device, self.tiles * self.depth)

    def lower(self, on: Lowering, work: WindowWork) -> None:
        tile, (images, channels, height, _) = self.tile, work.y.shape
        whole = ceil_divide(height, tile.down.phases)
        periods = ceil_divide(whole, ceil_divide(whole, self.periods))
        launcher = tile.launcher(work, (periods, self.tiles), reserved=2)
        launcher.parameters.require("periods", periods, "int")
        launcher.parameters.require("planes", images * (channels // tile.lanes))
        joined = 16 // work.x.dtype.itemsize // tile.lanes
        joins = tile.lanes > 1 and longest_run(work.x.spec, CHANNEL) == joined * tile.lanes and self.depth % joined == 0
        launcher.defines |= {
            "BATCH": self.batch,
            "TILES": self.tiles,
            "DEPTH": self.depth,
            "THREADS": self.tiles * self.depth,
            "JOINED": joined if joins else 1,
            "MAX_PERIODS": _MAX_PERIODS,
        }
        across, deep = self.counts(work)
        launcher.dispatch(on, "sliding", groups=across * ceil_divide(whole, periods) * deep)


def _tile(work: WindowWork, down: Band, across: Band) -> Stencil | None:
    """The largest tile that fits in registers."""
    packed = min(longest_run(view.spec, CHANNEL) for view in (work.x, work.y))
    if work.channels_adjoin:
        columns = 2 if across.phases == 1 else 1
        shapes = [(lanes, columns) for lanes in (8, 4, 2) if lanes <= min(packed, 4 if _grows(down) else 8)]
    else:
        shapes = [(1, stencils.periods_in_a_run(work, across))]
    tiles = (Stencil(down, across, lanes, 1, columns) for lanes, columns in shapes)
    return next((one for one in tiles if _kept(down) * one.totals // down.phases <= _MAX_KEPT), None)


def choose(on: Lowering, work: WindowWork) -> Sliding | None:
    """The best shape that fits, by rules fitted to timings on an H200."""
    if work.operation != "sum" or work.x.dtype == FLOAT64 or (bands := stencils.bands(work)) is None:
        return None
    down = bands[0]
    if down.reach < 5 or _span(down) < 3 or (tile := _tile(work, *bands)) is None:
        return None
    if _grows(down) and tile.scatters(work):
        return None
    # Each strip filters again the last rows of the one above it, but short ones fill the device.
    filling = hint(work.y.spec.size) // (tile.totals * on.device.units * 256)
    periods = min(max(bucket(filling), 4), 16 if _grows(down) and _taps(down) <= 4 else _MAX_PERIODS)
    # After a whole span, the kept rows of x are back in the registers where they began.
    batch = min(_span(down), _MAX_BATCH) if _grows(down) else 1 if tile.lanes > 1 else 2
    threads = 64 if tile.lanes > 1 and not _grows(down) else 128
    widths = (8, 32, threads) if tile.lanes > 1 else (32, 8, threads)
    shapes = [Sliding(tile, batch, tiles, threads // tiles, periods) for tiles in widths]
    groups = [across * deep for across, deep in (hint(one.counts(work)) for one in shapes)]
    best = next(one for one, count in zip(shapes, groups, strict=True) if count <= 1.15 * min(groups))
    fewer = (replace(best, batch=n) for n in range(batch, 0, -1))
    return next((one for one in fewer if one.fits(on, work)), None)
