"""Lowers a resize of any scale to shaders/windows/strips.comp."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction

from pumice.engine.ir.sizes import are_known, hint
from pumice.engine.ir.spec import FLOAT16, FLOAT32, FLOAT64, ceil_divide, round_up
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import taps
from pumice.ml.kernels.axes import AxisMap, Resampling
from pumice.ml.kernels.codegen import longest_run
from pumice.ml.kernels.planes import CHANNEL, COLUMN, Launcher, WindowWork
from pumice.ml.kernels.tiles import register_budget

_OWN_WORDS = 8  # the words of push constants that strips.comp adds to the Launcher's
# There are few counts, so that a new scale seldom needs a new kernel.
_UNROLLED = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48)
_MAX_WEIGHTS = 48  # the most weights of a tile in registers
_MAX_KEPT = 8  # the most rows in registers
_MAX_OVERLAP = 48
_MAX_LOADS = 48  # the most words in flight for an invocation
_MAX_SHARED = 32 << 10  # bytes; with more, too few workgroups run at once
_THREADS = 128


def _unrolled(count: int) -> int:
    """Round a count up to one that is compiled. A symbolic count gets one guard, that it is at most the result."""
    return next((n for n in _UNROLLED if n >= hint(count) and n >= count), count)


@dataclass(frozen=True)
class RowWalk:
    """What the vertical filter needs of a strip. A step is one row of the taller of x and y."""

    grows: bool
    kept: int  # the rows in registers: the most that one row of the taller side meets
    overlap: int  # the steps of the strip above that a strip must repeat
    longest: int  # the most steps in a strip

    @staticmethod
    def of(work: WindowWork) -> RowWalk:
        assert isinstance(work.rows, Resampling)
        grows = work.rows.scale >= 1 if work.transposed else work.rows.scale <= 1
        kept = _unrolled(work.rows.taps(work.transposed == grows))
        if not grows:
            return RowWalk(grows, kept, work.rows.taps(work.transposed) - 1, 128)
        # Short strips are written in the order of memory, and long ones filter fewer rows twice.
        return RowWalk(grows, kept, 0, min(bucket(kept * (8 if work.channels_adjoin else 16)), 64) if kept > 1 else 32)


@dataclass(frozen=True)
class Strips:
    walk: RowWalk
    lanes: int
    columns: int  # the columns of y in a tile
    planes: int  # the planes that one invocation computes
    cell: int  # elements that one access to shared memory reads
    batch: int  # rows of x that load together
    waiting: int = 0  # rows of y in shared memory, if the rows are filtered down first
    threads: int = _THREADS
    tiles: int = 1  # across a workgroup
    depth: int = 1  # invocations with the same tile

    def __str__(self) -> str:
        return f"strips/{self.lanes}x{self.columns}x{self.planes}/{self.batch}x{self.threads}"

    def runs(self, work: WindowWork) -> tuple[int, int]:
        return work.runs(self.lanes, 8, self.columns)

    def window(self, work: WindowWork) -> int:
        """The columns of x, in whole cells, that a tile reads."""
        columns = _unrolled(work.columns.taps(work.transposed, self.columns) + self.cell // self.lanes - 1)
        return round_up(columns, 4 if self.waiting else 2 if self.lanes == 1 else 1)

    def staged_runs(self, work: WindowWork) -> int:
        """How many runs of one row of one plane a workgroup keeps in shared memory."""
        across = self.runs(work)[0] // self.lanes
        columns = work.columns.taps(work.transposed, self.tiles * self.columns) + across - 1
        return ceil_divide(max(min(columns, work.x.shape[COLUMN]), self.window(work)), across)

    def items(self, work: WindowWork) -> int:
        """How many runs of each row an invocation loads."""
        if self.waiting:
            return ceil_divide(4, self.runs(work)[0])
        count = ceil_divide(self.staged_runs(work) * self.depth * self.planes, self.threads)
        return _unrolled(count) if self.lanes > 1 else next((n for n in (1, 2, 4, 8, 16) if n >= count), count)

    def counts(self, work: WindowWork) -> tuple[int, int]:
        """The number of workgroups across the width, and through the planes."""
        images, channels, _, width = work.y.shape
        planes = images * (channels // self.lanes)
        return ceil_divide(width, self.tiles * self.columns), ceil_divide(planes, self.depth * self.planes)

    @property
    def table_steps(self) -> int:
        return self.walk.longest + (0 if self.walk.grows else _MAX_OVERLAP) + self.batch

    def fits(self, on: Lowering, work: WindowWork) -> bool:
        """Whether this shape fits in registers and in shared memory."""
        run, items = self.runs(work)[0], self.items(work)
        words = ceil_divide(run * work.x.dtype.itemsize, 4)
        staged = items * self.threads * (self.waiting * run if self.waiting else self.batch * words)
        shared = 4 * (staged + self.table_steps * (round_up(self.walk.kept, 4) + 1)) + 32
        row = items * run if self.waiting else self.lanes * self.columns * self.planes
        kept = (self.walk.kept + self.waiting) * row
        registers = items * (self.batch * words + 3) + self.columns * self.window(work) + kept + 48  # as on an M1
        return (
            shared <= min(on.device.limits.shared_memory, _MAX_SHARED)
            and self.staged_runs(work) * self.depth * self.planes <= items * self.threads
            and self.batch * items * words <= _MAX_LOADS
            and self.columns * self.window(work) <= _MAX_WEIGHTS
            and registers <= register_budget(on.device, self.threads)
        )

    def steps(self, on: Lowering, work: WindowWork) -> int:
        """The most steps in a strip. Strips are shorter where the device would not otherwise be full."""
        across, deep = hint(self.counts(work))
        height, groups = hint((work.y if self.walk.grows else work.x).shape[2]), 6 if self.walk.grows else 3
        filling = height * across * deep // (on.device.units * groups)
        return min(max(bucket(filling + 1) // 2, 2 * hint(self.walk.overlap), 4), self.walk.longest)

    def lower(self, on: Lowering, work: WindowWork) -> None:
        assert isinstance(work.rows, Resampling) and isinstance(work.columns, Resampling)
        walk, (across, deep) = self.walk, self.counts(work)
        images, channels, height, _ = (work.y if walk.grows else work.x).shape
        strips = ceil_divide(height, self.steps(on, work))
        axis = CHANNEL if self.lanes > 1 else COLUMN
        launcher = Launcher(work, self.lanes, (1, 1), self.runs(work), axis, _OWN_WORDS)
        divisors = {"rows": strips, "columns": across, "tiles": self.tiles, "runs": self.staged_runs(work)}
        for name, count in divisors.items():
            launcher.parameters.require(name, count, "Divisor")
        launcher.parameters.require("planes", images * (channels // self.lanes))
        launcher.parameters.require("depth", self.depth)
        launcher.parameters.require("steps", ceil_divide(height, strips), "int")
        launcher.parameters.require("overlap", walk.overlap, "int")
        launcher.defines |= {
            "THREADS": self.threads,
            "GROWS": walk.grows,
            "DOWN_FIRST": self.waiting > 0,
            "TAPS": walk.kept,
            "COLUMNS": self.columns,
            "WINDOW": self.window(work),
            "PLANES": self.planes,
            "DEPTH": self.depth if self.lanes > 1 else "p.depth",
            "CELL": self.cell,
            "ITEMS": self.items(work),
            "BATCH": self.batch,
            "STAGED_ROWS": self.waiting or self.batch,
            "MAX_STEPS": self.table_steps,
        }
        reads = {}
        for name, line, transposed, tile in (
            ("row", work.rows, work.transposed == walk.grows, 1),
            ("column", work.columns, work.transposed, self.columns),
        ):
            reads[f"{name}_spans"], reads[f"{name}_weights"] = taps.tables(on, line, transposed, tile, FLOAT32)
        launcher.dispatch(on, "strips", reads, groups=across * strips * deep)


def _shared_out(one: Strips, work: WindowWork, across: int) -> Strips:
    """The same shape, with the width divided equally among `across` workgroups."""
    return replace(one, tiles=ceil_divide(hint(work.y.shape[COLUMN]), across * one.columns))


def _fewest(shapes: list[Strips], work: WindowWork) -> Strips:
    """Pick the widest shape that has nearly the fewest workgroups. Wide strips load the fewest columns twice, but
    narrower ones may leave fewer invocations idle."""
    groups = [across * deep for across, deep in (hint(one.counts(work)) for one in shapes)]
    return next(one for one, count in zip(shapes, groups, strict=True) if count <= 1.1 * min(groups))


def _channels_last(one: Strips, work: WindowWork, depth: int) -> Strips:
    depth = min(depth, bucket(work.y.shape[CHANNEL] // one.lanes))
    across = ceil_divide(hint(work.y.shape[COLUMN]), one.threads // depth * one.columns)
    return _shared_out(replace(one, depth=depth), work, across)


def _across_first(one: Strips, work: WindowWork) -> Strips:
    least = ceil_divide(hint(work.y.shape[COLUMN]), one.threads * one.columns)
    shapes = [_shared_out(one, work, across) for across in range(least, least + 4)]
    return _fewest([replace(shape, depth=one.threads // shape.tiles) for shape in shapes], work)


def _down_first(one: Strips, work: WindowWork) -> Strips | None:
    """Shape a strip that filters down first. There the runs of x, and not the tiles of y, must fill the workgroup."""
    slots, (x_width, y_width) = one.items(work) * one.threads, hint((work.x.shape[COLUMN], work.y.shape[COLUMN]))
    least = max(ceil_divide(x_width, slots * one.runs(work)[0]), ceil_divide(y_width, one.threads * one.columns))
    shapes = []
    for across in range(least, 4 * least + 3, ceil_divide(least, 4)):
        shape = _shared_out(one, work, across)
        if lines := slots // hint(shape.staged_runs(work)):
            planes = min(bucket(ceil_divide(lines, one.threads // shape.tiles)), bucket(lines + 1) // 2, 4)
            shapes.append(replace(shape, planes=planes, depth=min(lines // planes, one.threads // shape.tiles)))
    return _fewest(shapes, work) if shapes else None


def _scale(work: WindowWork, axis: AxisMap) -> Fraction:
    """How many elements of x there are for each of y, at the sizes' hints."""
    assert isinstance(axis, Resampling)
    scale = hint(axis.scale)
    return 1 / scale if work.transposed and scale else scale


