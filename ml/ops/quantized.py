"""Products and embeddings with block-quantized weights, which stay packed and are unpacked in registers.

The layout is that of com.microsoft's MatMulNBits. Each row of a weight [out, in] is cut into blocks of a power of two
values, at least 16, and the last block is padded. A weight is (code - zero point) * scale.

    codes         [out, blocks, block_size] of uint8, or [out, blocks, block_size / 2] of uint4x2
    scales        [out, blocks] of a float dtype
    zero_points   absent, for 128 or 8; or packed as the codes are, [out, blocks] or [out, ceil(blocks / 2)];
                  or [out, blocks] of a float dtype
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.contract import finite, widen
from pumice.engine.ir.dtypes import UINT4X2, name_of
from pumice.engine.ir.spec import FLOAT16, UINT8, Array, DType, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node, mode
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.kernels import quantized
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.matmul import multiply_quantized
from pumice.ml.operator import Operator, apply
from pumice.ml.ops.indexing import require_integers
from pumice.ml.ops.products import ProductOperator
from pumice.ml.samples import BadSample, Draw, Sample, constant, draw


def quantized_linear(
    x: Matrix,
    codes: Matrix,
    scales: Matrix,
    zero_points: Matrix | None = None,
    bias: Matrix | None = None,
    *,
    bits: int = 4,
) -> Matrix:
    """x @ w.T + bias, for x [..., in] and a quantized w [out, in]. Gradients reach x and the bias.

    With 4 bits, uint8 codes and zero points are taken as packed pairs. Scales and zero points may be flat.
    """
    arguments.matrices("quantized_linear", x=x, bias=x if bias is None else bias)
    weights = _weights("quantized_linear", codes, scales, zero_points, bits)
    return apply(QuantizedLinear(zero_points is not None), x, *weights, *(() if bias is None else (bias,)))


def quantized_embedding(
    index: Matrix,
    codes: Matrix,
    scales: Matrix,
    zero_points: Matrix | None = None,
    *,
    bits: int = 4,
    features: int | None = None,
) -> Matrix:
    """The rows of a quantized table that `index` names, in the dtype of the scales.

    A negative index counts from the end, and one out of range gives zeros. `features` is the length of a row, if its
    last block is padded.
    """
    arguments.matrices("quantized_embedding", index=index)
    weights = _weights("quantized_embedding", codes, scales, zero_points, bits)
    if features is None:
        features = codes.shape[1] * codes.shape[2] * 8 // bits
    return apply(QuantizedEmbedding(arguments.whole("quantized_embedding", "features", features, 1)), index, *weights)


def as_uint4x2(x: Matrix) -> Matrix:
    """A view of bytes as pairs of 4-bit numbers, the first in the low bits."""
    arguments.matrices("as_uint4x2", x=x)
    if x.dtype == UINT4X2:
        return x
    if x.dtype != UINT8:
        raise TypeError(f"as_uint4x2: x must be uint8, with two numbers in each byte, not {x.dtype}")
    if (capture := current_tracer()) is not None:
        capture.note_used([x])
    view = x._view
    return Matrix(View(view.storage, Spec(view.shape, view.strides, UINT4X2, view.spec.offset), view.base))


def _weights(name: str, codes: Matrix, scales: Matrix, zero_points: Matrix | None, bits: int) -> list[Matrix]:
    given = {"codes": codes, "scales": scales} | ({} if zero_points is None else {"zero_points": zero_points})
    arguments.matrices(name, **given)
    if bits not in (4, 8) or (bits == 8 and codes.dtype == UINT4X2):
        raise ValueError(f"{name}: bits must be 4, or 8 for codes of uint8, not {bits!r}")
    if codes.ndim != 3:
        raise ValueError(f"{name}: codes must be [out, blocks, bytes of a block], not {codes._spec}")
    weights = []
    for argument, x in given.items():
        if x.requires_grad and mode.enabled:
            raise RuntimeError(
                f"{name}: {argument} requires a gradient, but quantized weights have none. Use detach()."
            )
        if x.ndim == 1 and len(codes) and x.size % len(codes) == 0:
            x = x.reshape(len(codes), x.size // len(codes))
        weights.append(as_uint4x2(x) if bits == 4 and x.dtype == UINT8 else x)
    return weights


def _check(name: str, features: int, codes: Spec, scales: Spec, zero_points: Spec | None = None) -> DType:
    """Check that codes, scales and zero points fit rows of `features` values. Returns the dtype of the scales."""
    if codes.dtype not in (UINT4X2, UINT8):
        raise TypeError(f"{name}: codes must be uint8 or uint4x2, not {codes.dtype}")
    per_byte = 2 if codes.dtype == UINT4X2 else 1
    block = codes.shape[-1] * per_byte if codes.rank == 3 else 0
    if block < 16 or block & (block - 1) or not codes.size:
        raise ValueError(
            f"{name}: codes {codes} must be [out, blocks, bytes of a block], not empty, and a block must hold a power "
            "of two values, at least 16"
        )
    rows, blocks, _ = codes.shape
    if ceil_divide(features, block) != blocks:
        raise ValueError(
            f"{name}: {features} features need {ceil_divide(features, block)} blocks of {block}, "
            f"but codes {codes} has {blocks}"
        )
    if scales.shape != (rows, blocks):
        raise ValueError(f"{name}: scales has shape {scales.shape}, but codes {codes} needs {(rows, blocks)}")
    if zero_points is not None:
        if zero_points.dtype.kind != "f" and zero_points.dtype != codes.dtype:
            raise TypeError(
                f"{name}: zero_points must be floats or {name_of(codes.dtype)}, not {name_of(zero_points.dtype)}"
            )
        wanted = rows, blocks if zero_points.dtype.kind == "f" else ceil_divide(blocks, per_byte)
        if zero_points.shape != wanted:
            raise ValueError(f"{name}: zero_points has shape {zero_points.shape}, but codes {codes} needs {wanted}")
    return arguments.floats(name, scales=scales)


def _numbers(x: Array) -> Array:
    """Unpack codes to float64, with the two of each byte side by side along the last axis."""
    if x.dtype == UINT4X2:
        pairs = x.view(np.uint8)
        x = np.stack([pairs & 15, pairs >> 4], -1).reshape(*x.shape[:-1], 2 * x.shape[-1])
    return x.astype(np.float64)


def _dequantized(features: int, codes: Array, scales: Array, zero_points: Array | None = None) -> Array:
    middle = 8 if codes.dtype == UINT4X2 else 128
    zeros = middle if zero_points is None else _numbers(zero_points)[:, : scales.shape[1], None]
    values = (_numbers(codes) - zeros) * scales[..., None]
    return np.asarray(values.reshape(len(values), values.shape[1] * values.shape[2])[:, :features])


@dataclass(frozen=True)
class QuantizedProduct(ProductOperator):
    """Its inputs are x, the codes, the scales, the zero points if it has them, and perhaps a bias."""

    has_zero_points: bool

    def operands(self, x: Array, *rest: Array) -> tuple[Array, Array | float]:
        """The matrix that x is multiplied by, and the bias."""
        raise NotImplementedError

    def reference(self, x: Array, *rest: Array) -> Array:
        w, bias = self.operands(x, *rest)
        return np.asarray(x @ w + bias)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        w, bias = self.operands(*inputs)
        return [np.abs(inputs[0]) @ np.abs(w) + np.abs(bias)]

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """Where x and the scales are float16, a weight may be rounded to that too, for cooperative matrices."""
        (allowed,) = super().allowed_errors(specs, inputs, expected, dtypes)
        if specs[0].dtype == specs[2].dtype == FLOAT16:
            x, *rest = map(widen, inputs)
            half = np.finfo(FLOAT16)
            with np.errstate(all="ignore"):
                rounding = np.abs(self.operands(x, *rest)[0]) * float(half.eps) + float(half.smallest_subnormal)
                allowed = allowed + finite(np.abs(x) @ rounding)
        return [allowed]


def _codes(*shape: int) -> Draw:
    return draw(*shape, dtype="uint8", low=0, high=255)


def _scales(*shape: int) -> Draw:
    return constant(*shape, low=-0.1, high=0.1)


class QuantizedLinear(QuantizedProduct, name="quantized_linear"):
    saves = 1, 2, 3

    def infer(self, x: Spec, *rest: Spec) -> Spec:
        weights, bias = rest[: 2 + self.has_zero_points], rest[2 + self.has_zero_points :]
        if not x.rank or len(bias) > 1:
            raise ValueError(f"{self.name}: x {x.shape} must be [..., in], and there is at most one bias")
        _check(self.name, x.shape[-1], *weights)
        columns = weights[0].shape[0]
        if bias and bias[0].shape != (columns,):
            raise ValueError(f"{self.name}: bias has shape {bias[0].shape}, but codes {weights[0]} needs {(columns,)}")
        zeros = next((spec for spec in weights[2:] if spec.dtype.kind == "f"), None)
        dtype = arguments.floats(self.name, x=x, scales=weights[1], zero_points=zeros, bias=bias[0] if bias else None)
        return Spec.dense((*x.shape[:-1], columns), dtype)

    def operands(self, x: Array, *rest: Array) -> tuple[Array, Array | float]:
        weights, bias = rest[: 2 + self.has_zero_points], rest[2 + self.has_zero_points :]
        return _dequantized(x.shape[-1], *weights).T, bias[0] if bias else 0.0

    def backward(self, node: Node) -> list[Matrix | None]:
        weights = [node.input(i) for i in range(1, 3 + self.has_zero_points)]
        contract = QuantizedLinearGradient(self.has_zero_points, node.specs[0].shape[-1])
        return [apply(contract, node.grad, *weights) if node.needs[0] else None, *[None] * len(weights), node.grad]

    def lower(self, on: Lowering, x: View, *rest: View, epilogue: Epilogue | None = None) -> None:
        weights, (*bias, y) = quantized.Weights(*rest[: 2 + self.has_zero_points]), rest[2 + self.has_zero_points :]
        epilogue = (epilogue or Epilogue()).with_bias(on, bias[0] if bias else None)
        multiply_quantized(on, x, weights, y, epilogue, transposed=True)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, codes, scales = draw(1, 96), _codes(20, 3, 16), _scales(20, 3)
        yield Sample(quantized_linear, x, codes, scales)
        yield Sample(quantized_linear, draw(2, 9, 43), _codes(13, 3, 8), _scales(39), _codes(13, 2), draw(13))
        yield Sample(quantized_linear, draw(3, 32), _codes(8, 2, 16), _scales(8, 2), _codes(8, 2), bits=8)
        yield BadSample(ValueError, "64 features need 2 blocks", quantized_linear, draw(1, 64), codes, scales)
        yield BadSample(ValueError, "a power of two", quantized_linear, x, _codes(20, 4, 12), _scales(20, 4))
        yield BadSample(ValueError, "scales has shape", quantized_linear, x, codes, _scales(3, 20))
        yield BadSample(ValueError, "zero_points has shape", quantized_linear, x, codes, scales, _codes(20, 3))
        yield BadSample(ValueError, "bias has shape", quantized_linear, x, codes, scales, None, draw(3))
        yield BadSample(ValueError, "bits must be 4", quantized_linear, x, codes, scales, bits=3)
        yield BadSample(TypeError, "uint8 or uint4x2", quantized_linear, x, draw(20, 3, 16), scales)


@dataclass(frozen=True)
class QuantizedLinearGradient(QuantizedProduct, name="quantized_linear_gradient"):
    """grad @ w, which is the gradient of quantized_linear's x."""

    features: int

    def infer(self, grad: Spec, *weights: Spec) -> Spec:
        _check(self.name, self.features, *weights)
        if grad.shape[-1:] != weights[0].shape[:1] or len(weights) != 2 + self.has_zero_points:
            raise ValueError(f"{self.name}: grad {grad.shape} must have a column for each row of codes {weights[0]}")
        return Spec.dense((*grad.shape[:-1], self.features), arguments.floats(self.name, grad=grad, scales=weights[1]))

    def operands(self, x: Array, *rest: Array) -> tuple[Array, Array | float]:
        return _dequantized(self.features, *rest), 0.0

    def lower(self, on: Lowering, grad: View, *rest: View, epilogue: Epilogue | None = None) -> None:
        *weights, y = rest
        multiply_quantized(on, grad, quantized.Weights(*weights), y, epilogue or Epilogue(), transposed=False)


@dataclass(frozen=True)
class QuantizedEmbedding(Operator, name="quantized_embedding"):
    features: int

    def infer(self, index: Spec, *weights: Spec) -> Spec:
        require_integers(self.name, index)
        return Spec.dense((*index.shape, self.features), _check(self.name, self.features, *weights))

    def reference(self, index: Array, *weights: Array) -> Array:
        inside = (index >= -len(weights[0])) & (index < len(weights[0]))
        rows = _dequantized(self.features, *(x[np.where(inside, index, 0).ravel()] for x in weights))
        return np.where(inside[..., None], rows.reshape(*index.shape, self.features), 0)

    def lower(self, on: Lowering, index: View, *rest: View) -> None:
        *weights, y = rest
        quantized.gather(on, index, quantized.Weights(*weights), y)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        index, codes, scales = draw(2, 7, dtype="int64", low=-12, high=11), _codes(10, 3, 8), _scales(10, 3)
        yield Sample(quantized_embedding, index, codes, scales, _codes(10, 2), features=41)
        yield Sample(quantized_embedding, draw(5, dtype="int32"), _codes(4, 2, 16), _scales(4, 2), bits=8)
        yield BadSample(TypeError, "index must be int32 or int64", quantized_embedding, draw(3), codes, scales)
