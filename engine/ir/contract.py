"""A contract is all there is to know about an operator. The engine defines the form; `ml` supplies the operators."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from pumice.engine.ir.dtypes import info
from pumice.engine.ir.spec import FLOAT32, FLOAT64, Array, DType, Spec

CONTRACTS: dict[str, type[Contract]] = {}


@dataclasses.dataclass(frozen=True)
class Contract:
    """Subclass it as a frozen dataclass, whose fields are the attributes: None, bool, int, float, str, or tuples.

    `infer`, `reference` and `lower` take one parameter for each input, and `lower` one more for each new output.
    A contract either returns new outputs or, if it declares `writes`, changes those inputs and returns nothing new.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    writes: ClassVar[tuple[int, ...]] = ()
    # "pointwise" contracts fuse with each other. A "root" applies those that follow it as it stores (its epilogue), and
    # may compute a "join" or pointwise contracts as it loads its first input (its prologue).
    fusion: ClassVar[Literal["pointwise", "root", "join"] | None] = None
    # Whether the result is a sum of products of the inputs. If so, the reference run on their absolute values bounds
    # how much may cancel.
    multilinear: ClassVar[bool] = False
    # Whether the outputs only pick or move input values, so that their one error is the rounding on store.
    exact: ClassVar[bool] = False
    # The error allowed in each output, in units of the working precision's epsilon times the output's magnitude.
    tolerance: ClassVar[float] = 8

    if TYPE_CHECKING:
        # Checks the inputs, and returns the Spec of each new output (dense, with no offset).
        infer: ClassVar[Callable[..., Spec | tuple[Spec, ...]]]
        # The definition in NumPy, slow and obvious. Floats arrive as float64. It returns the outputs, or the new values
        # of the written inputs.
        reference: ClassVar[Callable[..., Array | tuple[Array, ...]]]
        # lower(on: Lowering, *inputs, *outputs) adds the ComputeDispatches. Not called when the outputs are empty.
        lower: ClassVar[Callable[..., None]]
        # Only pointwise contracts have this. lower_fused(on, fused, *operands) lowers a Fused whose last part it is.
        lower_fused: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, name: str | None = None, version: int = 1) -> None:
        if name is not None:
            if name in CONTRACTS:
                raise ValueError(f"there is already a contract named {name!r}")
            cls.name, cls.version, CONTRACTS[name] = name, version, cls

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def samples(cls) -> Iterable[Any]:
        """Calls, good and bad, that reach this contract. A gradient's contract is reached by its forward's."""
        return ()

    def terms(self, *inputs: Spec) -> int:
        """How many terms are summed into one output element."""
        return 1

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self.terms(*inputs) * sum(output.size for output in outputs) * (2 if self.multilinear else 1)

    def takes_epilogue(self, output: Spec, operands: Sequence[Spec]) -> bool:
        """Whether this fusion root can apply, as it stores, pointwise code that also reads these operands."""
        return False

    def takes_prologue(self, parts: Sequence[Spec], *inputs: Spec) -> bool:
        """Whether this fusion root can read its first input from these parts, without joining them. If so, `lower`
        gets that input on a `Deferred` storage."""
        return False

    def takes_pointwise_prologue(self, operands: Sequence[Spec], *inputs: Spec) -> bool:
        """The same, for a first input that pointwise code computes from these operands."""
        return False

    def can_store(self, output: Spec) -> bool:
        """Whether `lower` can be given this in place of its one dense output: a slice of a larger tensor."""
        return self.fusion == "pointwise"

    def expected(self, specs: Sequence[Spec], inputs: Sequence[Array]) -> tuple[Array, ...]:
        """The reference's results, for inputs of any dtype."""
        with np.errstate(all="ignore"):
            results = self.reference(*map(widen, inputs))
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        """For each output, the size of the numbers that it was computed from; rounding errors scale with it."""
        if self.exact:
            return [np.zeros(())] * len(expected)
        if self.multilinear:
            sizes = self.reference(*(np.abs(x) if x.dtype.kind == "f" else x for x in inputs))
            return [np.abs(size) for size in (sizes if isinstance(sizes, tuple) else (sizes,))]
        return [np.asarray(np.abs(finite(result)).max(initial=0)) for result in expected]

    def allowed_errors(
        self, specs: Sequence[Spec], inputs: Sequence[Array], expected: Sequence[Array], dtypes: Sequence[DType]
    ) -> list[Array]:
        """How far each output element may lie from the reference: the working errors, and one rounding on store."""
        # Rounding errors in a sum of n terms grow as the root of n, against a magnitude that may grow as n does.
        steps = self.tolerance + math.sqrt(self.terms(*specs))
        with np.errstate(all="ignore"):
            sizes = self.magnitudes([widen(x) for x in inputs], expected)
        allowed = []
        for size, result, dtype in zip(sizes, expected, dtypes, strict=True):
            if dtype.kind != "f":
                allowed.append(np.zeros(()))
                continue
            stored, working = info(dtype), np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32)
            # Devices may flush subnormal results to zero.
            rounding = float(stored.eps) * np.abs(finite(result)) + float(stored.tiny)
            allowed.append(steps * float(working.eps) * finite(size) + rounding)
        return allowed


def infer(contract: Contract, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    outputs = contract.infer(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def widen(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def finite(array: Array) -> Array:
    """Convert to float64, with zero in place of NaN and the infinities."""
    return np.nan_to_num(np.asarray(array, np.float64), nan=0.0, posinf=0.0, neginf=0.0)
