"""Runs ONNX models. A file is read (files, graph), checked (support), simplified (simplify, patterns), cut into
stages (schedule), and run by the converters in nodes/ (steps, program). A shape that repeats is captured
(replays), and the others run from templates (templates, varying)."""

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
