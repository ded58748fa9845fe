"""Scores `upscale` against Pillow's Lanczos, on a photo that is shrunk first and that training never sees."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pumice.engine.ir.spec import Array
from pumice.photos import Photo
from pumice.upscale import Upscaled

SAMPLES = ("astronaut", "coffee", "chelsea", "rocket")
_EXACT = 1e-10  # the least squared error that is counted, so that a perfect result has a finite score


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
    return _photo(Image.fromarray(getattr(data, name)()))


def score(photo: Photo, scale: float, upscale: Callable[[Photo, tuple[int, int]], Upscaled]) -> Score:
    """Shrink the photo with antialiased bicubic, enlarge that in both ways, and compare each with the photo."""
    height, width = (int(side / scale) for side in photo.size)
    if not height or not width:
        raise ValueError(f"a photo of {photo.size[1]}×{photo.size[0]} pixels is too small to shrink by {scale:g}")
    truth = _image(photo).crop((0, 0, round(width * scale), round(height * scale)))
    small = truth.resize((width, height), Image.Resampling.BICUBIC)
    result = upscale(_photo(small), (truth.height, truth.width))
    lanczos = small.resize(truth.size, Image.Resampling.LANCZOS)
    return Score(_psnr(lanczos, truth), _psnr(_image(result.photo), truth), result)


def _photo(image: Image.Image) -> Photo:
    return Photo(np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / np.float32(255))


def _image(photo: Photo) -> Image.Image:
    samples = np.round(photo.colour * 255).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(samples if samples.shape[2] == 3 else samples[:, :, 0])


def _psnr(image: Image.Image, truth: Image.Image) -> float:
    error: Array = np.asarray(image, np.float32) - np.asarray(truth, np.float32)
    return 10 * math.log10(255**2 / max(float(np.square(error).mean(dtype=np.float64)), _EXACT))
