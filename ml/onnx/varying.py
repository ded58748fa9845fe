"""Runs nodes on symbolic sizes, for a template.

Shape arithmetic stays on the host, as formulas. What has a symbolic shape, such as a Range up to a length, goes to the
device, since the host would have to compute and upload it again for each launch.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir import sizes
from pumice.engine.ir.spec import INT64, Array, DType, Shape, Spec
from pumice.ml.core.matrix import Matrix
from pumice.ml.core.recorder import Recorder
from pumice.ml.onnx.converters import CONVERTERS
from pumice.ml.onnx.nodes.elementwise import broadcast_size
from pumice.ml.onnx.steps import Interpreter, Step, upload

MAX_FORMULAS = 64  # in one array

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
    "pumice.Square": lambda a: a * a,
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
class Varying:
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
    return Varying(shape, dtype, elements)


def elements_of(x: Array | Varying) -> Sequence[Any]:
    return x.elements if isinstance(x, Varying) else np.ravel(x).tolist()


def _specialized(x: Any) -> Any:
    if not isinstance(x, Varying):
        return x
    return array_of(x.shape, x.dtype, *(e.specialize() if isinstance(e, sizes.Symbolic) else e for e in x.elements))


def _hint(x: Any) -> Any:
    return array_of(x.shape, x.dtype, *map(sizes.hint, x.elements)) if isinstance(x, Varying) else x


def _fold(step: Step, *given: Any) -> Any:
    assert step.fold is not None
    with np.errstate(all="ignore"):
        return step.fold(*(x.tolist() if place in step.sizes else x for place, x in enumerate(given)))


def _work(step: Step, given: Sequence[Any]) -> int:
    assert step.work is not None
    return step.work(*(_hint(x).tolist() if place in step.sizes else _hint(x) for place, x in enumerate(given)))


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


def _on_host(step: Step, given: Sequence[Any]) -> Any:
    """None where there is no way to formulas."""
    op, first = step.node.op, given[0]
    if op in _MOVES:
        return _moved(step, given)
    if CONVERTERS[op].work is broadcast_size:
        return _elementwise(step, given)
    if op in _TOTALS and first.dtype.kind == "i":
        result, total = _fold(step, _hint(first), *map(_specialized, given[1:])), _TOTALS[op](elements_of(first))
        if result.size == 1 and _holds(first.dtype, total):
            return array_of(result.shape, first.dtype, total)
    return None


def _are_inside(index: Array, length: int) -> bool:
    return not index.size or bool(-length <= index.min() <= index.max() < length)


class VaryingInterpreter(Interpreter):
    def __init__(self, plain: Interpreter, recorder: Recorder) -> None:
        super().__init__(plain.engine, plain.constants, plain.uploaded)
        self.feeds: list[Varying] = []  # operands that each launch uploads, into the recorder's last slots
        self._recorder = recorder
        self._recipes: dict[int, tuple[Matrix, Step, Sequence[Any], int]] = {}  # of what follows from sizes alone

    def evaluate(self, step: Step, given: list[Any], uploaded: dict[int, Matrix]) -> Any:
        op = step.node.op
        if op == "Shape":
            shape = given[0].shape[step.node.attributes.get("start", 0) : step.node.attributes.get("end")]
            return array_of((len(shape),), INT64, *shape)
        if op == "Size":
            return array_of((), INT64, given[0].size)
        if step.fold is None:
            if op == "Gather":
                given[1] = self._checked_index(step, *given)
            return super().evaluate(step, given, uploaded)
        results = self._static(step, list(given), uploaded)
        for i, result in enumerate(results if type(results) is tuple else (results,)):
            if isinstance(result, Matrix):
                self._recipes.setdefault(id(result), (result, step, given, i))
        return results

    def _static(self, step: Step, given: list[Any], uploaded: dict[int, Matrix]) -> Any:
        op = step.node.op
        varying = [place for place, x in enumerate(given) if isinstance(x, Varying)]
        sized = not set(varying).isdisjoint(CONVERTERS[op].sizes)
        if varying and (step.decides_sizes or not sized) and not any(isinstance(x, Matrix) for x in given):
            small = step.decides_sizes or step.work is None or _work(step, given) <= MAX_FORMULAS
            if small and (results := _on_host(step, given)) is not None:
                return results
        if step.decides_sizes:
            return super().evaluate(step, [_specialized(x) for x in given], uploaded)
        if op == "Gather" and (varying or isinstance(given[1], Matrix)):
            given[1] = self._checked_index(step, *given)
        if not varying:
            return super().evaluate(step, given, uploaded)
        if op == "ConstantOfShape":
            return upload(self.engine, _fold(step, np.zeros(0, INT64))).expand(given[0].tolist())
        if op in _VIEWS and not isinstance(given[0], Matrix):
            given[0] = self.operand(step, 0, given, uploaded)
        for place in step.sizes:
            given[place] = given[place].tolist()
        return self.launch(step, given, uploaded)

    def operand(self, step: Step, place: int, given: Sequence[Any], uploaded: dict[int, Matrix]) -> Any:
        x, i = given[place], step.inputs[place]
        if not isinstance(x, Varying):
            return super().operand(step, place, given, uploaded)
        if i not in uploaded:
            self.feeds.append(x)
            uploaded[i] = Matrix(self._recorder.slot(self.engine, Spec.dense(x.shape, x.dtype)))
        return uploaded[i]

    def _checked_index(self, step: Step, x: Any, index: Any) -> Any:
        """Indices that follow from sizes are an error when out of range, even though the device has them now."""
        if isinstance(index, Varying) and index.ndim:
            return _specialized(index)
        if id(index) in self._recipes:
            length = x.shape[step.node.attributes.get("axis", 0)]
            if not sizes.apply(_are_inside, self._formula(index), length):
                raise IndexError(f"an index does not fit the {length} entries of {x.shape}")
        return index

    def _formula(self, x: Any) -> Any:
        """For the whole array."""
        if isinstance(x, Varying):
            return sizes.apply(array_of, x.shape, x.dtype, *x.elements)
        if not isinstance(x, Matrix):
            return x
        _, step, given, i = self._recipes[id(x)]
        return sizes.apply(_fold_output, step, i, *map(self._formula, given))


def _fold_output(step: Step, i: int, *given: Any) -> Array:
    results = _fold(step, *given)
    return np.asarray(results[i] if type(results) is tuple else results)
