"""What the convolution kernels share: the geometry, and operands as five axes with the groups apart.

Images are [batch, group, channel, height, width], and weights are [group, output, input, height, width].
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from pumice.engine.ir.sizes import smallest
from pumice.engine.ir.spec import Shape, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping

Pair = tuple[int, int]
BATCH, GROUP, CHANNEL, HEIGHT, WIDTH = range(5)
CHANNELS_LAST = BATCH, HEIGHT, WIDTH, GROUP, CHANNEL
FEW_CHANNELS = 4  # an image with no more than these is read in any layout


@dataclass(frozen=True)
class Geometry:
    kernel: Pair = 1, 1
    stride: Pair = 1, 1
    dilation: Pair = 1, 1
    before: Pair = 0, 0  # the padding before the image; that after it follows from the output's size
    transposed: bool = False

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def flipped(self) -> Geometry:
        """A transposed convolution with stride 1 as a plain one, for reversed taps. Its padding may be negative."""
        if not self.transposed or self.stride != (1, 1):
            return self
        top, left = ((k - 1) * d - pad for k, d, pad in zip(self.kernel, self.dilation, self.before, strict=True))
        return replace(self, before=(top, left), transposed=False)

    def defines(self) -> dict[str, int]:
        sizes = {"KERNEL": self.kernel, "STRIDE": self.stride, "DILATION": self.dilation}
        return {"TRANSPOSED": self.transposed} | {
            key: n for name, pair in sizes.items() for key, n in per_axis(name, pair).items()
        }


def per_axis(name: str, pair: Pair) -> dict[str, int]:
    return {f"{name}_Y": pair[0], f"{name}_X": pair[1]}


def grouped(view: View, groups: int, axis: int = 1) -> View:
    """View a tensor with one or two spatial axes as five axes, by splitting `axis` into groups."""
    shape, strides = list(view.shape), list(view.strides)
    if len(shape) == 3:
        shape.insert(2, 1)
        strides.insert(2, 0)
    each = shape[axis] // groups
    shape[axis : axis + 1], strides[axis : axis + 1] = (groups, each), (each * strides[axis], strides[axis])
    return view.restride(shape, strides)


def channels_last_copy(on: Lowering, x: View) -> View:
    return mapping.dense_copy(on, x, CHANNELS_LAST)


def readable(on: Lowering, x: View, channels: int) -> View:
    """Return x, or a channels-last copy. Kernels read a few channels through any positive strides, but for more the
    copy pays for itself."""
    step = x.strides[CHANNEL] or x.strides[GROUP]
    return channels_last_copy(on, x) if min(x.strides) < 0 or (channels > FEW_CHANNELS and step != 1) else x


def blocks_of(y: Shape, side: int, dilation: Pair) -> Pair:
    """How many blocks of side × side pixels, which lie `dilation` apart, cover the height and the width."""
    down, across = (
        ceil_divide(n, side) if d == 1 else n // (side * d) * d + smallest(n % (side * d), d)
        for n, d in zip(y[HEIGHT:], dilation, strict=True)
    )
    return down, across


def pixel_stride(y: View) -> int:
    """The stride from one pixel to the next, in an image whose pixels are evenly spaced."""
    return y.strides[WIDTH] or y.strides[HEIGHT] or y.strides[BATCH]


def image_push(x: View, geometry: Geometry) -> dict[str, int]:
    names = "x_image", "x_group", "x_channel", "x_row", "x_column"
    sizes = {
        "x_height": x.shape[HEIGHT],
        "x_width": x.shape[WIDTH],
        "pad_y": geometry.before[0],
        "pad_x": geometry.before[1],
    }
    return sizes | dict(zip(names, x.strides, strict=True))
