"""The product of one row, together with the operators that surround it in a decoder.

Each of those takes less time than its dispatch does to start, so ml/transforms/decoding.py makes them one node.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, cast, get_args

import numpy as np

from pumice.engine.ir.contract import CONTRACTS, Contract
from pumice.engine.ir.sizes import are_known
from pumice.engine.ir.spec import Array, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import vector_product as kernel
from pumice.ml.kernels.formula import Epilogue, can_be_epilogue, operand_index
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops.activations import Activation
from pumice.ml.ops.norms import LayerNorm, RMSNorm
from pumice.ml.ops.products import Linear, ProductOperator
from pumice.ml.ops.quantized import QuantizedLinear, as_uint4x2
from pumice.ml.ops.row_norms import RowNorm
from pumice.ml.samples import BadSample, Sample, constant, draw

Gate = Literal["", "silu", "gelu", "gelu_tanh", "relu"]
GATES = get_args(Gate)[1:]
MAX_INPUTS = MAX_TENSORS - 2  # the result and an error record take the rest
_NORMS: dict[str, type[RowNorm]] = {"rms_norm": RMSNorm, "layer_norm": LayerNorm}
_STEEPEST = 1.2  # the largest slope of any gate

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Operands(Generic[Tensor]):
    """The inputs of a VectorProduct, in their order."""

    x: Tensor
    affine: Sequence[Tensor] = ()  # the norm's weight, and then its bias
    # For each side a weight [columns, depth] of floats, or its codes, scales and perhaps zero points; then any bias.
    sides: Sequence[Sequence[Tensor]] = ()
    angles: Sequence[Tensor] = ()
    target: Sequence[Tensor] = ()

    def flat(self) -> list[Tensor]:
        return [self.x, *self.affine, *(x for side in self.sides for x in side), *self.angles, *self.target]


def vector_product(
    x: Matrix, *side: Matrix, affine: Any = (), up: Any = (), angles: Any = (), into: Any = None, **fields: Any
) -> Matrix:
    """Only samples and checks call this. Codes have 4 bits."""
    sides = [[as_uint4x2(w) if w.dtype == np.uint8 else w for w in one] for one in (side, up) if one]
    fields |= {"affine": len(affine), "biased": side[-1].ndim == 1, "is_rotary": bool(angles)}
    contract = VectorProduct(side[0].shape[:1], x.dtype.name, len(side) - fields["biased"], into is not None, **fields)
    inputs = Operands(x, affine, sides, angles, [] if into is None else [into]).flat()
    return [*apply_all(contract, [one.detach() for one in inputs]), into][0]


@dataclass(frozen=True)
class VectorProduct(Operator, name="vector_product"):
    """y = norm(x) @ w.T + bias, for a vector x, in any `shape` of that size. It has no gradient.

    With a `gate`, there is a second weight, and the result is gate(y) times that one's product. If it `is_rotary`, y is
    cut into heads [2, half], and each becomes head * cosines + head.flip(0) * sines. The result goes into the last
    input if it is `in_place`.
    """

    shape: Shape
    dtype: str
    weight_tensors: int = 1
    in_place: bool = False
    biased: bool = False
    norm: Literal["", "rms_norm", "layer_norm"] = ""
    eps: float = 0.0
    affine: int = 0
    gate: Gate = ""
    is_rotary: bool = False
    tolerance = 64

    @property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.count - 1,) if self.in_place else ()

    @property
    def fusion(self) -> Any:  # type: ignore[override]
        return None if self.in_place else "root"

    @property
    def count(self) -> int:
        """The number of inputs."""
        return 1 + sum(self._counts())

    def _counts(self) -> list[int]:
        sides = [self.weight_tensors + self.biased] * (2 if self.gate else 1)
        return [self.affine, *sides, 2 * self.is_rotary, self.in_place]

    def split(self, inputs: Sequence[Tensor]) -> Operands[Tensor]:
        rest = iter(inputs[1:])
        affine, *sides, angles, target = ([next(rest) for _ in range(count)] for count in self._counts())
        return Operands(inputs[0], affine, sides, angles, target)

    def _norm(self) -> RowNorm:
        return _NORMS[self.norm]((0,), self.eps, self.affine > 0, self.affine > 1)

    def _linear(self) -> ProductOperator:
        return Linear() if self.weight_tensors == 1 else QuantizedLinear(self.weight_tensors == 3)

    def _activation(self) -> type[Activation]:
        return cast(type[Activation], CONTRACTS[self.gate])

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        arguments.one_of(self.name, "norm", self.norm, (*_NORMS, *[""] * (not self.affine)))
        arguments.one_of(self.name, "gate", self.gate, ("", *GATES * (not self.is_rotary)))
        if len(inputs) != self.count or self.count > MAX_INPUTS or self.weight_tensors not in (1, 2, 3):
            raise ValueError(f"{self.name}: it needs {self.count} inputs, at most {MAX_INPUTS}, not {len(inputs)}")
        given, y = self.split(inputs), Spec.dense(self.shape, arguments.as_dtype(self.name, self.dtype))
        arguments.floats(self.name, y=y, **dict(zip(("cosines", "sines"), given.angles, strict=False)))
        x = self._norm().infer(given.x, *given.affine) if self.norm else given.x
        half = given.angles[0].size // 2 if given.angles else kernel.RUN
        fits = (
            are_known((*x.shape, *y.shape))
            and x.rank == 1
            and y.size
            and all(n and not n % kernel.RUN for n in (x.size, half))
            and all(cast(Spec, self._linear().infer(x, *side)).shape == (y.size,) for side in given.sides)
            and len({tuple((one.shape, one.dtype) for one in side) for side in given.sides}) == 1
            and all(one.shape == (2, half) and not y.size % (2 * half) for one in given.angles)
            and all((one.shape, one.dtype) == (y.shape, y.dtype) and one.is_contiguous for one in given.target)
        )
        if not fits:
            raise ValueError(f"{self.name}: {list(inputs)} do not give {y}, with a depth in multiples of {kernel.RUN}")
        return () if self.in_place else (y,)

    def terms(self, *inputs: Spec) -> int:
        return inputs[0].size

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * inputs[0].size * math.prod(self.shape) * (2 if self.gate else 1)

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        is_flat = all(operand_index(operand, output, -1) != "channel" for operand in operands)
        return is_flat and self.count + len(operands) <= MAX_INPUTS and can_be_epilogue(output, operands, -1)

    def _products(self, given: Operands[Array]) -> list[Array]:
        x = self._norm().reference(given.x, *given.affine) if self.norm else given.x
        return [cast(Array, self._linear().reference(x, *side)) for side in given.sides]

    def reference(self, *inputs: Array) -> Array:
        given = self.split(inputs)
        y, *up = self._products(given)
        y = self._activation().numpy(y) * up[0] if up else y
        return _turned(y, given.angles).reshape(self.shape)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        given = self.split(inputs)
        (x,) = self._norm().magnitudes([given.x, *given.affine], ()) if self.norm else [given.x]
        size, *up = (cast(Contract, self._linear()).magnitudes([x, *side], ())[0] for side in given.sides)
        if up:
            gate, other = map(np.abs, self._products(given))
            size = _STEEPEST * size * other + gate * up[0]
        return [_turned(size, list(map(np.abs, given.angles))).reshape(self.shape)]

    def lower(self, on: Lowering, *operands: View, epilogue: Epilogue | None = None) -> None:
        kernel.multiply(on, self.problem(on, operands), epilogue or Epilogue())

    def product(self, operands: Sequence[View]) -> kernel.Product:
        count = self.weight_tensors
        sides = [kernel.Side(side[:count], side[count] if self.biased else None) for side in self.split(operands).sides]
        return kernel.Product(sides, operands[-1], self.is_rotary)

    def problem(self, on: Lowering, operands: Sequence[View]) -> kernel.Problem:
        """A norm that is too long for the kernel gets a dispatch of its own."""
        given, gate = self.split(operands), self._activation().glsl.format("v", T="real") if self.gate else ""
        problem = kernel.Problem(given.x, [self.product(operands)], gate=gate, angles=given.angles)
        wide = sum_dtype(*(view.dtype for view in operands))
        if self.norm and not kernel.can_prepare(on.device, given.x.spec.size, wide.itemsize):
            self._norm().lower(on, given.x, *given.affine, normal := on.scratch(Spec.dense(given.x.shape, wide)))
            return problem._replace(x=normal)
        return problem._replace(norm=["", *_NORMS].index(self.norm), eps=self.eps, affine=given.affine)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        x, w, columns, angles = (
            constant(40),
            constant(48, 40),
            constant(48, 40, order=(1, 0)),
            [constant(2, 8), constant(2, 8)],
        )
        codes = [draw(*shape, dtype="uint8", low=0, high=255) for shape in ((48, 3, 8), (48, 2))]
        packed = [codes[0], constant(48, 3, low=-0.1, high=0.1), codes[1]]
        yield Sample(vector_product, x, w, constant(48), affine=[x, x], norm="layer_norm", eps=1e-5)
        yield Sample(vector_product, x, columns, affine=[x], up=[columns], norm="rms_norm", eps=0.1, gate="silu")
        yield Sample(vector_product, x, columns, constant(48), angles=angles, into=constant(48))
        yield Sample(vector_product, x, *packed[:2], angles=angles, norm="layer_norm", eps=1e-5)
        yield Sample(vector_product, x, *packed, constant(48), up=[*packed, constant(48)], gate="gelu_tanh")
        yield BadSample(ValueError, "in multiples of 8", vector_product, constant(12), constant(8, 12))


def _turned(y: Array, angles: Sequence[Array]) -> Array:
    if not angles:
        return y
    heads = y.reshape(-1, *angles[0].shape)
    return np.asarray(heads * angles[0] + heads[:, ::-1] * angles[1])
