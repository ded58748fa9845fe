"""Estimates a photo's noise and compression, and does the same to another image.

Halving a photo hides both. A network that trained on the clean half would take them for detail, and sharpen them.
Images here are [N, C, H, W] on the host, from 0 to 1.
"""

from __future__ import annotations

import bisect
import dataclasses
import io
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

from pumice.engine.ir.spec import Array
from pumice.photos import from_pillow, to_pillow

MOST_BLOCKS = 2048  # The JPEG grid is looked for in about this many blocks of 8×8 pixels.
LEAST_NOISE, MOST_NOISE = 1 / 255, 64 / 255  # These are standard deviations. Fainter noise is left alone.
QUIET = 0.05  # Noise is measured at this quantile of the blocks, where there is little detail.
GRAIN_EXCESS = 1.4  # Grain resembles texture, so the photo must have this many times the halved photo's energy.
TEXTURE = 10 / 255  # More than this in the middle frequencies is taken for a texture that fills the photo, like gravel.
FADE = 0.6  # A photo's middle frequencies have about this share of the amplitude that they have in the halved photo.

_ROUNDING = 1 / 255**2 / 12  # The energy of rounding to 8 bits.
_U = np.arange(8)
_COSINES = np.cos((2 * _U + 1) * _U[:, None] * np.pi / 16) * np.where(_U, 0.5, 8**-0.5)[:, None]
_DCT = np.kron(_COSINES, _COSINES).astype(np.float32)
_FREQUENCY = (_U + _U[:, None]).ravel()  # For each of a block's 64 coefficients, the sum of its two frequencies.
_JPEG_Y, _JPEG_CB = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5]], np.float32)
# Orthonormal axes for brightness and two colour differences, which often differ in their noise.
_OPPONENT = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)


@dataclass(frozen=True)
class Compression:
    format: Literal["JPEG", "WEBP"]
    quality: int
    halves_colour: bool = True

    def encode(self, planes: Array) -> bytes:
        file = io.BytesIO()
        to_pillow(planes).save(file, self.format, quality=self.quality, subsampling=2 if self.halves_colour else 0)
        return file.getvalue()

    def apply(self, planes: Array, shift: tuple[int, int]) -> Array:
        """Compress [C, H, W], on a grid of blocks that is moved by `shift`."""
        padded = np.pad(planes, ((0, 0), (shift[0], 0), (shift[1], 0)), "edge")
        image = Image.open(io.BytesIO(self.encode(padded))).convert("RGB" if len(planes) == 3 else "L")
        return from_pillow(image)[:, shift[0] :, shift[1] :]


@dataclass(frozen=True)
class Degradation:
    """Noise and grain are standard deviations along each opponent axis, and are empty if there is none."""

    noise: tuple[float, ...] = ()  # It differs from each pixel to the next.
    grain: tuple[float, ...] = ()  # It is shared by neighbouring pixels, as after a camera's demosaicing.
    compression: Compression | None = None

    def __bool__(self) -> bool:
        return bool(self.noise or self.grain or self.compression)

    def __str__(self) -> str:
        kinds = {"noise": self.noise, "grain": self.grain}
        found = [f"{kind} of {255 * _per_channel(one):.1f}/255" for kind, one in kinds.items() if one]
        if self.compression:
            name = "JPEG" if self.compression.format == "JPEG" else "WebP"
            found.append(f"{name} compression of quality {self.compression.quality}")
        return " and ".join(found)

    def apply(self, images: Array, variant: int = 0) -> Array:
        """Add the noise and the grain, and then compress. Each variant has other noise and another grid of blocks."""
        random = np.random.default_rng(variant)
        for amounts, blurred_axes in ((self.noise, ()), (self.grain, (2, 3))):
            if amounts:
                noise: Array = random.standard_normal(images.shape, np.float32)
                for axis in blurred_axes:
                    noise = (np.roll(noise, 1, axis) + 2 * noise + np.roll(noise, -1, axis)) / np.float32(6**0.5)
                mixture = _axes(images).T * np.array(amounts, np.float32)
                images = np.clip(images + np.einsum("ca,nahw->nchw", mixture, noise), 0, 1)
        if self.compression is None:
            return images
        return np.stack([self.compression.apply(planes, (3 * variant % 8, 5 * variant % 8)) for planes in images])


