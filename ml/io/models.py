"""Whole models in files: an ONNX model as ONNX, and a converted PyTorch module as safetensors with a description."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from pumice.engine.ir.spec import FLOAT32
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.io import weights
from pumice.ml.io.files import atomic_write
from pumice.ml.onnx import load_onnx
from pumice.ml.ops.creation import chosen_engine

if TYPE_CHECKING:
    from pumice.ml.onnx.model import OnnxModel
    from pumice.ml.torch.model import TorchModel

__all__ = ["load_model", "save_model"]

VERSION_KEY, VERSION = "pumice_model_format", 1
_TEXT, _CHECKSUM = "pumice_model", "pumice_model_crc32"


def save_model(model: OnnxModel | TorchModel, path: str | os.PathLike[str]) -> None:
    """Write a model from `load_onnx` or `from_torch`, with its weights as they are now.

    The first becomes an ONNX file with the original's nodes, names and dtypes. Past 2 GiB, its tensors go into a second
    file, named `path` plus ".data". The second becomes one file for `load_model`, such as "model.pumice".
    """
    refuse_in_capture("save_model")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save_model: path must be a file's path, not {type(path).__name__}. The model comes first.")
    if hasattr(type(model), "_template"):
        return _save_onnx(model, Path(path))  # type: ignore[arg-type]
    from pumice.ml.torch import stored
    from pumice.ml.torch.model import TorchModel

    if not isinstance(model, TorchModel):
        raise TypeError(
            f"save_model: model must come from load_onnx or from_torch, but is a {type(model).__name__}. "
            "For any other, save its state_dict() with save_weights."
        )
    if Path(path).suffix.lower() == ".onnx":
        raise ValueError(f"save_model: {str(path)!r} would not be an ONNX file, for this model. End it in .pumice.")
    data, arrays = stored.described(model)
    text = json.dumps(data, separators=(",", ":"))
    return weights.write(arrays, path, {VERSION_KEY: str(VERSION), _TEXT: text, _CHECKSUM: _checksum(text)})


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _save_onnx(model: OnnxModel, path: Path) -> None:
    if model._template is None:
        raise ValueError(
            "save_model: this model was pickled by Pumice 0.1, which did not keep its file. "
            "Load that file with load_onnx, and give the result this model's state_dict()."
        )
    data, pieces = model._template.filled(model.state_dict(), data_name := f"{path.name}.data")
    with atomic_write(path) as file:
        file.write(data)
        if pieces:
            with atomic_write(path.with_name(data_name)) as external:
                external.writelines(pieces)


def load_model(
    path: str | os.PathLike[str], dtype: DTypeLike | None = None, engine: Engine | None = None
) -> OnnxModel | TorchModel:
    """Load what `save_model` wrote, or any ONNX file. It needs no PyTorch, and runs no code from the file.

    `dtype` is as in `load_onnx`. A converted module keeps the one that `from_torch` was given.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"load_model: path must be a file's path, not {type(path).__name__}")
    with open(path, "rb") as file:
        start = file.read(16)
    # Safetensors starts with a header's length in 8 bytes, and ONNX with a byte of 8. Else the name picks the error.
    is_safetensors, is_onnx = start[8:9] == b"{" and not any(start[4:8]), start[:1] == b"\x08"
    is_module = is_safetensors or (Path(path).suffix == ".pumice" and not is_onnx)
    return _load_module(path, dtype, engine) if is_module else load_onnx(path, dtype, engine)


def _load_module(path: str | os.PathLike[str], dtype: DTypeLike | None, engine: Engine | None) -> TorchModel:
    from pumice.ml.torch import stored

    refuse_in_capture("load_model")
    engine = chosen_engine(engine, "load_model: engine")
    subject = f"load_model: {os.fspath(path)!r}"
    with weights.opened("load_model", path) as (metadata, _, read):
        if VERSION_KEY not in metadata:
            raise ValueError(f"{subject} has weights, but no model. Read it with load_weights.")
        if (version := metadata[VERSION_KEY]) != str(VERSION):
            raise ValueError(
                f"{subject} has format version {version!a}, and this Pumice reads {VERSION}. Upgrade Pumice."
            )
        try:
            if _checksum(metadata[_TEXT]) != metadata[_CHECKSUM]:
                raise ValueError("its description does not match its checksum")
            model = stored.restored(json.loads(metadata[_TEXT]), read, engine)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            problem = f"it lacks {ascii(error.args[0])[:80]}" if isinstance(error, KeyError) else str(error)[:300]
            raise ValueError(f"{subject} is damaged or was edited: {problem}. Fetch or save it again.") from None
    own = FLOAT32 if model._dtype is None else model._dtype
    if dtype is not None and (chosen := arguments.as_dtype("load_model", dtype)) != own:
        raise ValueError(f"{subject} cannot change its dtype. Convert the module with from_torch(dtype='{chosen}').")
    return model
