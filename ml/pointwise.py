"""Operators that compute each output element from the matching input elements. They share one kernel, and fuse."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import numpy as np

from pumice.engine.ir import sizes
from pumice.engine.ir.contract import finite
from pumice.engine.ir.dtypes import host_dtype, info, require_unpacked, rounded_to
from pumice.engine.ir.fused import Fused, Part
from pumice.engine.ir.sizes import Size, Term
from pumice.engine.ir.spec import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, Array, DType, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix, Operand
from pumice.ml.kernels.codegen import Number, Parameters
from pumice.ml.kernels.formula import Epilogue, Formula, Value
from pumice.ml.kernels.mapping import map_elements
from pumice.ml.operator import Operator, apply_all

if TYPE_CHECKING:
    from pumice.ml.core.autograd import Node

_NUDGE = 1e-7


def broadcast_spec(name: str, inputs: Sequence[Spec], dtype: DType) -> Spec:
    """The Spec of the inputs broadcast together. It has the layout of the first input with the most strided axes."""
    shape = arguments.broadcast_shape(name, *(spec.shape for spec in inputs))
    leader = max(inputs, key=lambda spec: sum(map(bool, spec.strides)))
    return Spec.dense(shape, dtype, Spec(shape, leader.broadcast_strides(shape), BOOL).order())


class Pointwise(Operator):
    """Subclasses write `infer`, `reference` and `formula`. All outputs have one shape."""

    fusion = "pointwise"
    tolerance = 16
    results: ClassVar[int] = 1  # the number of new outputs, unless it writes in place

    if TYPE_CHECKING:
        # formula(f: Formula, *inputs: Value) gives GLSL for each output, of that output's VALUE type.
        formula: ClassVar[Callable[..., str | tuple[str, ...]]]

    def lower(self, on: Lowering, *operands: View) -> None:
        count = len(operands) - (0 if self.writes else self.results)
        self.lower_fused(on, Fused((Part(self, tuple(range(count))),)), *operands)

    def lower_fused(self, on: Lowering, fused: Fused, *operands: View) -> None:
        count = len(operands) - (0 if self.writes else self.results)
        inputs, outputs = operands[:count], [*operands[count:], *(operands[i] for i in fused.writes)]
        root = fused.parts[0] if fused.parts[0].contract.fusion == "root" else None
        f = Formula(Parameters() if root is None else Parameters(words=0))
        results = f.chain(fused, [Value(f"x{i}", view.spec) for i, view in enumerate(inputs)])
        targets = (
            [f"y{i} = {code};" for i, code in enumerate(results)] if root is None else [f"value = real({results[0]});"]
        )
        body = " ".join([*f.statements, *targets])
        reads = {f"x{i}": inputs[i] for i in sorted({int(number) for number in re.findall(r"\bx(\d+)\b", body)})}
        if root is None:
            writes = {f"y{i}": view for i, view in enumerate(outputs)}
            map_elements(on, body, reads=reads, writes=writes, parameters=f.parameters)
        else:
            root.contract.lower(on, *(inputs[i] for i in root.operands), *outputs, epilogue=Epilogue(body, reads))


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """A function of Matrices and Python numbers, with PyTorch's type promotion.

    Subclasses give `glsl`, a format string with a field for each operand, and `numpy`, the same function for the
    reference.
    """

    # This has None for each Matrix operand, and the text of each number. As numbers they would confuse caches, since
    # -0.0 equals 0.0, 1 equals 1.0, and NaN equals nothing.
    scalars: tuple[str | None, ...]

    glsl: ClassVar[str]
    numpy: ClassVar[Callable[..., Any]]
    # The dtypes that it computes in. "numbers" excludes bool, "floats" converts integers to floats, and "integers"
    # takes integers and bools.
    domain: ClassVar[Literal["any", "numbers", "floats", "integers"]] = "any"
    compares: ClassVar[bool] = False  # the GLSL gives a bool
    cancels: ClassVar[bool] = False  # it subtracts numbers near 1, so its error does not shrink with its result

    @classmethod
    def call(cls, *operands: Operand) -> Matrix:
        for operand in operands:
            if operand.__class__ is not Matrix:
                break
        else:
            return apply_all(_instance(cls, (None,) * len(operands)), operands)[0]  # type: ignore[arg-type]
        inputs = [x for x in operands if isinstance(x, Matrix)]
        scalars = tuple([None if isinstance(x, Matrix) else scalar_text(cls.name, x) for x in operands])
        if not inputs:
            raise TypeError(
                f"{cls.name}: an operand must be a Matrix, not only {operands}. Make one with pm.matrix(...)."
            )
        return apply_all(_instance(cls, scalars), inputs)[0]

    def numbers(self) -> list[Number]:
        return [scalar_value(text) for text in self.scalars if text is not None]

    def working_dtype(self, inputs: Sequence[Spec]) -> DType:
        """The dtype to compute in. Matrices with axes decide it; those without, and then Python numbers, count only
        if they are of a higher kind."""
        tiers = (
            [spec.dtype for spec in inputs if spec.rank],
            [spec.dtype for spec in inputs if not spec.rank],
            [default_dtype(number) for number in self.numbers()],
        )
        dtype, *weaker = (arguments.promote(tier) for tier in tiers if tier)
        for other in weaker:
            dtype = other if arguments.outranks(other, dtype) else dtype
        if (self.domain == "numbers" and dtype == BOOL) or (self.domain == "integers" and dtype.kind == "f"):
            wanted = "numbers" if self.domain == "numbers" else "bools or integers"
            raise TypeError(f"{self.name}: operands must be {wanted}, not {dtype}. Convert with astype(...).")
        return FLOAT32 if self.domain == "floats" and dtype.kind != "f" else dtype

    def infer(self, *inputs: Spec) -> Spec:
        dtype = self.working_dtype(inputs)
        for number in self.numbers():
            require_fits(self.name, number, dtype)
        return broadcast_spec(self.name, inputs, BOOL if self.compares else dtype)

    def _rounded(self, number: Number, dtype: DType) -> Any:
        """Arithmetic on narrower floats is done in float32, so its numbers keep that precision."""
        return rounded(number, FLOAT32 if dtype.kind == "f" and dtype.itemsize < 4 and not self.compares else dtype)

    def merge(self, matrices: Sequence[Any], number: Callable[[Number], Any]) -> list[Any]:
        """Interleave the Matrix operands and the numbers, in the order of the call."""
        rest = iter(matrices)
        return [next(rest) if text is None else number(scalar_value(text)) for text in self.scalars]

    def formula(self, f: Formula, *inputs: Value) -> str:
        dtype = self.working_dtype([x.spec for x in inputs])
        operands = self.merge([f.cast(x, dtype) for x in inputs], lambda n: f.constant(self._rounded(n, dtype), dtype))
        code = self.glsl.format(*operands, T=f"VALUE_{dtype.name}")
        wraps = dtype.kind != "f" and dtype not in (INT32, INT64, UINT64)  # GLSL computes it in a wider integer
        return f"int({code})" if self.compares else f"to_{dtype.name}({code})" if wraps else code

    def reference(self, *operands: Array) -> Array:
        return np.asarray(type(self).numpy(*operands))

    def expected(self, specs: Sequence[Spec], inputs: Sequence[Array]) -> tuple[Array, ...]:
        dtype = self.working_dtype(specs)
        wide = FLOAT64 if dtype.kind == "f" else host_dtype(dtype)
        with np.errstate(all="ignore"):
            arrays = [(x if x.dtype.kind == "f" else rounded_to(x, dtype)).astype(wide) for x in inputs]
            result = self.reference(*self.merge(arrays, lambda n: np.asarray(self._rounded(n, dtype), wide)))
            return (rounded_to(result, BOOL if self.compares else wide if dtype.kind == "f" else dtype),)

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        """The result's magnitude, plus how much a rounding of each operand moves it."""
        if expected[0].dtype.kind != "f":
            return [np.zeros(())]
        operands = self.merge([x.astype(FLOAT64) for x in inputs], lambda n: np.asarray(n, FLOAT64))
        result = self.reference(*operands)
        size = np.abs(finite(result))
        for i, operand in enumerate(operands):
            moved = self.reference(*operands[:i], operand * (1 + _NUDGE), *operands[i + 1 :])
            size = size + np.abs(finite(moved - result)) / _NUDGE
        if self.cancels:
            size = size + functools.reduce(np.multiply, [1 + np.abs(x) for x in operands[1:]], np.abs(operands[0]))
        return [size]

    def backward(self, node: Node) -> list[Matrix | None]:
        places = [place for place, text in enumerate(self.scalars) if text is None]
        return [
            self.gradient(Saved(self, node), place) if need else None
            for place, need in zip(places, node.needs, strict=True)
        ]

    def gradient(self, saved: Saved, place: int) -> Matrix | None:
        """The gradient with respect to the operand at index `place`."""
        raise NotImplementedError(f"{self.name} has no gradient. Call it under no_grad(), or on detach()ed inputs.")


