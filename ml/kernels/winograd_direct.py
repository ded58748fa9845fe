"""Direct sums for the results that Winograd's transforms spoil, which are those near a NaN or an infinity.

They put non-finite values just where a direct convolution does. Finite inputs pay only for a test of each tile.
"""

from __future__ import annotations

from typing import NamedTuple

from pumice.engine.ir.spec import FLOAT32, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.kernels.convolving import BATCH, CHANNEL, HEIGHT, WIDTH, Geometry, Pair, image_push
from pumice.ml.kernels.mapping import map_elements

# lavapipe silently ends an invocation's loops after 65,535 iterations in all, and a tile takes 9 for each channel.
MAX_TILE_CHANNELS = 6144
CHUNK = 4096  # pixels that one invocation sums for a weight gradient


class Fallback(NamedTuple):
    """What shaders/winograd/winograd_direct.glsl needs to know, besides the input image."""

    w: View  # [1, output, input, 3, 3], flipped already for a transposed convolution
    before: Pair
    transposed: bool

    def push(self, x: View) -> dict[str, int]:
        padding = Geometry(before=(self.before[0] % 2**32, self.before[1] % 2**32))
        origin = self.w.spec.offset - self.w.spec.low
        return image_push(x, padding) | _weight_strides(self.w) | {"w_origin": origin, "x_channels": x.shape[CHANNEL]}


def _weight_strides(w: View) -> dict[str, int]:
    names = "w_column", "w_channel", "w_tap_y", "w_tap_x"
    return {name: stride % 2**32 for name, stride in zip(names, w.strides[1:], strict=True)}


def chunks_of(dy: View) -> int:
    return ceil_divide(dy.shape[BATCH] * dy.shape[HEIGHT] * dy.shape[WIDTH], CHUNK)


def redo_weight_gradient(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry, spare: View) -> None:
    """Replace each element of dw that is not finite. `spare` is scratch memory with room for a dw for each chunk."""
    (batch, _, columns, height, width), channels, chunks = dy.shape, x.shape[CHANNEL], chunks_of(dy)
    sums = dw if chunks == 1 else View(spare.storage, Spec.dense((chunks * dw.spec.size,), FLOAT32))
    push = {
        "channels": channels,
        "columns": columns,
        "height": height,
        "width": width,
        "pixels": batch * height * width,
    }
    push |= {"dy_image": dy.strides[BATCH], "dy_row": dy.strides[HEIGHT], "dy_column": dy.strides[WIDTH]}
    on.dispatch(
        "winograd_direct_weights",
        reads={"x": x, "dy": dy, "given": dw},
        writes={"sums": sums},
        push=push | image_push(x, geometry) | _weight_strides(dw),
        threads=chunks * channels * columns,
        defines={"THREADS": 128, "CHUNK": CHUNK},
    )
    if sums is not dw:
        parameters = Parameters(size=dw.spec.size, end=sums.spec.size)
        body = "y = x; if (is_not_finite(x)) { y = 0; for (uint i = own; i < p.end; i += p.size) y += sums_load(i); }"
        indices, tables = {"own": dw.strides}, {"sums": sums}
        map_elements(on, body, reads={"x": dw}, writes={"y": dw}, parameters=parameters, indices=indices, tables=tables)
