"""Pillow images to Matrices and back. Bytes cross to the device, and are converted there."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.spec import FLOAT32, UINT8, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, creation, logic

if TYPE_CHECKING:
    from PIL.Image import Image


def from_image(image: Image, dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """A Pillow image as [C, H, W], from 0 to 1. C is 1 for grey, 2 for grey and alpha, 3 for RGB and 4 for RGBA.

    Other modes become one of those. Modes I and F keep their values. EXIF orientation is not applied.

    >>> from PIL import Image
    >>> pm.from_image(Image.new("RGB", (4, 2), "red")).shape
    (3, 2, 4)
    """
    if not is_image(image):
        raise TypeError(
            f"from_image: image must be a Pillow image, not {type(image).__name__}. Open a file with PIL.Image.open, "
            "or pass an array to pm.matrix."
        )
    wanted = arguments.as_dtype("from_image", dtype)
    if wanted.kind != "f":
        raise TypeError(f"from_image: dtype must be a float dtype, not {wanted}. pm.matrix(image) gives the bytes.")
    return to_floats(samples_of(image), wanted, engine).permute(2, 0, 1)


def to_image(x: Matrix) -> Image:
    """A Pillow image of 8 bits from [C, H, W], [1, C, H, W] or [H, W]. Floats run from 0 to 1, and are clamped.

    >>> pm.to_image(pm.ones((3, 2, 4))).getpixel((0, 0))
    (255, 255, 255)
    """
    arguments.matrices("to_image", x=x)
    planes = x.unsqueeze(0) if x.ndim == 2 else x[0] if x.ndim == 4 and len(x) == 1 else x
    return image_of(to_bytes("to_image", planes.detach()).permute(1, 2, 0).numpy())


def is_image(value: object) -> bool:
    """Whoever has an image has imported Pillow already."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def samples_of(image: Image) -> Array:
    """[H, W, C]."""
    if not image.mode.startswith(("I", "F")):
        has_alpha = image.mode in ("LA", "La", "PA", "RGBA", "RGBa") or "transparency" in image.info
        mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * has_alpha
        image = image if mode == image.mode else image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def to_floats(samples: Array, dtype: DType, engine: Engine | None) -> Matrix:
    if samples.dtype.kind != "u":
        return creation.matrix(samples, dtype, engine=engine)
    whole = creation.matrix(samples, UINT8 if samples.itemsize == 1 else "int32", engine=engine)
    return (whole.astype(arguments.sum_dtype(dtype)) / np.iinfo(samples.dtype).max).astype(dtype)


def to_bytes(name: str, planes: Matrix) -> Matrix:
    if planes.ndim != 3 or not 1 <= len(planes) <= 4 or not planes.size:
        raise ValueError(
            f"{name}: an image is [C, H, W] with 1 to 4 channels and some pixels, not {planes.shape}. "
            "If it is [H, W, C], permute(2, 0, 1) it."
        )
    if planes.dtype == UINT8:
        return planes
    if planes.dtype.kind == "i":
        raise TypeError(f"{name}: an image holds floats from 0 to 1, uint8 or bool, not {planes.dtype}. Use astype.")
    values = planes.astype(FLOAT32)
    values = arithmetic.clamp(logic.where(logic.isnan(values), 0.0, values), 0, 1)
    return arithmetic.round(values * 255).astype(UINT8)


def image_of(samples: Array) -> Image:
    from PIL import Image  # slow to import

    return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
