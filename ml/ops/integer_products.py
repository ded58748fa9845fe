"""Products and convolutions of 8-bit integers, with exact sums in int32."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.spec import INT32, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import integer_product
from pumice.ml.operator import Operator, apply
from pumice.ml.ops import padding
from pumice.ml.samples import BadSample, Draw, Sample, draw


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
    """In any number of axes, as a product with the windows' bytes. w may have a zero point for each output channel."""
    if x.ndim < 3 or w.ndim != x.ndim or x.shape[1] != groups * w.shape[1] or w.shape[0] % groups:
        raise ValueError(f"integer_convolution: weight {w.shape} does not fit x {x.shape} in {groups} groups")
    if any(map(any, pads)):  # with the zero point, since bytes wrap around
        x = padding.pad(x - x_zero, [n for pair in pads[::-1] for n in pair]) + x_zero
    (batch, _, *sides), (outputs, channels, *kernel) = x.shape, w.shape
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(sides, kernel, strides, dilations, strict=True)]
    if any(n < 1 for n in counts):
        raise ValueError(f"integer_convolution: the kernel {kernel} does not fit the padded x {x.shape}")
    image, channel, *pitches = x._view.strides
    steps = [pitch * n for each in (dilations, strides) for pitch, n in zip(pitches, each, strict=True)]
    windows = x._view.restride(
        (batch, groups, channels, *kernel, *counts), (image, channel * channels, channel, *steps)
    )
    depth = channels * math.prod(kernel)
    columns = Matrix(windows).reshape(batch, groups, depth, math.prod(counts))
    w_zero = w_zero.reshape(()) if w_zero.size == 1 else w_zero.reshape(groups, -1, 1)
    return integer_matmul(w.reshape(groups, -1, depth), columns, w_zero, x_zero).reshape(batch, outputs, *counts)


def _bytes(*shape: int, dtype: str = "uint8", **details: object) -> Draw:
    return draw(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max, **details)


@dataclass(frozen=True)
class IntegerMatmul(Operator, name="integer_matmul"):
    def infer(self, a: Spec, b: Spec, a_zero: Spec, b_zero: Spec) -> Spec:
        if any(
            x.dtype.name not in ("int8", "uint8") or zero.dtype != x.dtype for x, zero in ((a, a_zero), (b, b_zero))
        ):
            raise TypeError(
                f"{self.name}: a and b must be int8 or uint8, each like its zero point, not {a.dtype} and {b.dtype} "
                f"with {a_zero.dtype} and {b_zero.dtype}"
            )
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"{self.name}: a {a.shape} must have as many columns as b {b.shape} has rows")
        batch = arguments.broadcast_shape(self.name, a.shape[:-2], b.shape[:-2])
        for zero, shape in ((a_zero, (*batch, a.shape[-2], 1)), (b_zero, (*batch, 1, b.shape[-1]))):
            if arguments.broadcast_shape(self.name, zero.shape, shape) != shape:
                raise ValueError(f"{self.name}: a zero point of shape {zero.shape} must broadcast to {shape}")
        return Spec.dense((*batch, a.shape[-2], b.shape[-1]), INT32)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * self.terms(*inputs) * outputs[0].size

    def reference(self, a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
        exact = (a.astype(np.float64) - a_zero) @ (b.astype(np.float64) - b_zero)
        return np.asarray(exact.astype(np.int64).astype(INT32))

    def lower(self, on: Lowering, *operands: View) -> None:
        integer_product.multiply(on, *operands)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        zero, largest = _bytes(), draw(7, 700, dtype="uint8", values=(255, 255, 253))
        yield Sample(integer_matmul, _bytes(2, 35, 21), _bytes(21, 70, dtype="int8"), zero, _bytes(70, dtype="int8"))
        yield Sample(integer_matmul, _bytes(3, 2, 9), _bytes(3, 9, 5, order=(0, 2, 1)), _bytes(3, 2, 1), zero)
        nothing = draw(dtype="uint8", values=(0,))
        yield Sample(
            integer_matmul, largest, draw(700, 6, dtype="uint8", values=(255,), order=(1, 0)), nothing, nothing
        )
        yield Sample(integer_matmul, _bytes(3, 0), _bytes(0, 4), zero, zero)
        yield BadSample(TypeError, "must be int8 or uint8", integer_matmul, draw(2, 3), _bytes(3, 4), zero, zero)
        yield BadSample(ValueError, "must broadcast to", integer_matmul, _bytes(2, 3), _bytes(3, 4), _bytes(3), zero)
