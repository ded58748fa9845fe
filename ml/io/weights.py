"""Weights in safetensors files."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.spec import DTYPES, Array
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.ops.creation import matrix

__all__ = ["load_weights", "save_weights"]

VERSION_KEY, VERSION = "pumice_format", 1
# For each of the format's dtypes: how it is stored, and the Matrix dtype that holds all its values.
_READABLE = {
    "F16": ("<f2", "float16"), "BF16": ("<u2", "float32"), "F32": ("<f4", "float32"), "F64": ("<f8", "float64"),
    "I8": ("i1", "int32"), "I16": ("<i2", "int32"), "I32": ("<i4", "int32"), "I64": ("<i8", "int64"),
    "U8": ("u1", "uint8"), "U16": ("<u2", "int32"), "U32": ("<u4", "int64"), "BOOL": ("u1", "bool"),
}  # fmt: skip


def load_weights(
    path: str | os.PathLike[str], dtype: DTypeLike | None = None, *, engine: Engine | None = None
) -> dict[str, Matrix]:
    """The tensors of a safetensors file, by name. bfloat16 becomes float32; `dtype` converts all the floats."""
    import safetensors

    refuse_in_capture("load_weights")
    floats = None if dtype is None else arguments.as_dtype("load_weights", dtype)
    if floats is not None and floats.kind != "f":
        raise TypeError(f"load_weights: dtype must be a float dtype or None, not {floats}")
    shown, data = repr(os.fspath(path)), Path(path).read_bytes()
    try:
        tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise ValueError(f"load_weights: {shown} {_diagnosis(data)} ({error})") from None
    if (version := _metadata(data).get(VERSION_KEY, str(VERSION))) != str(VERSION):
        raise ValueError(
            f"load_weights: {shown} has format version {version}, and this Pumice reads {VERSION}. Upgrade Pumice."
        )
    for name, tensor in tensors.items():
        if tensor["dtype"] not in _READABLE:
            raise ValueError(
                f"load_weights: {name} in {shown} is {tensor['dtype']}; it must be one of {', '.join(_READABLE)}"
            )
    arrays = ((name, _decoded(tensors.pop(name))) for name in sorted(tensors))
    return {name: matrix(one, floats if one.dtype.kind == "f" else None, engine=engine) for name, one in arrays}


def _metadata(data: bytes) -> dict[str, str]:
    """The library gives it only for a file that it opens itself, which by then might be another one."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return dict(header.get("__metadata__") or {})


def _diagnosis(data: bytes) -> str:
    if data[8:9] == b"{":
        return "is damaged or cut short. Fetch or save it again."
    if data.startswith((b"PK", b"\x80")):
        return "is a PyTorch or pickle file. Convert it to safetensors."
    if data.startswith(b"version "):
        return "is a Git LFS pointer. Fetch the file itself with git lfs pull."
    return "is not a safetensors file." if data else "is empty."


def _decoded(tensor: Mapping[str, Any]) -> Array:
    stored, dtype = _READABLE[tensor["dtype"]]
    array = np.frombuffer(tensor["data"], stored).reshape(tensor["shape"])
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(dtype, copy=False)


def save_weights(state: Mapping[str, Matrix | Array], path: str | os.PathLike[str]) -> None:
    """Write Matrices or arrays, such as a `state_dict()`, to a safetensors file. It ends up whole or untouched."""
    import safetensors.numpy

    if not isinstance(state, Mapping):
        raise TypeError(f"save_weights: state must be a dict, such as model.state_dict(), not {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"save_weights: a name must be a string other than '__metadata__', not {name!r}")
        if not isinstance(value, Matrix | np.ndarray) or value.dtype not in DTYPES:
            raise TypeError(
                f"save_weights: {name} must be a Matrix or an array of {', '.join(map(str, DTYPES))}, "
                f"not {getattr(value, 'dtype', type(value).__name__)}"
            )
    arrays = {name: np.asarray(value, order="C") for name, value in state.items()}
    # Hugging Face's loaders refuse a file that has metadata but no "format"; the names and layouts are PyTorch's.
    _replace(path, safetensors.numpy.save(arrays, {"format": "pt", VERSION_KEY: str(VERSION)}))


def _replace(path: str | os.PathLike[str], data: bytes) -> None:
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".pumice-{os.urandom(8).hex()}.tmp")
    try:
        mode = target.stat().st_mode if target.exists() else None
        if mode is not None and not stat.S_ISREG(mode):  # a rename would replace the pipe or device
            target.write_bytes(data)
            return
        if mode is not None and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with temporary.open("xb") as file:
            if mode is not None:
                temporary.chmod(stat.S_IMODE(mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
