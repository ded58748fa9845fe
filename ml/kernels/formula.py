"""Builds the GLSL of pointwise contracts, one or many, and the epilogue that a fusion root applies as it stores."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pumice.engine.ir.fused import Fused
from pumice.engine.ir.sizes import all_same, are_known, divides, same
from pumice.engine.ir.spec import FLOAT64, DType, Spec
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.kernels import mapping
from pumice.ml.kernels.codegen import Number, Parameters, glsl_type


@dataclass(frozen=True)
class Value:
    """A GLSL expression that holds one element of a tensor."""

    code: str
    spec: Spec

    def __str__(self) -> str:
        return self.code


class Formula:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.statements: list[str] = []
        self._constants = 0

    def constant(self, value: Number, dtype: DType) -> str:
        self._constants += 1
        return self.parameters.add(f"constant{self._constants}", value, glsl_type(dtype))

    def cast(self, value: Value, dtype: DType) -> str:
        """GLSL for the value in the dtype's VALUE type. Nothing is rounded to float16, which is computed in float32."""
        if glsl_type(value.spec.dtype) == glsl_type(dtype):
            return value.code
        return f"to_{'float32' if glsl_type(dtype) == 'float' else dtype.name}({value})"

    def let(self, code: str, dtype: DType) -> str:
        name = f"v{len(self.statements)}"
        self.statements.append(f"{glsl_type(dtype)} {name} = {code};")
        return name

    def chain(self, fused: Fused, inputs: Sequence[Value]) -> tuple[str, ...]:
        """Add the statements of the parts, and return the GLSL of the last one's results. A root's is in `value`."""
        specs, values = fused.specs([one.spec for one in inputs]), list(inputs)
        for part in fused.parts:
            contract: Any = part.contract
            if contract.fusion == "pointwise":
                made = contract.formula(self, *(values[i] for i in part.operands))
            else:
                made = f"VALUE_{specs[len(values)].dtype.name}(value)"
            results = made if isinstance(made, tuple) else (made,)
            if part is not fused.parts[-1]:
                values.append(Value(self.let(results[0], specs[len(values)].dtype), specs[len(values)]))
        return results


@dataclass(frozen=True)
class Store:
    """An Epilogue, ready for a dispatch that includes shaders/gemm/epilogue.glsl."""

    generated: str = ""
    reads: dict[str, View] = field(default_factory=dict)

    def dispatch(self, on: Lowering, kernel: str, reads: Mapping[str, View], y: View, **details: Any) -> None:
        """Run a kernel that stores y through this epilogue. `details` are the other arguments of `on.dispatch`."""
        on.dispatch(kernel, reads={**reads, **self.reads}, writes={"y": y}, generated=self.generated, **details)


@dataclass(frozen=True)
class Epilogue:
    """Pointwise code for shaders/gemm/epilogue.glsl, which turns `value` into the result."""

    body: str = ""
    reads: dict[str, View] = field(default_factory=dict)

    def with_bias(self, on: Lowering, bias: View | None) -> Epilogue:
        """Add a bias before the rest of the epilogue. It must broadcast against the output, along its channels."""
        if bias is None:
            return self
        return Epilogue(f"value += real(bias); {self.body}", {"bias": mapping.densely(on, bias), **self.reads})

    def generate(self, output: Spec, axis: int) -> Store:
        """Generate the GLSL for an output whose channels lie along `axis`."""
        if not self.body:
            return Store()
        fetches = []
        for name, view in self.reads.items():
            index = operand_index(view.spec, output, axis)
            pitch = 0 if index in ("0u", "index", "channel") else pitch_of(view.spec, axis) or 0
            aligned = view.dtype.kind == "f" and divides(4, view.spec.offset) and divides(4, pitch)
            way = "ONE" if index == "0u" else "WHOLE" if aligned else "EACH"
            fetches.append(f"FETCH_{way}({name}, operands.{name}_run, {index}, 1u)")
        lines = [
            *(f"INPUT({name})" for name in self.reads),
            "#define EPILOGUE_FIELDS " + " ".join(f"VALUE({name}) {name}_run[LANES];" for name in self.reads),
            "#define EPILOGUE_FETCH " + " ".join(fetches),
            "#define EPILOGUE_LANE "
            + " ".join(f"VALUE({n}) {n} = operands.{n}_run[at_lane];" for n in self.reads)
            + self.body,
        ]
        return Store("\n".join(lines) + "\n", self.reads)


def operand_index(operand: Spec, output: Spec, axis: int) -> str | None:
    """The GLSL index of an operand in an epilogue, from the output's index or its channel. None if neither gives it."""
    strides = operand.broadcast_strides(output.shape)
    if not any(strides):
        return "0u"
    if all_same(strides, output.strides):
        return "index"
    if strides == tuple(int(i == axis % output.rank) for i in range(output.rank)):
        return "channel"
    # One of the two is a slice of the channels of a wider tensor.
    is_alike = all_same(operand.shape, output.shape) and operand.order() == output.order()
    own, theirs = (pitch_of(operand, axis), pitch_of(output, axis)) if is_alike else (None, None)
    return f"(index / {theirs}u * {own}u + index % {theirs}u)" if own and theirs else None


def pitch_of(spec: Spec, axis: int) -> int | None:
    """The distance between runs along the axis, if their elements adjoin and they are evenly spaced."""
    others = [one for one in spec.order() if one != axis % spec.rank and spec.shape[one] > 1]
    if not others or not same(spec.strides[axis], 1) or not are_known([pitch := spec.strides[others[-1]]]):
        return None
    is_even = all(same(spec.strides[a], spec.strides[b] * spec.shape[b]) for a, b in itertools.pairwise(others))
    return pitch if is_even and pitch >= spec.shape[axis] else None


def can_be_epilogue(output: Spec, operands: Sequence[Spec], axis: int) -> bool:
    """Whether an epilogue can read these operands. Fusion roots answer Contract.takes_epilogue with this."""
    # A kernel has one type for its sums, which float64 anywhere in it would change.
    return all(
        operand_index(operand, output, axis) is not None and (operand.dtype != FLOAT64 or output.dtype == FLOAT64)
        for operand in operands
    )
