"""Lowers a Winograd convolution to the one kernel that does all of it. See shaders/winograd/winograd_fused.comp."""

import math

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import Shape, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import pieces, tiles
from pumice.ml.kernels.convolving import BATCH, CHANNEL, Pair, blocks_of, channels_last_copy, pixel_stride
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.winograd_direct import MAX_TILE_CHANNELS, Fallback

SIDE, COLUMNS, STEP = 16, 32, 8  # a workgroup's side in pixels, its output channels, and input channels per step
_SHARED_BYTES = 31_232


def can_run(device: Device, channels: int) -> bool:
    most = MAX_TILE_CHANNELS // 4  # an invocation stores four tiles
    return device.limits.shared_memory >= _SHARED_BYTES and channels % STEP == 0 and channels <= most


def suits(device: Device) -> bool:
    """Whether to prefer this kernel by default. An invocation needs some 250 registers, so on devices where that has
    not been measured only tuning chooses it."""
    return device.vendor == "NVIDIA"


def workgroups(y: Shape, dilation: Pair) -> int:
    return y[BATCH] * math.prod(blocks_of(y, SIDE, dilation)) * ceil_divide(y[CHANNEL], COLUMNS)


def estimate(device: Device, channels: int, y: Shape, dilation: Pair) -> float:
    """The kernel's time in microseconds, on compute units like an H200's, which each run two workgroups at once."""
    pairs, single = divmod(ceil_divide(workgroups(hint(y), dilation), device.units), 2)
    return 9 + pairs * (0.38 * channels + 6) + single * (0.26 * channels + 1)


def convolve(on: Lowering, x: View, w: View, y: View, fallback: Fallback, store: Store) -> None:
    """Lower the convolution. w is transformed already, and laid out as [column / 32, channel, plane, 32]."""
    x = x if x.spec.is_aligned(4, CHANNEL) else channels_last_copy(on, x)
    x, reads, defines = pieces.apart(on, x, 3 + len(store.reads))
    *_, columns, height, width = y.shape
    push = {
        **dict(zip(("blocks_y", "blocks_x"), blocks_of(y.shape, SIDE, fallback.dilation), strict=True)),
        "across": ceil_divide(columns, COLUMNS),
        "channels": x.shape[CHANNEL],
        "columns": columns,
        "y_height": height,
        "y_width": width,
        "y_pixel": pixel_stride(y),
    }
    defines = {"THREADS": 128, "ROLLED": tiles.compiles_slowly(on.device), **fallback.defines(), **defines}
    reads, groups = {**reads, "w": w, "taps": fallback.w}, workgroups(y.shape, fallback.dilation)
    store.dispatch(on, "winograd_fused", reads, y, push=push | fallback.push(x), groups=groups, defines=defines)
