"""Linear layers and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from pumice.engine.ir.spec import Shape
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn import init
from pumice.ml.nn.module import Layer
from pumice.ml.nn.parameter import Parameter
from pumice.ml.ops.conv_settings import Pads, Sizes, checked_window
from pumice.ml.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from pumice.ml.ops.creation import zeros
from pumice.ml.ops.padding import pad
from pumice.ml.ops.products import linear
from pumice.ml.ops.volumes import conv3d, conv_transpose3d

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Linear"]


class Weighted(Layer):
    weight: Parameter
    bias: Parameter | None

    def _make(self, shape: Shape, outputs: int, bias: bool, dtype: DTypeLike, engine: Engine | None) -> None:
        self.weight = Parameter(zeros(shape, dtype, engine=engine))
        self.register_parameter("bias", Parameter(zeros(outputs, dtype, engine=engine)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize as PyTorch does: uniformly, within one over the root of the fan-in."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)


class Linear(Weighted):
    """x @ weight.T + bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        self.in_features = arguments.whole("Linear", "in_features", in_features, 0)
        self.out_features = arguments.whole("Linear", "out_features", out_features, 0)
        self._make((self.out_features, self.in_features), self.out_features, bias, dtype, engine)

    def forward(self, x: Matrix) -> Matrix:
        return linear(x, *self._pair(self._parameters, "weight", "bias"))


class Windowed(Weighted):
    axes: ClassVar[int]

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_channels = arguments.whole(name, "in_channels", in_channels, 0)
        self.out_channels = arguments.whole(name, "out_channels", out_channels, 0)
        self.kernel_size = arguments.per_axis(name, "kernel_size", kernel_size, self.axes, 1)
        self.stride = arguments.per_axis(name, "stride", stride, self.axes, 1)
        self.dilation = arguments.per_axis(name, "dilation", dilation, self.axes, 1)
        self.groups = arguments.whole(name, "groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{name}: groups ({groups}) must divide in_channels ({in_channels}) and out_channels ({out_channels})"
            )

    def _checked_padding(self, padding: Any) -> Any:
        name = type(self).__name__
        if isinstance(padding, Sequence) and len(padding) == self.axes and isinstance(padding[0], tuple | list):
            return tuple(arguments.per_axis(name, "padding", pair, 2, 0) for pair in padding)
        return arguments.per_axis(name, "padding", padding, self.axes, 0)

    def _sides(self) -> Pads:
        """The padding before and after each axis."""
        return checked_window(type(self).__name__, self.kernel_size, self.stride, self.padding, self.dilation)[1]


class ConvLayer(Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: str | Sizes | Sequence[Sequence[int]] = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        channels_last: bool = False,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        if channels_last and self.axes == 3:
            raise ValueError(
                f"{name}: channels_last must be False. Permute x to [N, C, D, H, W], which copies nothing."
            )
        arguments.one_of(name, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        if isinstance(padding, str):
            checked_window(name, self.kernel_size, stride, padding, dilation)
        self.padding: Any = padding if isinstance(padding, str) else self._checked_padding(padding)
        self.padding_mode, self.channels_last = padding_mode, bool(channels_last)
        inputs = self.in_channels // self.groups
        shape = (*self.kernel_size, inputs) if channels_last else (inputs, *self.kernel_size)
        self._make((self.out_channels, *shape), self.out_channels, bias, dtype, engine)

    def _padded(self, x: Matrix) -> Matrix:
        arguments.matrices(type(self).__name__, x=x)
        sides = [n for pair in reversed(self._sides()) for n in pair]
        if not self.channels_last or x.ndim <= self.axes:
            return pad(x, sides, self.padding_mode)
        *batch, channels = (*range(x.ndim - self.axes - 1), x.ndim - 1)
        order = [*batch, channels, *range(len(batch), channels)]
        return pad(x.permute(order), sides, self.padding_mode).permute([order.index(axis) for axis in range(x.ndim)])

    def forward(self, x: Matrix) -> Matrix:
        x, padding = (x, self.padding) if self.padding_mode == "zeros" else (self._padded(x), 0)
        weight, bias = self._pair(self._parameters, "weight", "bias")
        if self.axes == 3:
            return conv3d(x, weight, bias, self.stride, padding, self.dilation, self.groups)
        return (conv1d if self.axes == 1 else conv2d)(
            x, weight, bias, self.stride, padding, self.dilation, self.groups, channels_last=self.channels_last
        )


class Conv1d(ConvLayer):
    """See `pm.conv1d`."""

    axes = 1


class Conv2d(ConvLayer):
    """See `pm.conv2d`."""

    axes = 2


class Conv3d(ConvLayer):
    """See `pm.conv3d`."""

    axes = 3


class ConvTransposeLayer(Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | Sequence[Sequence[int]] = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding: Any = self._checked_padding(padding)
        self.output_padding = arguments.per_axis(type(self).__name__, "output_padding", output_padding, self.axes, 0)
        shape = (self.in_channels, self.out_channels // self.groups, *self.kernel_size)
        self._make(shape, self.out_channels, bias, dtype, engine)

    def _padding_for(self, x: Matrix, output_size: Sequence[int]) -> Shape:
        name = type(self).__name__
        arguments.matrices(name, x=x)
        geometry = zip(x.shape[-self.axes :], self.stride, self._sides(), self.dilation, self.kernel_size, strict=False)
        least = tuple((n - 1) * s - sum(sides) + d * (k - 1) + 1 for n, s, sides, d, k in geometry)
        most = tuple(n + s - 1 for n, s in zip(least, self.stride, strict=False))
        wanted = tuple(output_size)[-self.axes :]
        if len(wanted) != len(least) or not all(a <= n <= b for a, n, b in zip(least, wanted, most, strict=True)):
            raise ValueError(f"{name}: output_size is {wanted}, but x {x.shape} can give from {least} to {most}")
        return tuple(n - a for a, n in zip(least, wanted, strict=True))

    def forward(self, x: Matrix, output_size: Sequence[int] | None = None) -> Matrix:
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        return (conv_transpose1d, conv_transpose2d, conv_transpose3d)[self.axes - 1](
            x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class ConvTranspose1d(ConvTransposeLayer):
    """See `pm.conv_transpose1d`."""

    axes = 1


class ConvTranspose2d(ConvTransposeLayer):
    """See `pm.conv_transpose2d`."""

    axes = 2


class ConvTranspose3d(ConvTransposeLayer):
    """See `pm.conv_transpose3d`."""

    axes = 3
