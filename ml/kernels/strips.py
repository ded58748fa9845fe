"""Lowers a resize of any scale, of planes whose rows are contiguous, to shaders/strips.comp."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from pumice.engine.lowering import Lowering
from pumice.engine.spec import FLOAT32, FLOAT64, ceil_divide, round_up
from pumice.ml.kernels import taps
from pumice.ml.kernels.axes import Sampling
from pumice.ml.kernels.planes import COLUMN, Launcher, Work, longest_run

_ROWS = 4
_MAX_STRIPS = 32
_MAX_ROW_TAPS = 256
_OWN_WORDS = 7  # of push constants
_UNROLLED_TAPS = (1, 2, 4, 6, 8, 12, 16, 24)  # few, so that a new scale seldom compiles


@dataclass(frozen=True)
class Strips:
    x_run: int
    y_run: int
    capacity: int  # columns of four rows that shared memory holds; the less, the more workgroups run at once
    threads: int

    def __str__(self) -> str:
        return f"strips/{self.x_run}x{self.y_run}/{self.capacity}x{self.threads}"

    def _strip_runs(self, work: Work, span: int) -> int:
        """The most runs of x in a row that `span` columns of y read."""
        columns = work.columns.taps(work.transposed, span)
        return min(ceil_divide(columns + self.x_run - 1, self.x_run), work.x.shape[COLUMN] // self.x_run)

    def span(self, work: Work) -> int:
        """The columns of y for one workgroup: equal shares of the width. Zero if not even one run fits."""
        width, room = work.y.shape[COLUMN], self.capacity // self.x_run
        spans = range(self.y_run, min(width, 4 * self.threads * self.y_run) + 1, self.y_run)
        most = self.y_run * bisect.bisect(spans, room, key=lambda span: self._strip_runs(work, span))
        return most and round_up(ceil_divide(width, ceil_divide(width, most)), self.y_run)

    def lower(self, on: Lowering, work: Work) -> None:
        assert isinstance(work.rows, Sampling) and isinstance(work.columns, Sampling)
        width, span = work.y.shape[COLUMN], self.span(work)
        launcher = Launcher(work, 1, (_ROWS, width), (self.x_run, self.y_run), COLUMN, _OWN_WORDS)
        strip_runs, column_taps = self._strip_runs(work, span), work.columns.taps(work.transposed)
        strips, spans = min(self.capacity // self.x_run // strip_runs, _MAX_STRIPS), ceil_divide(width, span)
        for name, count in {"strip_runs": strip_runs, "slots": span // self.y_run, "columns": spans}.items():
            launcher.parameters.require(name, count, "Divisor")
        for name, count in {"span": span, "strips": strips, "taps": column_taps}.items():
            launcher.parameters.require(name, count)
        launcher.defines |= {
            "THREADS": self.threads,
            "CAPACITY": self.capacity,
            "MAX_STRIPS": _MAX_STRIPS,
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
    if not isinstance(work.rows, Sampling) or work.x.dtype == FLOAT64 or work.channels_adjoin or too_long:
        return []
    runs = longest_run(work.x.spec, COLUMN, 4), longest_run(work.y.spec, COLUMN, 2)
    found = [Strips(*runs, capacity, threads) for capacity, threads in ((512, 128), (256, 64), (512, 256), (256, 128))]
    return [one for one in found if one.threads <= on.device.threads and one.span(work)]
