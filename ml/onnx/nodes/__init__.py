"""The converters, by family. Importing the package registers those that most models use."""

import importlib
from collections.abc import Iterable

from pumice.ml.onnx.converters import CONVERTERS
from pumice.ml.onnx.nodes import (  # noqa: F401
    casts,
    elementwise,
    indexing,
    layers,
    losses,
    ordering,
    pools,
    randomness,
    reductions,
    sampling,
    shapes,
    signals,
    windows,
)

_RARE = ("attention", "codes", "control", "microsoft", "mixers", "qlinear", "quantized", "recurrent")


def register(operators: Iterable[str] | None = None) -> None:
    """Register the other families too, unless these operators need none of them."""
    if operators is None or not all(map(CONVERTERS.__contains__, operators)):
        for family in _RARE:
            importlib.import_module(f"{__name__}.{family}")
