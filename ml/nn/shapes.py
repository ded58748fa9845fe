"""Modules that change a shape: pools, resizing, pads and the like. The operators check their settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Layer
from pumice.ml.ops import padding as pads
from pumice.ml.ops import pooling, resize
from pumice.ml.ops.conv_settings import Sizes

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "ConstantPad1d",
    "ConstantPad2d",
    "Flatten",
    "Identity",
    "MaxPool1d",
    "MaxPool2d",
    "MinPool1d",
    "MinPool2d",
    "PixelShuffle",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "Upsample",
    "ZeroPad1d",
    "ZeroPad2d",
]


class Identity(Layer):
    """Returns its input. It ignores any arguments, so that it can stand in for another class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Layer):
    """Merges the axes from `start` to `end`; by default, all but the batch."""

    def __init__(self, start: int = 1, end: int = -1) -> None:
        super().__init__()
        self.start, self.end = start, end

    def forward(self, x: Matrix) -> Matrix:
        arguments.matrices("Flatten", x=x)
        return x.flatten(self.start, self.end)


class PoolLayer(Layer):
    function: ClassVar[Callable[..., Matrix]]


class ExtremePool(PoolLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, x: Matrix) -> Matrix:
        return type(self).function(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class AveragePool(PoolLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad

    def forward(self, x: Matrix) -> Matrix:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return type(self).function(x, *settings)


class AdaptivePool(PoolLayer):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, x: Matrix) -> Matrix:
        return type(self).function(x, self.output_size)


class MaxPool1d(ExtremePool):
    """See `pm.max_pool1d`."""

    function = pooling.max_pool1d


class MaxPool2d(ExtremePool):
    """See `pm.max_pool2d`."""

    function = pooling.max_pool2d


class MinPool1d(ExtremePool):
    """See `pm.min_pool1d`."""

    function = pooling.min_pool1d


class MinPool2d(ExtremePool):
    """See `pm.min_pool2d`."""

    function = pooling.min_pool2d


class AvgPool1d(AveragePool):
    """See `pm.avg_pool1d`."""

    function = pooling.avg_pool1d


class AvgPool2d(AveragePool):
    """See `pm.avg_pool2d`."""

    function = pooling.avg_pool2d


class AdaptiveAvgPool1d(AdaptivePool):
    """See `pm.adaptive_avg_pool1d`."""

    function = pooling.adaptive_avg_pool1d


class AdaptiveAvgPool2d(AdaptivePool):
    """See `pm.adaptive_avg_pool2d`."""

    function = pooling.adaptive_avg_pool2d


class Upsample(Layer):
    """See `pm.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = False,
        *,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.antialias = bool(align_corners), antialias

    def forward(self, x: Matrix) -> Matrix:
        return resize.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners, self.antialias)


class PixelShuffle(Layer):
    """See `pm.pixel_shuffle`."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = arguments.whole("PixelShuffle", "upscale_factor", upscale_factor, 1)

    def forward(self, x: Matrix) -> Matrix:
        return pads.pixel_shuffle(x, self.upscale_factor)


class PadLayer(Layer):
    sides: ClassVar[int]
    mode: ClassVar[str] = "constant"

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        name, sizes = type(self).__name__, padding if isinstance(padding, Sequence) else [padding] * self.sides
        if len(sizes) != self.sides:
            raise ValueError(
                f"{name}: padding must be a whole number or {self.sides} of them, not {arguments.shown(padding)}"
            )
        self.padding = tuple(arguments.whole(name, "padding", n) for n in sizes)

    def forward(self, x: Matrix) -> Matrix:
        return pads.pad(x, self.padding, self.mode)


class ConstantPad(PadLayer):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, x: Matrix) -> Matrix:
        return pads.pad(x, self.padding, self.mode, self.value)


class ZeroPad1d(PadLayer):
    """See `pm.pad`."""

    sides = 2


class ZeroPad2d(PadLayer):
    """See `pm.pad`."""

    sides = 4


class ConstantPad1d(ConstantPad):
    """See `pm.pad`."""

    sides = 2


class ConstantPad2d(ConstantPad):
    """See `pm.pad`."""

    sides = 4


class ReflectionPad1d(PadLayer):
    """See `pm.pad`."""

    sides, mode = 2, "reflect"


class ReflectionPad2d(PadLayer):
    """See `pm.pad`."""

    sides, mode = 4, "reflect"


class ReplicationPad1d(PadLayer):
    """See `pm.pad`."""

    sides, mode = 2, "replicate"


class ReplicationPad2d(PadLayer):
    """See `pm.pad`."""

    sides, mode = 4, "replicate"
