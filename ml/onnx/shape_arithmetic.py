"""Folds nodes on the host, where the elements of an array may be symbolic sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir import sizes
from pumice.engine.ir.spec import Array, DType, Shape
from pumice.ml.onnx.converters import Step
from pumice.ml.onnx.nodes.elementwise import broadcast_size

_MAX_ARGUMENTS = 64  # ints in one array that may each become a symbol
# Nodes that only move elements, and the inputs that those come from.
_VIEWS = "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand"
_MOVES = dict.fromkeys((*_VIEWS, "Gather", "Tile"), slice(1)) | {"Concat": slice(None), "Where": slice(1, None)}
# Between integers these keep a size's polynomial, and with it what is known about the size.
_EXACT: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
    "Neg": operator.neg,
    "Abs": abs,
    "Cast": lambda a: a,
    "Max": lambda *values: max(values),
    "Min": lambda *values: min(values),
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_TOTALS: dict[str, Callable[..., Any]] = {"ReduceProd": math.prod, "ReduceSum": sum}


@dataclass(frozen=True, eq=False)
class SymbolicArray:
    """A host array with some symbolic elements. It has as much of an array's interface as converters use on sizes."""

    shape: Shape
    dtype: DType
    elements: Sequence[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.elements)

    def item(self) -> Any:
        (element,) = self.elements
        return element

    def tolist(self) -> Any:
        if self.dtype.kind == "f" or self.ndim > 1:
            return _specialized(self).tolist()
        return list(self.elements) if self.ndim else self.item()


def array_of(shape: Shape, dtype: DType, *elements: Any) -> Any:
    if sizes.are_known(elements):
        return np.array(elements, dtype).reshape(shape)
    return SymbolicArray(shape, dtype, elements)


def elements_of(x: Array | SymbolicArray) -> Sequence[Any]:
    return x.elements if isinstance(x, SymbolicArray) else np.ravel(x).tolist()


def _specialized(x: Any) -> Any:
    if not isinstance(x, SymbolicArray):
        return x
    return array_of(x.shape, x.dtype, *(e.specialize() if isinstance(e, sizes.Symbolic) else e for e in x.elements))


def _hint(x: Any) -> Any:
    return array_of(x.shape, x.dtype, *map(sizes.hint, x.elements)) if isinstance(x, SymbolicArray) else x


def _fold(step: Step, *given: Any) -> Any:
    assert step.fold is not None
    with np.errstate(all="ignore"):
        return step.fold(*step.converter.with_lists(given))


def work(step: Step, given: Sequence[Any]) -> int:
    """How many elements folding the node would compute."""
    converter = step.converter
    return 0 if converter.work is None else converter.work(*converter.with_lists(list(map(_hint, given))))


def _fold_one(step: Step, dtypes: Sequence[DType | None], *numbers: Any) -> Any:
    given = (None if dtype is None else np.array(n, dtype) for n, dtype in zip(numbers, dtypes, strict=True))
    return _fold(step, *given).item()


def _moved(step: Step, given: Sequence[Any]) -> Any:
    """The node moves the elements' numbers, and the elements follow."""
    given, sources = list(given), range(len(given))[_MOVES[step.node.op]]
    dtype, pool = given[sources[0]].dtype, list[Any]()
    for place, x in enumerate(given):
        given[place] = (
            np.arange(len(pool), len(pool) + x.size).reshape(x.shape) if place in sources else _specialized(x)
        )
        pool += elements_of(x) if place in sources else ()
    results = _fold(step, *given)
    picks = results if type(results) is tuple else (results,)
    return tuple(array_of(np.shape(pick), dtype, *(pool[i] for i in np.ravel(pick))) for pick in picks)


def _elementwise(step: Step, given: Sequence[Any]) -> Any:
    result = np.asarray(_fold(step, *map(_hint, given)))
    dtypes = [None if x is None else x.dtype for x in given]
    whole = all(dtype is not None and dtype.kind == "i" for dtype in dtypes) and result.dtype.kind in "ib"
    exact, opaque = _EXACT.get(step.node.op) if whole else None, functools.partial(_fold_one, step, dtypes)

    def spread(x: Any) -> list[Any]:
        if x is None:
            return [None] * result.size
        elements = elements_of(x)
        return [elements[i] for i in np.broadcast_to(np.arange(x.size).reshape(x.shape), result.shape).flat]

    def element(*operands: Any) -> Any:
        if exact is not None and not sizes.are_known(operands) and _holds(result.dtype, value := exact(*operands)):
            return value
        return sizes.apply(opaque, *operands)

    return array_of(result.shape, result.dtype, *map(element, *map(spread, given)))


def _holds(dtype: DType, value: int) -> bool:
    return dtype.kind == "b" or np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _with_formulas(step: Step, given: Sequence[Any]) -> Any:
    """None where there is no way to formulas."""
    op, first = step.node.op, given[0]
    if op in _MOVES:
        return _moved(step, given)
    if step.converter.work is broadcast_size:
        return _elementwise(step, given)
    if op in _TOTALS and first.dtype.kind == "i":
        result, total = _fold(step, _hint(first), *map(_specialized, given[1:])), _TOTALS[op](elements_of(first))
        if result.size == 1 and _holds(first.dtype, total):
            return array_of(result.shape, first.dtype, total)
    return None


def fold(step: Step, given: Sequence[Any]) -> Any:
    """The node's results. None if they have no formulas and decide no size, so that the device can compute them."""
    is_symbolic = any(isinstance(x, SymbolicArray) for x in given)
    if is_symbolic and ((results := _with_formulas(step, given)) is not None or not step.decides_sizes):
        return results
    return _fold(step, *map(_specialized, given))


@dataclass(frozen=True)
class _Form:
    """All of a host array but its ints."""

    shape: Shape
    dtype: DType
    data: bytes | None


def as_argument(x: Array | SymbolicArray) -> tuple[Any, ...]:
    """For a compiled function, which makes symbols of the ints that vary from call to call."""
    if x.dtype.kind == "i" and (x.size <= _MAX_ARGUMENTS or isinstance(x, SymbolicArray)):
        return _Form(x.shape, x.dtype, None), *elements_of(x)
    return (_Form(x.shape, x.dtype, _specialized(x).tobytes()),)


def from_argument(argument: Sequence[Any]) -> Any:
    form, *elements = argument
    if form.data is None:
        return array_of(form.shape, form.dtype, *elements)
    return np.frombuffer(form.data, form.dtype).reshape(form.shape)
