"""The front end for ONNX files.

A file is read (files, graph), checked (support), folded (folding) and cut where a size depends on data (stages). Each
stage is a Python function (program) that calls the converters in nodes/ (interpreter), and is compiled like any other.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from pumice.engine.runtime.engine import Engine

if TYPE_CHECKING:
    from pumice.ml.onnx.model import OnnxModel

__all__ = ["load_onnx"]


def load_onnx(
    path: str | os.PathLike[str] | bytes, dtype: DTypeLike | None = None, engine: Engine | None = None
) -> OnnxModel:
    """Load an ONNX file, or the bytes of one.

    The model has onnxruntime's `run`, `get_inputs` and `get_outputs`. It is also a module: call it on Matrices, and
    train its `parameters()`. `dtype="float16"` runs a float32 model's convolutions and products in float16, and
    `dtype="float32"` runs any model in float32. Inputs and outputs keep the dtypes that the file declares.
    """
    try:
        from pumice.ml.onnx import messages  # noqa: F401
    except ImportError as error:
        raise ImportError(f"load_onnx needs the onnx package ({error}). Run: pip install 'pumice[onnx]'") from None
    from pumice.ml.onnx.model import OnnxModel

    return OnnxModel(path, dtype, engine)
