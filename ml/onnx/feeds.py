"""Checks what a model is given against what its file declares."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array, DType, Shape
from pumice.ml.onnx.graph import Graph, NodeArg

_KEEP_VALUES = ("Reshape", "Unsqueeze", "Squeeze", "Flatten", "Transpose", "Cast")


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
    """Lists and numbers take the input's dtype, as in onnxruntime. Arrays must have it."""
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


def index_limits(graph: Graph) -> list[tuple[int, int, str]]:
    """For each input that looks up rows of a constant: its number, how many rows there are, and the node."""
    origins = {value.name: i for i, value in enumerate(graph.inputs) if value.dtype and value.dtype.kind == "i"}
    limits = []
    for node in graph.nodes:
        if node.op in _KEEP_VALUES and node.inputs[0] in origins and node.attributes.get("to", 7) in (6, 7):
            origins[node.outputs[0]] = origins[node.inputs[0]]
        elif node.op == "Gather" and node.inputs[0] in graph.constants and node.inputs[1] in origins:
            shape, axis = graph.constants[node.inputs[0]].shape, node.attributes.get("axis", 0)
            if -len(shape) <= axis < len(shape):
                limits.append((origins[node.inputs[1]], shape[axis], node.name))
    return limits


def check_indices(value: NodeArg, array: Array, rows: int, node: str) -> None:
    for extreme in (array.min(), array.max()) if array.size else ():
        if not -rows <= extreme < rows:
            raise ValueError(
                f"input {value.name!r} holds {extreme}, but node {node!r} looks it up among {rows:,} entries. "
                f"Values must be from {-rows} to {rows - 1}."
            )
