"""The Python half of shaders/reduction/pixel_sums.glsl, which sums the pixels of channels-last images."""

import math

from pumice.engine.ir.sizes import hint, same, smallest
from pumice.engine.ir.spec import ceil_divide, round_up
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels.reducing import MAX_SERIAL_TERMS

_AT_ONCE = 8  # pixels that an invocation has in flight
MAX_OPERANDS = 5  # of an epilogue, beside the seven tensors of a kernel that scales the pixels


def as_pixels(x: View, split: int) -> View | None:
    """View as [image, pixel, channel], where the channels are axes 1 to `split` - 1, if those adjoin."""
    rank = x.spec.rank
    moved = x.permute((0, *range(split, rank), *range(1, split)))
    found = moved.reshape((x.shape[0], math.prod(x.shape[split:]), math.prod(x.shape[1:split])))
    return found if found and same(found.strides[2], 1) and min(hint(found.strides)) >= 0 else None


def parts_for(on: Lowering, x: View, across: int, threads: int, per_unit: int, least: int = _AT_ONCE) -> int:
    """Into how many parts the pixels are best cut, for about `per_unit` workgroups on each unit of the device."""
    images, pixels, channels = hint(x.shape)
    room = per_unit * on.device.units // (images * ceil_divide(channels, 4 * across))
    return max(min(ceil_divide(pixels, threads // across * least), room), 1)


def describe(x: View, across: int, threads: int, parts: int) -> tuple[dict[str, int], dict[str, int]]:
    """The push constants and the defines. There are more parts than were asked for if those would be too long."""
    _, pixels, channels = x.shape
    each = smallest(ceil_divide(pixels, parts), threads // across * MAX_SERIAL_TERMS)
    push = {
        "blocks": ceil_divide(channels, 4 * across),
        "parts": ceil_divide(pixels, each),
        "pixels": pixels,
        "part_pixels": each,
        "pieces": 1,
        "piece_pixels": pixels,
        "channels": channels,
        "x_image": x.strides[0],
        "x_pixel": x.strides[1],
    }
    return push, {"THREADS": threads, "ACROSS": across, "X_CHUNKED": x.spec.is_aligned(4, 2)}


def scaling(on: Lowering, x: View, across: int, threads: int, per_unit: int) -> tuple[dict[str, int], dict[str, int]]:
    """The further push constants and defines of pixel_scaling.glsl."""
    along, (_, pixels, channels) = threads // across, x.shape
    pieces = parts_for(on, x, across, threads, per_unit, 1)
    turns = smallest(ceil_divide(pixels, pieces * along), MAX_SERIAL_TERMS)
    scaled = 2 if hint(turns) <= 4 else 4  # pixels in flight
    each = round_up(turns, scaled) * along
    push = {"pieces": ceil_divide(pixels, each), "piece_pixels": each}
    return push, {"SCALED": scaled, "Y_LANES": 4 if channels % 4 == 0 else 1}
