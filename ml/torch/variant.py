"""What one export of a module gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pumice.engine.ir.spec import DType
from pumice.ml.models.feeds import NodeArg
from pumice.ml.torch.conditions import Conditions
from pumice.ml.torch.graph import TorchGraph


@dataclass(eq=False)
class Variant:
    """The module's graph for one mode, one layout of the arguments, and the sizes that meet its conditions."""

    modes: tuple[bool, ...]  # `training`, of each submodule
    layout: Any  # of a dict from the arguments' names to their values
    positional: int  # how many of them were given in order
    inputs: list[NodeArg]
    conditions: Conditions
    graph: TorchGraph
    slots: list[int]  # of the inputs
    weights: dict[int, str]  # the name of the parameter or buffer in each other slot
    dtypes: dict[int, DType]  # in which the graph takes its inputs, weights and constants
    results: Any  # the layout of the result, and of a dict with the arguments that the call has changed
    outputs: dict[int, NodeArg]  # the tensors in the result, by their places among the graph's results
