"""Products and convolutions of 8-bit integers, with exact sums in int32, and the quantizing of their inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pumice.engine.ir.contract import widen
from pumice.engine.ir.spec import FLOAT16, FLOAT32, INT32, UINT8, Array, DType, Shape, Spec, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import integer_product
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops import copies, padding, volumes
from pumice.ml.samples import BadSample, Draw, Sample, constant, draw

_EXACT_TERMS = 256  # products of bytes whose sum a float32 holds exactly


def integer_matmul(a: Matrix, b: Matrix, a_zero: Matrix, b_zero: Matrix) -> Matrix:
    """(a - a_zero) @ (b - b_zero). A zero point has its operand's dtype, and may vary by a's row or b's column."""
    return apply(IntegerMatmul(), a, b, a_zero, b_zero)


def integer_convolution(
    x: Matrix,
    w: Matrix,
    x_zero: Matrix,
    w_zero: Matrix,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    groups: int,
) -> Matrix:
    """An exact convolution of bytes in one to three dimensions. x has one zero point, and w may have one for each
    output channel."""
    if not 3 <= x.ndim == w.ndim <= 5 or x.shape[1] != groups * w.shape[1] or w.shape[0] % groups:
        raise ValueError(f"integer_convolution: weight {w.shape} does not fit x {x.shape} in {groups} groups")
    terms = math.prod(w.shape[1:])
    if groups > 1 and w.shape[1] == 1 and terms <= _EXACT_TERMS:  # the depthwise kernels are far faster for these
        x, w = x.astype(FLOAT32) - x_zero, w.astype(FLOAT32) - w_zero.reshape(-1, *[1] * (w.ndim - 1))
        return volumes.convolve(x, w, None, strides, tuple(pads), dilations, groups).astype(INT32)
    if x.ndim == 5:  # The first axis becomes more images, and its taps more channels.
        x = padding.pad(x - x_zero, [0, 0, 0, 0, *pads[0]]) + x_zero  # with the zero point, since bytes wrap around
        reach = (w.shape[2] - 1) * dilations[0]
        if (count := x.shape[2] - reach) < 1:
            raise ValueError(f"integer_convolution: the kernel {w.shape[2:]} does not fit the padded x {x.shape}")
        taps = copies.stack([x[:, :, i : i + count : strides[0]] for i in range(0, reach + 1, dilations[0])], 2)
        images = taps.flatten(1, 2).transpose(1, 2)
        window = strides[1:], pads[1:], dilations[1:]
        y = integer_convolution(images.flatten(0, 1), w.flatten(1, 2), x_zero, w_zero, *window, groups)
        return y.reshape(*images.shape[:2], *y.shape[1:]).transpose(1, 2)
    if x.ndim == 3:
        window = (1, *strides), ((0, 0), *pads), (1, *dilations)
        return integer_convolution(x.unsqueeze(2), w.unsqueeze(2), x_zero, w_zero, *window, groups).squeeze(2)
    return apply(IntegerConv2d(tuple(strides), tuple(map(tuple, pads)), tuple(dilations)), x, w, x_zero, w_zero)


def dynamic_quantize(x: Matrix) -> list[Matrix]:
    """Bytes, a scale and a zero point, such that (bytes - zero point) * scale is near x and can be exactly zero."""
    return apply_all(DynamicQuantize(), [x.detach()])


def _bytes(*shape: int, dtype: str = "uint8", **details: object) -> Draw:
    return draw(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max, **details)


@dataclass(frozen=True)
class IntegerProduct(Operator):
    fusion = "root"
    channel_axis: ClassVar[int]

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return len(operands) <= MAX_TENSORS - 6 and can_be_epilogue(output, operands, self.channel_axis)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * self.terms(*inputs) * outputs[0].size

    def require_bytes(self, a: Spec, b: Spec, a_zero: Spec, b_zero: Spec) -> None:
        if any(
            x.dtype.name not in ("int8", "uint8") or zero.dtype != x.dtype for x, zero in ((a, a_zero), (b, b_zero))
        ):
            raise TypeError(
                f"{self.name}: a and b must be int8 or uint8, each like its zero point, not {a.dtype} and {b.dtype} "
                f"with {a_zero.dtype} and {b_zero.dtype}"
            )


