"""Runs nodes one after another, each on the host if it is shape arithmetic and on the device if not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.hooks.locations import named
from pumice.engine.ir.spec import Array
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.graph import Node
from pumice.ml.onnx.simplify import blame

MAX_HOST_WORK = 8192  # elements. What follows from sizes alone, such as a mask, is a tensor when it is larger.


@dataclass(eq=False, slots=True)
class Step:
    """A node, with its values numbered. Value 0 is None."""

    node: Node
    run: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    sizes: tuple[int, ...]  # the places, among the inputs, of arrays that are passed as lists
    matrices: tuple[int, ...]  # and of what is passed as a Matrix
    numbers_from: int
    fold: Callable[..., Any] | None = None  # if the inputs follow from sizes and constants
    work: Callable[..., int] | None = None  # if it is free to go to the device instead
    decides_sizes: bool = False  # so its results must stay on the host
    frees: tuple[int, ...] = ()


def upload(engine: Engine, array: Array) -> Matrix:
    """What the host has only broadcast is broadcast on the device too."""
    array = np.asarray(array)
    if array.size > 1 and 0 in array.strides:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        return Matrix(engine.upload(distinct).broadcast(array.shape))
    return Matrix(engine.upload(array))


def _is_small(work: Callable[..., int], given: Sequence[Any]) -> bool:
    return not any(isinstance(value, Matrix) for value in given) and work(*given) <= MAX_HOST_WORK


class Interpreter:
    def __init__(self, engine: Engine, constants: int, uploaded: dict[int, Matrix]) -> None:
        self.engine = engine
        self.constants = constants  # the values below this number
        self.uploaded = uploaded  # those of them that the device has

    def run(self, steps: Sequence[Step], values: list[Any]) -> None:
        uploaded: dict[int, Matrix] = {}
        try:
            with np.errstate(all="ignore"):
                for step in steps:
                    results = self.evaluate(step, [values[i] for i in step.inputs], uploaded)
                    if type(results) is tuple:
                        for i, result in zip(step.outputs, results, strict=False):
                            values[i] = result
                    else:
                        values[step.outputs[0]] = results
                    for i in step.frees:
                        values[i] = None
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise blame(step.node, error) from error

    def evaluate(self, step: Step, given: list[Any], uploaded: dict[int, Matrix]) -> Any:
        for place in step.sizes:
            given[place] = given[place].tolist()
        if step.fold is not None and (step.work is None or _is_small(step.work, given)):
            return step.fold(*given)
        return self.launch(step, given, uploaded)

    def launch(self, step: Step, given: list[Any], uploaded: dict[int, Matrix]) -> Any:
        for place in step.matrices:
            if not isinstance(given[place], Matrix):
                given[place] = self.operand(step, place, given, uploaded)
        with named(step.node.name):
            return step.run(*given)

    def operand(self, step: Step, place: int, given: Sequence[Any], uploaded: dict[int, Matrix]) -> Any:
        array, i = given[place], step.inputs[place]
        if place >= step.numbers_from and array.size == 1:
            # A number has no dtype and no axes, so another operand must bring both.
            for other in given:
                if isinstance(other, Matrix) and other.dtype.kind == array.dtype.kind and other.ndim >= array.ndim:
                    return array.item()
        known = self.uploaded if i < self.constants else uploaded
        if i not in known:
            known[i] = upload(self.engine, array)
        return known[i]