def _shape(on: Lowering, work: WindowWork, walk: RowWalk, most: int) -> Strips | None:
    """Choose the kernel's shape for x's layout. `most` limits the size of an invocation's tile."""
    half = work.x.dtype == FLOAT16
    # After whole turns, the kept rows of x are back in the registers where they began.
    batch = walk.kept if walk.kept > 2 else 4
    if work.channels_adjoin:
        if (lanes := min(longest_run(view.spec, CHANNEL) for view in (work.x, work.y))) < 4:
            return None
        one = Strips(walk, lanes, 1, 1, lanes, batch)
        if walk.grows:
            threads = _THREADS if half else on.device.threads
            return _channels_last(replace(one, threads=threads), work, threads // 16)
        if walk.kept > 2 and lanes == 4 and most > 1:
            return _channels_last(replace(one, columns=2, batch=2, threads=64), work, 8)
        return _channels_last(replace(one, batch=1 if walk.kept > 2 else 2), work, 8)
    # A tile is one run of y: several side by side would leave gaps in each store.
    run, columns = longest_run(work.x.spec, COLUMN), longest_run(work.y.spec, COLUMN, most)
    if walk.grows:
        planes = min((8 if half else 4) // columns, most)
        return _across_first(Strips(walk, 1, columns, planes, min(run, 2), batch), work)
    # Filtering down first leaves fewer rows to filter across, but they lie in shared memory as float32.
    if half and run > 1 and walk.kept > 1 and _scale(work, work.columns) < 2.2:
        return _across_first(Strips(walk, 1, min(columns, 2), 4, 2, 2), work)
    return _down_first(Strips(walk, 1, min(columns, 2), 1, min(run, 4), 4, waiting=2), work)


def choose(on: Lowering, work: WindowWork) -> Strips | None:
    """The best shape that fits, by rules fitted to timings on an H200."""
    if not isinstance(work.rows, Resampling) or work.x.dtype == FLOAT64:
        return None
    # A shape fits only the scales near the one it was chosen for, so a scale that varies would need many recordings.
    if not are_known([getattr(axis, "scale", 1) for axis in (work.rows, work.columns)]):
        return None
    if (walk := RowWalk.of(work)).kept > _MAX_KEPT or walk.overlap > _MAX_OVERLAP:
        return None
    for most in (4, 2, 1):
        if one := _shape(on, work, walk, most):
            for batch in range(one.batch, 0, -1):
                if (smaller := replace(one, batch=batch)).fits(on, work):
                    return smaller
    return None


def pays(work: WindowWork) -> bool:
    """Whether it is likely to beat gathering, which does well with short filters where there is little to share."""
    taps_down, scale = hint(work.taps()[0]), _scale(work, work.rows)
    if work.channels_adjoin:
        return taps_down > 8 or taps_down >= 1.4 * scale
    if taps_down < 0.6 * scale:  # many rows of x are not needed
        return False
    if scale < 1:
        return taps_down > 2 or longest_run(work.y.spec, COLUMN) > 1
    return taps_down > 8 or work.x.dtype != FLOAT16 or longest_run(work.x.spec, COLUMN) > 1
