"""pm.tiled: an image network over an image that is too large for the device."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.ir.errors import CaptureError, OutOfMemoryError
from pumice.engine.ir.spec import FLOAT32, UINT8, Array, round_up
from pumice.engine.runtime.engine import Engine, default_engine
from pumice.ml.core import arguments
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Module
from pumice.ml.ops import images
from pumice.ml.ops.creation import matrix
from pumice.tiling import probing

__all__ = ["tiled"]

log = logging.getLogger("pumice")

MAX_REACH = 160  # pixels; a network that sees further is taken to see everything
PROBE_WIDTH = 64
USUAL_OVERLAP = 32  # where the whole reach cannot be had; far pixels count for little in a trained network
MAX_SIDE = 2048  # larger tiles are no faster
MAX_BUDGET = 2 << 30  # so that no Matrix in a tile is too large
USABLE = 0.7  # of the budget; the rest is for the gaps between Matrices
VISIBLE = 1 / 255  # of the largest value


def tiled(
    model: Callable[[Matrix], Matrix],
    image: Any,
    *,
    memory: int | None = None,
    tile: int | Sequence[int] | None = None,
    overlap: int | None = None,
    multiple: int = 32,
    progress: bool | str = False,
    out: Array | None = None,
    engine: Engine | None = None,
) -> Any:
    """Run `model` over `image` a tile at a time, with the result that one run over all of it would give.

    `model` takes [N, C, H, W] and gives the same, with any channels, and with H and W in proportion. `image` is an
    array or a Matrix of [C, H, W] or [N, C, H, W], or a Pillow image, which the model sees as `from_image` gives it.
    The result is of the same kind. It is written into `out`, if that is given: a `numpy.memmap`, say.

    `memory` is the bytes of device memory that the tiles may use; the default is a quarter of the device's, up to
    2 GiB. `tile` sets their height and width instead. `overlap` is how many pixels the model sees on each side of a
    pixel; it is measured if not given. Tiles start at multiples of `multiple`, which the model's total stride must
    divide. Where neighbours disagree, as under global pooling, they are faded into each other and a warning is logged.
    `progress` shows a bar on standard error; a string is its label.

    >>> blur = lambda x: pm.avg_pool2d(x, 3, 1, 1)
    >>> pm.tiled(blur, np.ones((3, 100, 150), "float32"), tile=64).shape
    (3, 100, 150)
    """
    if not callable(model):
        raise TypeError(f"tiled: model must be a module or a function, not {type(model).__name__}")
    if context.recording is not None:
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
    job = _Job(model, image, out, engine or _engine_of(model, image), multiple, progress)
    with no_grad():
        return job.as_given(job.fitted(memory, overlap) if size is None else job.fixed(size, overlap))


def _engine_of(model: object, image: object) -> Engine:
    owned = (
        image if isinstance(image, Matrix) else next(model.parameters(), None) if isinstance(model, Module) else None
    )
    return default_engine() if owned is None else owned.engine


@dataclass(frozen=True)
class _Span:
    """One tile along one axis, in the image's pixels. Its result is used from `first`, and fades in until `faded`."""

    start: int
    stop: int
    first: int
    faded: int
    last: int | None  # None at the image's end