def estimate(photo: Array, halved: Array, webp_bytes_per_pixel: float | None = None) -> Degradation:
    """What has to be done to the halved photo to make it as flawed as the photo."""
    compression = _estimate_jpeg(photo)
    if compression is None and webp_bytes_per_pixel is not None:
        compression = _estimate_webp(photo, webp_bytes_per_pixel)
    found = Degradation(compression=compression)
    # Halving packs more detail into each pixel, which would hide the noise. So noise is fitted to a fainter copy.
    middle, mean = _FREQUENCY >= 4, halved.mean((2, 3), keepdims=True)
    alike = mean + (halved - mean) * np.float32(_relative_detail(photo, halved))
    if compression is not None:  # It removes the highest frequencies, so the middle ones have to do.
        noisy = _with_noise(found, "noise", middle, photo, mean + (halved - mean) * np.float32(FADE))
        return noisy if _per_channel(noisy.noise) <= TEXTURE else _with_noise(found, "noise", middle, photo, alike)
    found = _with_noise(found, "noise", _FREQUENCY >= 10, photo, alike)
    grainy = _with_noise(found, "grain", (_FREQUENCY >= 3) & (_FREQUENCY <= 6), photo, halved)
    return grainy if _per_channel(grainy.grain) <= TEXTURE else found


def _relative_detail(photo: Array, halved: Array) -> float:
    """The amplitude of the photo's middle frequencies over that of the halved photo's, up to 1."""
    band = (_FREQUENCY >= 4) & (_FREQUENCY <= 7)
    ours, theirs = (np.square(_transformed(_blocks(one.mean(1)))[:, band]).mean() for one in (photo, halved))
    return float(np.sqrt(ours / theirs)) if ours < theirs else 1.0


def _per_channel(amounts: tuple[float, ...]) -> float:
    """The standard deviation in red, green or blue."""
    return float(np.sqrt(np.mean(np.square(amounts)))) if amounts else 0.0


def _with_noise(found: Degradation, kind: str, band: Array, photo: Array, halved: Array) -> Degradation:
    """Add as much noise of this kind as gives the halved photo the photo's floor in this band of frequencies.

    Fine texture does not pass for noise, since the halved photo has as much of that already.
    """
    is_compressed = found.compression is not None

    def with_amounts(amounts: Array) -> Degradation:
        change: dict[str, Any] = {kind: tuple(map(float, amounts))}
        return dataclasses.replace(found, **change)

    wanted = _noise_floor(photo, band, is_compressed) - _ROUNDING
    excess = GRAIN_EXCESS if kind == "grain" else 1
    if not (wanted > excess * _noise_floor(found.apply(halved), band, is_compressed)).any():
        return found
    low, high = np.zeros(len(wanted)), np.full(len(wanted), MOST_NOISE)
    for _ in range(8):
        middle = (low + high) / 2
        too_much = _noise_floor(with_amounts(middle).apply(halved), band, is_compressed) > wanted
        if is_compressed:  # Compression hides the colours' noise, so it is taken to equal that of the brightness.
            too_much[:] = too_much[0]
        low, high = np.where(too_much, low, middle), np.where(too_much, middle, high)
    return with_amounts(low) if low.max() >= LEAST_NOISE else found


def _noise_floor(images: Array, band: Array, is_compressed: bool) -> Array:
    """For each opponent axis, the energy in this band of the blocks that have the least detail."""
    # Borders and burnt-out skies have no noise, whatever the rest has. Blocks that compression flattened do count.
    grey = _blocks(images.mean(1))
    usable = (np.abs(grey.mean((1, 2)) - 0.5) < 0.48) & (is_compressed | (np.ptp(grey, (1, 2)) > 0))
    # A drawing has no noise either. It has hard edges, and between them neighbouring pixels are equal.
    if not usable.any() or (not is_compressed and np.mean(np.diff(grey[usable]) == 0) > 0.5):
        return np.zeros(images.shape[1])
    opponents = np.einsum("ac,nchw->anhw", _axes(images), images)
    energies = [np.square(_transformed(_blocks(planes)[usable])[:, band]).mean(1) for planes in opponents]
    return np.asarray(np.quantile(energies, QUIET, 1))


