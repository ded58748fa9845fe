"""Direct sums for the results that Winograd's transforms spoil, which are those near a NaN or an infinity.

They put non-finite values just where a direct convolution does. Finite inputs pay only for a test of each tile.
"""

from __future__ import annotations

from typing import NamedTuple

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels.convolving import BATCH, CHANNEL, HEIGHT, WIDTH, Geometry, Pair, image_push, per_axis

# lavapipe silently ends an invocation's loops after 65,535 iterations in all, and a tile takes 9 for each channel.
MAX_TILE_CHANNELS = 6144
CHUNK, _MAX_CHUNK = 8192, 60_000  # pixels that one invocation sums for a weight gradient: as a rule, and at most
_THREADS = 128


class Fallback(NamedTuple):
    """What shaders/winograd/winograd_direct.glsl needs to know, besides the input image."""

    w: View  # [1, output, input, 3, 3], flipped already for a transposed convolution
    before: Pair
    dilation: Pair
    transposed: bool

    def defines(self) -> dict[str, int]:
        return {"TRANSPOSED": self.transposed, **per_axis("DILATION", self.dilation)}

    def push(self, x: View) -> dict[str, int]:
        padding = Geometry(before=(self.before[0] % 2**32, self.before[1] % 2**32))
        origin = self.w.spec.offset - self.w.spec.low
        return image_push(x, padding) | _weight_strides(self.w) | {"w_origin": origin, "x_channels": x.shape[CHANNEL]}


def _weight_strides(w: View) -> dict[str, int]:
    names = "w_column", "w_channel", "w_tap_y", "w_tap_x"
    return {name: stride % 2**32 for name, stride in zip(names, w.strides[1:], strict=True)}


def team_for(dy: View) -> int | None:
    """How many invocations share a weight gradient's direct sum, or None if there are too many pixels."""
    pixels = dy.shape[BATCH] * dy.shape[HEIGHT] * dy.shape[WIDTH]
    team = min(bucket(ceil_divide(hint(pixels), CHUNK)), _THREADS)
    return team if pixels <= team * _MAX_CHUNK else None


def finish_weight_gradient(on: Lowering, products: View, x: View, dy: View, dw: View, geometry: Geometry) -> None:
    """Transform the products, [part, 36, input, output], into dw, with a direct sum wherever that is not finite."""
    (batch, _, columns, height, width), team = dy.shape, team_for(dy)
    assert team is not None
    pairs = x.shape[CHANNEL] * columns
    push = {"columns": columns, "height": height, "width": width, "pixels": batch * height * width}
    push |= {"pairs": pairs, "parts": products.shape[0]}
    push |= {"dy_image": dy.strides[BATCH], "dy_row": dy.strides[HEIGHT], "dy_column": dy.strides[WIDTH]}
    on.dispatch(
        "winograd_weights",
        reads={"products": products, "x": x, "dy": dy},
        writes={"dw": dw},
        push=push | image_push(x, geometry) | _weight_strides(dw),
        threads=pairs * team,
        defines={"THREADS": _THREADS, "TEAM": team, **per_axis("DILATION", geometry.dilation)},
    )
