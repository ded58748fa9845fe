"""Reading and writing photos, with their bit depth, transparency and colour profile."""

import contextlib
import dataclasses
import io
import os
import stat
import struct
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import png
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from pumice.ml.io.files import atomic_write, why_unwritable
from pumice.ml.ops.images import bytes_of, image_of, orientation_of, upright

MAX_PIXELS = 150_000_000  # That is 1.8 GB of float32 colour before any enlarging.
JPEG_QUALITY = 95

_READABLE = ("JPEG", "PNG", "WEBP")  # Browsers often save WebP under a .jpg name.
WRITABLE = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_MAX_SIDE = {"PNG": 2**31 - 1, "JPEG": 65_500, "WEBP": 16_383}
_PNG_GREY = 0  # The PNG header's colour type for grey without alpha.

# Pillow and pypng have no one exception for a damaged file.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error, zlib.error, png.Error)

_Samples = NDArray[np.unsignedinteger[Any]]  # [H, W, 1 to 4]: grey, grey and alpha, RGB or RGBA; 8 or 16 bits


class PhotoError(ValueError):
    """A photo cannot be read or written. The message is one line, fit to show as it is."""

    @classmethod
    def about(cls, action: str, path: str | os.PathLike[str], problem: str) -> "PhotoError":
        return cls(f"cannot {action} {os.fspath(path)!r}: {problem}")


@dataclass(frozen=True, eq=False)
class Photo:
    """An upright photo. Values run from 0 to 1, in the file's own encoding (not linear light)."""

    colour: NDArray[np.float32]  # [C, H, W], where C is 1 or 3; not premultiplied by alpha
    alpha: NDArray[np.float32] | None = None  # [1, H, W]
    bit_depth: int = 8  # 8 or 16
    icc_profile: bytes | None = None
    webp_bytes_per_pixel: float | None = None  # If it was read from a lossy WebP file, how hard that was compressed.

    def __post_init__(self) -> None:
        shape = self.colour.shape
        if len(shape) != 3 or shape[0] not in (1, 3) or 0 in shape:
            raise ValueError(f"Photo: colour must be [1, H, W] or [3, H, W] and not empty, but is {shape}.")
        if self.alpha is not None and self.alpha.shape != (1, *self.size):
            raise ValueError(f"Photo: colour {shape} needs alpha {(1, *self.size)}, but alpha is {self.alpha.shape}.")
        if self.bit_depth not in (8, 16):
            raise ValueError(f"Photo: bit_depth must be 8 or 16, but is {self.bit_depth}.")

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.colour.shape[1], self.colour.shape[2]