def _estimate_jpeg(photo: Array) -> Compression | None:
    """JPEG rounds each block's DCT to whole steps, which shows even after the photo is cropped or saved as PNG."""
    is_colour = photo.shape[1] == 3
    luma = 255 * (np.einsum("c,nchw->nhw", _JPEG_Y, photo) if is_colour else photo[:, 0])
    stride = 8 * max(round((luma.size / 64 / MOST_BLOCKS) ** 0.5), 1)
    # The grid that the compression used has the most coefficients near zero.
    top, left = min(
        np.ndindex(8, 8), key=lambda at: np.log1p(abs(_transformed(_blocks(luma, at[0], at[1], stride))[:, 1:])).mean()
    )
    steps = _rounding_steps(_blocks(luma, top, left, stride))
    if len(steps) < 4:
        return None
    # libjpeg's quality scales the standard steps: by 50 / quality below 50, and by 2 - quality / 50 above.
    sample: Any = Image.open(io.BytesIO(Compression("JPEG", 50).encode(np.zeros((1, 8, 8), np.float32))))
    factor = float(np.median([step / sample.quantization[0][index] for index, step in steps.items()]))
    quality = max(round(50 / factor if factor > 1 else 100 - 50 * factor), 1)
    if not is_colour:
        return Compression("JPEG", quality)
    # Colour shows steps on the same grid only if it was stored at full resolution.
    colour_steps = _rounding_steps(_blocks(255 * np.einsum("c,nchw->nhw", _JPEG_CB, photo), top, left, stride))
    return Compression("JPEG", quality, len(colour_steps) < 2)


def _rounding_steps(blocks: Array) -> dict[int, int]:
    """For each of the lower frequencies whose coefficients are plainly multiples of some step, that step."""
    coefficients = np.abs(_transformed(blocks))
    steps, found = np.arange(2, 256, dtype=np.float32)[:, None], {}
    for index in np.flatnonzero((_FREQUENCY > 0) & (_FREQUENCY <= 6)):
        multiples = np.unique(coefficients[:, index].round(3)) / steps  # A drawing repeats values, so each counts once.
        counted = multiples > 0.5
        count = np.maximum(counted.sum(1), 1)
        # The mean cosine is 1 if all are whole multiples, and within about 1 / sqrt(count) of 0 by chance.
        fit = (np.cos(np.float32(2 * np.pi) * multiples) * counted).sum(1) / count
        best = np.argmax(fit * np.sqrt(count))
        if fit[best] > 0.35 and fit[best] * np.sqrt(count[best]) > 4:
            found[int(index)] = int(steps[best, 0])
    return found


def _estimate_webp(photo: Array, bytes_per_pixel: float) -> Compression:
    """WebP smooths its steps away, so this finds the quality at which the photo takes as many bytes as it did."""
    choices = [Compression("WEBP", quality) for quality in range(5, 101, 5)]
    size = bytes_per_pixel * photo[:, 0].size
    index = bisect.bisect_left(choices, size, key=lambda one: sum(len(one.encode(planes)) for planes in photo))
    return choices[max(index - 1, 0)]


def _axes(images: Array) -> Array:
    return _OPPONENT if images.shape[1] == 3 else np.ones((1, 1), np.float32)


def _blocks(planes: Array, top: int = 0, left: int = 0, stride: int = 8) -> Array:
    """The 8×8 blocks of [N, H, W] on a grid, as [blocks, 8, 8]."""
    windows = np.lib.stride_tricks.sliding_window_view(planes, (8, 8), (1, 2))
    return windows[:, top::stride, left::stride].reshape(-1, 8, 8)


def _transformed(blocks: Array) -> Array:
    """The DCT of each block, as [blocks, 64]."""
    return np.asarray(blocks.reshape(-1, 64) @ _DCT.T)
