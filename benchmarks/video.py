"""What transfers add to a frame of a video upscaler: the compact network of Real-ESRGAN, captured, in float16."""

from collections.abc import Iterator
from typing import Any

import measure
import numpy as np

import pumice as pm
from pumice import nn


@pm.no_grad()
def row(scale: int) -> dict[str, Any]:
    layers = [layer for width in (3, *[64] * 16) for layer in (nn.Conv2d(width, 64, 3, padding=1), nn.PReLU(64))]
    body = nn.Sequential(*layers, nn.Conv2d(64, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale)).half().eval()

    @pm.capture
    def upscale(frame: pm.Matrix) -> pm.Matrix:
        x = frame.astype("float16")
        return (body(x) + pm.interpolate(x, scale_factor=float(scale))).astype("float32").contiguous()

    frame = measure.noise((1, 3, 8, 8) if measure.is_small() else (1, 3, 540, 960))
    wanted = upscale(given := pm.matrix(frame)).numpy()
    out = np.empty_like(wanted)
    last = [upscale(given)]

    def stream() -> None:
        """Starts a frame, and reads the one before it."""
        last.append(upscale(pm.matrix(frame)))
        last.pop(0).numpy(out=out)

    times = {
        "device ms": measure.timed(lambda: upscale(given), given.engine.synchronize, 0.7)[0],
        "arrays ms": measure.timed(lambda: upscale(pm.matrix(frame)).numpy())[0],
        "with out ms": measure.timed(lambda: upscale(pm.matrix(frame)).numpy(out=out))[0],
        "a frame ahead ms": measure.timed(stream)[0],
    }
    np.testing.assert_array_equal(out, wanted)
    return {"scale": scale, "result MB": wanted.nbytes / 1e6, **times}


def run() -> Iterator[dict[str, Any]]:
    return map(row, (2, 4))