def read_photo(path: str | os.PathLike[str]) -> Photo:
    """Read a JPEG, PNG or WebP file, whatever its extension, or raise PhotoError.

    EXIF orientation is applied, CMYK becomes RGB, and of several frames the first is taken.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            raise PhotoError.about("read", path, f"it is {kind}. Name a JPEG or PNG file.")
        if status.st_size == 0:
            raise PhotoError.about("read", path, "the file is empty. Name a JPEG or PNG file.")
        with open(path, "rb") as file:
            return _decode(path, file)
    except OSError as error:
        raise PhotoError.about("read", path, f"{_reason(error)}. Name a readable JPEG or PNG file.") from error


def write_photo(path: str | os.PathLike[str], photo: Photo) -> None:
    """Write a photo in the format that the extension names, or raise PhotoError and leave the file as it was.

    Values are clamped to 0..1. PNG keeps everything. JPEG keeps the profile, has 8 bits, and refuses transparency.
    WebP is lossless 8-bit colour.
    """
    check_destination(path, photo)
    if not all(np.isfinite(planes).all() for planes in (photo.colour, photo.alpha) if planes is not None):
        raise PhotoError.about("write", path, "the photo holds NaN or infinity. Every value must be finite.")
    try:
        with atomic_write(path) as file:
            if _format_of(path) == "JPEG":
                # Chroma subsampling would halve the resolution of the colour.
                image = to_pillow(photo.colour)
                image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0, icc_profile=photo.icc_profile)
            elif _format_of(path) == "WEBP":
                image = to_pillow(photo.colour, photo.alpha)
                profile = photo.icc_profile if len(photo.colour) == 3 else None  # WebP stores grey as RGB.
                image.save(file, "WEBP", lossless=True, exact=True, icc_profile=profile or b"")
            elif photo.bit_depth == 8:
                to_pillow(photo.colour, photo.alpha).save(file, "PNG", icc_profile=photo.icc_profile)
            else:
                _write_deep_png(file, _quantize(photo.colour, photo.alpha, 16), photo.icc_profile)
    except OSError as error:
        raise PhotoError.about("write", path, f"{_reason(error)}. Choose another place.") from error


def check_destination(path: str | os.PathLike[str], photo: Photo, size: tuple[int, int] | None = None) -> None:
    """Raise now the PhotoError that `write_photo` would raise later. Nothing is written.

    `size` is the height and width that the photo will have by then, if not its present ones.
    """
    if problem := why_unwritable(path) or _problem_with_format(_format_of(path), photo, size or photo.size):
        raise PhotoError.about("write", path, problem)


def _reason(error: Exception) -> str:
    return " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")


def _decode(path: str | os.PathLike[str], file: BinaryIO) -> Photo:
    too_large = f"it has more than {MAX_PIXELS:,} pixels. Crop it or shrink it first."
    try:
        with warnings.catch_warnings():
            # Pillow warns of flawed metadata, which does not affect the pixels, and of sizes that are checked below.
            warnings.simplefilter("ignore")
            image: Image.Image = Image.open(file, formats=_READABLE)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            orientation = orientation_of(image)
            profile = image.info.get("icc_profile")
            if image.mode == "CMYK":
                image, profile = _cmyk_to_rgb(image, profile)
            samples = _png_samples(file, image) if image.format == "PNG" else bytes_of(image)
        photo = _to_photo(upright(samples, orientation), profile)
        if image.format == "WEBP" and (size := _lossy_webp_size(file)):
            photo = dataclasses.replace(photo, webp_bytes_per_pixel=size / (image.width * image.height))
        return photo
    except Image.DecompressionBombError as error:
        raise PhotoError.about("read", path, too_large) from error
    except MemoryError as error:
        raise PhotoError.about("read", path, "it does not fit in memory. Crop it or shrink it first.") from error
    except UnidentifiedImageError as error:
        problem = "it is not a JPEG, PNG or WebP image, or its header is damaged. Export it as JPEG or PNG."
        raise PhotoError.about("read", path, problem) from error
    except _DAMAGE as error:
        problem = f"it is damaged or cut short ({_reason(error)}). Copy it or export it again."
        raise PhotoError.about("read", path, problem) from error


def _lossy_webp_size(file: BinaryIO) -> int:
    """The bytes in a WebP file's chunk of lossy pixels, or 0 if it has none."""
    file.seek(12)  # Chunks follow the RIFF header, each with its name and size, and padded to an even length.
    while len(header := file.read(8)) == 8:
        size = int.from_bytes(header[4:], "little")
        if header[:4] == b"VP8 ":
            return size
        file.seek(size + size % 2, os.SEEK_CUR)
    return 0


def _cmyk_to_rgb(image: Image.Image, profile: bytes | None) -> tuple[Image.Image, bytes | None]:
    """Convert to sRGB through the embedded profile, or without a usable one by the plain formula."""
    if profile:
        from PIL import ImageCms  # some builds of Pillow lack it, and only CMYK needs it

        srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        with contextlib.suppress(ImageCms.PyCMSError):
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image), srgb.tobytes()
    return image.convert("RGB"), None


