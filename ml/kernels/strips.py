"""Lowers a two-dimensional resize of any scale to shaders/strips.comp."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from pumice.engine.lowering import Lowering
from pumice.engine.spec import FLOAT32, FLOAT64, ceil_divide, round_up
from pumice.ml.kernels import taps
from pumice.ml.kernels.axes import Sampling
from pumice.ml.kernels.planes import CHANNEL, COLUMN, Launcher, Work, longest_run

_ROWS = 4
_MAX_STRIPS = 64
_MAX_ROW_TAPS = 256
_OWN_WORDS = 7  # of push constants
_UNROLLED_TAPS = (1, 2, 4, 6, 8, 12, 16, 24)  # few, so that a new scale seldom compiles


@dataclass(frozen=True)
class Strips:
    block: int  # channels
    x_run: int
    y_run: int
    capacity: int  # columns and channels of four rows that shared memory holds
    threads: int = 128
    depth: int = 4

    def __str__(self) -> str:
        return f"strips/{self.block}x{self.x_run}x{self.y_run}/{self.capacity}x{self.threads}x{self.depth}"

    @property
    def lanes(self) -> int:
        return self.x_run if self.block > 1 else 1

    def _strip_runs(self, work: Work, span: int) -> int:
        """The most runs of x in a row that `span` columns of y read."""
        across, columns = self.x_run // self.lanes, work.columns.taps(work.transposed, span)
        return min(ceil_divide(columns + across - 1, across), work.x.shape[COLUMN] // across) * self.block // self.lanes

    def span(self, work: Work) -> int:
        """The columns of y for one workgroup: equal shares of the width. Zero if not even one run fits."""
        width, across = work.y.shape[COLUMN], self.y_run // self.lanes
        spans = range(across, min(width, 4 * self.threads * across * self.lanes // self.block) + 1, across)
        most = across * bisect.bisect(spans, self.capacity // self.x_run, key=lambda n: self._strip_runs(work, n))
        return most and round_up(ceil_divide(width, ceil_divide(width, most)), across)

    def lower(self, on: Lowering, work: Work) -> None:
        assert isinstance(work.rows, Sampling) and isinstance(work.columns, Sampling)
        width, span = work.y.shape[COLUMN], self.span(work)
        run_axis = CHANNEL if self.lanes > 1 else COLUMN
        launcher = Launcher(
            work, self.lanes, (_ROWS, width), (self.x_run, self.y_run), run_axis, self.block, _OWN_WORDS
        )
        strip_runs = self._strip_runs(work, span)
        strips, spans = min(self.capacity // self.x_run // strip_runs, _MAX_STRIPS), ceil_divide(width, span)
        column_taps = work.columns.taps(work.transposed)
        launcher.parameters.require("strip_runs", strip_runs, "Divisor")
        launcher.parameters.require("slots", span * self.block // self.y_run, "Divisor")
        launcher.parameters.require("columns", spans, "Divisor")
        counts = {"span": span, "strips": strips, "taps": column_taps}
        for name, count in counts.items():
            launcher.parameters.require(name, count)
        launcher.defines |= {
            "THREADS": self.threads,
            "CAPACITY": self.capacity,
            "MAX_STRIPS": _MAX_STRIPS,
            "DEPTH": self.depth,
            "TAPS": next(n for n in _UNROLLED_TAPS if n >= column_taps),
        }
        reads = {}
        for name, axis, tile in (("row", work.rows, _ROWS), ("column", work.columns, 1)):
            reads[f"{name}_spans"], reads[f"{name}_weights"] = taps.tables(on, axis, work.transposed, tile, FLOAT32)
        launcher.dispatch(on, "strips", reads, groups=spans * ceil_divide(launcher.threads, strips))


def variants(on: Lowering, work: Work) -> list[Strips]:
    """The rule's choice first."""
    row_taps, column_taps = work.taps(_ROWS)
    too_long = row_taps > _MAX_ROW_TAPS or column_taps > _UNROLLED_TAPS[-1]
    if not isinstance(work.rows, Sampling) or work.x.dtype == FLOAT64 or too_long:
        return []
    channels, packed = work.y.shape[CHANNEL], min(longest_run(view.spec, CHANNEL) for view in (work.x, work.y))
    if work.channels_adjoin:
        run = min(packed, 4)
        blocks = [n * run for n in (8, 4, 3, 2, 1) if channels % (n * run) == 0][:2]
        shapes = [(block, run, run) for block in blocks]
    else:
        x_run, y_run = longest_run(work.x.spec, COLUMN), longest_run(work.y.spec, COLUMN, 2)
        shapes = [(1, x_run, y_run), (1, x_run, 1), (1, min(x_run, 4), y_run)]
    found = [
        Strips(*shape, capacity, threads, depth)
        for capacity, threads, depth in ((1024, 128, 4), (2048, 256, 4), (1024, 256, 4), (1024, 128, 2), (512, 128, 4))
        for shape in dict.fromkeys(shapes)
        if 16 * (capacity + 8) + 8 * _MAX_STRIPS <= on.device.limits.shared_memory and threads <= on.device.threads
    ]
    return [one for one in found if one.span(work)]
