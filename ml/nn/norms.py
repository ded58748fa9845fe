"""Modules for the norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from numpy.typing import DTypeLike

from pumice.engine.ir.spec import DType, Shape, sum_dtype
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.matrix import Matrix
from pumice.ml.nn.module import Layer
from pumice.ml.nn.parameter import Parameter
from pumice.ml.ops.creation import ones, zeros
from pumice.ml.ops.norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm

__all__ = ["BatchNorm1d", "BatchNorm2d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "LayerNorm", "RMSNorm"]


class Norm(Layer):
    weight: Parameter | None
    bias: Parameter | None

    def _make(self, shape: Shape, weight: bool, bias: bool, dtype: DTypeLike, engine: Engine | None) -> None:
        self.register_parameter("weight", Parameter(ones(shape, dtype, engine=engine)) if weight else None)
        self.register_parameter("bias", Parameter(zeros(shape, dtype, engine=engine)) if weight and bias else None)


class RunningStatsNorm(Norm):
    ranks: ClassVar[tuple[int, ...]]
    layouts: ClassVar[str]
    running_mean: Matrix | None
    running_var: Matrix | None
    num_batches_tracked: Matrix | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        name, dtype = type(self).__name__, self._stored_dtype(arguments.as_dtype(type(self).__name__, dtype))
        self.num_features = arguments.whole(name, "num_features", num_features, 0)
        self.eps = real(name, "eps", eps)
        self.momentum = None if momentum is None else real(name, "momentum", momentum, 0, 1)
        self.affine, self.track_running_stats = affine, track_running_stats
        self._make((self.num_features,), affine, True, dtype, engine)
        tracks = track_running_stats
        self.register_buffer("running_mean", zeros(num_features, dtype, engine=engine) if tracks else None)
        self.register_buffer("running_var", ones(num_features, dtype, engine=engine) if tracks else None)
        self.register_buffer("num_batches_tracked", zeros((), "int64", engine=engine) if tracks else None)

    def _stored_dtype(self, dtype: DType) -> DType:
        """Keep at least float32. In float16, a running average would lose its small steps, and a variance could
        overflow."""
        return sum_dtype(dtype) if dtype.kind == "f" else dtype

    def reset_running_stats(self) -> None:
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.copy_(value)

    def _check(self, x: Matrix) -> None:
        if not isinstance(x, Matrix) or len(x._view.spec.shape) not in self.ranks:
            arguments.matrices(type(self).__name__, x=x)
            raise ValueError(f"{type(self).__name__}: x must be {self.layouts}, not {x.shape}")


class BatchNorm(RunningStatsNorm):
    def forward(self, x: Matrix) -> Matrix:
        self._check(x)
        weight, bias = self._pair(self._parameters, "weight", "bias")
        mean, variance = self._pair(self._buffers, "running_mean", "running_var")
        if not self.training:
            return batch_norm(x, mean, variance, weight, bias, mean is None, 0.0, self.eps)
        count = self.num_batches_tracked
        if not self.track_running_stats:
            mean = variance = count = None
        momentum: float | Matrix = self.momentum or 0.0
        if self.momentum is None and count is not None and mean is not None:
            momentum = 1 / (count + 1).astype(mean.dtype)
        y = batch_norm(x, mean, variance, weight, bias, True, momentum, self.eps)
        if count is not None:
            count += 1
        return y


class BatchNorm1d(BatchNorm):
    """See `pm.batch_norm`. With `momentum=None` the running statistics are plain averages."""

    ranks, layouts = (2, 3), "[N, C] or [N, C, L]"


class BatchNorm2d(BatchNorm):
    """See `pm.batch_norm`. With `momentum=None` the running statistics are plain averages."""

    ranks, layouts = (4,), "[N, C, H, W]"


class InstanceNorm(RunningStatsNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype, engine=engine)

    def forward(self, x: Matrix) -> Matrix:
        self._check(x)
        batched, measure = x.ndim == self.ranks[1], self.training or not self.track_running_stats
        operands = self.running_mean, self.running_var, self.weight, self.bias
        y = instance_norm(x if batched else x.unsqueeze(0), *operands, measure, self.momentum or 0.0, self.eps)
        return y if batched else y.squeeze(0)


class InstanceNorm1d(InstanceNorm):
    """See `pm.instance_norm`."""

    ranks, layouts = (2, 3), "[C, L] or [N, C, L]"


class InstanceNorm2d(InstanceNorm):
    """See `pm.instance_norm`."""

    ranks, layouts = (3, 4), "[C, H, W] or [N, C, H, W]"


class GroupNorm(Norm):
    """See `pm.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        self.num_groups = arguments.whole("GroupNorm", "num_groups", num_groups, 1)
        self.num_channels = arguments.whole("GroupNorm", "num_channels", num_channels, 0)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_groups ({num_groups}) must divide num_channels ({num_channels})")
        self.eps, self.affine = real("GroupNorm", "eps", eps), affine
        self._make((self.num_channels,), affine, True, dtype, engine)

    def forward(self, x: Matrix) -> Matrix:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(Norm):
    """See `pm.layer_norm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = arguments.as_shape("LayerNorm", "normalized_shape", normalized_shape)
        self.eps, self.elementwise_affine = real("LayerNorm", "eps", eps), elementwise_affine
        self._make(self.normalized_shape, elementwise_affine, bias, dtype, engine)

    def forward(self, x: Matrix) -> Matrix:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Norm):
    """See `pm.rms_norm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = "float32",
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = arguments.as_shape("RMSNorm", "normalized_shape", normalized_shape)
        self.eps, self.elementwise_affine = None if eps is None else real("RMSNorm", "eps", eps), elementwise_affine
        weight = Parameter(ones(self.normalized_shape, dtype, engine=engine)) if elementwise_affine else None
        self.register_parameter("weight", weight)

    def forward(self, x: Matrix) -> Matrix:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