class IntegerMatmul(IntegerProduct, name="integer_matmul"):
    channel_axis = -1

    def infer(self, a: Spec, b: Spec, a_zero: Spec, b_zero: Spec) -> Spec:
        self.require_bytes(a, b, a_zero, b_zero)
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"{self.name}: a {a.shape} must have as many columns as b {b.shape} has rows")
        batch = arguments.broadcast_shape(self.name, a.shape[:-2], b.shape[:-2])
        for zero, shape in ((a_zero, (*batch, a.shape[-2], 1)), (b_zero, (*batch, 1, b.shape[-1]))):
            if arguments.broadcast_shape(self.name, zero.shape, shape) != shape:
                raise ValueError(f"{self.name}: a zero point of shape {zero.shape} must broadcast to {shape}")
        return Spec.dense((*batch, a.shape[-2], b.shape[-1]), INT32)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def reference(self, a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
        exact = (a.astype(np.float64) - a_zero) @ (b.astype(np.float64) - b_zero)
        return np.asarray(exact.astype(np.int64).astype(INT32))

    def lower(self, on: Lowering, *operands: View, epilogue: Epilogue | None = None) -> None:
        a, b, a_zero, b_zero, y = operands
        integer_product.multiply(on, a, b, a_zero, b_zero, y, epilogue or Epilogue())

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        zero, largest = _bytes(), draw(7, 700, dtype="uint8", values=(255, 255, 253))
        yield Sample(integer_matmul, _bytes(2, 35, 21), _bytes(21, 70, dtype="int8"), zero, _bytes(70, dtype="int8"))
        yield Sample(integer_matmul, _bytes(3, 2, 9), _bytes(3, 9, 5, order=(0, 2, 1)), _bytes(3, 2, 1), zero)
        nothing = draw(dtype="uint8", values=(0,))
        yield Sample(
            integer_matmul, largest, draw(700, 6, dtype="uint8", values=(255,), order=(1, 0)), nothing, nothing
        )
        yield Sample(integer_matmul, _bytes(2, 33, 80), _bytes(80, 68, order=(1, 0)), zero, _bytes(68))
        yield Sample(integer_matmul, _bytes(3, 0), _bytes(0, 4), zero, zero)
        yield BadSample(TypeError, "must be int8 or uint8", integer_matmul, draw(2, 3), _bytes(3, 4), zero, zero)
        yield BadSample(ValueError, "must broadcast to", integer_matmul, _bytes(2, 3), _bytes(3, 4), _bytes(3), zero)


@dataclass(frozen=True)
class IntegerConv2d(IntegerProduct, name="integer_conv2d"):
    """The convolution of x - x_zero with w - w_zero. The shapes tell the number of groups."""

    stride: Shape
    padding: tuple[Shape, ...]
    dilation: Shape
    channel_axis = 1

    def infer(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> Spec:
        self.require_bytes(x, w, x_zero, w_zero)
        fits = x.rank == w.rank == 4 and w.size and x.shape[1] and not x.shape[1] % w.shape[1]
        if not fits or w.shape[0] % (x.shape[1] // w.shape[1]) or x_zero.shape or w_zero.shape not in ((), w.shape[:1]):
            raise ValueError(f"{self.name}: x {x} and w {w} do not fit each other, or zero points {x_zero}, {w_zero}")
        sides = zip(x.shape[2:], w.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        counts = [(n + sum(pads) - (k - 1) * d - 1) // s + 1 for n, k, s, pads, d in sides]
        if any(n < 1 for n in (*counts, *x.shape[2:])) or any(n < 0 for pads in self.padding for n in pads):
            raise ValueError(f"{self.name}: the kernel {w.shape[2:]} does not fit x {x.shape} padded by {self.padding}")
        return Spec.dense((x.shape[0], w.shape[0], *counts), INT32, channels_last(4))

    def terms(self, *inputs: Spec) -> int:
        return math.prod(inputs[1].shape[1:])

    def reference(self, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        x = np.pad(x.astype(np.float64) - x_zero, ((0, 0), (0, 0), *self.padding))
        w = w.astype(np.float64) - w_zero.reshape(-1, 1, 1, 1)
        (down, across), (tall, wide), groups = self.stride, self.dilation, x.shape[1] // w.shape[1]
        reach = (w.shape[2] - 1) * tall + 1, (w.shape[3] - 1) * wide + 1
        windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))[:, :, ::down, ::across, ::tall, ::wide]
        pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
        y = np.concatenate([np.tensordot(a, b, ((1, 4, 5), (1, 2, 3))) for a, b in pairs], 3)
        return np.asarray(y.transpose(0, 3, 1, 2).astype(np.int64).astype(INT32))

    def lower(self, on: Lowering, *operands: View, epilogue: Epilogue | None = None) -> None:
        x, w, x_zero, w_zero, y = operands
        window = self.stride, tuple(before for before, _ in self.padding), self.dilation
        integer_product.convolve(on, x, w, x_zero, w_zero, y, window, epilogue or Epilogue())

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        zero, signed, one = _bytes(), {"dtype": "int8"}, ((1, 1), ((0, 0), (0, 0)), (1, 1), 1)
        w, window = _bytes(8, 16, 3, 2, order=(0, 2, 3, 1), **signed), ((2, 1), ((1, 2), (0, 1)), (1, 2), 2)
        yield Sample(integer_convolution, _bytes(2, 32, 7, 6), w, zero, _bytes(8, **signed), *window)
        yield Sample(integer_convolution, _bytes(2, 3, 9), _bytes(5, 3, 3), zero, zero, (2,), ((1, 1),), (1,), 1)
        window3 = (2, 1, 1), ((1, 1), (0, 1), (1, 0)), (2, 1, 1), 2
        yield Sample(integer_convolution, _bytes(2, 4, 5, 3, 3), _bytes(6, 2, 2, 2, 1), zero, _bytes(6), *window3)
        yield BadSample(
            ValueError, "does not fit", integer_convolution, _bytes(1, 2, 1, 1), _bytes(1, 2, 3, 3), zero, zero, *one
        )


class DynamicQuantize(Operator, name="dynamic_quantize"):
    def infer(self, x: Spec) -> tuple[Spec, ...]:
        if x.dtype not in (FLOAT16, FLOAT32) or not x.size:
            raise ValueError(f"{self.name}: x must be float16 or float32, and not empty, but is {x}")
        return x.like(dtype=UINT8), Spec.dense((), FLOAT32), Spec.dense((), UINT8)

    def _steps(self, x: Array) -> tuple[Array, Array, Array]:
        """x and the zero point in units of the scale, and the scale."""
        low, high = x.min(initial=0), x.max(initial=0)
        scale = np.asarray((high - low) / 255 or 1.0)
        return x / scale, -low / scale, scale

    def reference(self, x: Array) -> tuple[Array, ...]:
        steps, zero, scale = self._steps(x)
        return np.clip(np.rint(steps) + np.rint(zero), 0, 255).astype(UINT8), scale, np.rint(zero).astype(UINT8)

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """A quotient that lies halfway between two codes, but for its rounding errors, may go to either."""
        steps, zero, scale = self._steps(widen(inputs[0]))
        epsilon = self.tolerance * float(np.finfo(FLOAT32).eps)
        in_codes, in_zero = (1.0 * (np.abs(x % 1 - 0.5) <= epsilon * np.abs(x)) for x in (steps, zero))
        return [np.asarray(error) for error in (in_codes + in_zero, epsilon * scale, in_zero)]

    def lower(self, on: Lowering, x: View, codes: View, scale: View, zero: View) -> None:
        integer_product.quantize(on, x, codes, scale, zero)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(dynamic_quantize, constant(3, 700, dtype="float32", low=-1, order=(1, 0)))
        yield Sample(dynamic_quantize, constant(5, dtype="float32", values=(0,)))
        yield Sample(dynamic_quantize, constant(1101, dtype="float32", low=-1))
        for length in (66000, 17001):  # too long for one pass
            yield Sample(dynamic_quantize, constant(length, dtype="float32", low=-1))
        yield BadSample(ValueError, "not empty", dynamic_quantize, draw(0, dtype="float32"))
