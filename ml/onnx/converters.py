"""A converter does one kind of node with Pumice's operators.

It is a function whose positional parameters are the node's inputs and whose keywords are its attributes, so that an
attribute which a later opset turned into an input needs no second form. A `Literal` annotation lists the values that an
attribute may have. A parameter named `context` is given the node's Context. One named `attributes` is given
those that several kinds of node share, as the dataclass that it is annotated with.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pumice.engine.ir.dtypes import BFLOAT16
from pumice.engine.ir.spec import FLOAT32, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.files import ELEMENT_TYPES
from pumice.ml.onnx.graph import OnnxGraph, OnnxNode

Value: TypeAlias = Matrix | Array  # on the device, or on the host
Operand: TypeAlias = Matrix | float
Function = TypeVar("Function", bound=Callable[..., Any])
UNTAKEN = object()  # in place of each value on the side of an If that its condition has not chosen


def is_real(dtype: DType) -> bool:
    """Whether a Matrix's or an array's dtype is a float that models compute in, and not a code of a byte."""
    return dtype.itemsize > 1 and (dtype.kind == "f" or (dtype.kind == "V" and dtype == BFLOAT16))


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_real(dtype)


@dataclass(frozen=True)
class Context:
    """What a converter may need to know besides its inputs and attributes."""

    engine: Engine
    opset: int
    outputs: int
    precision: DType | None  # load_onnx's dtype
    omitted: frozenset[int] = frozenset()  # the outputs that have no name, and so need no value

    def stored(self, dtype: DType) -> DType:
        """Of a model's input or output that the file declares so."""
        return FLOAT32 if self.precision is not None and is_real(dtype) else dtype

    def traced(self, dtype: DType) -> DType:
        """Of any other value. Float16 is brought back by the precision pass, where it is safe."""
        return FLOAT32 if is_half(dtype) else self.stored(dtype)

    def dtype(self, element_type: int) -> DType:
        return self.traced(ELEMENT_TYPES[element_type])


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
    as_stored: tuple[int, ...] = ()  # inputs that it reads in bfloat16, with no copy in float32
    is_view: bool = False  # its results show elements of its first input
    random: bool = False
    keeps_float32: bool = False  # ONNX defines it so, even for float16 inputs
    refuses: Callable[[OnnxNode, OnnxGraph], str | None] | None = None  # says what is not supported about a node

    def bound(self, function: Callable[..., Any], node: OnnxNode, context: Context) -> Callable[..., Any]:
        given, wanted = {**node.attributes, "context": context}, _signature(function)
        if "attributes" in wanted:
            given["attributes"] = self.bound(wanted["attributes"].annotation, node, context)()
        keywords = {name: value for name, value in given.items() if name in wanted}
        return functools.partial(function, **keywords) if keywords else function

    def with_lists(self, given: Sequence[Any]) -> list[Any]:
        """The inputs of `fold` and `work`, from host arrays."""
        lists = set(self.sizes) - set(self.either)
        return [x.tolist() if place in lists and x is not None else x for place, x in enumerate(given)]


@dataclass(eq=False, slots=True)
class Step:
    """A node with its converter, whose functions have been given the node's attributes."""

    node: OnnxNode
    converter: Converter
    run: Callable[..., Any]
    fold: Callable[..., Any] | None = None  # if the inputs follow from sizes and constants
    decides_sizes: bool = False  # so its results must stay on the host
    may_narrow: bool = False
    frees: tuple[str, ...] = ()  # the values that no later node reads


CONVERTERS: dict[str, Converter] = {}


def upload(engine: Engine, array: Array) -> Matrix:
    """What the host has only broadcast is broadcast on the device too."""
    array = np.asarray(array)
    if array.size > 1 and 0 in array.strides:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        return Matrix(engine.upload(distinct).broadcast(array.shape))
    is_laid_out = array.itemsize == 1 and not array.flags.c_contiguous  # as ml/onnx/integers.py leaves a weight
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis]) if is_laid_out else None
    return Matrix(engine.upload(array, order))


@functools.cache
def _signature(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A converter's parameters, with the fields of `attributes` in its place."""
    own = dict(_signature(function))
    shared = own.pop("attributes", None)
    return {**own, **_signature(shared.annotation)} if shared else own


def converts(op: str, **details: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS[op] = Converter(function, **details)
        return function

    return register


def shows(op: str, sizes: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """For a converter that makes a view of its first input, and does so for arrays and Matrices alike."""
    return lambda function: converts(op, sizes=sizes, either=(0,), fold=function, is_view=True)(function)
