"""Symbolic sizes: ints whose values are not known until launch.

A Size stands in for an int. It carries a formula, and a hint: its value in the call that is being recorded. Arithmetic
gives another Size. A comparison gives the hint's answer, and adds a guard that the answer is the same at launch.
Whatever needs a real int, such as `range` or an f-string, specializes the Size: it adds a guard that the value is the
hint. So code that knows nothing of this module stays right, and at worst holds for one size only. Code that wants to
hold for many sizes uses the functions at the end of this module, which also take plain ints.

Hashing is the exception. Inside Pumice a set or a dict finds a Size only under the very same formula, and adds no
guard. That suits a cache, but a set must not decide whether two sizes differ. In the user's code a Size hashes as its
value does. A Size passes for an int in `isinstance`, so ask `are_known` to tell the two apart.
"""

from __future__ import annotations

import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from types import FrameType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

Monomial: TypeAlias = tuple[int, ...]  # the numbers of its Terms, rising
Polynomial: TypeAlias = dict[Monomial, int]
Anything = TypeVar("Anything")


@dataclass
class Bounds:
    """All that the guards ask of one formula."""

    least: int | None = None
    most: int | None = None
    excluded: set[int] = field(default_factory=set)


class Symbols:
    """The unknowns of one recording, with the formulas that were computed from them and the guards on those."""

    def __init__(self) -> None:
        self.is_closed = False
        self.terms: list[Term] = []  # each after its arguments
        self.unknowns: list[Term] = []
        self.bounds: dict[Size, Bounds] = defaultdict(Bounds)
        self.specialized: dict[Term, None] = {}
        self.solved: dict[int, int] = {}  # Terms that a guard makes equal to a formula in others
        self.needed_at = ""  # the first line of the user's code that has needed a size's value
        self._sizes: dict[Hashable, Size] = {}
        self._results: dict[Hashable, Any] = {}

    def unknown(self, value: int) -> int:
        self.unknowns.append(term := Term(self, None, (), value))
        return self.size({(term.number,): 1})

    def inputs(self) -> list[int]:
        """What `unknown` has given."""
        return [self.size({(term.number,): 1}) for term in self.unknowns]

    def size(self, polynomial: Polynomial) -> int:
        """Equal formulas are one object, and a constant is an int."""
        parts = tuple(sorted(part for part in polynomial.items() if part[1]))
        if not parts or not parts[-1][0]:
            return polynomial.get((), 0)
        if (size := self._sizes.get(parts)) is None:
            size = self._sizes.setdefault(parts, Size(self, parts))
        return cast(int, size)

    def once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = function, *[(a,) if type(a) is int else a.hex() if type(a) is float else id(a) for a in arguments]
        if (known := self._results.get(key)) is None:
            known = self._results[key] = function(*arguments), arguments  # which keeps their ids taken
        return known[0]

    def rewritten(self, n: Any) -> Any:
        """With no Term that has been solved for."""
        while isinstance(n, Size) and any(i in self.solved for monomial, _ in n.parts for i in monomial):
            n = sum(
                factor * math.prod(self.solved.get(i, self.size({(i,): 1})) for i in monomial)
                for monomial, factor in n.parts
            )
        return n

    def solve(self, zero: int) -> None:
        """Use a formula that the guards hold at zero, if one of its Terms stands alone."""
        if isinstance(gap := self.rewritten(zero), Size):
            terms = [i for monomial, _ in gap.parts for i in monomial]
            for monomial, factor in reversed(gap.parts):
                if len(monomial) == abs(factor) == terms.count(monomial[0] if monomial else -1) == 1:
                    self.solved[monomial[0]] = self.size({monomial: 1}) - factor * gap
                    return

    def close(self) -> None:
        """End the recording. A Size that a cache or the user still holds is now just its hint."""
        self.is_closed, self.terms = True, []
        for held in (self.unknowns, self.bounds, self.specialized, self.solved, self._sizes, self._results):
            held.clear()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_asked_by_user() -> bool:
    """Whether the code that made Python call our caller is outside Pumice."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("pumice.")


def _opaque(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            self = self.specialize()
        elif not (isinstance(other, Symbolic) or hasattr(other, "real")):
            return NotImplemented
        return apply(function, other, self) if swapped else apply(function, self, other)

    return method


class Symbolic:
    """A value that follows from the unknowns."""

    __slots__ = ("hint", "symbols")
    __array_ufunc__ = None  # so that NumPy leaves `array * size` to us
    hint: Any
    symbols: Symbols

    def specialize(self) -> Any:
        """The hint, with a guard that it is the value at every launch."""
        raise NotImplementedError

    def _converted(self) -> Any:
        """As `specialize`, for the methods by which Python and NumPy convert. It notes the user's line that asks."""
        frame: Any = sys._getframe(2)
        while frame.f_back and (_package(frame) == "numpy" or frame.f_code.co_name == "__iter__"):
            frame = frame.f_back
        if _package(frame) != "pumice" and not self.symbols.needed_at:
            self.symbols.needed_at = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return self.specialize()

    def __hash__(self) -> int:
        return hash(self._converted()) if _is_asked_by_user() else id(self) >> 4

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.hint)  # for isinstance

    def __getattr__(self, name: str) -> Any:
        """The other attributes of a number, such as `to_bytes`."""
        if name.startswith("_") or not hasattr(self.hint, name):
            raise AttributeError(f"{type(self.hint).__name__!r} object has no attribute {name!r}")
        return getattr(self.specialize(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.hint), (self.specialize(),)

    def __index__(self) -> int:
        return operator.index(self._converted())

    def __int__(self) -> int:
        return int(self._converted())

    def __float__(self) -> float:
        return float(self._converted())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._converted(), dtype)

    def __repr__(self) -> str:
        return repr(self._converted())

    def __format__(self, form: str) -> str:
        return format(self._converted(), form)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return -1 - self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return apply(round, self, digits)

    def __trunc__(self) -> Any:
        return apply(math.trunc, self)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        return apply(math.floor, self)

    def __ceil__(self) -> Any:
        return apply(math.ceil, self)

    __add__, __radd__ = _opaque(operator.add), _opaque(operator.add, True)
    __sub__, __rsub__ = _opaque(operator.sub), _opaque(operator.sub, True)
    __mul__, __rmul__ = _opaque(operator.mul), _opaque(operator.mul, True)
    __truediv__, __rtruediv__ = _opaque(operator.truediv), _opaque(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _opaque(operator.floordiv), _opaque(operator.floordiv, True)
    __mod__, __rmod__ = _opaque(operator.mod), _opaque(operator.mod, True)
    __pow__, __rpow__ = _opaque(operator.pow), _opaque(operator.pow, True)
    __and__, __rand__ = _opaque(operator.and_), _opaque(operator.and_, True)
    __or__, __ror__ = _opaque(operator.or_), _opaque(operator.or_, True)
    __xor__, __rxor__ = _opaque(operator.xor), _opaque(operator.xor, True)
    __lshift__, __rlshift__ = _opaque(operator.lshift), _opaque(operator.lshift, True)
    __rshift__, __rrshift__ = _opaque(operator.rshift), _opaque(operator.rshift, True)
    __eq__, __ne__ = _opaque(operator.eq), _opaque(operator.ne)
    __lt__, __le__, __gt__, __ge__ = map(_opaque, (operator.lt, operator.le, operator.gt, operator.ge))


class Term(Symbolic):
    """An unknown, or the result of a function that is called again at each launch."""

    __slots__ = ("arguments", "function", "number")

    def __init__(
        self, symbols: Symbols, function: Callable[..., Any] | None, arguments: Sequence[Any], value: Any
    ) -> None:
        self.symbols, self.function, self.arguments, self.hint = symbols, function, arguments, value
        self.number = len(symbols.terms)
        symbols.terms.append(self)

    def specialize(self) -> Any:
        if not self.symbols.is_closed:
            self.symbols.specialized[self] = None
        return self.hint


def _exact(
    rule: Callable[[Any, Any], Any], function: Callable[[Any, Any], Any], swapped: bool = False
) -> Callable[[Any, Any], Any]:
    """The operator `function`, which follows `rule` between whole numbers, and is opaque for the rest."""
    otherwise = _opaque(function, swapped)

    def method(self: Size, other: Any) -> Any:
        if self.symbols.is_closed or (type(other) is Size and other.symbols is not self.symbols):
            # One of the two is of a recording that has ended.
            return function(*map(_settled, (other, self) if swapped else (self, other)))
        if type(other) is not int and type(other) is not Size:
            if not isinstance(other, int | np.integer):
                return otherwise(self, other)
            other = int(other)
        return self.symbols.once(rule, other, self) if swapped else self.symbols.once(rule, self, other)

    return method


def _settled(value: Any) -> Any:
    return value.hint if isinstance(value, Symbolic) and value.symbols.is_closed else value


def _parts(n: Size | int) -> Iterable[tuple[Monomial, int]]:
    return n.parts if isinstance(n, Size) else (((), n),)


def _symbols(*values: Any) -> Symbols:
    return next(value.symbols for value in values if isinstance(value, Symbolic))


def _sum(a: Any, b: Any) -> int:
    total = dict(_parts(a))
    for monomial, factor in _parts(b):
        total[monomial] = total.get(monomial, 0) + factor
    return _symbols(a, b).size(total)


def _difference(a: Any, b: Any) -> Any:
    return a + -b


def _product(a: Any, b: Any) -> int:
    total: Polynomial = defaultdict(int)
    for first, left in _parts(a):
        for second, right in _parts(b):
            total[tuple(sorted(first + second))] += left * right
    return _symbols(a, b).size(total)


def _leading(n: Size | int) -> tuple[Monomial, int]:
    return max(_parts(n), key=lambda part: (len(part[0]), part[0]))


def _exact_quotient(n: Any, d: Size) -> Any:
    """By long division. None if there is a remainder."""
    quotient, (below, divisor) = 0, _leading(d)
    while isinstance(n, Size) or n:
        above, factor = _leading(n)
        if factor % divisor or any(above.count(term) < below.count(term) for term in below):
            return None
        rest = tuple(term for i, term in enumerate(above) if above[:i].count(term) >= below.count(term))
        step = d.symbols.size({rest: factor // divisor})
        quotient, n = quotient + step, n - step * cast(int, d)
    return quotient


def _quotient(n: Any, d: Any) -> Any:
    if isinstance(d, Size):
        exact = _exact_quotient(n, d) if d else None
        return apply(operator.floordiv, n, d) if exact is None else exact
    if d <= 0:
        return apply(operator.floordiv, n, d)
    whole = {monomial: factor // d for monomial, factor in n.parts if not (monomial and factor % d)}
    rest = {monomial: factor for monomial, factor in n.parts if monomial and factor % d}
    if not rest:
        return n.symbols.size(whole)
    common = math.gcd(d, *rest.values())
    rest = {monomial: factor // common for monomial, factor in (rest | {(): dict(n.parts).get((), 0) % d}).items()}
    return n.symbols.size(whole) + apply(operator.floordiv, n.symbols.size(rest), d // common)


def _remainder(n: Any, d: Any) -> Any:
    if type(d) is int and d >= 1 << 31 and 0 <= n < d:  # as when a stride is made unsigned
        return n
    return n - n // d * d


def _at_least(a: Any, b: Any) -> bool:
    """Whether a >= b."""
    if not isinstance(gap := a - b, Size):
        return bool(gap >= 0)
    formula, factor, constant = gap.form()
    holds, bounds = bool(gap.hint >= 0), gap.symbols.bounds[formula]
    if not holds:
        factor, constant = -factor, -constant - 1
    if factor > 0:
        least = -(constant // factor)
        bounds.least = least if bounds.least is None else max(bounds.least, least)
    else:
        most = constant // -factor
        bounds.most = most if bounds.most is None else min(bounds.most, most)
    return holds


def _equal(a: Any, b: Any) -> bool:
    if not isinstance(gap := a - b, Size):
        return bool(gap == 0)
    if gap.hint == 0:
        gap.specialize()
        return True
    formula, factor, constant = gap.form()
    if constant % factor == 0:
        gap.symbols.bounds[formula].excluded.add(-constant // factor)
    return False


def _shifted_up(n: Any, bits: Any) -> Any:
    return n * (1 << bits)


def _shifted_down(n: Any, bits: Any) -> Any:
    return n // (1 << bits)


def _masked(n: Any, mask: Any) -> Any:
    is_low_bits = type(mask) is int and mask >= 0 and not mask & mask + 1
    return n - n // (mask + 1) * (mask + 1) if is_low_bits else apply(operator.and_, n, mask)


class Size(Symbolic):
    """A whole number, as a polynomial in Terms. That form shows when two sizes are equal, or one divides another."""

    __slots__ = ("parts",)

    def __init__(self, symbols: Symbols, parts: tuple[tuple[Monomial, int], ...]) -> None:
        self.symbols, self.parts = symbols, parts
        self.hint = sum(factor * math.prod(symbols.terms[i].hint for i in monomial) for monomial, factor in parts)

    def form(self) -> tuple[Size, int, int]:
        """As formula × factor + constant, so that guards on its multiples meet in one Bounds."""
        varying = [part for part in self.parts if part[0]]
        factor = math.gcd(*(n for _, n in varying)) * (1 if varying[0][1] > 0 else -1)
        formula = self.symbols.size({monomial: n // factor for monomial, n in varying})
        return cast(Size, formula), factor, 0 if self.parts[0][0] else self.parts[0][1]

    def specialize(self) -> Any:
        if self.symbols.is_closed:
            return self.hint
        formula = self.form()[0]
        bounds = self.symbols.bounds[formula]
        bounds.least = bounds.most = formula.hint
        self.symbols.solve(formula - formula.hint)
        return self.hint

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)

    def __floor__(self) -> Size:
        return self

    __ceil__ = __floor__
    __add__, __radd__ = _exact(_sum, operator.add), _exact(_sum, operator.add, True)
    __sub__, __rsub__ = _exact(_difference, operator.sub), _exact(_difference, operator.sub, True)
    __mul__, __rmul__ = _exact(_product, operator.mul), _exact(_product, operator.mul, True)
    __floordiv__, __rfloordiv__ = _exact(_quotient, operator.floordiv), _exact(_quotient, operator.floordiv, True)
    __mod__, __rmod__ = _exact(_remainder, operator.mod), _exact(_remainder, operator.mod, True)
    __lshift__, __rshift__ = _exact(_shifted_up, operator.lshift), _exact(_shifted_down, operator.rshift)
    __and__ = _exact(_masked, operator.and_)
    __eq__, __ne__ = _exact(_equal, operator.eq), _exact(lambda a, b: not _equal(a, b), operator.ne)
    __ge__, __lt__ = _exact(_at_least, operator.ge), _exact(lambda a, b: not _at_least(a, b), operator.lt)
    __le__ = _exact(lambda a, b: _at_least(b, a), operator.le)
    __gt__ = _exact(lambda a, b: not _at_least(b, a), operator.gt)
    __hash__ = Symbolic.__hash__


_SYMBOLIC = frozenset((Term, Size))


def _called(function: Callable[..., Any], *arguments: Any) -> Any:
    symbols = _symbols(*arguments)
    term = Term(symbols, function, arguments, function(*map(_hint, arguments)))
    if isinstance(term.hint, bool | np.bool_):
        return term.specialize()
    return symbols.size({(term.number,): 1}) if type(term.hint) is int else term


def apply(function: Callable[..., Anything], *arguments: Any) -> Anything:
    """The function's result. If an argument is symbolic, the function is called again at each launch."""
    if are_known(arguments) or are_known(arguments := tuple(map(_settled, arguments))):
        return function(*arguments)
    return cast(Anything, _symbols(*arguments).once(_called, function, *arguments))


def are_known(values: Iterable[object]) -> bool:
    return _SYMBOLIC.isdisjoint(map(type, values))


def hint(value: Anything) -> Anything:
    """The value in the call being recorded. It adds no guard, so use it only to choose among ways that always work.

    Tuples and dataclasses are looked into.
    """
    if type(value) is int:
        return value
    if type(value) is tuple:
        return cast(Anything, tuple([hint(item) for item in cast(tuple[Any, ...], value)]))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{one.name: hint(getattr(value, one.name)) for one in fields(value)})
    return cast(Anything, _hint(value))


def _hint(value: Any) -> Any:
    return value.hint if isinstance(value, Symbolic) else value


def are_zero(*values: int) -> bool:
    """Whether they are zero at every size. After False they may still be zero at launch."""
    return are_known(values) and not any(values)


def divides(d: int, n: int) -> bool:
    """Whether n is a multiple of d at every size. After False it may still be one at launch."""
    return not isinstance(rest := n % d, Size) and rest == 0


def same(a: int, b: int) -> bool:
    """Whether they are equal wherever the guards so far hold. After False they may still be equal at launch."""
    if a is b or not isinstance(gap := a - b, Size):
        return a is b or gap == 0
    return gap.hint == 0 and are_zero(gap.symbols.rewritten(gap))


def all_same(a: Sequence[int], b: Sequence[int]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def smallest(*values: int) -> int:
    """As min, with no guard on which it is."""
    return apply(min, *values) if len(values) > 1 else values[0]


def largest(*values: int) -> int:
    """As max, with no guard on which it is."""
    return apply(max, *values) if len(values) > 1 else values[0]
