"""Checks what a model is given against what it declares."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pumice.engine.ir.dtypes import Format
from pumice.engine.ir.spec import FLOAT16, FLOAT32, Array, DType, Shape
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes it. A size is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: DType | None = field(repr=False)  # None if it is not one of ours
    has_rank: bool = field(repr=False)

    @property
    def is_sequence(self) -> bool:
        """Its value is then a list, and the shape and the dtype are those of each element."""
        return "seq(" in self.type

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional(")


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply it to a tensor, to each tensor of a sequence, or to nothing of an empty optional."""
    return None if value is None else list(map(function, value)) if type(value) is list else function(value)


def tensors(values: Sequence[Any]) -> list[Any]:
    """All those of the inputs, with those inside sequences."""
    return [x for value in values if value is not None for x in (value if type(value) is list else [value])]


def checked(check: Callable[[NodeArg, Any], Any], value: NodeArg, given: Any) -> Any:
    """What `check` makes of an input, or of each tensor in it."""
    if given is None and value.is_optional:
        return None
    if not value.is_sequence:
        return check(value, given)
    if not isinstance(given, list | tuple):
        raise TypeError(f"input {value.name!r} must be a list of {described(value)}, not {type(given).__name__}")
    return [check(value, one) for one in given]


def numpy_dtype(dtype: DType) -> DType:
    """The dtype of onnx's arrays of it. Those that NumPy lacks come from ml_dtypes, which onnx depends on."""
    if not isinstance(dtype, Format):
        return dtype
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, dtype.name))


def described(value: NodeArg) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in value.shape) if value.has_rank else "..."
    return f"{value.dtype}[{sizes}]"


def chosen_dtype(caller: str, dtype: Any) -> DType | None:
    """The floats that a model is asked to run in."""
    chosen = None if dtype is None else arguments.as_dtype(caller, dtype)
    if chosen is not None and chosen not in (FLOAT16, FLOAT32):
        raise ValueError(f"{caller}: dtype must be None, 'float16' or 'float32', not {dtype!r}")
    return chosen


def check_names(inputs: Sequence[NodeArg], given: Collection[str]) -> None:
    if len(given) == len(inputs) and all(value.name in given for value in inputs):
        return
    names = [value.name for value in inputs]
    problems = [f"there is no input {name!r}" for name in given if name not in names]
    problems += [f"input {one.name!r} is missing" for one in inputs if one.name not in given and not one.is_optional]
    if not problems:
        return
    expected = ", ".join(f"{value.name!r} {described(value)}" for value in inputs) or "no inputs"
    raise ValueError(f"{'; '.join(problems)}. The model takes {expected}.")


def check_shape(value: NodeArg, shape: Shape) -> None:
    if value.has_rank and (
        len(shape) != len(value.shape)
        or any(isinstance(size, int) and size != n for size, n in zip(value.shape, shape, strict=True))
    ):
        hint = " Add a batch axis with x[None]." if len(shape) + 1 == len(value.shape) else ""
        raise ValueError(f"input {value.name!r} must be {described(value)}, but has shape {shape}.{hint}")


def check_dtype(value: NodeArg, dtype: DType) -> None:
    if dtype != value.dtype:
        raise TypeError(
            f"input {value.name!r} must be {described(value)}, but is {dtype}. Convert with astype('{value.dtype}')."
        )


def as_matrix(name: str, given: Any, engine: Engine) -> Matrix:
    if not isinstance(given, Matrix):
        raise TypeError(
            f"input {name!r} must be a Matrix, not {type(given).__name__}. "
            "Make one with pm.matrix(...), or call run(None, {name: array})."
        )
    if given.engine is not engine:
        raise ValueError(f"input {name!r} is on {given.engine}, but the model is on {engine}")
    return given


def as_array(value: NodeArg, given: Any) -> Array:
    """Check an input. Lists and numbers are converted to its dtype, as in onnxruntime, but arrays must have it."""
    try:
        array = np.asarray(given)
        if type(given) in (list, tuple, bool, int, float) and value.dtype is not None:
            whole = array.dtype.kind in "biu" or not array.size
            if whole or (array.dtype.kind, value.dtype.kind) == ("f", "f"):
                array = np.array(given, numpy_dtype(value.dtype))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"input {value.name!r} must be an array of {described(value)}: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    check_dtype(value, array.dtype)
    check_shape(value, array.shape)
    return array


def as_output(value: NodeArg, result: Any, known: Mapping[int, Array] = {}) -> Any:
    """Read an output, unless its id is `known`. A float gets the dtype that the model declares."""

    def read(y: Any) -> Array:
        dtype = value.dtype if value.dtype is not None and value.dtype.kind == y.dtype.kind == "f" else y.dtype
        return np.asarray(known[id(y)] if id(y) in known else y.numpy(), numpy_dtype(dtype))

    return each(read, result)


def wanted_outputs(outputs: Sequence[NodeArg], output_names: Sequence[str] | None, input_feed: Any) -> Sequence[int]:
    """Check the arguments of `run`, and give the places of the outputs that it asks for."""
    if output_names is not None and not isinstance(output_names, list | tuple):
        raise TypeError(
            f"run: output_names must be a list of names or None, not {type(output_names).__name__}. "
            "Call run(None, {name: array})."
        )
    names = [value.name for value in outputs]
    if unknown := [name for name in output_names or () if name not in names]:
        raise ValueError(f"run: there is no output {unknown[0]!r}. The model gives {', '.join(map(repr, names))}.")
    if not isinstance(input_feed, Mapping):
        raise TypeError(f"run: input_feed must be a dict from input names to arrays, not {type(input_feed).__name__}")
    return [names.index(name) for name in output_names] if output_names else range(len(names))
