"""Checks that several converters share. Those of attributes refuse a node that is not valid at load."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from pumice.ml.onnx.graph import OnnxGraph, OnnxNode

Number = TypeVar("Number")


def only(value: Number | list[Number]) -> Number:
    """Exporters write a scalar with no axes or with one."""
    if not isinstance(value, list):
        return value
    if len(value) != 1:
        raise ValueError(f"expected one number, not {value}")
    return value[0]


def not_positive(*names: str) -> Callable[[OnnxNode, OnnxGraph], str | None]:
    def check(node: OnnxNode, graph: OnnxGraph) -> str | None:
        wrong = (name for name in names if np.min(node.attributes.get(name, 1), initial=1) < 1)
        return next((f"with {name}={node.attributes[name]}, which must be positive" for name in wrong), None)

    return check


def bad_window(node: OnnxNode, graph: OnnxGraph) -> str | None:
    lists = {name: node.attributes.get(name) for name in ("kernel_shape", "strides", "dilations", "pads")}
    if len({len(sizes) / (2 if name == "pads" else 1) for name, sizes in lists.items() if sizes}) > 1:
        given = ", ".join(f"{name}={sizes}" for name, sizes in lists.items() if sizes)
        return f"with {given}, which are for different numbers of axes"
    return not_positive("kernel_shape", "strides", "dilations", "group", "offset_group", "p")(node, graph)
