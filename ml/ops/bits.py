"""The same bits in another dtype."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.dtypes import decoded, encoded, named
from pumice.engine.ir.spec import BOOL, Array, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping
from pumice.ml.operator import Operator, apply
from pumice.ml.samples import BadSample, Sample, draw, image


def bit_cast(x: Matrix, dtype: DTypeLike) -> Matrix:
    """A copy of the bits of x, read as a dtype of the same size. It has no gradient."""
    return apply(BitCast(x.dtype.name, arguments.as_dtype("bit_cast", dtype).name), x.detach())


@dataclass(frozen=True)
class BitCast(Operator, name="bit_cast"):
    given_dtype: str
    dtype: str
    exact, tolerance = True, 0

    def infer(self, x: Spec) -> Spec:
        target = arguments.as_dtype("bit_cast", self.dtype)
        if x.dtype != self.given_dtype or target.itemsize != x.dtype.itemsize or target == BOOL:
            raise TypeError(f"bit_cast: {x.dtype} can become only numbers of the same size, not {target}")
        return x.like(dtype=target)

    def reference(self, x: Array) -> Array:
        target = named(self.dtype)
        return decoded(encoded(x, named(self.given_dtype)).view(encoded(np.zeros(1), target).dtype), target)

    def lower(self, on: Lowering, x: View, y: View) -> None:
        """Copy the bits as integers, since a float that passes through a register may lose its NaN's payload."""
        words = np.dtype(f"i{x.dtype.itemsize}")
        mapping.copy(on, *(View(v.storage, Spec(v.shape, v.strides, words, v.spec.offset), v.base) for v in (x, y)))

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        yield Sample(bit_cast, image(2, 4, 3, 5, dtype="float32", grad=False), "int32")
        yield Sample(bit_cast, draw(7, dtype="int8", low=-128, high=127), "uint8")
        yield BadSample(TypeError, "of the same size", bit_cast, draw(3, dtype="int32"), "int64")
