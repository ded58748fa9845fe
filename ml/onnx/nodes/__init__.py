"""The converters, by family. Importing the package registers them."""

from pumice.ml.onnx.nodes import (  # noqa: F401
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
