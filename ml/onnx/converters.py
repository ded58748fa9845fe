"""A converter does one kind of node with Pumice's operators.

It is a function whose positional parameters are the node's inputs and whose keywords are its attributes, so that an
attribute which a later opset turned into an input needs no second form. A `Literal` annotation lists the values that an
attribute may have. A parameter named `place` is given the node's Place.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from pumice.engine.ir.spec import Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import Graph, Node

Value: TypeAlias = Matrix | Array  # on the device, or on the host
Operand: TypeAlias = Matrix | float
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Context:
    """What a converter may need to know besides its inputs and attributes."""

    engine: Engine
    opset: int
    outputs: int
    floats: DType | None  # what every float dtype is replaced by

    def stored(self, dtype: DType) -> DType:
        return self.floats if self.floats is not None and dtype.kind == "f" else dtype

    def dtype(self, element_type: int) -> DType:
        return self.stored(ELEMENT_TYPES[element_type])


@dataclass(frozen=True)
class Converter:
    run: Callable[..., Any]
    # Inputs that decide sizes. They arrive as Python numbers and lists, and cut the graph if they depend on data.
    sizes: tuple[int, ...] = ()
    # Inputs that arrive as Values, wherever they are, and as arrays if they are sizes too.
    either: tuple[int, ...] = ()
    # All others arrive as Matrices, but from this input on, a host value of one element may arrive as a number.
    numbers_from: int | None = None
    # The same in NumPy, for shape arithmetic and constants, and how many elements it would compute.
    fold: Callable[..., Any] | None = None
    work: Callable[..., int] | None = None
    # Under dtype="float16": narrow its inputs, widen them, leave them, or widen only where they are mixed.
    precision: Literal["half", "full", "own", "follow"] = "follow"
    random: bool = False
    refuses: Callable[[Node, Graph], str | None] | None = None  # says what is not supported about a node

    def bound(self, function: Callable[..., Any], node: Node, place: Context) -> Callable[..., Any]:
        wanted = parameters(function)
        keywords = {name: value for name, value in (*node.attributes.items(), ("context", place)) if name in wanted}
        return functools.partial(function, **keywords) if keywords else function


CONVERTERS: dict[str, Converter] = {}


@functools.cache
def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def converts(op: str, **details: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS[op] = Converter(function, **details)
        return function

    return register


def shows(op: str, sizes: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """For a converter that makes a view of its first input, and does so for arrays and Matrices alike."""
    return lambda function: converts(op, sizes=sizes, either=(0,), fold=function, precision="own")(function)
