"""The products of one row on both sides of a decoder's attention. Only a pass makes these operators."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np

from pumice.engine.ir.contract import finite, infer, widen
from pumice.engine.ir.sizes import are_known, same
from pumice.engine.ir.spec import Array, DType, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import can_bind
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import attention as attention_kernels
from pumice.ml.kernels import vector_product as kernel
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops.attention import Attention
from pumice.ml.ops.vector_products import MAX_INPUTS, Operands, Tensor, VectorProduct
from pumice.ml.samples import BadSample, Sample, constant, draw

# Each workgroup of the product reads all of attention's parts. Beyond these sizes, they are joined first.
_LONGEST_CACHE, _WIDEST_JOINED, _WIDEST_HEAD = 2048, 2048, 128


def vector_products(x: Matrix, sides: Any, into: Any, *, angles: Any = (), turns: int = 0, **fields: Any) -> Any:
    """Only samples and checks call this. The first `turns` products are rotary."""
    biased, rotary = tuple(len(side) > 1 for side in sides), tuple(i < turns for i in range(len(sides)))
    inputs = Operands(x, (), sides, angles, into).flat()
    apply_all(VectorProducts(1, biased, rotary, **fields), [one.detach() for one in inputs])
    return into


@dataclass(frozen=True)
class VectorProducts(Operator, name="vector_products"):
    """Two or three of `vector_product`, in place and with no gate, that share their row, its norm and their angles.

    Its inputs are x, the norm's weights, each product's weight and bias, the angles, and each product's target.
    """

    weight_tensors: int
    biased: tuple[bool, ...]
    rotary: tuple[bool, ...]
    norm: Literal["", "rms_norm", "layer_norm"] = ""
    eps: float = 0.0
    affine: int = 0

    @property
    def count(self) -> int:
        """The number of inputs."""
        return 1 + self.affine + sum(self.biased) + 2 * any(self.rotary) + len(self.biased) * (self.weight_tensors + 1)

    @property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(range(self.count - len(self.biased), self.count))

    def _each(self, specs: Sequence[Spec], inputs: Sequence[Tensor]) -> Iterator[tuple[VectorProduct, list[Tensor]]]:
        """Each product, with its own inputs."""
        rest, angles = iter(inputs[1 + self.affine :]), inputs[self.writes[0] - 2 : self.writes[0]]
        for biased, is_rotary, target in zip(self.biased, self.rotary, self.writes, strict=True):
            y, side = specs[target], [next(rest) for _ in range(self.weight_tensors + biased)]
            product = VectorProduct(
                y.shape,
                y.dtype.name,
                self.weight_tensors,
                True,
                biased,
                self.norm,
                self.eps,
                self.affine,
                "",
                is_rotary,
            )
            yield product, [*inputs[: 1 + self.affine], *side, *(angles if is_rotary else ()), inputs[target]]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not 2 <= len(self.biased) == len(self.rotary) <= kernel.MOST_PRODUCTS or len(inputs) != self.count:
            raise ValueError(
                f"{self.name}: {self} must have 2 or 3 products and {self.count} inputs, not {len(inputs)}"
            )
        for product, own in self._each(inputs, inputs):
            product.infer(*own)
        return ()

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * inputs[0].size * sum(y.size for y in outputs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(product.reference(*own) for product, own in self._each(cast(Any, inputs), inputs))

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        each = zip(self._each(specs, specs), self._each(specs, inputs), expected, dtypes, strict=True)
        return [one.allowed_errors(own, arrays, [y], [dtype])[0] for (one, own), (_, arrays), y, dtype in each]

    def lower(self, on: Lowering, *operands: View) -> None:
        each = list(self._each([view.spec for view in operands], operands))
        first, products = each[0][0].problem(on, each[0][1]), [product.product(own) for product, own in each]
        angles = operands[self.writes[0] - 2 : self.writes[0]] if any(self.rotary) else ()
        kinds = {tuple((w.dtype, w.shape[1:], w.spec.order()) for w in one.sides[0].weight) for one in products}
        has_heads = not any(one.y.spec.size % view.spec.size for one in products for view in angles)
        if len(kinds) == 1 and has_heads and can_bind(on, operands):
            kernel.multiply(on, first._replace(products=products, angles=angles), Epilogue())
            return
        for one in products:
            kernel.multiply(on, first._replace(products=[one], angles=angles if one.is_rotary else ()), Epilogue())

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, angles = constant(40), [constant(2, 8), constant(2, 8)]
        sides, into = (
            [[constant(48, 40), constant(48)], [constant(16, 40)], [constant(16, 40)]],
            [*map(constant, (48, 16, 16))],
        )
        yield Sample(vector_products, x, sides, into, angles=angles, turns=2, norm="rms_norm", eps=0.1)
        yield Sample(vector_products, x, [[constant(24, 40, order=(1, 0))]] * 2, [constant(24), constant(2, 12)])
        yield Sample(
            vector_products, x, [sides[1], [constant(5, 40)]], [constant(16), constant(5)], angles=angles, turns=1
        )
        yield BadSample(ValueError, "2 or 3 products", vector_products, x, sides[:1], into[:1])


def attended_product(q: Matrix, k: Matrix, v: Matrix, *side: Matrix, mask: Matrix | None = None) -> Matrix:
    """Only samples and checks call this."""
    contract = AttendedProduct(side[0].shape[:1], q.dtype.name, 1, len(side) > 1, 0.25, mask is not None)
    return apply_all(contract, [one.detach() for one in (q, k, v, mask, *side) if one is not None])[0]


@dataclass(frozen=True)
class AttendedProduct(Operator, name="attended_product"):
    """`attention` for one query, and `vector_product` of all its heads. It has no gradient.

    Attention shares out the keys among workgroups, and the product joins their parts as it loads them. The inputs are
    q [heads, 1, E], k and v [a divisor of the heads, S, E], any mask, the weight, and any bias.
    """

    shape: tuple[int, ...]
    dtype: str
    weight_tensors: int
    biased: bool
    scale: float
    masked: bool = False
    nan_if_all_hidden: bool = False
    fusion = "root"

    @property
    def _attention(self) -> Attention:
        return Attention(self.scale, masked=self.masked, nan_if_all_hidden=self.nan_if_all_hidden)

    @property
    def _product(self) -> VectorProduct:
        return VectorProduct(self.shape, self.dtype, self.weight_tensors, biased=self.biased)

    def _split(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Attention's inputs, and the rest."""
        return inputs[: 3 + self.masked], inputs[3 + self.masked :]

    def _row(self, inputs: Sequence[Spec]) -> Spec:
        (x,) = infer(self._attention, self._split(inputs)[0])
        if not (x.rank == 3 and same(x.shape[1], 1) and are_known(x.shape)):
            raise ValueError(f"{self.name}: attention must give [heads, 1, E] for one query, not {x.shape}")
        return Spec.dense((x.size,), x.dtype)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if len(inputs) < 4 + self.masked:
            raise ValueError(f"{self.name}: it needs at least {4 + self.masked} inputs, not {len(inputs)}")
        return self._product.infer(self._row(inputs), *self._split(inputs)[1])

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self._attention.flops(inputs, outputs) + 2 * self._row(inputs).size * math.prod(self.shape)

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        has_room = self._product.count + 1 + len(operands) <= MAX_INPUTS
        return has_room and self._product.takes_epilogue(output, operands)

    def reference(self, *inputs: Array) -> Array:
        attended, side = self._split(inputs)
        return self._product.reference(self._attention.reference(*attended).ravel(), *side)

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """The product's own, and attention's times the weights."""
        (own, side_specs), (attended, side), row = self._split(specs), self._split(inputs), self._row(specs)
        (x,) = self._attention.expected(own, attended)
        (errors,) = self._attention.allowed_errors(own, attended, [x], [row.dtype])
        weight = map(widen, side[: self.weight_tensors])
        with np.errstate(all="ignore"):
            (carried,) = replace(self._product, biased=False).magnitudes([errors.ravel(), *weight], ())
        (allowed,) = self._product.allowed_errors([row, *side_specs], [x.ravel(), *side], expected, dtypes)
        return [allowed + finite(carried)]

    def lower(self, on: Lowering, *operands: View, epilogue: Epilogue | None = None) -> None:
        (q, k, v, *mask), rest = self._split(operands)
        depth = (row := self._row([view.spec for view in operands])).size
        has_room = kernel.can_prepare(on.device, depth, sum_dtype(*(view.dtype for view in operands)).itemsize)
        is_small = (
            depth <= _WIDEST_JOINED
            and k.shape[-1] + v.shape[-1] <= 2 * _WIDEST_HEAD
            and 0 < k.shape[-2] <= _LONGEST_CACHE
        )
        if has_room and is_small and v.shape[-1] % 4 == 0:
            problem = replace(self._attention.problem(q, k, v, mask)[0], nan_if_all_hidden=self.nan_if_all_hidden)
            x: Any = attention_kernels.forward_in_parts(on, problem, kernel.MOST_JOINED)
        else:
            x = on.scratch(row)
            self._attention.lower(on, q, k, v, *mask, x.reshape((depth // v.shape[-1], 1, v.shape[-1])))
        kernel.multiply(on, kernel.Problem(x, [self._product.product([q, *rest])]), epilogue or Epilogue())

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        q, w = constant(4, 1, 8), constant(24, 32)
        yield Sample(attended_product, q, constant(2, 150, 8), constant(2, 150, 8), w, constant(24))
        yield Sample(attended_product, q, constant(4, 5, 8), constant(4, 5, 8), w, mask=draw(1, 5, dtype="bool"))
        yield Sample(attended_product, q, constant(1, 3, 8), constant(1, 3, 6), constant(8, 24, order=(1, 0)))
        yield BadSample(
            ValueError, "for one query", attended_product, constant(2, 2, 8), constant(2, 3, 8), constant(2, 3, 8), w
        )
