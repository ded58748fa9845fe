"""The nodes that ml/onnx/subgraphs.py makes of If, Loop and Scan, and those of sequences and optionals.

A sequence is a list of Matrices. An optional is its element, or None.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pumice.engine.ir.spec import BOOL, INT64, Array
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import UNTAKEN, converts
from pumice.ml.onnx.graph import OnnxGraph
from pumice.ml.onnx.subgraphs import ELEMENT, LOOP, MERGE, OPERATORS, SWITCH
from pumice.ml.ops import copies

Position = int | list[int]


def _switch(x: Any, condition: Array, *, when: int) -> Any:
    return x if bool(condition.item()) == when else UNTAKEN


def _merge(condition: Any, then: Any, otherwise: Any) -> Any:
    return UNTAKEN if condition is UNTAKEN else then if condition.item() else otherwise


def _itself(x: Any) -> Any:
    return x


converts(SWITCH, sizes=(1,), either=(0, 1), fold=_switch)(_switch)
converts(MERGE, sizes=(0,), either=(0,), fold=_merge)(_merge)
converts("pumice.OnHost", sizes=(0,), either=(0,), fold=_itself)(_itself)
converts("pumice.OnDevice")(_itself)


@converts(LOOP, sizes=(0,), random=True)  # so that two are never compared
def loop(
    *given: Any, body: OnnxGraph, carried: int, axes: Sequence[int] = (), directions: Sequence[int] = ()
) -> NoReturn:
    raise AssertionError("a loop runs between two stages")


def _invalid(
    first: Any = None,
    second: Any = None,
    *rest: Any,
    body: Any = None,
    then_branch: Any = None,
    else_branch: Any = None,
    num_scan_inputs: Any = None,
) -> NoReturn:
    raise AssertionError("only a node that is refused keeps its name")


for _op in OPERATORS:
    converts(_op, refuses=lambda node, graph: "whose inputs, outputs or attributes do not fit its graph")(_invalid)


def _checked(sequence: Any) -> list[Matrix]:
    if not isinstance(sequence, list):
        raise TypeError(f"it needs a sequence, not a tensor of shape {sequence.shape}")
    return sequence


def _place(position: Position, length: int, last: int) -> int:
    place = position[0] if isinstance(position, list) else position
    if not -length <= place <= last:
        raise IndexError(f"position {place} is outside a sequence of {length}")
    return place + length if place < 0 else place


@converts("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


def _has_element(x: Any = None) -> Array:
    return np.array(x is not None, BOOL)


converts("OptionalHasElement", either=(0,), fold=_has_element)(_has_element)


@converts("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x


@converts(ELEMENT, sizes=(1,))
def element(x: Any, position: int) -> Any:
    """What a turn of a SequenceMap gets of an input."""
    return sequence_at(x, position) if isinstance(x, list) else x


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Matrix]:
    return []


@converts("SequenceConstruct")
def sequence_construct(*matrices: Matrix) -> list[Matrix]:
    return list(matrices)


@converts("SequenceLength")
def sequence_length(sequence: list[Matrix]) -> Array:
    return np.array(len(_checked(sequence)), INT64)


@converts("SequenceAt", sizes=(1,))
def sequence_at(sequence: list[Matrix], position: Position) -> Matrix:
    return _checked(sequence)[_place(position, len(sequence), len(sequence) - 1)]


@converts("SequenceInsert", sizes=(2,))
def sequence_insert(sequence: list[Matrix], x: Matrix, position: Position | None = None) -> list[Matrix]:
    length = len(_checked(sequence))
    place = length if position is None else _place(position, length, length)
    return [*sequence[:place], x, *sequence[place:]]


@converts("SequenceErase", sizes=(1,))
def sequence_erase(sequence: list[Matrix], position: Position = -1) -> list[Matrix]:
    place = _place(position, len(_checked(sequence)), len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: list[Matrix], *, axis: int, new_axis: int = 0) -> Matrix:
    return (copies.stack if new_axis else copies.concat)(_checked(sequence), axis)


@converts("SplitToSequence", sizes=(1,))
def split_to_sequence(
    x: Matrix, split: int | list[int] | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Matrix]:
    axis = arguments.axis_in("SplitToSequence", axis, x.ndim)
    length, before = x.shape[axis], [slice(None)] * axis
    if split is None:
        return [x[(*before, slice(i, i + 1) if keepdims else i)] for i in range(length)]
    if (sum(split) != length or min(split, default=0) < 0) if isinstance(split, list) else split < 1:
        raise ValueError(f"axis {axis} of {x.shape} cannot be split into parts of {split}")
    ends = [0, *itertools.accumulate(split)] if isinstance(split, list) else [*range(0, length, split), length]
    return [x[(*before, slice(start, end))] for start, end in itertools.pairwise(ends)]
