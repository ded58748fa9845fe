"""Checks what a model is given against what its file declares."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array, DType, Shape
from pumice.ml.onnx.graph import NodeArg


def described(value: NodeArg) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in value.shape) if value.has_rank else "..."
    return f"{value.dtype}[{sizes}]"


def check_names(inputs: Sequence[NodeArg], given: Collection[str]) -> None:
    if len(given) == len(inputs) and all(value.name in given for value in inputs):
        return
    names = [value.name for value in inputs]
    problems = [f"there is no input {name!r}" for name in given if name not in names]
    problems += [f"input {name!r} is missing" for name in names if name not in given]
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


def as_array(value: NodeArg, given: Any) -> Array:
    """Check an input. Lists and numbers are converted to its dtype, as in onnxruntime, but arrays must have it."""
    try:
        array = np.asarray(given)
        if type(given) in (list, tuple, bool, int, float) and value.dtype is not None:
            whole = array.dtype.kind in "biu" or not array.size
            if whole or (array.dtype.kind, value.dtype.kind) == ("f", "f"):
                array = np.array(given, value.dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"input {value.name!r} must be an array of {described(value)}: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    check_dtype(value, array.dtype)
    check_shape(value, array.shape)
    return array
