"""Zero-shot super-resolution: Lanczos, plus the detail that a small network learns from the photo itself.

The network learns what Lanczos misses when it enlarges a halved copy of the photo, and is then run on the photo.
The halved copy is given the photo's own noise and compression, so the network also learns to remove those.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.engine.runtime.executable import Executable
from pumice.ml import nn, optim
from pumice.ml.capture import capture
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.arithmetic import clamp, maximum
from pumice.ml.ops.copies import concat
from pumice.ml.ops.creation import matrix
from pumice.ml.ops.indexing import index_select
from pumice.ml.ops.losses import mse_loss
from pumice.ml.ops.noise import manual_seed
from pumice.ml.ops.padding import pad
from pumice.ml.ops.pooling import avg_pool2d, min_pool2d
from pumice.ml.ops.resize import interpolate, upsample2d
from pumice.photos import Photo
from pumice.tiling.tiled import tiled
from pumice.upscaling.degradation import Degradation, estimate

LEAST_SCALE, MOST_SCALE = 1.5, 4.0
WIDTH, BATCH, CROP, RATE, WARM_UP = 16, 4, 24, 1e-2, 0.05
GAIN = 8.0  # Detail and residual are near 0.03. This brings them to the size that the initialisation expects.
MIN_STEPS, MAX_STEPS, PIXELS_PER_STEP = 20, 500, 16  # A small photo gets fewer steps, or the network would overfit.
MIN_SIDE = 32  # On a smaller photo the network loses on average, and there are too few held-out blocks to tell.
LEAST_GAIN = 0.01  # In dB on the held-out blocks. A smaller gain is rounding, as on a flat photo.
DRIFT = 1.2, 1.8  # See `Lesson.strength`: the detail is whole up to the first, and gone at the second.
COMPRESSED = 0.7  # The most that a compressed photo with no noise gets, since sharpening brings out its blocks.
BLOCK = 8  # The side of a held-out block.
PIECE, PIECES = 256, 4  # Along a side longer than their product, training sees that many pieces of that length.
VARIANTS = 4  # A small degraded photo is trained on with this many draws of its noise.
STRIP_PIXELS = 1 << 19  # This many of the photo's pixels are resized on the device at a time.
REACH = 4  # The network sees this many pixels on each side, through the 3×3 mean and three 3×3 layers.
FAINT = 1e-3  # Colour is not divided by a smaller alpha than this.

# Takes the number of steps, and gives a context manager for each step to run in: for a progress bar or a trace.
Steps = Callable[[int], Iterator[contextlib.AbstractContextManager[Any]]]


@dataclass(frozen=True)
class Upscaled:
    photo: Photo
    held_out: float | None  # The network's gain in dB on blocks that it did not train on, if it was trained.
    step: Executable | None  # The captured training step.
    degradation: Degradation | None = None  # The noise and compression that were found in the photo.
    strength: float = 1.0  # The share of the network's detail that was added.

    @property
    def learnt(self) -> bool:
        """Whether the network's detail is in the photo. If not, the photo is plain Lanczos."""
        return self.held_out is not None and self.held_out >= LEAST_GAIN


def enlarged_size(photo: Photo, scale: float) -> tuple[int, int]:
    if not LEAST_SCALE <= scale <= MOST_SCALE:
        raise ValueError(f"scale must be from {LEAST_SCALE:g} to {MOST_SCALE:g}, not {scale:g}")
    return round(photo.size[0] * scale), round(photo.size[1] * scale)


