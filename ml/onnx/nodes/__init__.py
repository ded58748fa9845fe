"""The converters, by family. Importing the package registers them."""

from pumice.ml.onnx.nodes import (  # noqa: F401
    attention,
    control,
    elementwise,
    indexing,
    layers,
    losses,
    microsoft,
    ordering,
    pools,
    quantized,
    randomness,
    recurrent,
    reductions,
    sampling,
    shapes,
    signals,
    windows,
)
