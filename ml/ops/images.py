"""Converts Pillow images to Matrices and back. The samples are scaled on the device, so few bytes are copied."""

from __future__ import annotations

import struct
import sys
import warnings
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.spec import FLOAT32, INT32, UINT8, Array, DType, sum_dtype
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import arithmetic, creation, logic

if TYPE_CHECKING:
    from PIL.Image import Image

_MODE_BY_CHANNELS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_DEEP_MODES = {"I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2", "I": "=i4", "F": "=f4"}
# A Matrix holds the images of these modes converted to another mode.
_CONVERTED_MODES = {"La": "LA", "RGBa": "RGBA"} | dict.fromkeys(("CMYK", "YCbCr", "HSV", "LAB", "RGBX"), "RGB")
_CHANNELS = (
    {mode: channels for channels, mode in _MODE_BY_CHANNELS.items()}
    | dict.fromkeys(_DEEP_MODES, 1)
    | {mode: len(held_as) for mode, held_as in _CONVERTED_MODES.items()}
)
_EXIF_ORIENTATION = 0x0112


def from_image(image: Image, dtype: DTypeLike = "float32", *, engine: Engine | None = None) -> Matrix:
    """A Pillow image as [C, H, W], from 0 to 1. C is 1 for grey, 2 for grey and alpha, 3 for RGB and 4 for RGBA.

    Other modes become one of those. Modes I and F keep their values. The image is turned upright, as its EXIF
    orientation says.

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


def to_image(x: Matrix, mode: str | None = None) -> Image:
    """A Pillow image from [C, H, W], [1, C, H, W] or [H, W]. Floats run from 0 to 1, and are clamped.

    The mode is L, LA, RGB or RGBA, by the number of channels. With `mode=image.mode` this undoes `from_image(image)`:
    I;16 keeps 16 bits, and I and F keep their values.

    >>> pm.to_image(pm.ones((3, 2, 4))).getpixel((0, 0))
    (255, 255, 255)
    """
    arguments.matrices("to_image", x=x)
    planes = x.unsqueeze(0) if x.ndim == 2 else x[0] if x.ndim == 4 and len(x) == 1 else x
    return image_of(to_samples("to_image", planes.detach(), mode).permute(1, 2, 0).numpy(), mode)


def is_image(value: object) -> bool:
    """Whether it is a Pillow image. This does not import Pillow, since whoever has an image already has."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def samples_of(image: Image) -> Array:
    """The upright image as [H, W, C], in mode L, LA, RGB or RGBA unless it has more than 8 bits."""
    image.load()  # Loading a TIFF turns it upright, so the orientation is read afterwards.
    orientation = orientation_of(image)
    return upright(np.atleast_3d(np.asarray(image)) if image.mode in _DEEP_MODES else bytes_of(image), orientation)


def bytes_of(image: Image) -> Array:
    """The image as it is stored, as [H, W, C] in mode L, LA, RGB or RGBA."""
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image if mode == image.mode else image.convert(mode)))


def orientation_of(image: Image) -> object:
    """The EXIF orientation. It is None if the metadata is damaged, since viewers show such a photo as it is stored."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return image.getexif().get(_EXIF_ORIENTATION)
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error):
        return None


def upright(samples: Array, orientation: object) -> Array:
    """Turn [H, W, C] as an EXIF orientation says. Pillow's own function cannot turn 16-bit colour."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    return samples


def to_floats(samples: Array, dtype: DType, engine: Engine | None) -> Matrix:
    """Upload an image's samples. Unsigned ones are scaled to run from 0 to 1."""
    if samples.dtype.kind != "u":
        return creation.matrix(samples, dtype, engine=engine)
    whole = creation.matrix(samples, UINT8 if samples.itemsize == 1 else "int32", engine=engine)
    return (whole.astype(sum_dtype(dtype)) / np.iinfo(samples.dtype).max).astype(dtype)


def result_mode(mode: str, channels: int) -> str | None:
    """The mode for a network's result on an image of this mode, or None for the default of `to_image`.

    A palette or a single bit cannot hold new colours, so those modes are not kept.
    """
    return mode if mode in _DEEP_MODES or _CHANNELS.get(mode) == channels else None


def to_samples(name: str, planes: Matrix, mode: str | None) -> Matrix:
    """Convert [C, H, W] to the numbers that an image of this mode stores."""
    if planes.ndim != 3 or not 1 <= len(planes) <= 4 or not planes.size:
        raise ValueError(
            f"{name}: an image is [C, H, W] with 1 to 4 channels and some pixels, not {planes.shape}. "
            "If it is [H, W, C], permute(2, 0, 1) it."
        )
    if mode is not None and (not isinstance(mode, str) or mode not in _CHANNELS):
        raise ValueError(f"{name}: mode must be one of {', '.join(_CHANNELS)}, not {mode!r}")
    if mode is not None and _CHANNELS[mode] != len(planes):
        raise ValueError(
            f"{name}: mode {mode} is made from {_CHANNELS[mode]} channel(s), but the result has {len(planes)}. "
            "Keep it as a Matrix, or choose another mode with pm.to_image."
        )
    if mode == "F":
        return planes.astype(FLOAT32)
    if mode == "I" and planes.dtype.kind != "f":
        return (arithmetic.clamp(planes, -(2**31), 2**31 - 1) if planes.dtype.itemsize > 4 else planes).astype(INT32)
    if planes.dtype.kind == "i":
        raise TypeError(
            f"{name}: an image holds floats from 0 to 1, uint8 or bool, not {planes.dtype}. Use astype, or mode I."
        )
    is_deep = mode in _DEEP_MODES
    if planes.dtype == UINT8:
        return planes.astype(INT32) * 257 if is_deep else planes
    values = planes.astype(sum_dtype(planes.dtype))
    values = logic.where(logic.isnan(values), 0.0, values)
    if mode == "I":
        largest = 2**31 - (128 if values.dtype == FLOAT32 else 1)  # The largest int32 that the floats can hold.
        return arithmetic.round(arithmetic.clamp(values, -(2**31), largest)).astype(INT32)
    values = arithmetic.round(arithmetic.clamp(values, 0, 1) * (65535 if is_deep else 255))
    return values.astype(INT32 if is_deep else UINT8)


def image_of(samples: Array, mode: str | None) -> Image:
    """Make an image from what `to_samples` gave, as [H, W, C]."""
    from PIL import Image  # It is slow to import.

    if mode is not None and mode in _DEEP_MODES:
        return Image.frombytes(mode, samples.shape[1::-1], samples.astype(_DEEP_MODES[mode]).tobytes())
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    return image.convert(mode) if mode in _CONVERTED_MODES else image
