"""The sizes for which a traced graph holds, as formulas that need no PyTorch and also work on symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pumice.engine.ir import sizes
from pumice.engine.ir.spec import Shape
from pumice.ml.torch.table import implements

Formula: TypeAlias = Any  # a number, a symbol's name, or a tuple of a key of FUNCTIONS and its arguments

# By the names of SymPy's and PyTorch's classes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms), "Mul": lambda *factors: math.prod(factors), "Abs": abs,
    "Max": sizes.largest, "Min": sizes.smallest, "And": lambda *all_: all(all_), "Or": lambda *any_: any(any_),
    "Not": operator.not_, "Equality": operator.eq, "Unequality": operator.ne, "StrictLessThan": operator.lt,
    "LessThan": operator.le, "StrictGreaterThan": operator.gt, "GreaterThan": operator.ge,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    "TruncToInt": math.trunc, "RoundToInt": round, "ToFloat": lambda n: n * 1.0,
    "OpaqueUnaryFn_sqrt": lambda n: sizes.apply(math.sqrt, n),
}  # fmt: skip


def _value(formula: Formula, symbols: dict[str, int]) -> Any:
    if isinstance(formula, tuple):
        return FUNCTIONS[formula[0]](*(_value(one, symbols) for one in formula[1:]))
    return symbols[formula] if isinstance(formula, str) else formula


implements("pumice.formula")(lambda formula, **symbols: _value(formula, symbols))


@dataclass(frozen=True)
class Conditions:
    shapes: list[list[Formula]]  # of the inputs
    guards: list[tuple[Formula, str]]  # each with its text

    def broken(self, names: Sequence[str], shapes: Sequence[Shape]) -> str | None:
        """What inputs of these shapes would have to be, or None if the graph holds for them."""
        symbols: dict[str, int] = {}
        for name, wanted, shape in zip(names, self.shapes, shapes, strict=True):
            if len(wanted) != len(shape):
                return f"input {name!r} must have {len(wanted)} axes, but has shape {shape}"
            symbols |= {s: n for s, n in zip(wanted, shape, strict=True) if isinstance(s, str) and s not in symbols}
        for name, wanted, shape in zip(names, self.shapes, shapes, strict=True):
            for axis, (formula, n) in enumerate(zip(wanted, shape, strict=True)):
                if (size := _value(formula, symbols)) != n:
                    return f"axis {axis} of input {name!r} must be {size}, but its shape is {shape}"
        for formula, text in self.guards:
            try:
                holds = _value(formula, symbols)
            except ArithmeticError:
                holds = False
            if not holds:
                return f"the inputs' sizes must meet {text}, but are {', '.join(map(str, shapes))}"
        return None
