"""Lowers depthwise convolutions, in either layout, to kernels that walk down the rows with the weights in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import FLOAT16, Shape, Spec, ceil_divide, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import depthwise_sums
from pumice.ml.kernels.codegen import longest_run
from pumice.ml.kernels.convolving import CHANNEL, HEIGHT, Geometry, per_axis
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.reducing import MAX_SERIAL_TERMS
from pumice.ml.kernels.tiles import is_like_nvidia

Job: TypeAlias = Literal["result", "gradient", "both"]

_THREADS = 128
_ACROSS = 32, 24, 16, 8, 4, 2  # the choices for how many invocations stand side by side along the channels
_BUSY = 1024  # how many invocations of a weight gradient keep one compute unit busy
_MAX_WEIGHTS = 128
_MAX_KEPT = 16  # the most unfinished rows of y in registers
_MAX_PHASES = 8
_FAR = 6  # the longest prefetch distance, in steps
_MAX_CELLS = 256  # the limit on a tile's columns times the filter's width
_MAX_SOURCES = 12  # the most rows that a step loads, which is as far as TIMES in runs.glsl goes


@dataclass(frozen=True)
class RowSteps:
    """How the kernel steps down the rows. Step n loads the rows n * advance + top + offsets of x, and finishes the
    rows of y from n * phases + y_top on."""

    offsets: tuple[int, ...]
    slots: tuple[tuple[int, ...], ...]  # for each of those rows and each tap: the unfinished row of y, or -1
    advance: int
    top: int
    phases: int = 1
    y_top: int = 0

    @property
    def kept(self) -> int:
        return round_up(max(map(max, self.slots)) + 1, self.phases)


@dataclass(frozen=True)
class TileColumns:
    """How the kernel reads one row of a tile. Tile n loads the runs n * advance + left + offsets of x."""

    offsets: tuple[int, ...]
    cells: tuple[tuple[int, ...], ...]  # for each column of y and each tap: the loaded column, or -1
    advance: int
    left: int


@functools.lru_cache(256)
def _down(geometry: Geometry) -> RowSteps:
    stride, dilation, pad = geometry.stride[0], geometry.dilation[0], geometry.before[0]
    taps = tuple(range(0, geometry.kernel[0] * dilation, dilation))
    if geometry.transposed:
        return RowSteps((0,), (taps,), 1, pad // stride, stride, -(pad % stride))
    if taps[-1] < stride or dilation > 2:  # neighbouring outputs share no rows, or too few
        return RowSteps(taps, tuple(tuple(-(tap != row) for tap in taps) for row in taps), stride, -pad)
    rows = {
        row: tuple((row - tap) // stride if (row - tap) % stride == 0 else -1 for tap in taps)
        for row in range(taps[-1] - stride + 1, taps[-1] + 1)
    }
    rows = {row: slots for row, slots in rows.items() if max(slots) >= 0}
    return RowSteps(tuple(rows), tuple(rows.values()), stride, -pad)


@functools.lru_cache(1024)
def _across(geometry: Geometry, tile: int, run: int) -> TileColumns:
    stride, dilation, pad = geometry.stride[1], geometry.dilation[1], geometry.before[1]

    def source(column: int, tap: int) -> int | None:
        if not geometry.transposed:
            return column * stride + tap * dilation - pad
        whole, rest = divmod(column + pad - tap * dilation, stride)
        return None if rest else whole

    sources = [[source(column, tap) for tap in range(geometry.kernel[1])] for column in range(tile)]
    runs = sorted({at // run for row in sources for at in row if at is not None})
    cells = tuple(tuple(-1 if at is None else runs.index(at // run) * run + at % run for at in row) for row in sources)
    return TileColumns(tuple(one - runs[0] for one in runs), cells, _advance(geometry, tile) // run, runs[0])


def _advance(geometry: Geometry, tile: int) -> int:
    """The columns of x from one tile to the next."""
    return tile // geometry.stride[1] if geometry.transposed else tile * geometry.stride[1]


def can_run(geometry: Geometry, fan_in: int) -> bool:
    if geometry.taps * fan_in > _MAX_WEIGHTS or (geometry.transposed and max(geometry.stride) > _MAX_PHASES):
        return False
    down = _down(geometry)
    return down.kept <= _MAX_KEPT and fan_in * len(down.offsets) <= _MAX_SOURCES


def _planes(view: View, batch_as_rows: bool) -> Spec:
    """A five-axis view as [N, C, H, W]. Its groups and channels merge, since they come from one axis or a dense
    copy."""
    n, groups, each, height, width = view.shape
    image, group, channel, row, column = view.strides
    if batch_as_rows:
        n, height, image, row = height, n, row, image
    return Spec(
        (n, groups * each, height, width),
        (image, channel if each > 1 else group, row, column),
        view.dtype,
        view.spec.offset,
    )


def _operands(x: View, y: View, geometry: Geometry) -> tuple[Spec, Spec]:
    """The Specs of x and y as the kernel sees them. If there is no height, it walks down the batch in its place, and
    so loads its weights less often."""
    flat = (
        x.shape[HEIGHT] == y.shape[HEIGHT] == geometry.kernel[0] == geometry.stride[0] == 1 and not geometry.before[0]
    )
    return _planes(x, flat), _planes(y, flat)


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


@dataclass(frozen=True)
class Slide:
    planar: bool
    channels: int
    tile: int  # columns of y
    ahead: int  # steps between a load and its use
    steps: int  # the most steps in a strip

    def __str__(self) -> str:
        return f"sliding/{self.channels}x{self.tile}x{self.ahead}"

    def runs(self, x: Spec, y: Spec, geometry: Geometry) -> tuple[int, int]:
        if not self.planar:
            return self.channels, self.channels
        return longest_run(x, 3, _advance(geometry, self.tile)), longest_run(y, 3, self.tile)

    def _describe(self, x: View, y: View, geometry: Geometry, job: Job) -> tuple[dict[str, int], dict[str, int | str]]:
        """The push constants and the defines."""
        specs = _operands(x, y, geometry)
        runs = self.runs(*specs, geometry)
        down, across = _down(geometry), _across(geometry, self.tile, runs[0] // self.channels)
        images, channels, height, width = specs[1].shape
        steps = ceil_divide(height - down.y_top, down.phases)
        strip = ceil_divide(steps, ceil_divide(steps, self.steps))
        push = {
            "channels": channels // self.channels,
            "blocks": channels // self.channels,
            "tiles": ceil_divide(width, self.tile),
            "strips": ceil_divide(steps, strip),
            "steps": strip,
            "x_top": down.top,
            "x_left": across.left,
            "y_top": down.y_top,
            "parts": 1,
            "w_tap": round_up(channels, 4),
        }
        push["items"] = images * push["strips"] * push["tiles"]
        defines: dict[str, int | str] = {
            **per_axis("KERNEL", geometry.kernel),
            "THREADS": _THREADS,
            "RESULT": job != "gradient",
            "GRADIENT": job != "result",
            "Y_LANES": 4 if self.channels % 4 == 0 else 1,
            "CHANNELS_FIRST": not self.planar,
            "CHANNELS": self.channels,
            "TILE": self.tile,
            "AHEAD": self.ahead,
            "FAN_IN": x.shape[CHANNEL],
            "FAN_OUT": y.shape[CHANNEL],
            "SOURCES": x.shape[CHANNEL] * len(down.offsets),
            "ROW_OFFSETS": _listed(down.offsets),
            "ROW_ADVANCE": down.advance,
            "SLOTS": _listed(itertools.chain(*down.slots)),
            "KEPT": down.kept,
            "PHASES": down.phases,
            "LOADS": len(across.offsets),
            "RUN_OFFSETS": _listed(across.offsets),
            "X_ADVANCE": across.advance,
            "CELLS": _listed(itertools.chain(*across.cells)),
        }
        for name, spec, run in zip("xy", specs, runs, strict=True):
            image, channel, row, column = spec.strides
            push |= {
                f"{name}_image": image // run,
                f"{name}_channel": channel * self.channels // run,
                f"{name}_row": row // run,
                f"{name}_column": column // run,
                f"{name}_height": spec.shape[2],
                f"{name}_width": spec.shape[3] * self.channels // run,
            }
            defines |= {f"{name.upper()}_RUN": run, f"{name.upper()}_RUN_BYTES": run * spec.dtype.itemsize}
        return push, defines

    def convolve(self, on: Lowering, x: View, packed: View, y: View, geometry: Geometry, store: Store) -> None:
        push, defines = self._describe(x, y, geometry, "result")
        threads = push["items"] * push["channels"]
        store.dispatch(on, "depthwise_sliding", {"x": x, "w": packed}, y, push=push, threads=threads, defines=defines)

    def gradient(
        self,
        on: Lowering,
        x: View,
        z: View,
        dw: View,
        geometry: Geometry,
        result: tuple[View, View] | None = None,
        flipped: bool = False,
    ) -> None:
        """Sum each tap's products of x with z into dw.

        If `result` is given, it is the packed weights and a y laid out like z, and the same kernel convolves x into y.
        """
        push, defines = self._describe(x, z, geometry, "both" if result else "gradient")
        widths = (n for n in _ACROSS if push["channels"] >= 0.85 * round_up(push["channels"], n))  # at most 15% idle
        across = 1 if self.planar and on.device.kind != "cpu" else next(widths, 1)
        blocks, along = ceil_divide(push["channels"], across), depthwise_sums.depth(on, across, _THREADS)
        busy = on.device.units * (_THREADS if on.device.kind == "cpu" else _BUSY * (2 if result else 1))
        most = max(MAX_SERIAL_TERMS // (self.steps * self.tile * _down(geometry).phases), 1)
        turns = min(ceil_divide(hint(push["items"] * push["channels"]), busy), most)
        parts, dtype = ceil_divide(push["items"], turns * along), sum_dtype(x.dtype, z.dtype, dw.dtype)
        defines |= {"FLIPPED": flipped}
        defines |= depthwise_sums.defines(on, geometry.taps * self.channels, across, _THREADS, dtype)
        with depthwise_sums.partial(on, dw, parts, dtype) as partial:
            on.dispatch(
                "depthwise_sliding",
                reads={"x": x, "z": z} | ({"w": result[0]} if result else {}),
                writes={"partial": partial} | ({"y": result[1]} if result else {}),
                push=push | {"blocks": blocks, "parts": parts},
                groups=blocks * parts,
                defines=defines,
            )


def _planar_shape(on: Lowering, x: Spec, y: Spec, geometry: Geometry, job: Job) -> Shape:
    """The channels, tile and prefetch distance for plain operands. A tile is one run of the wider tensor, since
    several side by side would leave gaps in each access."""
    stride, width = geometry.stride[1], geometry.kernel[1]
    if geometry.transposed:
        tile = run if (run := longest_run(y, 3)) % stride == 0 else stride
    else:
        tile = max(longest_run(x, 3) // stride, 1)
    if geometry.dilation[1] <= 2 and not geometry.transposed:  # neighbouring outputs share inputs
        tile = max(tile, 2 if width < 7 else 4)
    tile = min(tile, bucket(_MAX_CELLS // width + 1) // 2)
    many = geometry.kernel[0] == 1 if job == "gradient" else geometry.taps > 25 or len(_down(geometry).offsets) > 2
    if many or on.device.kind == "cpu":
        return 1, tile, 1
    return 1, tile, 3 if job == "both" and _down(geometry).kept == 3 and geometry.taps <= 9 else 2


def _channels_last_shape(y: Spec, geometry: Geometry, job: Job) -> Shape:
    if geometry.kernel[0] == 1:
        return 2, 8, 1
    if geometry.taps > 9:
        return 2, 4, 1
    strided, half = geometry.stride[1] > 1, y.dtype == FLOAT16
    usual = geometry.kernel == (3, 3) and geometry.stride == geometry.dilation == (1, 1)
    if job == "both" and not strided:
        return (4, 4, 3) if half and usual and longest_run(y, 1) >= 4 else (2, 4, 1)
    if job != "result" or geometry.transposed:
        return (4, 2, 2) if job == "gradient" and strided and half else (2, 4, 2)
    if half and usual:
        return 4, 2, _FAR  # its rows are short, so more of them must be in flight
    return (4, 1, 3) if strided else (4, 2, 2)


def _strip(on: Lowering, down: RowSteps, tiles: int, height: int, ahead: int, planar: bool, job: Job) -> int:
    """Choose the steps in a strip. Each strip loads the last rows of the one above it again, but short strips find
    those in the cache, and fill the device."""
    repeated = down.kept // down.phases - 1
    if job == "gradient" and not planar:  # few invocations fit on a unit, so one strip too many makes a second wave
        return min(max(ceil_divide(height, max(on.device.units * 256 * height // tiles, 1)), 8), 64)
    if job != "result":
        few = planar and repeated <= 2 and job == "gradient"
        shortest, longest = 8, 32 if few else 64 if planar or ahead < 3 else 128
    elif repeated > 2:
        shortest, longest = 4, 64
    elif ahead == _FAR:
        shortest, longest = ahead - repeated, 11 * ahead - repeated  # whole turns of the loop
    else:
        shortest, longest = 2, (4 if repeated == 1 else 8) * (1 if planar or down.phases > 1 else 2)
    return min(max(tiles // (down.phases * on.device.units * 256), shortest), longest)


def _registers(x: Spec, geometry: Geometry, job: Job, channels: int, tile: int, ahead: int) -> int:
    """About how many an invocation needs for its weights, its unfinished rows and the rows that are on their way."""
    down, jobs = _down(geometry), 1 + (job == "both")
    row = len(_across(geometry, tile, 1).offsets)
    loaded = len(down.offsets) * row + (job != "result") * down.phases * tile
    in_use = max(row - 16, 0)  # A shorter row fits in the spare registers.
    return channels * (jobs * (geometry.taps + down.kept * tile) + ahead * loaded * x.dtype.itemsize // 4 + in_use)


def choose(on: Lowering, x: View, y: View, geometry: Geometry, planar: bool, job: Job) -> Slide | None:
    """Choose the kernel's shape, by rules fitted to timings on an H200, or return None if it cannot run or would
    spill. On NVIDIA, planar operands that `can_run` accepts always get one."""
    x_spec, y_spec = _operands(x, y, geometry)
    if planar:
        channels, tile, ahead = _planar_shape(on, x_spec, y_spec, geometry, job)
    else:
        channels, tile, ahead = _channels_last_shape(y_spec, geometry, job)
        packed = all(longest_run(spec, 1, channels) == channels for spec in (x_spec, y_spec))
        simple = x.shape[CHANNEL] == y.shape[CHANNEL] == 1 and max(geometry.dilation) <= 2
        fits = geometry.taps * channels <= _MAX_WEIGHTS and tile * geometry.kernel[1] <= _MAX_CELLS
        if not (packed and simple and fits and can_run(geometry, 1)):
            return None
    if geometry.transposed:
        tile = round_up(tile, geometry.stride[1])
    if not is_like_nvidia(on.device):
        # Each is a tile and a distance, with the registers to leave spare. The other kernels must first copy a planar
        # operand, so there a tight fit or half a tile is still better.
        shapes = [(tile, n, 60) for n in range(ahead, 0, -1)]
        if planar and job != "both":
            shapes += [(tile, 1, 40), (max(tile // 2, 1) if not geometry.transposed else tile, 1, 40)]
        room = on.device.registers_for(_THREADS)
        for tile, ahead, spare in shapes:
            if _registers(x_spec, geometry, job, channels, tile, ahead) + spare <= room:
                break
        else:
            return None
    tiles, height = ceil_divide(hint(y_spec.size), channels * tile), hint(y_spec.shape[2])
    steps = _strip(on, _down(geometry), tiles, height, ahead, planar, job)
    return Slide(planar, channels, tile, ahead, steps)