def _margins(overlap: int) -> int:
    """What neighbours share: what each discards, and between those a stretch that both compute."""
    return 2 * overlap + max(overlap // 2, 1)


def _spans(length: int, side: int, overlap: int, multiple: int) -> list[_Span]:
    if length <= side:
        return [_Span(0, length, 0, 0, None)]
    step = (side - _margins(overlap)) // multiple * multiple
    if step < 1:
        raise ValueError(
            f"tiled: a tile of {side} pixels leaves nothing between overlaps of {overlap}. It must be at least "
            f"{round_up(_margins(overlap), multiple) + multiple}: raise tile or memory, or lower overlap or multiple."
        )
    # The last tile is moved back, so that there are few shapes to plan.
    final, fade = round_up(length - side, multiple), _margins(overlap) - 2 * overlap
    spans, reached = [], 0
    for start in (*range(0, final, step), final):
        last = None if start == final else start + side - overlap
        spans.append(_Span(start, min(start + side, length), max(reached - fade, 0), reached, last))
        reached = last or 0
    return spans


class _Job:
    def __init__(
        self,
        model: Callable[[Matrix], Matrix],
        image: Any,
        out: Array | None,
        engine: Engine,
        multiple: int,
        progress: bool | str,
    ) -> None:
        self.model, self.out, self.engine, self.multiple, self.progress = model, out, engine, multiple, progress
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
        self.disagreement = self.largest = 0.0

    def as_given(self, result: Array) -> Any:
        if self.is_picture:
            return images.image_of(result[0].transpose(1, 2, 0))
        if self.out is not None:
            return self.out
        result = result if self.is_batch else result[0]
        return matrix(result, engine=self.engine) if self.is_matrix else result

    def _forward(self, x: Matrix) -> Matrix:
        y = self.model(x)
        if not isinstance(y, Matrix):
            raise TypeError(f"tiled: the model must give one Matrix, not {type(y).__name__}. Wrap it in a lambda.")
        if y.ndim != 4 or y.shape[0] != x.shape[0] or not y.size:
            raise ValueError(f"tiled: the model must give [N, C, H, W], but for {x.shape} it gave {y.shape}")
        return y

    def _run(self, piece: Array) -> Array:
        return self._forward(matrix(piece, engine=self.engine)).numpy()

    def _tile(self, rows: _Span, columns: _Span) -> Array:
        piece = self.pixels[:, :, rows.start : rows.stop, columns.start : columns.stop]
        if not self.is_picture:
            return self._run(piece)
        y = self._forward(images.to_floats(piece, FLOAT32, self.engine))
        return images.to_bytes("tiled", y[0]).numpy()[None]

    def _piece(self, height: int, width: int) -> Array:
        """To probe with. Bytes cannot hold NaN, and noise is what shows a change in them best."""
        shape = (*self.pixels.shape[:2], height, width)
        if self.is_picture or self.pixels.dtype == UINT8:
            noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
            return noise.astype(np.float32) / 255 if self.is_picture else noise
        corner = self.pixels[:, :, :height, :width]
        return np.pad(corner, [(0, wanted - n) for wanted, n in zip(shape, corner.shape, strict=True)], "wrap")

    def _reach(self, pieces: Mapping[int, Array]) -> int | None:
        """The furthest along these axes, each measured on its piece."""
        furthest = 0
        for axis, piece in pieces.items():
            if piece.dtype.kind != "f" and piece.dtype != UINT8:
                raise TypeError(f"tiled: overlap cannot be measured on {piece.dtype}. Give it, or use floats.")
            if (reach := probing.measure_reach(self._run, piece, axis, self.multiple)) is None:
                return None
            furthest = max(furthest, reach)
        return furthest

    def _affordable(self, reach: int | None, side: int) -> int:
        """The whole reach, if a quarter of the tile's side is left."""
        if reach is not None and _margins(reach) <= min(side * 3 // 4, side - self.multiple):
            return reach
        return min(USUAL_OVERLAP, side // 6)

    def fixed(self, size: Sequence[int], overlap: int | None) -> Array:
        cut = {axis: side for axis, side in enumerate(size, 2) if side < self.pixels.shape[axis]}
        if cut and overlap is None:
            piece = self._piece(*size)  # the model may take no other shape
            probing.require_stateless(self._run, self.engine, piece)
            overlap = self._affordable(self._reach(dict.fromkeys(cut, piece)), min(cut.values()))
        return self._assemble(size, overlap or 0)

    def fitted(self, memory: int | None, overlap: int | None) -> Array:
        multiple = self.multiple
        width, length = round_up(PROBE_WIDTH, multiple), round_up(MAX_REACH, multiple) + 2 * multiple
        if math.prod(self.size) <= width * length and memory is None:
            return self._assemble(self.size, 0)
        tall, wide = self._piece(length, width), self._piece(width, length)
        start = self.engine.memory().used
        cost = probing.measure_cost(self._run, self.engine, tall, wide)
        reach = self._reach({2: tall, 3: wide}) if overlap is None else overlap
        budget = min(self.engine.device.memory // 4 if memory is None else memory, MAX_BUDGET)
        room = USABLE * budget - max(self.engine.memory().used - start, cost.once)
        shapes = math.prod(2 if n % multiple else 1 for n in self.size)
        each = cost.passing + (shapes - 1) * cost.kept
        side = min(math.isqrt(int(max(room, 0) / each)), MAX_SIDE) // multiple * multiple
        if side < width:
            least = math.ceil(budget + (width**2 * each - room) / USABLE)
            raise OutOfMemoryError(
                f"tiled: memory={budget:,} bytes is too little for this model, which needs about {least:,} for tiles "
                f"of {width} pixels a side. Raise memory."
            )
        while True:
            try:
                return self._assemble((side, side), self._affordable(reach, side) if overlap is None else overlap)
            except OutOfMemoryError:  # others use the device too, or the engine has a limit
                side = min(side, max(self.size)) * 2 // 3 // multiple * multiple
                if side < max(width, _margins(overlap or 0) + multiple):
                    raise

    def _assemble(self, size: Sequence[int], overlap: int) -> Array:
        rows, columns = (_spans(n, side, overlap, self.multiple) for n, side in zip(self.size, size, strict=True))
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
                    expected = (*first[:2], (first if row.last else last)[2], (first if column.last else last)[3])
                    if y.shape != expected:
                        raise ValueError(f"tiled: the model gave {y.shape} for one tile where {expected} was expected")
                    band = np.empty((*y.shape[:3], width), y.dtype) if band is None else band
                    self._lay(band.swapaxes(2, 3), y.swapaxes(2, 3), column, across)
                    advance()
                assert band is not None
                self._lay(result, band, row, down)
        if self.disagreement > 1.01 * VISIBLE * max(self.largest, 255 * self.is_picture):
            log.warning(
                "tiled: neighbouring tiles differ by up to %.3g in values of up to %.3g, and were faded into each "
                "other. The model sees further than overlap=%d, or its stride does not divide multiple=%d.",
                *(self.disagreement, self.largest, overlap, self.multiple),
            )
        return result

    def _scale(self, spans: Sequence[_Span], size: int) -> Fraction:
        scale = Fraction(size, spans[0].stop)
        # Convolutions with no padding take off a few pixels, which can pass for a scale such as 31/32.
        if len(spans) > 1 and (self.multiple % scale.denominator or min(scale.numerator, scale.denominator) > 4):
            raise ValueError(
                f"tiled: the model turns {spans[0].stop} pixels into {size}, which is no simple scale that fits "
                f"multiple={self.multiple}. Pad its convolutions, or give its total stride as multiple."
            )
        return scale

    def _output(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if self.out is None:
            return np.empty(shape, dtype)
        if (self.out.shape, self.out.dtype) != (wanted := shape if self.is_batch else shape[1:], dtype):
            raise ValueError(f"tiled: out must be {dtype}{list(wanted)}, not {self.out.dtype}{list(self.out.shape)}")
        return self.out if self.is_batch else self.out[None]

    def _lay(self, whole: Array, part: Array, span: _Span, scale: Fraction) -> None:
        """Put a part in its place along axis 2, fading from what is there."""
        origin, first, faded = int(span.start * scale), math.ceil(span.first * scale), int(span.faded * scale)
        end = whole.shape[2] if span.last is None else int(span.last * scale)
        whole[:, :, faded:end] = part[:, :, faded - origin : end - origin]
        if first < faded:
            old, new = whole[:, :, first:faded], part[:, :, first - origin : faded - origin].astype(np.float64)
            with np.errstate(invalid="ignore"):
                change = np.nan_to_num(new - old, posinf=0, neginf=0)
            self.disagreement = max(self.disagreement, np.abs(change).max())
            self.largest = max(self.largest, np.abs(new[np.isfinite(new)]).max(initial=0))
            # Other integers are labels, which have no values in between.
            if whole.dtype.kind == "f" or self.is_picture:
                mixed = old + change * ((np.arange(faded - first)[:, None] + 0.5) / (faded - first))
                old[...] = np.rint(mixed) if self.is_picture else mixed


@contextlib.contextmanager
def _bar(total: int, progress: bool | str) -> Iterator[Callable[[], object]]:
    if not progress:
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=progress if isinstance(progress, str) else None, unit="tile") as bar:
        yield bar.update