class Saved:
    """What an elementwise gradient is computed from. Indexing gives an operand, Matrix or number."""

    def __init__(self, operator: Elementwise, node: Node) -> None:
        self._scalars, self._node = operator.scalars, node
        self.grad = node.grad

    def __getitem__(self, place: int) -> Any:
        text = self._scalars[place]
        return self._node.input(self._scalars[:place].count(None)) if text is None else scalar_value(text)

    @property
    def result(self) -> Matrix:
        return self._node.output()


_instance: Callable[..., Elementwise] = functools.lru_cache(maxsize=1024)(lambda kind, scalars: kind(scalars))


def scalar_text(name: str, value: object) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, bool | int | float):
        raise TypeError(
            f"{name}: expected a Matrix or a number, not {type(value).__name__}. Make a Matrix with pm.matrix(...)."
        )
    return sizes.apply(repr, value)


def scalar_value(text: str) -> Number:
    if isinstance(text, Term):  # the text of a symbolic size
        return cast(Number, text.arguments[0])
    return text == "True" if text in ("True", "False") else int(text) if text.lstrip("-").isdigit() else float(text)


def rounded(number: Number, dtype: DType) -> Number:
    """Round to the nearest value of a float dtype, or toward zero for an integer one."""
    return number if dtype.kind in "iu" and isinstance(number, Size) else sizes.apply(_rounded, number, dtype)


def _rounded(number: Number, dtype: DType) -> Number:
    with np.errstate(over="ignore"):
        return cast(Number, rounded_to(np.array(number), dtype).item())


def default_dtype(number: Number) -> DType:
    return BOOL if isinstance(number, bool) else INT64 if isinstance(number, int) else FLOAT32


def require_fits(name: str, number: Number, dtype: DType) -> None:
    require_unpacked(dtype)
    if dtype.kind in "iu" and not info(dtype).min <= number <= info(dtype).max:
        low, high = info(dtype).min, info(dtype).max
        raise ValueError(
            f"{name}: {number} does not fit {dtype}, which holds {low} to {high}. Convert with astype(...)."
        )