def upscale(
    photo: Photo, size: tuple[int, int], steps: int | None = None, seed: int = 0, watch: Steps | None = None
) -> Upscaled:
    """Enlarge the photo to that height and width, on the default engine. With `watch`, a bar shows the enlarging."""
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if seed < 0:
        raise ValueError(f"seed must be at least 0, not {seed}")
    if min(photo.size) < MIN_SIDE:
        return Upscaled(enlarge(photo, size, None), None, None)
    manual_seed(seed)
    network, lesson = make_network(len(photo.colour)), Lesson(photo)
    steps = steps or min(MAX_STEPS, max(MIN_STEPS, math.prod(photo.size) // 4 // PIXELS_PER_STEP))
    step = _train(network, lesson, steps, np.random.default_rng(seed), watch)
    held_out = lesson.held_out_gain(network)
    strength = lesson.strength(network) if held_out >= LEAST_GAIN else 0.0
    with no_grad():
        network[-2].weight *= strength
    enlarged = enlarge(photo, size, network if strength else None, watch is not None)
    return Upscaled(enlarged, held_out, step, lesson.degradation, strength)


def make_network(channels: int) -> nn.Sequential:
    """With no biases, flat regions stay flat; with a head of zeros, training starts from Lanczos."""
    first, second, head = (
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        for inputs, outputs in ((channels, WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * channels))
    )
    nn.init.zeros_(head.weight)
    return nn.Sequential(first, nn.LeakyReLU(0.1), second, nn.LeakyReLU(0.1), head, nn.PixelShuffle(2))


def _detail(x: Matrix) -> Matrix:
    """The photo less its 3×3 mean. The network's zero padding is harmless on this."""
    return GAIN * (x - avg_pool2d(pad(x, (1, 1, 1, 1), "replicate"), 3, 1))


def _lanczos(x: Matrix, height: int, width: int) -> Matrix:
    return interpolate(x, (height, width), mode="lanczos3", antialias=True)


def _visible(alpha: Matrix, window: int, stride: int) -> Matrix:
    """1 where no pixel in the window is wholly transparent, else 0. The colour of such a pixel can be anything."""
    return min_pool2d((alpha > 0).astype("float32"), window, stride, (window - 1) // 2)


def _pieces(planes: Array) -> Array:
    """The parts of the photo that training sees, as a batch with even sides. They lie alike on JPEG's grid."""

    def spans(side: int) -> list[slice]:
        if side <= PIECE * PIECES:
            return [slice(side // 2 * 2)]
        starts = (((2 * i + 1) * side // (2 * PIECES) - PIECE // 2) // 8 * 8 for i in range(PIECES))
        return [slice(start, start + PIECE) for start in starts]

    return np.stack([planes[:, y, x] for y in spans(planes.shape[1]) for x in spans(planes.shape[2])])


class Lesson:
    """The training data: the halved photo's detail, what Lanczos misses in enlarging it, and a held-out part."""

    def __init__(self, photo: Photo) -> None:
        alpha = None if photo.alpha is None else _pieces(photo.alpha)
        pieces = _pieces(photo.colour) if alpha is None else _pieces(photo.colour) * (alpha > 0)
        _, self.channels, height, width = pieces.shape
        self.size = height // 2, width // 2
        whole = matrix(pieces)
        self._clean = halved = interpolate(whole, self.size, mode="bicubic", antialias=True)
        self.degradation, variants = estimate(pieces, clean := halved.numpy(), photo.webp_bytes_per_pixel), 1
        if self.degradation:
            variants = min(max((PIECE * PIECES) ** 2 // pieces[:, 0].size, 1), VARIANTS)
            halved = matrix(np.concatenate([self.degradation.apply(clean, variant) for variant in range(variants)]))
            whole = concat([whole] * variants)
        self.pieces = len(whole)
        self.source, self.target = _detail(halved), GAIN * (whole - _lanczos(halved, height, width))
        # One block in eight is held out, in a lattice that reaches every part of the photo.
        rows, columns = matrix(np.arange(height)[:, None] // BLOCK), matrix(np.arange(width) // BLOCK)
        self.held = ((3 * rows + columns) % 8 == 0).astype("float32").expand(self.pieces, 1, height, width)
        taught = 1 - self.held
        if alpha is not None:
            # The window is as wide as halving and Lanczos reach together.
            visible = _visible(matrix(np.concatenate([alpha] * variants)), 22, 2)
            self.source, visible = self.source * visible, upsample2d(visible, 2)
            self.held, taught = self.held * visible, taught * visible
        self.side = min(CROP, *self.size)
        self._along = matrix(np.arange(2 * self.side), "int32")
        # These tables have a row for each pixel, so that a batch of crops is one gather.
        self._tables = [
            x.permute(0, 2, 3, 1).reshape(-1, x.shape[1]).contiguous()
            for x in (self.source, concat([self.target, taught], 1))
        ]

    def places(self, random: np.random.Generator) -> Matrix:
        """Random crops, each under one of the square's eight symmetries.

        For the source and for the target: the first pixel's number, and the steps along the crop's two axes.
        """
        piece = random.integers(self.pieces, size=BATCH)
        top, left = (random.integers(n - self.side + 1, size=BATCH) for n in self.size)
        upward, leftward, transposed = random.integers(2, size=(3, BATCH))
        places = []
        for zoom in (1, 2):
            height, width, last = zoom * self.size[0], zoom * self.size[1], zoom * self.side - 1
            first = (piece * height + zoom * top + upward * last) * width + zoom * left + leftward * last
            down, across = (1 - 2 * upward) * width, 1 - 2 * leftward
            places.append([first, np.where(transposed, across, down), np.where(transposed, down, across)])
        return matrix(np.array(places)[..., None, None], "int32")

    def crops(self, places: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Sources, targets, and masks that are 1 where the target may be learnt."""
        crops = []
        for zoom, table, (first, down, across) in zip((1, 2), self._tables, places, strict=True):
            along = self._along[: zoom * self.side]
            crops.append(index_select(table, 0, first + down * along[:, None] + across * along).permute(0, 3, 1, 2))
        return crops[0], crops[1][:, : self.channels], crops[1][:, self.channels :]

    def held_out_gain(self, network: nn.Module) -> float:
        with no_grad():
            target = self.target * self.held
            before, after = (target * target).mean().item(), mse_loss(network(self.source) * self.held, target).item()
        floor = (GAIN / 255) ** 2 / 12 / 8  # A gain below 8-bit rounding, over the held-out eighth, is invisible.
        return 10 * math.log10((before + floor) / (after + floor)) if math.isfinite(after) else -math.inf

    def strength(self, network: nn.Module) -> float:
        """The share of the network's detail that suits the photo, judged by how its need changes with the scale.

        A sharp photo is alike at every scale, so its quarter needs as much detail as its half. A soft photo's quarter
        needs more than its half, and the photo itself then needs less.
        """
        height, width = self.size[0] // 2, self.size[1] // 2
        with no_grad():
            halved = self._clean[:, :, : 2 * height, : 2 * width]
            quarter = interpolate(halved, (height, width), mode="bicubic", antialias=True)
            quarter = matrix(self.degradation.apply(quarter.numpy())) if self.degradation else quarter
            wanted, given = GAIN * (halved - _lanczos(quarter, 2 * height, 2 * width)), network(_detail(quarter))
            drift = ((wanted * given).sum() / maximum((given * given).sum(), 1e-12)).item()
        only_compressed = self.degradation.compression and not (self.degradation.noise or self.degradation.grain)
        return min(float(np.interp(drift, DRIFT, (1, 0))), COMPRESSED if only_compressed else 1.0)


def _train(
    network: nn.Module, lesson: Lesson, steps: int, random: np.random.Generator, watch: Steps | None
) -> Executable:
    adam = optim.Adam(network.parameters(), RATE, betas=(0.9, 0.99))
    schedule = optim.lr_scheduler.LambdaLR(
        adam, lambda n: min(1, (n + 1) / (WARM_UP * steps)) * (1 + math.cos(math.pi * n / steps)) / 2
    )

    @capture
    def step(places: Matrix) -> None:
        source, target, mask = lesson.crops(places)
        adam.zero_grad()
        mse_loss(network(source) * mask, target * mask).backward()
        adam.step()

    for inside in watch(steps) if watch else (contextlib.nullcontext() for _ in range(steps)):
        places = lesson.places(random)
        with inside:
            step(places)
        schedule.step()
    return next(step.graphs())


def _strips(length: int, pixels_across: int) -> Iterator[slice]:
    thickness = max(STRIP_PIXELS // pixels_across, 1)
    return (slice(start, min(start + thickness, length)) for start in range(0, length, thickness))


def enlarge(photo: Photo, size: tuple[int, int], network: nn.Module | None, progress: bool = False) -> Photo:
    """Lanczos, plus the network's detail if there is a network.

    The network runs in tiles. Then strips of rows are widened, and strips of columns are heightened. Each strip spans
    the axis that is resized, so there are no seams at any scale.
    """
    channels, (height, width) = len(photo.colour), size
    given = photo.colour if photo.alpha is None else np.concatenate([photo.colour, photo.alpha])

    def residual(x: Matrix) -> Matrix:
        assert network is not None
        detail = _detail(x[:, :channels])
        return cast(Matrix, network(detail if photo.alpha is None else detail * _visible(x[:, channels:], 3, 1)) / GAIN)

    def premultiplied(x: Matrix) -> Matrix:
        return x if photo.alpha is None else concat([x[:, :channels] * x[:, channels:], x[:, channels:]], 1)

    with no_grad():
        wide = [_widened(given, width, premultiplied)]
        if network is not None:
            doubled = tiled(residual, given, overlap=REACH, multiple=1, progress=progress and "Enlarging")
            wide.append(doubled if doubled.shape[2] == width else _widened(doubled, width, lambda x: x))
            del doubled
        planes = np.empty((len(given), height, width), np.float32)
        for columns in _strips(width, max(height, photo.size[0])):
            base, *detail = (
                _lanczos(matrix(x[None, :, :, columns]), height, columns.stop - columns.start) for x in wide
            )
            colour, alpha = base[:, :channels], base[:, channels:]
            if photo.alpha is not None:
                colour = colour / maximum(alpha, FAINT)
            colour = colour + detail[0] if detail else colour
            planes[:, :, columns] = clamp(concat([colour, alpha], 1), 0, 1).numpy()[0]
    return dataclasses.replace(
        photo, colour=planes[:channels], alpha=None if photo.alpha is None else planes[channels:]
    )


def _widened(planes: Array, width: int, prepare: Callable[[Matrix], Matrix]) -> Array:
    result = np.empty((*planes.shape[:2], width), np.float32)
    for rows in _strips(*planes.shape[1:]):
        result[:, rows] = _lanczos(prepare(matrix(planes[None, :, rows])), rows.stop - rows.start, width).numpy()[0]
    return result
