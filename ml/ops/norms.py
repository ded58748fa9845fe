"""Batch, instance, group, layer and RMS norm. Results have x's dtype; statistics are float32 or float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.hooks.context import context, recordings
from pumice.engine.ir.spec import FLOAT64, Array, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.arguments import real
from pumice.ml.core.autograd import Node, mode, no_grad
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.codegen import Parameters
from pumice.ml.kernels.formula import Formula, Value
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.arithmetic import rsqrt
from pumice.ml.ops.row_norms import LayerNormBackward, RMSNormBackward, RowNorm
from pumice.ml.ops.standardize import (
    StandardizeSums,
    narrowed,
    present,
    require_specs,
    standardize,
    weight_and_bias,
    working,
)
from pumice.ml.pointwise import Pointwise
from pumice.ml.samples import BadSample, Draw, Sample, constant, draw, image

# Below this size, a GPU computes batch norm's scale and shift at each element in less time than a dispatch takes.
_FEW_ELEMENTS = 1 << 23


def batch_norm(
    x: Matrix,
    running_mean: Matrix | None,
    running_var: Matrix | None,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    training: bool = False,
    momentum: float | Matrix = 0.1,
    eps: float = 1e-5,
) -> Matrix:
    """Standardize each channel of x, [N, C, ...], then scale it by weight and add bias.

    Training uses the batch's statistics, and moves the running ones toward them in place, by the share `momentum`.

    >>> pm.batch_norm(pm.matrix([[1.0], [3.0]]), None, None, training=True, eps=0).tolist()
    [[-1.0], [1.0]]
    """
    # Eager inference is one operator. A capture records two, so that the fold of the statistics can be hoisted out.
    if not training and type(eps) is float and (not recordings or context.tracer is None):
        inputs = []
        for one in (x, running_mean, running_var, weight, bias):
            if isinstance(one, Matrix):
                inputs.append(one)
        operator = _normalize(eps, weight is not None, bias is not None)
        if len(inputs) == operator.inputs and (not mode.enabled or _suits_one_step(*inputs)):
            return apply_all(operator, inputs)[0]
    return _channel_norm("batch_norm", x, running_mean, running_var, weight, bias, training, momentum, eps)


def _suits_one_step(x: Matrix, mean: Matrix, variance: Matrix, *affine: Matrix) -> bool:
    """Whether the single operator will do. Its gradient reads the running statistics, which may have been updated by
    then. With two operators, the gradient of x alone does not read them."""
    learns = [one._requires_grad for one in affine]
    return not (mean._requires_grad or variance._requires_grad) and (any(learns) or not x._requires_grad)


def instance_norm(
    x: Matrix,
    running_mean: Matrix | None = None,
    running_var: Matrix | None = None,
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    use_input_stats: bool = True,
    momentum: float | Matrix = 0.1,
    eps: float = 1e-5,
) -> Matrix:
    """Batch norm with statistics for each channel of each item of x, [N, C, ...]."""
    return _channel_norm("instance_norm", x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def group_norm(
    x: Matrix, num_groups: int, weight: Matrix | None = None, bias: Matrix | None = None, eps: float = 1e-5
) -> Matrix:
    """Standardize each group of channels of each item of x, [N, C, ...]. Weight and bias are [C]."""
    channels, groups = _channels("group_norm", x), arguments.whole("group_norm", "num_groups", num_groups, 1)
    if channels % groups:
        raise ValueError(f"group_norm: num_groups ({groups}) must divide the {channels} channels of x {x.shape}")
    _require_operands("group_norm", x, (channels,), weight=weight, bias=bias)
    eps, split = real("group_norm", "eps", eps, -math.inf), (groups, channels // groups)
    weight, bias = (None if one is None else one.reshape(*split, *[1] * (x.ndim - 2)) for one in (weight, bias))
    grouped = x.reshape(x.shape[0], *split, *x.shape[2:])
    return standardize(grouped, tuple(range(2, grouped.ndim)), weight, bias, eps)[0].reshape(x.shape)


def layer_norm(
    x: Matrix,
    normalized_shape: int | Sequence[int],
    weight: Matrix | None = None,
    bias: Matrix | None = None,
    eps: float = 1e-5,
) -> Matrix:
    """Standardize x over its last axes, whose sizes are `normalized_shape`. Weight and bias have that shape."""
    return _row_norm(LayerNorm, x, normalized_shape, weight, bias, eps)


def rms_norm(
    x: Matrix, normalized_shape: int | Sequence[int], weight: Matrix | None = None, eps: float | None = None
) -> Matrix:
    """x / sqrt(mean(x²) + eps) * weight, over the last axes, whose sizes are `normalized_shape`.

    `eps` is by default the machine epsilon of float32, or of float64 for float64.

    >>> pm.rms_norm(pm.matrix([2.0, -2.0]), 2, eps=0).tolist()
    [1.0, -1.0]
    """
    if eps is None:
        arguments.matrices("rms_norm", x=x)
        eps = 2.0**-52 if x.dtype == FLOAT64 else 2.0**-23
    return _row_norm(RMSNorm, x, normalized_shape, weight, None, eps)


def _row_norm(
    kind: type[RowNorm], x: Matrix, sizes: int | Sequence[int], weight: Matrix | None, bias: Matrix | None, eps: float
) -> Matrix:
    arguments.matrices(kind.name, x=x, weight=x if weight is None else weight, bias=x if bias is None else bias)
    operator = _over_last_axes((kind, x._view.spec), sizes, eps, weight is not None, bias is not None)
    return apply_all(operator, present(x, weight, bias))[0]


@arguments.remembered
def _over_last_axes(
    subject: tuple[type[RowNorm], Spec], sizes: int | Sequence[int], eps: float, weighted: bool, biased: bool
) -> RowNorm:
    kind, x = subject
    shape = arguments.as_shape(kind.name, "normalized_shape", sizes)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{kind.name}: normalized_shape {shape} must be the last one or more sizes of x {x.shape}")
    return kind(tuple(range(x.rank - len(shape), x.rank)), real(kind.name, "eps", eps, -math.inf), weighted, biased)


class LayerNorm(RowNorm, name="layer_norm"):
    centred, gradient = True, LayerNormBackward

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(layer_norm, draw(3, 2, 12), (2, 12), draw(2, 12), draw(2, 12))
        yield Sample(layer_norm, image(2, 5, 3, 7), (7,), None, draw(7, dtype="float32"))
        yield BadSample(ValueError, "last one or more sizes", layer_norm, draw(2, 6), (2,))
        yield BadSample(ValueError, r"bias has shape \(2,\)", layer_norm, draw(2, 6), 6, None, draw(2))
        yield BadSample(TypeError, "float dtype", layer_norm, draw(2, 6, dtype="int32"), 6)


class RMSNorm(RowNorm, name="rms_norm"):
    centred, gradient = False, RMSNormBackward

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(rms_norm, draw(5, 200), (200,), draw(200), 1e-6)
        yield Sample(rms_norm, draw(2, 3, 5), (3, 5))
        yield BadSample(ValueError, r"weight has shape \(2,\)", rms_norm, draw(2, 6), 6, draw(2))


def _channels(name: str, x: Matrix) -> int:
    arguments.matrices(name, x=x)
    return _channels_of(name, x._view.spec)


def _channels_of(name: str, x: Spec) -> int:
    if len(x.shape) < 2:
        raise ValueError(f"{name}: x must be [N, C, ...], not {x.shape}. Add a batch axis with x[None].")
    return x.shape[1]


def _require_operands(name: str, x: Matrix, shape: Shape, **optional: Matrix | None) -> None:
    specs = []
    for argument, one in optional.items():
        if one is not None:
            if not isinstance(one, Matrix):
                arguments.matrices(name, **{argument: one})
            if one._view.storage.engine is not x._view.storage.engine:
                raise ValueError(f"{name}: x and {argument} belong to two engines, {x.engine} and {one.engine}")
            specs.append((argument, one._view.spec))
    _require_specs(name, x._view.spec, shape, *specs)


_require_specs = functools.lru_cache(maxsize=1024)(require_specs)


def _channel_norm(
    name: str,
    x: Matrix,
    mean: Matrix | None,
    variance: Matrix | None,
    weight: Matrix | None,
    bias: Matrix | None,
    measure: bool,
    momentum: float | Matrix,
    eps: float,
) -> Matrix:
    channels, eps = _channels(name, x), real(name, "eps", eps)
    _require_operands(name, x, (channels,), running_mean=mean, running_var=variance, weight=weight, bias=bias)
    running, per_channel = present(mean, variance), (channels, *[1] * (x.ndim - 2))
    if len(running) != 2 and (running or not measure):
        raise ValueError(f"{name}: give both running_mean and running_var, or neither and use x's own statistics")
    if mode.enabled and running and (running[0]._requires_grad or running[1]._requires_grad):
        raise ValueError(f"{name}: running_mean and running_var have no gradient. Pass them detach()ed.")
    if not measure:
        fold = FoldNorm(eps, weight is not None, bias is not None)
        scale, shift = apply_all(fold, [*running, *present(weight, bias)])
        return apply(ScaleShift(), x, scale.reshape(per_channel), shift.reshape(per_channel))

    axes = (*[0] * (name == "batch_norm"), *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ValueError(f"{name}: x {x.shape} has one value for each statistic, and a variance needs more")
    if isinstance(momentum, Matrix):
        _require_operands(name, x, (), momentum=momentum)
    else:
        momentum = real(name, "momentum", momentum, -math.inf)
    if any(channels > 1 and not one._spec.strides[0] for one in running):
        raise ValueError(f"{name}: running_mean and running_var are written, so neither may be expanded. Use clone().")
    weight, bias = (None if one is None else one.reshape(per_channel) for one in (weight, bias))
    y, *measured = standardize(x, axes, weight, bias, eps)
    if running and x.size:
        with no_grad():
            measured = [(one if len(one) == 1 else one.mean(0)).reshape(channels) for one in measured]
            if isinstance(momentum, Matrix):
                apply_all(TrackMoments(count, None), [*running, *measured, momentum])
            else:
                apply_all(TrackMoments(count, momentum), [*running, *measured])
    return y


def _statistics(channels: int, dtype: str | None = None) -> tuple[Draw, Draw]:
    return constant(channels, dtype=dtype), constant(channels, dtype=dtype, low=0.5)


@dataclass(frozen=True)
class TrackMoments(Pointwise, name="track_moments"):
    """Moves the running mean and variance toward a batch's mean and unbiased variance."""

    count: int
    momentum: float | None  # None when it is the fifth input
    writes = (0, 1)

    def infer(self, *inputs: Spec) -> tuple[()]:
        return ()

    def reference(self, *inputs: Array) -> tuple[Array, Array]:
        old_mean, old_variance, mean, variance, momentum = (*inputs, np.asarray(self.momentum))[:5]
        unbiased = variance * self.count / (self.count - 1)
        return (1 - momentum) * old_mean + momentum * mean, (1 - momentum) * old_variance + momentum * unbiased

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        return [np.abs(inputs[i]) + np.abs(inputs[i + 2]) for i in range(2)]

    def formula(self, f: Formula, *inputs: Value) -> tuple[str, str]:
        dtype, (old_mean, old_variance, mean, variance, *given) = working(f, *inputs)
        momentum = given[0] if self.momentum is None else f.constant(self.momentum, dtype)
        unbiased = f"{variance} * {f.constant(self.count / (self.count - 1), dtype)}"
        return (
            narrowed(f"(1 - {momentum}) * {old_mean} + {momentum} * {mean}", inputs[0].spec.dtype),
            narrowed(f"(1 - {momentum}) * {old_variance} + {momentum} * {unbiased}", inputs[1].spec.dtype),
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(batch_norm, image(4, 8, 9, 11), *_statistics(8), draw(8), draw(8), True)
        yield Sample(batch_norm, draw(5, 3), None, None, training=True)
        yield Sample(instance_norm, draw(2, 3, 12), *_statistics(3), draw(3))
        yield Sample(group_norm, image(2, 8, 3, 5), 2, draw(8), draw(8))
        yield BadSample(ValueError, "a variance needs more", batch_norm, draw(1, 3), None, None, training=True)
        yield BadSample(ValueError, "a variance needs more", instance_norm, draw(2, 3, 1))
        yield BadSample(ValueError, "must divide the 6 channels", group_norm, draw(2, 6, 3), 4)
        yield BadSample(ValueError, r"must be \[N, C", group_norm, draw(6), 2)
        yield BadSample(ValueError, "eps must be finite and at least 0", instance_norm, draw(2, 3, 6), eps=-1)


@dataclass(frozen=True)
class FoldNorm(Pointwise, name="fold_batch_norm"):
    """The scale and shift that do what batch norm does with this mean, variance, weight and bias."""

    eps: float
    weighted: bool
    biased: bool
    results, saves = 2, (0, 1)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0].like(dtype=sum_dtype(*(x.dtype for x in inputs))),) * 2

    def reference(self, mean: Array, variance: Array, *affine: Array) -> tuple[Array, Array]:
        weight, bias = weight_and_bias(self.weighted, self.biased, affine)
        scale = weight / np.sqrt(variance + self.eps)
        return scale, bias - mean * scale

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        scale, shift = expected
        return [np.abs(scale), np.abs(shift) + np.abs(inputs[0] * scale)]

    def formula(self, f: Formula, *inputs: Value) -> tuple[str, str]:
        dtype, (mean, variance, *affine) = working(f, *inputs)
        weight, bias = weight_and_bias(self.weighted, self.biased, affine)
        scale = f.let(f"{weight} * op_rsqrt({variance} + {f.constant(self.eps, dtype)})", dtype)
        return scale, f"{bias} - {mean} * {scale}"

    def backward(self, node: Node) -> list[Matrix | None]:
        scale, shift = node.grads
        assert scale is not None and shift is not None
        mean, variance = (node.input(i).astype(scale.dtype) for i in range(2))
        weight = [(scale - shift * mean) * rsqrt(variance + self.eps)] if self.weighted else []
        return [None, None, *weight, shift]

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(
            instance_norm, image(2, 8, 3, 5), *_statistics(8, "float32"), *[draw(8, dtype="float32")] * 2, False
        )
        yield Sample(batch_norm, draw(2, 3, 5), *_statistics(3))
        yield BadSample(ValueError, "give both running_mean", batch_norm, draw(2, 3), None, None)
        yield BadSample(ValueError, r"running_mean has shape \(4,\)", batch_norm, draw(2, 3), *_statistics(4))


