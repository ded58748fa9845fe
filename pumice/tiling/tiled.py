"""pm.tiled: an image network over an image that is too large for the device."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.ir.errors import CaptureError, OutOfMemoryError
from pumice.engine.ir.spec import FLOAT32, UINT8, Array, DType, ceil_divide, round_up
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.core import arguments
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Module
from pumice.ml.ops import images
from pumice.ml.ops.creation import matrix
from pumice.tiling import probing
from pumice.tiling.seams import InexactError, Joiner, Span, least_side, seam_width, spans

log = logging.getLogger("pumice")

PROBE_WIDTH, PROBE_REACH = 64, 160  # The first probes are strips this wide, and long enough to show this reach.
BLEND_OVERLAP = 32  # Used when blending. Pixels that are further away count for little in a trained network.
MAX_SIDE = 2048  # Larger tiles are no faster.
MAX_BUDGET = 2 << 30  # This keeps every Matrix in a tile small enough to bind.
USABLE = 0.7  # The rest of the budget is left for the gaps between Matrices.
TIPPED = 1e-3  # The share of a seam's values that rounding may tip over a threshold.
_UNMEASURED = -1  # The reach of a model whose input cannot hold NaN or noise.


def tiled(
    model: Callable[[Matrix], Matrix],
    image: Any,
    *,
    memory: int | None = None,
    tile: int | Sequence[int] | None = None,
    overlap: int | None = None,
    multiple: int = 32,
    blend: bool = False,
    progress: bool | str = False,
    out: Array | None = None,
    engine: Engine | None = None,
) -> Any:
    """Run `model` over `image` a tile at a time, with the result that one run over all of it would give.

    `model` takes [N, C, H, W] and gives the same, with any channels, and with H and W in proportion. `image` is an
    array or a Matrix of [C, H, W] or [N, C, H, W], or a Pillow image, which the model sees as `from_image` gives it.
    The result is of the same kind, and an image keeps its mode. `out` is an array for the result, such as a memmap.

    `memory` is the bytes of device memory that the tiles may use; the default is a quarter of the device's, up to
    2 GiB. `tile` sets their height and width instead. `overlap` is the least number of pixels that a tile gets on
    each side; how far the model sees is measured. Tiles start at multiples of `multiple`, which the model's total
    stride must divide. If tiles cannot give the exact result, as under global pooling, this raises ValueError, unless
    `blend` asks for an approximation in which they fade into each other.
    `progress` shows a bar on standard error; a string is its label.

    >>> blur = lambda x: pm.avg_pool2d(x, 3, 1, 1)
    >>> pm.tiled(blur, np.ones((3, 100, 150), "float32"), tile=64).shape
    (3, 100, 150)
    """
    if not callable(model):
        raise TypeError(f"tiled: model must be a module or a function, not {type(model).__name__}")
    if context.tracer is not None:
        raise CaptureError("tiled reads each tile on the host, so it cannot be captured. Capture the model instead.")
    if tile is not None and memory is not None:
        raise ValueError(f"tiled: give tile={tile!r} or memory={memory!r}, not both")
    if memory is not None and arguments.whole("tiled", "memory", memory) < 1:
        raise ValueError(f"tiled: memory must be a positive number of bytes, not {memory!r}")
    multiple = arguments.whole("tiled", "multiple", multiple, 1)
    overlap = None if overlap is None else arguments.whole("tiled", "overlap", overlap, 0)
    size = None if tile is None else arguments.per_axis("tiled", "tile", tile, 2, 1)
    if size is not None and any(side % multiple for side in size):
        raise ValueError(
            f"tiled: tile={tile!r} must be a multiple of multiple={multiple}. Change the tile, or pass the model's "
            "total stride as multiple (1 if it never shrinks the image)."
        )
    job = _Job(model, image, out, engine or _engine_of(model, image), multiple, overlap, bool(blend), progress)
    with no_grad():
        return job.as_given(job.run_within(memory) if size is None else job.run_in_tiles_of(size))


def _engine_of(model: object, image: object) -> Engine:
    owned = (
        image if isinstance(image, Matrix) else next(model.parameters(), None) if isinstance(model, Module) else None
    )
    return default_engine() if owned is None else owned.engine


class _Job:
    """One call of `tiled`."""

    def __init__(
        self,
        model: Callable[[Matrix], Matrix],
        image: Any,
        out: Array | None,
        engine: Engine,
        multiple: int,
        overlap: int | None,
        blend: bool,
        progress: bool | str,
    ) -> None:
        self.model, self.out, self.engine, self.multiple, self.progress = model, out, engine, multiple, progress
        self.image, self.overlap, self.blend = image, overlap, blend
        self.is_picture, self.is_matrix = images.is_image(image), isinstance(image, Matrix)
        pixels = images.samples_of(image).transpose(2, 0, 1) if self.is_picture else np.asarray(image)
        if pixels.ndim not in (3, 4) or not pixels.size or pixels.dtype.kind not in "buif":
            raise ValueError(
                "tiled: image must be a Pillow image, or [C, H, W] or [N, C, H, W] numbers with no empty axis, "
                f"not {type(image).__name__} of {pixels.dtype}{list(pixels.shape)}"
            )
        if out is not None and (self.is_picture or self.is_matrix or not isinstance(out, np.ndarray)):
            raise TypeError(
                f"tiled: with out, both it and image must be NumPy arrays, not {type(out).__name__} and "
                f"{type(image).__name__}"
            )
        if out is not None and np.may_share_memory(out, pixels):
            raise ValueError("tiled: out shares memory with image, whose pixels later tiles still need")
        self.is_batch = pixels.ndim == 4
        self.pixels = pixels if self.is_batch else pixels[None]
        self.size = self.pixels.shape[2:]
        self.rounding = probing.Rounding(0, 0)
        # The host holds bfloat16 and its kin in wider dtypes, so a Matrix's own and its result's are kept apart.
        self.dtype: DType | None = image.dtype if self.is_matrix else None
        self.result_dtype: DType | None = None

    def as_given(self, result: Array) -> Any:
        if self.is_picture:
            picture = images.image_of(result[0].transpose(1, 2, 0), images.result_mode(self.image.mode, len(result[0])))
            # A colour profile still holds if the channels mean what they meant. CMYK's were mixed anew.
            if (
                "icc_profile" in self.image.info
                and len(result[0]) == self.pixels.shape[1]
                and self.image.mode != "CMYK"
            ):
                picture.info["icc_profile"] = self.image.info["icc_profile"]
            return picture
        if self.out is not None:
            return self.out
        result = result if self.is_batch else result[0]
        return matrix(result, self.result_dtype, engine=self.engine) if self.is_matrix else result

    def _forward(self, x: Matrix) -> Matrix:
        y = self.model(x)
        if not isinstance(y, Matrix):
            raise TypeError(f"tiled: the model must give one Matrix, not {type(y).__name__}. Wrap it in a lambda.")
        if y.ndim != 4 or y.shape[0] != x.shape[0] or not y.size:
            raise ValueError(f"tiled: the model must give [N, C, H, W], but for {x.shape} it gave {y.shape}")
        self.result_dtype = y.dtype
        return y

    def _run(self, piece: Array) -> Array:
        return self._forward(matrix(piece, self.dtype, engine=self.engine)).numpy()

    def _tile(self, rows: Span, columns: Span) -> Array:
        piece = self.pixels[:, :, rows.start : rows.stop, columns.start : columns.stop]
        if not self.is_picture:
            return self._run(piece)
        y = self._forward(images.to_floats(piece, FLOAT32, self.engine))[0]
        return images.to_samples("tiled", y, images.result_mode(self.image.mode, len(y))).numpy()[None]

    def _probe(self, height: int, width: int) -> Array:
        """Noise in the image's range. A change shows best in noise, and a part of the image may be flat or all NaN."""
        random, shape = np.random.default_rng(0), (*self.pixels.shape[:2], height, width)
        if self.pixels.dtype == UINT8 or (self.is_picture and self.pixels.dtype.kind == "u"):
            noise = random.integers(256, size=shape, dtype=np.uint8)
            return noise.astype(np.float32) / 255 if self.is_picture else noise
        grid = self.pixels[:, :, :: ceil_divide(self.size[0], 64), :: ceil_divide(self.size[1], 64)]
        values = np.nan_to_num(grid, posinf=0, neginf=0).reshape(*shape[:2], -1)
        noise = values[:, :, random.integers(values.shape[2], size=(height, width))]
        return noise.astype(np.float32) if self.is_picture else noise

    def _reach(self, probes: Mapping[int, Array]) -> int | None:
        """How far the model sees along these axes, or None if it sees across one of their probes."""
        if self.overlap is not None and self.blend:
            return None
        furthest = 0
        for axis, probe in probes.items():
            if probe.dtype.kind != "f" and probe.dtype != UINT8:
                if self.overlap is None:
                    raise TypeError(f"tiled: overlap cannot be measured on {probe.dtype}. Give it, or use floats.")
                return _UNMEASURED
            if (reach := probing.measure_reach(self._run, probe, axis, self.multiple)) is None:
                return None
            furthest = max(furthest, reach)
        return furthest

    def _strip(self, axis: int, reach: int) -> Array:
        """A narrow probe that is long enough to show this reach along the axis."""
        width, length = round_up(PROBE_WIDTH, self.multiple), round_up(reach, self.multiple) + 2 * self.multiple
        return self._probe(length, width) if axis == 2 else self._probe(width, length)

    def _cut_axes(self, size: Sequence[int]) -> dict[int, int]:
        """The axes along which there is more than one tile, with the tile's side."""
        return {axis: side for axis, side in enumerate(size, 2) if side < self.pixels.shape[axis]}

    def _holds(self, side: int, reach: int | None) -> bool:
        return reach is not None and least_side(reach, self.multiple) <= side

    def run_in_tiles_of(self, size: Sequence[int]) -> Array:
        if not (cut := self._cut_axes(size)):
            return self._run_whole()
        probe = self._probe(*size)  # The model may take no other shape.
        self.rounding = probing.try_out(self._run, self.engine, probe)
        return self._run_tiles(size, self._reach(dict.fromkeys(cut, probe)), "Raise tile")

    def run_within(self, memory: int | None) -> Array:
        multiple, pixels = self.multiple, math.prod(self.size)
        tall, wide = self._strip(2, PROBE_REACH), self._strip(3, PROBE_REACH)
        least = tall.shape[3]
        if pixels <= math.prod(tall.shape[2:]) and memory is None:
            return self._run_whole()
        start = self.engine.memory().used
        cost, self.rounding = probing.measure_cost(self._run, self.engine, tall, wide)
        budget = min(self.engine.device.memory // 4 if memory is None else memory, MAX_BUDGET)
        shapes = math.prod(2 if n % multiple else 1 for n in self.size)
        each = cost.passing + (shapes - 1) * cost.kept

        def room() -> float:
            return USABLE * budget - max(self.engine.memory().used - start, cost.once)

        def largest_side() -> int:
            return min(math.isqrt(int(max(room(), 0) / each)), MAX_SIDE) // multiple * multiple

        if (side := largest_side()) < least:
            needed = math.ceil(budget + (least**2 * each - room()) / USABLE)
            raise OutOfMemoryError(
                f"tiled: memory={budget:,} bytes is too little for this model, which needs about {needed:,} for tiles "
                f"of {least} pixels a side. Raise memory."
            )
        may_fit_whole = pixels * cost.passing <= room()
        while True:
            try:
                if not (cut := self._cut_axes((side, side))):
                    may_fit_whole = False
                    return self._run_whole()
                reach = self._reach({axis: tall if axis == 2 else wide for axis in cut})
                if may_fit_whole and not self._holds(side, reach):
                    with contextlib.suppress(OutOfMemoryError):
                        may_fit_whole = False
                        return self._run_whole()
                if reach is None and side // 2 > PROBE_REACH:
                    reach = self._reach({axis: self._strip(axis, side // 2) for axis in cut})
                    side = max(min(side, largest_side()), least)  # A captured model keeps memory for each probe.
                return self._run_tiles((side, side), reach, "Raise memory" if budget < MAX_BUDGET else "Set tile")
            except OutOfMemoryError:  # Other programs use the device too, or the engine has a limit.
                side = min(side, max(self.size)) * 2 // 3 // multiple * multiple
                if side < max(least, least_side(self.overlap or 0, multiple)):
                    raise

    def _run_whole(self) -> Array:
        return self._assemble(self.size, 0, Joiner(False, self.is_picture))

    def _run_tiles(self, size: Sequence[int], reach: int | None, remedy: str) -> Array:
        """Choose the overlap for a model of this reach, and run the tiles."""
        side, overlap, outliers = min(self._cut_axes(size).values()), self.overlap, 0.0
        if self.blend:
            if overlap is None:  # The whole reach is used if it leaves a quarter of the tile's side.
                is_cheap = (
                    reach is not None and self._holds(side, reach) and 2 * reach + seam_width(reach) <= side * 0.75
                )
                overlap = reach if is_cheap else min(BLEND_OVERLAP, side // 6)
        elif reach is None:
            raise InexactError(
                f"the model sees further than tiles of {side} pixels can overlap, as it does with global pooling, "
                "instance norm or attention",
                f"{remedy} so that one tile holds the image",
            )
        elif reach != _UNMEASURED and self._holds(side, reach):
            overlap, outliers = max(reach, overlap or 0), TIPPED
        elif overlap is None:  # A given overlap is tried, since NaN also passes through weights of zero.
            raise InexactError(
                f"the model sees {reach} pixels each way, which takes tiles of {least_side(reach, self.multiple)} "
                f"pixels, and these have {side}",
                remedy,
            )
        assert overlap is not None
        joiner = Joiner(
            self.blend,
            self.is_picture,
            self.rounding.share,
            self.rounding.largest,
            outliers,
            f"The model's stride may not divide multiple={self.multiple}, it may see further than overlap={overlap}, "
            "or it may depend on a pixel's position. Correct those",
        )
        return self._assemble(size, overlap, joiner)

    def _assemble(self, size: Sequence[int], overlap: int, joiner: Joiner) -> Array:
        rows, columns = (spans(n, side, overlap, self.multiple) for n, side in zip(self.size, size, strict=True))
        log.debug("tiled: %d×%d tiles of %d×%d, overlap %d", len(rows), len(columns), *size, overlap)
        with _bar(len(rows) * len(columns), self.progress) as advance:
            # The first tile gives the proportion, and the last gives the size: a stride may round either way.
            ready = {corner: self._tile(*corner) for corner in {(rows[i], columns[i]): None for i in (0, -1)}}
            first, last = ready[rows[0], columns[0]].shape, ready[rows[-1], columns[-1]].shape
            down, across = self._scale(rows, first[2]), self._scale(columns, first[3])
            height, width = int(rows[-1].start * down) + last[2], int(columns[-1].start * across) + last[3]
            result = self._output((*first[:2], height, width), ready[rows[0], columns[0]].dtype)
            for row in rows:
                band = None
                for column in columns:
                    y = ready.pop((row, column)) if (row, column) in ready else self._tile(row, column)
                    expected = (
                        *first[:2],
                        (first if row.used_stop else last)[2],
                        (first if column.used_stop else last)[3],
                    )
                    if y.shape != expected:
                        raise ValueError(f"tiled: the model gave {y.shape} for one tile where {expected} was expected")
                    band = np.empty((*y.shape[:3], width), y.dtype) if band is None else band
                    joiner.place(band.swapaxes(2, 3), y.swapaxes(2, 3), column, across)
                    advance()
                assert band is not None
                joiner.place(result, band, row, down)
        return result

    def _scale(self, tiles: Sequence[Span], size: int) -> Fraction:
        """The ratio of the result's side to the image's, given the side of the first tile's result."""
        scale = Fraction(size, tiles[0].stop)
        # Convolutions with no padding take off a few pixels, which can pass for a scale such as 31/32.
        if len(tiles) > 1 and (self.multiple % scale.denominator or min(scale.numerator, scale.denominator) > 4):
            raise ValueError(
                f"tiled: the model turns {tiles[0].stop} pixels into {size}, which is no simple scale that fits "
                f"multiple={self.multiple}. Pad its convolutions, or give its total stride as multiple."
            )
        return scale

    def _output(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if self.out is None:
            return np.empty(shape, dtype)
        if (self.out.shape, self.out.dtype) != (wanted := shape if self.is_batch else shape[1:], dtype):
            raise ValueError(f"tiled: out must be {dtype}{list(wanted)}, not {self.out.dtype}{list(self.out.shape)}")
        return self.out if self.is_batch else self.out[None]


@contextlib.contextmanager
def _bar(total: int, progress: bool | str) -> Iterator[Callable[[], object]]:
    if not progress:
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=progress if isinstance(progress, str) else None, unit="tile") as bar:
        yield bar.update