def _png_samples(file: BinaryIO, image: Image.Image) -> _Samples:
    """Read a PNG's samples, with pypng where Pillow falls short: it drops the low byte of 16-bit colour and alpha,
    and misreads the colour key of grey below 8 bits."""
    file.seek(24)  # the header chunk comes first, so its fields are at fixed places
    depth, colour_type = file.read(2)
    key = image.info.get("transparency")
    if depth == 16 and colour_type == _PNG_GREY:
        samples = np.atleast_3d(np.asarray(image)).astype(np.uint16)
    elif depth == 16 or (depth < 8 and colour_type == _PNG_GREY and key is not None):
        file.seek(0)
        width, height, rows, info = png.Reader(file=file).read()
        samples = np.stack([np.asarray(row, np.uint16) for row in rows]).reshape(height, width, info["planes"])
        key = info.get("transparent")
    else:
        return bytes_of(image)

    top = 2**depth - 1
    if key is not None:
        samples = np.dstack([samples, (samples != key).any(axis=2) * np.uint16(top)])
    return samples if depth == 16 else (samples * (255 // top)).astype(np.uint8)


def _to_photo(samples: _Samples, profile: bytes | None) -> Photo:
    depth = 8 * samples.itemsize
    planes = np.ascontiguousarray(samples.transpose(2, 0, 1), np.float32)
    planes /= 2**depth - 1
    channels = 1 if len(planes) < 3 else 3
    # Editors leave the old profile behind when they change the mode, and PNG forbids one of another colour space.
    if not profile or profile[16:20] != (b"GRAY" if channels == 1 else b"RGB "):
        profile = None
    return Photo(planes[:channels], planes[channels:] if len(planes) > channels else None, depth, profile)


def _format_of(path: str | os.PathLike[str]) -> str | None:
    return WRITABLE.get(Path(path).suffix.lower())


def _problem_with_format(name: str | None, photo: Photo, size: tuple[int, int]) -> str | None:
    if name is None:
        return f"the extension must be one of {', '.join(WRITABLE)}."
    if name == "JPEG" and photo.alpha is not None and photo.alpha.min() < 254.5 / 255:
        return "the photo has transparency, which JPEG cannot hold. Use .png."
    if max(size) > _MAX_SIDE[name]:
        advice = "Use .png or a smaller size" if name != "PNG" else "Use a smaller size"
        return f"{name} holds {_MAX_SIDE[name]:,} pixels a side, but the photo is {size[1]}×{size[0]}. {advice}."
    return None


def _quantize(colour: NDArray[np.float32], alpha: NDArray[np.float32] | None, depth: int) -> _Samples:
    planes = [*colour] if alpha is None else [*colour, *alpha]
    samples = np.empty((*colour.shape[1:], len(planes)), np.uint8 if depth == 8 else np.uint16)
    for index, plane in enumerate(planes):  # one at a time, since an enlarged photo can fill much of the memory
        samples[..., index] = np.rint(plane.clip(0, 1) * (2**depth - 1))
    return samples


def to_pillow(colour: NDArray[np.float32], alpha: NDArray[np.float32] | None = None) -> Image.Image:
    """An 8-bit image of planes that run from 0 to 1."""
    return image_of(_quantize(colour, alpha, 8), None)


def from_pillow(image: Image.Image) -> NDArray[np.float32]:
    """The planes of an 8-bit image, from 0 to 1."""
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / np.float32(255)


def _write_deep_png(file: BinaryIO, samples: _Samples, profile: bytes | None) -> None:
    height, width, planes = samples.shape
    writer = png.Writer(width, height, greyscale=planes < 3, alpha=planes % 2 == 0, bitdepth=16)
    encoded = io.BytesIO()
    writer.write_packed(encoded, (row.astype(">u2").tobytes() for row in samples))
    encoded.seek(0)
    chunks = list(png.Reader(file=encoded).chunks())
    if profile:  # pypng has no option for it; it belongs between the header and the pixels
        chunks.insert(1, (b"iCCP", b"ICC Profile\0\0" + zlib.compress(profile)))
    png.write_chunks(file, chunks)
