"""Scores `upscale` against Pillow's Lanczos, on a photo that is shrunk first and that training never sees."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pumice.engine.ir.spec import Array
from pumice.photos import Photo, from_pillow, to_pillow
from pumice.upscaling.zero_shot import Upscaled

SAMPLES = ("astronaut", "coffee", "chelsea", "rocket")
_EXACT = 1e-10  # No smaller squared error is counted, so that a perfect result has a finite score.
_SEED = 1000  # It differs from the seeds of the noise that training adds.


@dataclass(frozen=True)
class Score:
    """PSNR in dB, over 8-bit values."""

    lanczos: float
    pumice: float
    result: Upscaled

    @property
    def gain(self) -> float:
        return self.pumice - self.lanczos


def sample_photo(name: str) -> Photo:
    """One of the photos that come with scikit-image."""
    try:
        from skimage import data
    except ImportError:
        raise ImportError("name a photo, or get the samples with: pip install 'pumice[demo]'") from None
    return Photo(from_pillow(Image.fromarray(getattr(data, name)())))


def score(
    photo: Photo,
    scale: float,
    upscale: Callable[[Photo, tuple[int, int]], Upscaled],
    noise: float = 0,
    jpeg: int | None = None,
) -> Score:
    """Shrink the photo with antialiased bicubic, enlarge that in both ways, and compare each with the photo.

    The shrunk photo can first be given Gaussian `noise`, in levels out of 255, and be saved as a JPEG of that quality.
    """
    if not 0 <= noise <= 255:
        raise ValueError(f"noise must be from 0 to 255, not {noise:g}")
    if jpeg is not None and not 1 <= jpeg <= 100:
        raise ValueError(f"jpeg must be a quality from 1 to 100, not {jpeg}")
    height, width = (int(side / scale) for side in photo.size)
    if not height or not width:
        raise ValueError(f"a photo of {photo.size[1]}×{photo.size[0]} pixels is too small to shrink by {scale:g}")
    truth = to_pillow(photo.colour).crop((0, 0, round(width * scale), round(height * scale)))
    small = truth.resize((width, height), Image.Resampling.BICUBIC)
    if noise:
        planes = from_pillow(small)
        small = to_pillow(
            planes + np.random.default_rng(_SEED).standard_normal(planes.shape, np.float32) * (noise / 255)
        )
    if jpeg is not None:
        small.save(file := io.BytesIO(), "JPEG", quality=jpeg)
        small = Image.open(file)
    result = upscale(Photo(from_pillow(small)), (truth.height, truth.width))
    lanczos = small.resize(truth.size, Image.Resampling.LANCZOS)
    return Score(_psnr(lanczos, truth), _psnr(to_pillow(result.photo.colour), truth), result)


def _psnr(image: Image.Image, truth: Image.Image) -> float:
    error: Array = np.asarray(image, np.float32) - np.asarray(truth, np.float32)
    return 10 * math.log10(255**2 / max(float(np.square(error).mean(dtype=np.float64)), _EXACT))
