"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pumice.engine.ir.spec import Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue
from pumice.ml.operator import Operator, apply
from pumice.ml.samples import BadSample, Sample, draw


def matmul(a: Matrix, b: Matrix) -> Matrix:
    """a @ b, of floats. Axes before the last two broadcast, and a vector stands for a row or a column.

    >>> (pm.matrix([[1.0, 2.0]]) @ pm.matrix([3.0, 4.0])).tolist()
    [11.0]
    """
    arguments.matrices("matmul", a=a, b=b)
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: a {a.shape} and b {b.shape} must each have an axis. Multiply by a number with *.")
    y = apply(Matmul(), a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b)
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return y.squeeze(vectors) if vectors else y


def linear(x: Matrix, w: Matrix, bias: Matrix | None = None) -> Matrix:
    """x @ w.T + bias, for x [..., in] and w [out, in]."""
    arguments.matrices("linear", x=x, w=w, bias=w if bias is None else bias)
    return apply(Linear(), x, w) if bias is None else apply(Linear(), x, w, bias)


@dataclass(frozen=True)
class ProductOperator(Operator):
    fusion, multilinear = "root", True
    saves: ClassVar[tuple[int, ...]] = 0, 1

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        return can_be_epilogue(output, operands, -1)


def _rows(x: Matrix) -> Matrix:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Matmul(ProductOperator, name="matmul"):
    def infer(self, a: Spec, b: Spec) -> Spec:
        dtype = arguments.floats("matmul", a=a, b=b)
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"matmul: a {a.shape} must have as many columns as b {b.shape} has rows")
        return Spec.dense(
            (*arguments.broadcast_shape("matmul", a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype
        )

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def backward(self, node: Node) -> list[Matrix | None]:
        for_a = node.grad @ node.input(1).transpose(-1, -2) if node.needs[0] else None
        if not node.needs[1]:
            return [for_a]
        a, grad = (_rows(x) if node.specs[1].rank == 2 else x for x in (node.input(0), node.grad))
        return [for_a, a.transpose(-1, -2) @ grad]

    def lower(self, on: Lowering, a: View, b: View, y: View, epilogue: Epilogue | None = None) -> None:
        _multiply(on, a, b, y, epilogue or Epilogue())

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(matmul, draw(33, 40), draw(40, 24))
        yield Sample(matmul, draw(2, 1, 5, 7), draw(3, 7, 6))
        yield Sample(matmul, draw(3, 1, 24), draw(3, 24, 19, order=(0, 2, 1)))
        yield Sample(matmul, draw(7), draw(7))
        yield Sample(matmul, draw(3, 0), draw(0, 4))
        yield BadSample(ValueError, "as many columns", matmul, draw(2, 3), draw(4, 5))
        yield BadSample(ValueError, "do not broadcast", matmul, draw(2, 2, 3), draw(3, 3, 5))
        yield BadSample(TypeError, "float dtype", matmul, draw(2, 3, dtype="int32"), draw(3, 5))


class Linear(ProductOperator, name="linear"):
    def infer(self, x: Spec, w: Spec, bias: Spec | None = None) -> Spec:
        dtype = arguments.floats("linear", x=x, w=w, bias=bias)
        if w.rank != 2 or x.shape[-1:] != w.shape[1:]:
            raise ValueError(f"linear: weight {w.shape} must be [out, in], where in is the last size of x {x.shape}")
        if bias is not None and bias.shape != w.shape[:1]:
            raise ValueError(f"linear: bias has shape {bias.shape}, but weight {w.shape} needs {w.shape[:1]}")
        return Spec.dense((*x.shape[:-1], w.shape[0]), dtype)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        return np.asarray(x @ w.T + (0 if bias is None else bias))

    def backward(self, node: Node) -> list[Matrix | None]:
        return [
            node.grad @ node.input(1) if node.needs[0] else None,
            _rows(node.grad).T @ _rows(node.input(0)) if node.needs[1] else None,
            node.grad,
        ]

    def lower(self, on: Lowering, x: View, w: View, *rest: View, epilogue: Epilogue | None = None) -> None:
        *bias, y = rest
        _multiply(on, x, w.permute((1, 0)), y, (epilogue or Epilogue()).with_bias(on, bias[0] if bias else None))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(linear, draw(2, 9, 16), draw(10, 16), draw(10))
        yield Sample(linear, draw(5), draw(3, 5))
        yield BadSample(ValueError, r"must be \[out, in\]", linear, draw(2, 3), draw(3, 4))
        yield BadSample(ValueError, "bias has shape", linear, draw(2, 3), draw(4, 3), draw(3))


def _multiply(on: Lowering, a: View, b: View, y: View, epilogue: Epilogue) -> None:
    from pumice.ml.kernels.matmul import multiply  # slow to import, and `import pumice` loads this module

    multiply(on, a, b, y, epilogue)
