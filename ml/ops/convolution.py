"""Convolution and transposed convolution, in one and two dimensions. Each is the other's input gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.ir.contract import infer
from pumice.engine.ir.sizes import largest
from pumice.engine.ir.spec import FLOAT64, Array, DType, Shape, Spec, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import gemm, pieces, prologues, thin, winograd
from pumice.ml.kernels.convolving import grouped
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue, pitch_of
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.conv_settings import (
    ConvSettings,
    Padding,
    Pads,
    Sizes,
    checked_padding,
    checked_window,
    require_ranks,
    transposed_length,
)
from pumice.ml.ops.conv_weight_gradient import WeightGradient
from pumice.ml.samples import BadSample, Sample, draw, image

MAX_LENGTH = 2**29  # the longest padded axis; the kernels use larger coordinates to mark what is outside
_LAYOUT_ADVICE = " If x is "  # how the part of an error begins that suggests channels_last=True


def conv1d(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Matrix:
    """Like conv2d, for x [N, C, L] and w [C_out, C / groups, K].

    With `channels_last`, x is [N, L, C], w is [C_out, K, C / groups], and the result is [N, L_out, C_out].

    >>> pm.conv1d(pm.matrix([[1.0, 2, 3, 4, 5]]), pm.ones((1, 1, 3))).tolist()
    [[6.0, 9.0, 12.0]]
    """
    return _convolve(Conv1d, x, w, bias, stride, padding, dilation, groups, channels_last)


def conv2d(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Matrix:
    """Cross-correlate x [N, C, H, W] or [C, H, W] with w [C_out, C / groups, KH, KW].

    `padding` is "same", "valid", a number, or for each axis a number or a (before, after) pair. With `channels_last`,
    x is [N, H, W, C], w is [C_out, KH, KW, C / groups], and the result is [N, H_out, W_out, C_out].

    >>> pm.conv2d(pm.ones((1, 3, 8, 8)), pm.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (1, 16, 4, 4)
    """
    return _convolve(Conv2d, x, w, bias, stride, padding, dilation, groups, channels_last)


def conv_transpose1d(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Matrix:
    """Like conv_transpose2d, for x [N, C, L] and w [C, C_out / groups, K]."""
    operator = _transposed_operator(ConvTranspose1d, stride, padding, output_padding, groups, dilation)
    return _transpose(operator, x, w, bias)


def conv_transpose2d(
    x: Matrix,
    w: Matrix,
    bias: Matrix | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Matrix:
    """Spread each element of x [N, C, H, W] over the output through w [C, C_out / groups, KH, KW].

    An output side is (in - 1) * stride - 2 * padding + dilation * (k - 1) + output_padding + 1.

    >>> pm.conv_transpose2d(pm.ones((1, 4, 8, 8)), pm.ones((4, 2, 2, 2)), stride=2).shape
    (1, 2, 16, 16)
    """
    operator = _transposed_operator(ConvTranspose2d, stride, padding, output_padding, groups, dilation)
    return _transpose(operator, x, w, bias)


def _convolve(
    kind: type[Conv],
    x: Matrix,
    w: Matrix,
    bias: Matrix | None,
    stride: Sizes,
    padding: Padding | str,
    dilation: Sizes,
    groups: int,
    last: bool,
) -> Matrix:
    axes = kind.axes
    unbatched = require_ranks(kind.name, kind.axes, x, w, bias)
    x = x.unsqueeze(0) if unbatched else x
    if last:
        x, w = (one.permute(0, axes + 1, *range(1, axes + 1)) for one in (x, w))
    operator = _operator(kind, w._view.spec.shape[2:], stride, padding, dilation, groups)
    try:
        y = apply(operator, x, w) if bias is None else apply(operator, x, w, bias)
    except ValueError as error:
        if last:
            raise ValueError(
                f"{str(error).partition(_LAYOUT_ADVICE)[0]} (Shapes are shown with the channels second.)"
            ) from None
        raise
    y = y.permute(channels_last(axes + 2)) if last else y
    return y.squeeze(0) if unbatched else y


@arguments.remembered
def _operator(
    kind: type[Conv], kernel: Shape, stride: Sizes, padding: Padding | str, dilation: Sizes, groups: int
) -> Conv:
    name = kind.name
    return kind(*checked_window(name, kernel, stride, padding, dilation), arguments.whole(name, "groups", groups, 1))


def _transpose(operator: ConvTranspose, x: Matrix, w: Matrix, bias: Matrix | None) -> Matrix:
    unbatched = require_ranks(operator.name, operator.axes, x, w, bias)
    y = apply(operator, x.unsqueeze(0) if unbatched else x, w, *([] if bias is None else [bias]))
    return y.squeeze(0) if unbatched else y


@arguments.remembered
def _transposed_operator(
    kind: type[ConvTranspose], stride: Sizes, padding: Padding, output_padding: Sizes, groups: int, dilation: Sizes
) -> ConvTranspose:
    name, axes = kind.name, kind.axes
    return kind(
        arguments.per_axis(name, "stride", stride, axes, 1),
        checked_padding(name, padding, axes),
        arguments.per_axis(name, "dilation", dilation, axes, 1),
        arguments.whole(name, "groups", groups, 1),
        arguments.per_axis(name, "output_padding", output_padding, axes, 0),
    )


class Convolution(ConvSettings):
    axes: ClassVar[int]
    transposed: ClassVar[bool]
    fusion, saves = "root", (0, 1)

    def output(self, x: Spec, w: Spec, bias: Spec | None, channels: int, lengths: Sequence[int]) -> Spec:
        if bias is not None and bias.shape != (channels,):
            raise ValueError(f"{self.name}: bias has shape {bias.shape}, but there are {channels} output channels")
        axes = zip(x.shape[2:], lengths, self.padding, strict=True)
        padded = [n + abs(before) + abs(after) for *both, (before, after) in axes for n in both]
        spans = [
            max(s, d * k) * (s if self.transposed else 1)
            for s, d, k in zip(self.stride, self.dilation, w.shape[2:], strict=True)
        ]
        if (longest := largest(*padded, *spans)) > MAX_LENGTH:
            raise ValueError(
                f"{self.name}: x {x.shape} with stride {self.stride}, padding {self.padding} "
                f"and dilation {self.dilation} "
                f"spans {longest:,} along an axis, "
                f"but at most {MAX_LENGTH:,} can be indexed. Split the input."
            )
        planar = False
        if self.groups > 1:
            from pumice.ml.kernels import depthwise  # which many networks never need

            planar = depthwise.keeps_planes(x, channels, self.groups, self.geometry(w.shape[2:], self.transposed))
        dtype = arguments.floats(self.name, x=x, w=w, bias=bias)
        return Spec.dense((x.shape[0], channels, *lengths), dtype, None if planar else channels_last(x.rank))

    def require_operands(self, x: Spec, w: Spec, bias: Spec | None) -> None:
        arguments.floats(self.name, x=x, w=w, bias=bias)
        if not x.rank == w.rank == self.axes + 2:
            raise ValueError(f"{self.name}: x {x.shape} and weight {w.shape} must each have {self.axes + 2} axes")
        if 0 in w.shape or (0 in x.shape[2:] and x.shape[0]):
            raise ValueError(f"{self.name}: of x {x.shape} and weight {w.shape}, only the batch may have size 0")
        if w.shape[0] % self.groups:
            raise ValueError(f"{self.name}: groups={self.groups} must divide the first axis of weight {w.shape}")

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return can_be_epilogue(output, operands, 1)

    def takes_prologue(self, parts: Sequence[Spec], *inputs: Spec) -> bool:
        return self.groups == 1 and pieces.are_readable(parts, inputs[0])

    def takes_pointwise_prologue(self, operands: Sequence[Spec], *inputs: Spec) -> bool:
        x, w, *_ = inputs
        if any(one.dtype == FLOAT64 for one in inputs) or (place := prologues.source_among(operands, x)) is None:
            return False
        source = operands[place]
        if self.groups > 1:  # The depthwise kernels can do without a conversion, and that is all.
            return (
                len(operands) == 1 and source.dtype != x.dtype and source.order() == x.order() == channels_last(x.rank)
            )
        return math.prod(w.shape[2:]) == 1 and not self.transposed  # A larger filter would load each element too often.

    def can_store(self, output: Spec) -> bool:
        return output.is_dense or pitch_of(output, 1) is not None

    def lower(self, on: Lowering, x: View, w: View, *rest: View, epilogue: Epilogue | None = None) -> None:
        *bias, y = rest
        per_channel = bias[0].unsqueeze(1, self.axes) if bias else None
        store = (epilogue or Epilogue()).with_bias(on, per_channel).generate(y.spec, 1)
        geometry = self.geometry(w.shape[2:], self.transposed)
        x, w, y = grouped(x, self.groups), grouped(w, self.groups, 0), grouped(y, self.groups)
        w = w.permute((0, 2, 1, 3, 4)) if self.transposed else w
        if self.groups > 1 or w.shape[1] == w.shape[2] == 1:
            from pumice.ml.kernels import depthwise

            if depthwise.suits(w, geometry) or depthwise.prefers_rows(on, x, y, geometry):
                return depthwise.convolve(on, prologues.unconverted(on, x), w, y, geometry, store)
        if way := winograd.method(on, x, y, w, geometry):
            winograd.convolve(on, x, w, y, geometry, store, way)
        elif thin.is_chosen(on, x, y, w, geometry):
            thin.convolve(on, x, w, y, geometry, store)
        else:
            gemm.convolve(on, x, w, y, geometry, store)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        x, w, *bias = inputs
        if winograd.may_run(self.geometry(w.shape[2:]), self.groups, *w.shape[:2]):
            x = winograd.spread(np.abs(x), self.dilation)
        return super().magnitudes([x, w, *bias], expected)

    def gradients(self, node: Node, for_x: Operator, for_w: Operator) -> list[Matrix | None]:
        dx, dw = apply(for_x, node.grad, node.input(1)) if node.needs[0] else None, None
        if node.needs[1]:
            image, outputs = (node.grad, node.input(0)) if self.transposed else (node.input(0), node.grad)
            dw = apply(for_w, image, outputs)
        return [dx, dw, _bias_gradient(node)]

    def weight_gradient(self, w: Spec, padding: Pads) -> WeightGradient:
        return WeightGradient(self.stride, padding, self.dilation, self.groups, w.shape[2:], w.dtype.name, w.order())


class Conv(Convolution):
    transposed = False

    def infer(self, x: Spec, w: Spec, bias: Spec | None = None) -> Spec:
        self.require_operands(x, w, bias)
        if x.shape[1] != (expected := w.shape[1] * self.groups):
            layout = "[N, H, W, C]" if self.axes == 2 else "[N, L, C]"
            raise ValueError(
                f"{self.name}: weight {w.shape} with groups={self.groups} expects {expected} input channels, "
                f"but x {x.shape} has {x.shape[1]}."
                + f"{_LAYOUT_ADVICE}{layout}, pass channels_last=True."
                * (x.shape[-1] in (expected, w.shape[-1] * self.groups))
            )
        lengths = []
        for axis, (n, k, s, (before, after), d) in enumerate(
            zip(x.shape[2:], w.shape[2:], self.stride, self.padding, self.dilation, strict=True), 2
        ):
            if (span := d * (k - 1) + 1) > n + before + after:
                raise ValueError(
                    f"{self.name}: along axis {axis} the kernel spans {d} × ({k} - 1) + 1 = {span}, "
                    f"more than the padded input's {before} + {n} + {after} = {before + n + after}. "
                    "Pad more, or use a smaller kernel."
                )
            lengths.append((n + before + after - span) // s + 1)
        return self.output(x, w, bias, w.shape[0], lengths)

    def terms(self, *inputs: Spec) -> int:
        return math.prod(inputs[1].shape[1:])

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        shape = self.infer(*(Spec.dense(one.shape, np.dtype("float64")) for one in (x, w))).shape
        padded, y = self.padded(x), self.by_group(np.zeros(shape))
        for tap, under in self.taps(w.shape[2:], shape[2:]):
            y += w[tap].reshape(self.groups, -1, w.shape[1]) @ self.by_group(padded[under])
        return y.reshape(shape) + (0 if bias is None else bias.reshape(-1, *[1] * self.axes))

    def gradient_contracts(self, x: Shape, w: Spec) -> tuple[ConvTranspose, WeightGradient]:
        axes = zip(x[2:], w.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        unused = tuple((n + sum(pads) - d * (k - 1) - 1) % s for n, k, s, pads, d in axes)
        kind = ConvTranspose2d if self.axes == 2 else ConvTranspose1d
        return kind(self.stride, self.padding, self.dilation, self.groups, unused), self.weight_gradient(
            w, self.padding
        )

    def backward(self, node: Node) -> list[Matrix | None]:
        x, w = node.specs[:2]
        if 1 < self.groups == x.shape[1] == w.shape[0] and all(node.needs[:2]) and not _would_take_epilogue(node):
            both = DepthwiseGradients(self.stride, self.padding, self.dilation, self.groups)
            return [*apply_all(both, [node.grad, node.input(1), node.input(0)]), _bias_gradient(node)]
        return self.gradients(node, *self.gradient_contracts(x.shape, w))


def _would_take_epilogue(node: Node) -> bool:
    """Whether a capture would fuse the next backward step into x's gradient. That saves more than sharing a read."""
    source = node.sources[0]
    return (
        context.tracer is not None
        and isinstance(source, tuple)
        and isinstance(source[0].rule, Operator)
        and source[0].rule.fusion == "pointwise"
    )


def _bias_gradient(node: Node) -> Matrix | None:
    return node.grad.sum((0, *range(2, node.grad.ndim))) if any(node.needs[2:]) else None


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    output_padding: Shape
    transposed = True

    def infer(self, x: Spec, w: Spec, bias: Spec | None = None) -> Spec:
        self.require_operands(x, w, bias)
        if x.shape[1] != w.shape[0]:
            raise ValueError(
                f"{self.name}: weight {w.shape} expects {w.shape[0]} input channels, but x {x.shape} has {x.shape[1]}"
            )
        axes = zip(w.shape[2:], self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        lengths = [transposed_length(self.name, axis, x.shape, *settings) for axis, settings in enumerate(axes, 2)]
        return self.output(x, w, bias, w.shape[1] * self.groups, lengths)

    def terms(self, *inputs: Spec) -> int:
        w = inputs[1]
        return w.shape[0] // self.groups * math.prod(w.shape[2:])

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * inputs[0].size * math.prod(inputs[1].shape[1:])

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        shape = self.infer(*(Spec.dense(one.shape, np.dtype("float64")) for one in (x, w))).shape
        padded = self.padded(np.zeros(shape))
        for tap, under in self.taps(w.shape[2:], x.shape[2:]):
            spread = w[tap].reshape(self.groups, -1, w.shape[1]).swapaxes(1, 2) @ self.by_group(x)
            padded[under] += spread.reshape(*shape[:2], *x.shape[2:])
        inside: Any = (
            ...,
            *(slice(before, before + n) for (before, _), n in zip(self.padding, shape[2:], strict=True)),
        )
        return np.asarray(padded[inside] + (0 if bias is None else bias.reshape(-1, *[1] * self.axes)))

    def backward(self, node: Node) -> list[Matrix | None]:
        padding = tuple(
            (before, after - extra) for (before, after), extra in zip(self.padding, self.output_padding, strict=True)
        )
        kind = Conv2d if self.axes == 2 else Conv1d
        return self.gradients(
            node, kind(self.stride, padding, self.dilation, self.groups), self.weight_gradient(node.specs[1], padding)
        )


class DepthwiseGradients(ConvSettings, name="depthwise_gradients"):
    """The input's and the weight's gradients of a depthwise convolution, computed from one reading of grad."""

    @property
    def _forward(self) -> Conv:
        return (Conv2d if len(self.stride) == 2 else Conv1d)(**self.attributes)

    def infer(self, grad: Spec, w: Spec, x: Spec) -> tuple[Spec, ...]:
        y = infer(self._forward, [x, w])[0]
        if grad.shape != y.shape or not self.groups == x.shape[1] == w.shape[0]:
            raise ValueError(
                f"{self.name}: grad {grad.shape}, weight {w.shape} and x {x.shape} do not belong to one convolution "
                f"with {self.groups} channels and as many groups"
            )
        for_x, for_w = self._forward.gradient_contracts(x.shape, w)
        return for_x.infer(grad, w), for_w.infer(x, grad)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 4 * inputs[0].size * math.prod(inputs[1].shape[2:])

    def reference(self, grad: Array, w: Array, x: Array) -> tuple[Array, Array]:
        for_x, for_w = self._forward.gradient_contracts(x.shape, Spec.dense(w.shape, w.dtype))
        return for_x.reference(grad, w), for_w.reference(x, grad)

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        for_x, for_w = self._forward.gradient_contracts(specs[2].shape, specs[1])
        return [
            *for_x.allowed_errors(specs[:2], inputs[:2], expected[:1], dtypes[:1]),
            *for_w.allowed_errors(specs[::-2], inputs[::-2], expected[1:], dtypes[1:]),
        ]

    def lower(self, on: Lowering, grad: View, w: View, x: View, dx: View, dw: View) -> None:
        from pumice.ml.kernels import depthwise

        images = [grouped(view, self.groups) for view in (grad, x, dx)]
        weights = [grouped(view, self.groups, 0) for view in (w, dw)]
        if grad.spec.size and depthwise.both_gradients(on, self.geometry(w.shape[2:], True), *images, *weights):
            return
        for_x, for_w = self._forward.gradient_contracts(x.shape, w.spec)
        if dx.spec.size:
            for_x.lower(on, grad, w, dx)
        for_w.lower(on, x, grad, dw)


class Conv1d(Conv, name="conv1d"):
    axes = 1

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(conv1d, draw(2, 8, 37), draw(12, 8, 5), draw(12), padding=4, dilation=2)
        yield Sample(conv1d, draw(2, 21, 6), draw(12, 4, 1), None, 1, "same", 1, 6, channels_last=True)
        yield BadSample(
            ValueError,
            r"1 × \(7 - 1\) \+ 1 = 7, more than the padded input's 1 \+ 4 \+ 1 = 6",
            conv1d,
            draw(1, 1, 4),
            draw(1, 1, 7),
            padding=1,
        )
        yield BadSample(ValueError, "can be indexed", conv1d, draw(1, 1, 4), draw(1, 1, 1), padding=2**30, stride=2**28)


class Conv2d(Conv, name="conv2d"):
    axes = 2

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, w = draw(1, 4, 8, 8), draw(6, 4, 3, 3)
        yield Sample(conv2d, image(2, 16, 9, 19), draw(24, 16, 3, 3), draw(24), padding=1)
        yield Sample(conv2d, draw(2, 3, 11, 10), draw(5, 3, 3, 2), draw(5), (2, 3), ((0, 1), (2, 1)), (1, 2))
        yield Sample(conv2d, image(1, 16, 5, 7), draw(16, 8, 1, 1), groups=2)
        yield Sample(conv2d, image(2, 24, 9, 10), draw(24, 1, 3, 3), draw(24), stride=2, padding=1, groups=24)
        yield Sample(conv2d, image(2, 16, 18, 19), draw(20, 16, 3, 3), draw(20), padding=(1, 0))
        yield Sample(conv2d, image(2, 16, 6, 7), draw(3, 16, 3, 2), draw(3), padding=1)
        yield Sample(conv2d, draw(0, 4, 5, 5), w, draw(6))
        yield BadSample(ValueError, "must have 4 axes, or 3", conv2d, draw(8, 8), w)
        yield BadSample(ValueError, "weight has shape", conv2d, x, draw(6, 4, 3))
        yield BadSample(ValueError, "expects 4 input channels.*channels_last=True", conv2d, draw(1, 8, 8, 4), w)
        yield BadSample(ValueError, "channels second", conv2d, x, w, channels_last=True)
        yield BadSample(ValueError, "groups=4 must divide", conv2d, x, draw(6, 1, 3, 3), groups=4)
        yield BadSample(ValueError, "groups must be from 1", conv2d, x, w, groups=0)
        yield BadSample(ValueError, "bias has shape", conv2d, x, w, draw(4))
        yield BadSample(TypeError, "float dtype, not uint8", conv2d, draw(1, 4, 8, 8, dtype="uint8"), w)
        yield BadSample(ValueError, "stride must be from 1", conv2d, x, w, stride=0)
        yield BadSample(TypeError, "stride must be a whole number", conv2d, x, w, stride=1.5)
        yield BadSample(ValueError, "padding must be from 0", conv2d, x, w, padding=-1)
        yield BadSample(ValueError, "padding must be a number", conv2d, x, w, padding=(1, 1, 1))
        yield BadSample(ValueError, "needs stride 1", conv2d, x, w, stride=2, padding="same")
        yield BadSample(ValueError, "at most 2,147,483,647 elements", conv2d, x, w, padding=20_000)


class ConvTranspose1d(ConvTranspose, name="conv_transpose1d"):
    axes = 1

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(conv_transpose1d, image(2, 16, 13), draw(16, 8, 8), draw(8), stride=4, padding=2)
        yield BadSample(ValueError, "= -1 elements", conv_transpose1d, draw(1, 1, 2), draw(1, 1, 2), padding=2)


class ConvTranspose2d(ConvTranspose, name="conv_transpose2d"):
    axes = 2

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, w = draw(1, 4, 8, 8), draw(4, 2, 3, 3)
        yield Sample(conv_transpose2d, draw(10, 4, 5), draw(10, 7, 3, 4), draw(14), (2, 3), 1, (1, 2), 2, (1, 2))
        yield BadSample(ValueError, "output_padding 2 must be less", conv_transpose2d, x, w, stride=2, output_padding=2)
        yield BadSample(ValueError, "expects 2 input channels", conv_transpose2d, x, draw(2, 4, 3, 3))
