"""Uses the formulas of symbolic sizes: compiles them with their guards, substitutes their values, and prints them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeAlias

from pumice.engine.ir.sizes import Bounds, Size, Symbolic, Symbols, Term
from pumice.engine.ir.spec import Spec

Formulas: TypeAlias = Callable[[Sequence[int]], tuple[Any, ...] | None]
_INFIX: dict[object, str] = {operator.floordiv: "//", operator.truediv: "/", operator.mul: "*", operator.or_: "|"}


def compile_formulas(symbols: Symbols, wanted: Sequence[Any]) -> Formulas:
    """The function takes the unknowns' values. It gives those of `wanted`, or None if a guard fails."""
    writer = _Writer(symbols)
    # Guards on the unknowns themselves come first, since they are the likeliest to fail.
    for formula in sorted(symbols.bounds, key=lambda formula: max(max(m, default=0) for m, _ in formula.parts)):
        if failures := " or ".join(_failures(writer.name(formula), symbols.bounds[formula])):
            writer.lines.append(f"if {failures}: return None")
    for term in symbols.specialized:
        writer.lines.append(f"if {writer.name(term)} != {writer.name(term.hint)}: return None")
    for term in filter(_may_surprise, symbols.terms):
        writer.lines.append(f"if type({writer.name(term)}) is not {writer.name(type(term.hint))}: return None")
    results = "".join(f"{writer.name(value)}, " for value in wanted)
    unknowns = ", ".join(f"t{term.number}" for term in symbols.unknowns)
    source = [
        "def formulas(unknowns):",
        f" [{unknowns}] = unknowns",
        " try:",
        *(f"  {line}" for line in writer.lines),
        f"  return ({results})",
        " except (ArithmeticError, ValueError):",  # of a formula whose guard comes later
        "  return None",
    ]
    exec(compile("\n".join(source), "<the formulas of an executable>", "exec"), writer.objects)
    formulas: Formulas = writer.objects.pop("formulas")
    return formulas


def _may_surprise(term: Term) -> bool:
    """Whether at other sizes it may raise, as `1 / n` does, or have another type, as `2**n` does for a negative n."""
    is_quotient = term.function is operator.truediv and isinstance(term.arguments[1], Symbolic)
    return is_quotient or term.function is operator.pow


def _failures(name: str, bounds: Bounds) -> Iterator[str]:
    least, most = bounds.least, bounds.most
    if least is not None:
        yield f"{name} < {least}"
    if most is not None:
        yield f"{name} > {most}"
    for value in sorted(bounds.excluded):
        if (least is None or value >= least) and (most is None or value <= most):
            yield f"{name} == {value}"


class _Writer:
    """The source holds only whole numbers and names of its own. Any other object is passed in as a global."""

    def __init__(self, symbols: Symbols) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self._terms = symbols.terms
        self._names: dict[Symbolic, str] = {term: f"t{term.number}" for term in symbols.unknowns}

    def name(self, value: Any) -> str:
        if type(value) is int:
            return f"({value})"
        if not isinstance(value, Symbolic):
            self.objects[name := f"o{id(value)}"] = value
            return name
        waiting = [value]  # not recursion: an arena's offsets form chains as long as the graph
        while waiting:
            if missing := [one for one in self._needs(waiting[-1]) if one not in self._names]:
                waiting += missing
            elif (ready := waiting.pop()) not in self._names:
                self._names[ready] = self._define(ready)
        return self._names[value]

    def _needs(self, value: Symbolic) -> list[Symbolic]:
        if isinstance(value, Size):
            return [self._terms[i] for monomial, _ in value.parts for i in monomial]
        assert isinstance(value, Term)
        return [argument for argument in value.arguments if isinstance(argument, Symbolic)]

    def _define(self, value: Symbolic) -> str:
        if isinstance(value, Size):
            name = f"s{len(self._names)}"
            code = " + ".join(
                " * ".join([*([] if factor == 1 and monomial else [str(factor)]), *(f"t{i}" for i in monomial)])
                for monomial, factor in value.parts
            )
            if code.isidentifier():
                return code
        else:
            assert isinstance(value, Term)
            name, arguments = f"t{value.number}", [self.name(argument) for argument in value.arguments]
            sign = _INFIX.get(value.function)
            code = f" {sign} ".join(arguments) if sign else f"{self.name(value.function)}({', '.join(arguments)})"
        self.lines.append(f"{name} = {code}")
        return name


def evaluator(terms: Sequence[Term], unknowns: Sequence[int]) -> Callable[[Any], Any]:
    """A function that gives any formula's value. It is for the few that were not compiled, and checks no guard."""
    values: list[Any] = []

    def value_of(formula: Any) -> Any:
        if isinstance(formula, Size):
            return sum(factor * math.prod([values[i] for i in monomial]) for monomial, factor in formula.parts)
        return values[formula.number] if isinstance(formula, Term) else formula

    given = iter(unknowns)
    for term in terms:
        try:
            values.append(next(given) if term.function is None else term.function(*map(value_of, term.arguments)))
        except (ArithmeticError, ValueError, TypeError):  # no launch needs this one, or a guard would have failed
            values.append(None)
    return value_of


def substitute(value: Any, value_of: Callable[[Symbolic], Any]) -> Any:
    """A copy with no symbolic size left. It looks into Specs, dataclasses, tuples, lists and dicts."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if isinstance(value, Symbolic):
        return value_of(value)
    if kind is tuple or kind is list:
        return kind([substitute(item, value_of) for item in value])
    if kind is dict:
        return {key: substitute(item, value_of) for key, item in value.items()}
    if kind is Spec:
        shape, strides, offset = substitute((value.shape, value.strides, value.offset), value_of)
        return Spec(shape, strides, value.dtype, offset)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{one.name: substitute(getattr(value, one.name), value_of) for one in fields(value)})
    return value


def is_fixed(value: Any) -> bool:
    """Whether it holds no symbolic size, wherever `substitute` would look."""
    found: list[Symbolic] = []
    substitute(value, lambda symbol: found.append(symbol) or symbol.hint)  # type: ignore[func-returns-value]
    return not found


def text_of(value: Any) -> str:
    """As repr, but it adds no guard, and shows a symbolic size as its formula in the unknowns s0, s1 and so on."""
    if isinstance(value, Symbolic) and value.symbols.is_closed:
        return repr(value.hint)
    if isinstance(value, Size):
        products = (
            [*([] if factor == 1 and monomial else [str(factor)]), *(text_of(value.symbols.terms[i]) for i in monomial)]
            for monomial, factor in reversed(value.parts)
        )
        return " + ".join(map("*".join, products)).replace("+ -", "- ")
    if isinstance(value, Term):
        if value.function is None:
            return f"s{value.number}"
        return f"{getattr(value.function, '__name__', 'f')}({', '.join(map(text_of, value.arguments))})"
    if type(value) is tuple:
        return f"({', '.join(map(text_of, value))}{',' * (len(value) == 1)})"
    return repr(value)
