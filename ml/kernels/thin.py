"""Lowers a convolution with few output channels, such as a picture's three, which would leave a GEMM's tile mostly
padding.

One 1×1 product gives every tap's share for each input pixel, and shaders/gemm/thin.comp adds the shares up.
"""

import math

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import FLOAT16, Spec, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import gemm
from pumice.ml.kernels.convolving import (
    BATCH,
    CHANNEL,
    CHANNELS_LAST,
    GROUP,
    HEIGHT,
    WIDTH,
    Geometry,
    image_push,
    pixel_stride,
)
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.mapping import padded_weight

MOST_COLUMNS, MOST_TAPS, LEAST_CHANNELS = 4, 81, 16
_SMALL_SCRATCH = 64 << 20  # bytes; beyond this the shares may be no larger than the input


def _shares(x: View, y: View, w: View, geometry: Geometry) -> Spec:
    shape = x.shape[BATCH], 1, round_up(geometry.taps * y.shape[CHANNEL], 4), *x.shape[HEIGHT:]
    return Spec.dense(shape, sum_dtype(x.dtype, w.dtype, y.dtype), CHANNELS_LAST)


def is_chosen(on: Lowering, x: View, y: View, w: View, geometry: Geometry) -> bool:
    channels, columns = x.shape[CHANNEL], y.shape[CHANNEL]
    every_tap_counts = geometry.transposed or geometry.stride == (1, 1)
    if not (x.shape[GROUP] == 1 and 1 < geometry.taps <= MOST_TAPS and every_tap_counts):
        return False
    if columns > MOST_COLUMNS or channels < LEAST_CHANNELS:
        return False
    scratch, limit = (
        _shares(x, y, w, geometry).extent,
        min(max(hint(x.spec.extent), _SMALL_SCRATCH), on.workspace_limit),
    )
    if hint(scratch) > limit or scratch > on.device.limits.binding_range // 2:
        return False
    pixels = hint(x.shape[BATCH] * math.prod(x.shape[HEIGHT:]))
    cooperates = x.dtype == w.dtype == FLOAT16 and "cooperative_matrix" in on.device.features  # padding is then cheap
    pays = on.device.kind != "cpu" and pixels >= 4096 and (geometry.taps >= 49 or not cooperates)
    key = x.dtype.name, geometry.kernel, geometry.stride, bucket(pixels), channels, columns
    return on.takes_first("conv_thin", key, "shares", "gemm", pays)


def _by_taps(on: Lowering, w: View) -> View:
    """Prepack the weights as those of a 1×1 convolution, with an output channel for each tap and column, padded with
    zeros."""
    _, columns, channels, height, width = w.shape
    live = height * width * columns
    steps = {"column": w.strides[1], "row": w.strides[3], "tap": w.strides[4]}
    place = f"at + n % {columns}u * p.column + n / {columns * width}u * p.row + n / {columns}u % {width}u * p.tap"
    indices = {"at": (w.strides[2], 0), "n": (0, 1)}
    packed = padded_weight(on, "taps", w, (channels, round_up(live, 8)), f"n < {live}u", place, indices, **steps)
    return packed.restride((1, round_up(live, 4), channels, 1, 1), (0, 1, packed.strides[0], 0, 0))


def convolve(on: Lowering, x: View, w: View, y: View, geometry: Geometry, store: Store) -> None:
    shares = on.scratch(_shares(x, y, w, geometry))
    gemm.convolve(on, x, _by_taps(on, w), shares, Geometry(), Store())
    sizes = {"columns": y.shape[CHANNEL], "height": y.shape[HEIGHT], "width": y.shape[WIDTH], "size": y.spec.size}
    push = image_push(shares, geometry) | sizes | {"y_pixel": pixel_stride(y)}
    store.dispatch(on, "thin", {"x": shares}, y, push=push, threads=y.spec.size, defines=geometry.defines())
