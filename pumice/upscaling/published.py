"""A published ONNX upscaler, fitted to photos of any size and any channels."""

from __future__ import annotations

import dataclasses
import functools
import math
import os

import numpy as np

from pumice.engine.ir.spec import Array, round_up
from pumice.ml.core.autograd import no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import load_onnx
from pumice.ml.ops.arithmetic import clamp
from pumice.ml.ops.copies import concat
from pumice.ml.ops.creation import zeros
from pumice.ml.ops.padding import pad
from pumice.photos import Photo
from pumice.tiling.seams import InexactError
from pumice.tiling.tiled import tiled
from pumice.upscaling.zero_shot import enlarge

SIDES = 8  # Tiles are padded to a multiple of this, since many upscalers first shrink the image.
TRIAL = 64  # The model's scale is found by running it on an image with this side.


class Upscaler:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._model = load_onnx(path, "float32")
        inputs = self._model.get_inputs()
        shape = inputs[0].shape if len(inputs) == 1 else []
        self._channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
        sizes = [n if isinstance(n, int) else None for n in shape]
        sizes = [sizes[axis] for axis in (0, 3, 1, 2)] if self._channels_last else sizes
        refusal = f"{os.fspath(path)!r} is not an upscaler, which takes one [1, 1 or 3, H, W] image and gives it larger"
        if len(sizes) != 4 or sizes[0] not in (1, None) or sizes[1] not in (1, 3, None):
            raise ValueError(f"{refusal}: it takes {', '.join(f'{one.name} {one.shape}' for one in inputs)}")
        self._channels, self._fixed = sizes[1] or 3, sizes[2:]
        trial = zeros((1, self._channels, *(side or TRIAL for side in self._fixed)))
        with no_grad():
            shown = self._call(trial).shape
        self.scale = shown[2] // trial.shape[2] if len(shown) == 4 else 0
        if not self.scale or shown != (*trial.shape[:2], *(self.scale * side for side in trial.shape[2:])):
            raise ValueError(f"{refusal} by a whole factor: for {trial.shape} it gives {shown}")

    def _call(self, x: Matrix) -> Matrix:
        y = self._model(x.permute(0, 2, 3, 1) if self._channels_last else x)
        first: Matrix = y[0] if isinstance(y, tuple) else y
        return first.permute(0, 3, 1, 2) if self._channels_last and first.ndim == 4 else first

    def _enlarge_tile(self, x: Matrix) -> Matrix:
        _, channels, height, width = x.shape
        below, right = ((side or round_up(n, SIDES)) - n for side, n in zip(self._fixed, (height, width), strict=True))
        x = pad(x, (0, right, 0, below), "replicate") if below or right else x
        if channels == self._channels:
            y = self._call(x)
        elif channels == 1:
            y = self._call(x.expand(-1, 3, -1, -1)).mean(1, keepdims=True)
        else:
            y = concat([self._call(x[:, i : i + 1]) for i in range(channels)], 1)
        return clamp(y[:, :, : self.scale * height, : self.scale * width], 0, 1)

    def enlarge(self, photo: Photo, size: tuple[int, int], progress: bool | str = False, blend: bool = False) -> Photo:
        run = functools.partial(tiled, self._enlarge_tile, photo.colour, blend=blend, progress=progress)
        try:
            if any(self._fixed):
                tile = [side or 4 * TRIAL for side in self._fixed]
                colour = run(tile=tile, multiple=math.gcd(*tile, 4))
            else:
                colour = run()
        except InexactError as error:
            raise ValueError(
                f"this photo has to be enlarged in tiles, and {error.reason}. "
                "Pass --blend to fade the tiles into each other, which gives an approximation."
            ) from None
        if np.isnan(colour.max()):
            raise ValueError("the model gives NaN for this photo. It must take values from 0 to 1.")
        alpha = None if photo.alpha is None else _resized(photo.alpha, size)
        return dataclasses.replace(photo, colour=_resized(colour, size), alpha=alpha)


def _resized(planes: Array, size: tuple[int, int]) -> Array:
    return planes if planes.shape[1:] == size else enlarge(Photo(planes), size, None).colour
