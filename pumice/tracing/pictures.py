"""Tensors as small images and histograms, for the viewer."""

from __future__ import annotations

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from pumice.engine.ir.spec import Array, ceil_divide

_BINS, _PLANES = 40, 12
_SHADES, _GAP, _INFINITE, _NAN = 253, 253, 254, 255
_RAMP = np.array([(13, 27, 62), (33, 102, 140), (112, 184, 160), (250, 246, 200)])
_PALETTE = [
    *(round(np.interp(i / (_SHADES - 1), np.linspace(0, 1, len(_RAMP)), c)) for i in range(_SHADES) for c in _RAMP.T),
    *(255, 255, 255, 255, 140, 0, 230, 20, 60),  # the gaps; infinity in orange; NaN, or a wrong element, in red
]


def summary(x: Array, pixels: int) -> dict[str, Any]:
    """A tensor's statistics for the viewer, with a picture of at most about `pixels` pixels."""
    values = x.astype(np.float64)
    usable = values[np.isfinite(values)]
    nans = int(np.isnan(values).sum())
    found: dict[str, Any] = {"nan": nans, "inf": x.size - usable.size - nans}
    low, high = (float(usable.min()), float(usable.max())) if usable.size else (0.0, 0.0)

    def scaled(some: Array, steps: int) -> Array:
        with np.errstate(all="ignore"):  # halved, so that the widest range does not overflow
            shares = np.nan_to_num((some / 2 - low / 2) / (high / 2 - low / 2 or 1))
        return np.asarray(np.minimum(shares.clip(0, 1) * steps, steps - 1), np.uint8)

    if usable.size:
        found |= {"low": low, "high": high, "mean": float((usable / usable.size).sum().clip(low, high))}
        found["histogram"] = np.bincount(scaled(usable, _BINS), minlength=_BINS).tolist()
    if x.size:
        planes = _planes(values)
        shown = planes[:_PLANES]
        step = _step(shown.shape, pixels)
        shown = shown[:, ::step, ::step]
        shades = np.where(np.isnan(shown), _NAN, np.where(np.isinf(shown), _INFINITE, scaled(shown, _SHADES)))
        caption = f"first {len(shown)} of {len(planes):,} planes" if len(shown) < len(planes) else ""
        found |= {"image": _png(_tiled(shades)), "caption": caption + f", one element in {step} each way" * (step > 1)}
        found["caption"] = found["caption"].removeprefix(", ")
    return found


def error_map(right: Array, pixels: int) -> str:
    """The last two axes, marked wherever any plane is wrong. No mark is lost in making it smaller."""
    wrong = _planes(~right).any(axis=0)
    step = _step((1, *wrong.shape), pixels)
    for axis in (0, 1):
        wrong = np.logical_or.reduceat(wrong, np.arange(0, wrong.shape[axis], step), axis)
    return _png(np.where(wrong, _NAN, 0))


def _planes(x: Array) -> Array:
    """The last two axes that are longer than 1 make a plane. A vector is folded if its length allows."""
    shape = [n for n in x.shape if n > 1]
    if len(shape) < 2:
        rows = next(n for n in range(max(math.isqrt(x.size // 4), 1), 0, -1) if x.size % n == 0)
        shape = [rows, x.size // rows]
    return x.reshape(-1, *shape[-2:])


def _step(shape: tuple[int, ...], pixels: int) -> int:
    step = max(int(math.sqrt(math.prod(shape) / pixels)), 1)
    while shape[0] * ceil_divide(shape[1], step) * ceil_divide(shape[2], step) > max(pixels, shape[0]):
        step += 1 + step // 4
    return step


def _tiled(planes: Array) -> Array:
    count, height, width = planes.shape
    columns = min(count, 4)
    sheet = np.full((ceil_divide(count, columns) * (height + 1), columns * (width + 1)), _GAP)
    for i, plane in enumerate(planes):
        top, left = i // columns * (height + 1), i % columns * (width + 1)
        sheet[top : top + height, left : left + width] = plane
    return sheet[:-1, :-1]


def _png(shades: Array) -> str:
    """A PNG in base64. Its palette has only the colours in use, since a whole one outweighs a small image."""
    used, numbers = np.unique(shades, return_inverse=True)
    image, file = Image.frombytes("P", shades.shape[::-1], numbers.astype(np.uint8).tobytes()), io.BytesIO()
    image.putpalette([channel for shade in used.tolist() for channel in _PALETTE[3 * shade : 3 * shade + 3]])
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
