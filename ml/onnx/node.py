"""A node of a model, as plain Python."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class OnnxNode:
    """An optional input or output that is left out has the name ""."""

    op: str  # with its domain in front, if that is not ONNX's own; the importer's own have "pumice." there
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