class ScaleShift(Pointwise, name="scale_shift"):
    """x * scale + shift, in x's dtype."""

    saves, multilinear = (0, 1), True

    def infer(self, x: Spec, scale: Spec, shift: Spec) -> Spec:
        return x.like()

    def reference(self, x: Array, scale: Array, shift: Array) -> Array:
        return np.asarray(x * scale + shift)

    def formula(self, f: Formula, *inputs: Value) -> str:
        return narrowed(f"fma({', '.join(working(f, *inputs)[1])})", inputs[0].spec.dtype)

    def backward(self, node: Node) -> list[Matrix | None]:
        wide = node.grad.astype(arguments.promote([node.grad.dtype, node.specs[1].dtype]))
        return [*(wide * node.input(1 - i) if node.needs[i] else None for i in range(2)), wide]


@dataclass(frozen=True)
class Normalize(Operator, name="batch_norm"):
    """fold_batch_norm and scale_shift in one call. x is [N, C, ...]; the mean, variance, weight and bias are [C]."""

    eps: float
    weighted: bool
    biased: bool
    saves, tolerance = (0, 1, 2, 3), FoldNorm.tolerance

    @functools.cached_property
    def inputs(self) -> int:
        return 3 + self.weighted + self.biased

    @property
    def _fold(self) -> FoldNorm:
        return FoldNorm(self.eps, self.weighted, self.biased)

    def infer(self, x: Spec, *others: Spec) -> Spec:
        names = "running_mean", "running_var", *["weight"] * self.weighted, *["bias"] * self.biased
        _require_specs(self.name, x, (_channels_of(self.name, x),), *zip(names, others, strict=True))
        return x.like()

    def reference(self, x: Array, *others: Array) -> Array:
        return ScaleShift().reference(x, *self._fold.reference(*_along_channels(x, others)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        x, others = inputs[0], _along_channels(inputs[0], inputs[1:])
        scale, shift = self._fold.magnitudes(others, self._fold.reference(*others))
        return [np.abs(x) * scale + shift]

    def backward(self, node: Node) -> list[Matrix | None]:
        x, wide = node.input(0), sum_dtype(*(spec.dtype for spec in node.specs))
        mean, variance, *weight = (
            node.input(i).astype(wide).reshape(x.shape[1], *[1] * (x.ndim - 2)) for i in range(1, 3 + self.weighted)
        )
        rstd = rsqrt(variance + self.eps)
        grads = [node.grad * (rstd * weight[0] if weight else rstd) if node.needs[0] else None, None, None]
        if any(node.needs[3:]):
            plain, moment = apply_all(StandardizeSums((0, *range(2, x.ndim))), [x, node.grad, mean, rstd])
            grads += [total.reshape(x.shape[1]) for total in [moment] * self.weighted + [plain] * self.biased]
        return grads

    def lower(self, on: Lowering, x: View, *operands: View) -> None:
        *others, y = operands
        others = [one.unsqueeze(1, x.spec.rank - 2) for one in others]
        folded = self._fold.infer(*(one.spec for one in others))[0]
        wide = folded.like(dtype=sum_dtype(x.dtype, folded.dtype))
        if wide.dtype == folded.dtype:  # otherwise the folded values would be too coarse for x
            is_small = x.spec.size < _FEW_ELEMENTS and on.device.kind != "cpu"
            if on.takes_first(self.name, (x.dtype.name, x.spec.size.bit_length()), "folded", "whole", not is_small):
                ScaleShift().lower(on, x, *on.run(self._fold, *others), y)
                return
        f, reads = Formula(Parameters()), {f"x{i}": view for i, view in enumerate((x, *others))}
        value, *values = (Value(name, view.spec) for name, view in reads.items())
        codes = self._fold.formula(f, *(Value(f.cast(one, wide.dtype), wide) for one in values))
        scale, shift = (Value(f.let(code, wide.dtype), wide) for code in codes)
        result = ScaleShift().formula(f, value, scale, shift)
        map_elements(
            on, " ".join([*f.statements, f"y = {result};"]), reads=reads, writes={"y": y}, parameters=f.parameters
        )

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(normalize, image(2, 8, 3, 5), *_statistics(8, "float32"), *[draw(8, dtype="float32")] * 2)
        yield Sample(normalize, draw(2, 3, 5), *_statistics(3), None, draw(3))
        yield BadSample(ValueError, r"bias has shape \(4,\)", batch_norm, draw(2, 3), *_statistics(3), None, draw(4))


@functools.lru_cache(maxsize=64)
def _normalize(eps: float, weighted: bool, biased: bool) -> Normalize:
    return Normalize(real("batch_norm", "eps", eps), weighted, biased)


def normalize(x: Matrix, mean: Matrix, variance: Matrix, weight: Matrix | None, bias: Matrix | None) -> Matrix:
    """Apply Normalize directly. The samples need this, since batch_norm does not use it under a capture."""
    return apply(_normalize(1e-5, weight is not None, bias is not None), x, mean, variance, *present(weight, bias))


def _along_channels(x: Array, others: Sequence[Array]) -> list[Array]:
    return [one.reshape(*one.shape, *[1] * (x.ndim - 2)) for one in others]
