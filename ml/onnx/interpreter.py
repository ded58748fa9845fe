"""Calls the converters of a list of nodes in turn. Under a tracer that builds a graph, and with none it runs eagerly.

Shape arithmetic stays on the host, as formulas where sizes are symbolic. What has a symbolic shape, such as a Range up
to a length, goes to the device, since the host would have to compute and upload it again for each launch.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from pumice.engine.hooks.context import context
from pumice.engine.ir.dispatch import Narrowing
from pumice.engine.ir.dtypes import BFLOAT16
from pumice.engine.ir.spec import FLOAT32, INT64
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx import shape_arithmetic
from pumice.ml.onnx.converters import UNTAKEN, Converter, Step, is_half, upload
from pumice.ml.onnx.folding import blame
from pumice.ml.onnx.graph import OnnxNode
from pumice.ml.onnx.locations import entered
from pumice.ml.onnx.shape_arithmetic import SymbolicArray, array_of
from pumice.ml.onnx.subgraphs import MERGE, SWITCH
from pumice.ml.ops import creation

MAX_HOST_WORK = 8192  # elements. What follows from sizes alone, such as a mask, is a tensor when it is larger.
MAX_FORMULAS = 4  # in one array that decides no size: the device is given each by a dispatch of its own


class Interpreter:
    """For one pass over the nodes of a stage."""

    def __init__(
        self,
        engine: Engine,
        constants: Mapping[str, Any],
        uploaded: dict[str, Matrix],
        narrowing: Callable[[OnnxNode], Narrowing],
    ) -> None:
        """`uploaded` has the constants that the device has been given, and outlives this pass."""
        self._engine, self._constants, self._narrowing = engine, constants, narrowing
        self._uploaded: tuple[dict[str, Matrix], dict[str, Matrix]] = {}, uploaded

    def run(self, steps: Sequence[Step], values: dict[str, Any]) -> None:
        known: MutableMapping[str, Any] = ChainMap(values, self._constants)  # type: ignore[arg-type]
        tracer = context.tracer
        try:
            with np.errstate(all="ignore"):
                for step in steps:
                    if tracer is not None:
                        may_narrow = step.may_narrow and not step.converter.keeps_float32
                        tracer.narrowing = self._narrowing(step.node) if may_narrow else None
                    results = self._evaluate(step, [known[name] if name else None for name in step.node.inputs])
                    values.update(
                        zip(step.node.outputs, results if type(results) is tuple else [results], strict=False)
                    )
                    for name in step.frees:
                        values.pop(name, None)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise blame(step.node, error) from error
        except AttributeError as error:
            if not any(isinstance(known.get(name), list) for name in step.node.inputs):
                raise
            raise blame(step.node, TypeError("it needs a tensor, not a sequence")) from error
        finally:
            if tracer is not None:
                tracer.narrowing = None

    def _evaluate(self, step: Step, given: list[Any]) -> Any:
        op, converter = step.node.op, step.converter
        if op == MERGE:
            chosen = step.run(*given)
            is_placed = chosen is UNTAKEN or step.fold is not None
            return chosen if is_placed else self._operand(step, 1 if chosen is given[1] else 2, given)
        if any(x is UNTAKEN for x in given):
            return (UNTAKEN,) * len(step.node.outputs)
        if op == SWITCH:
            return step.run(*given)
        if op == "Shape":
            shape = given[0].shape[step.node.attributes.get("start", 0) : step.node.attributes.get("end")]
            return array_of((len(shape),), INT64, *shape)
        if op == "Size":
            return array_of((), INT64, given[0].size)
        symbolic = [place for place, x in enumerate(given) if isinstance(x, SymbolicArray)]
        if step.fold is not None and not any(isinstance(x, Matrix) for x in given):
            has_symbolic_shape = not set(symbolic).isdisjoint(converter.sizes)
            limit = MAX_FORMULAS if symbolic else MAX_HOST_WORK
            if step.decides_sizes or not (has_symbolic_shape or shape_arithmetic.work(step, given) > limit):
                results = shape_arithmetic.fold(step, given)
                if results is not None:
                    return results
            if op == "ConstantOfShape":
                return upload(self._engine, step.fold([])).expand(given[0].tolist())
        with entered(step.node.name):
            for place, x in enumerate(given):
                if place in converter.sizes:
                    given[place] = x if x is None or place in converter.either else x.tolist()
                elif place not in converter.either or (step.fold and converter.is_view) or _is_vector_of_formulas(x):
                    given[place] = self._operand(step, place, given)
            return step.run(*(_widened(x, converter, place) for place, x in enumerate(given)))

    def _operand(self, step: Step, place: int, given: Sequence[Any]) -> Any:
        """As a Matrix, or as a number where the converter takes one."""
        x, name, first = given[place], step.node.inputs[place], step.converter.numbers_from
        if x is None or isinstance(x, Matrix | list):
            return x
        if first is not None and place >= first and x.size == 1:
            # A number has no dtype and no axes, so another operand must bring both.
            for other in given:
                if isinstance(other, Matrix) and other.dtype.kind == x.dtype.kind and other.ndim >= x.ndim:
                    return x.item()
        if isinstance(x, SymbolicArray):
            return creation.matrix(list(x.elements), x.dtype, engine=self._engine).reshape(x.shape)
        uploaded = self._uploaded[name in self._constants]
        if name not in uploaded:
            uploaded[name] = upload(self._engine, x)
        return uploaded[name]


def _is_vector_of_formulas(x: Any) -> bool:
    return isinstance(x, SymbolicArray) and x.ndim > 0


def _widened(x: Any, converter: Converter, place: int) -> Any:
    """Converters work in float32. The precision pass takes the conversions of float16 out again."""
    if not (isinstance(x, Matrix) and is_half(x.dtype)):
        return x
    return x if x.dtype is BFLOAT16 and (converter.is_view or place in converter.as_stored) else x.astype(FLOAT32)
