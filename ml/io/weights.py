"""Weights in safetensors files."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from pumice.engine.ir.dtypes import BFLOAT16, decoded, dtype_of, encoded
from pumice.engine.ir.spec import DTYPES, Array
from pumice.engine.runtime.engine import Engine
from pumice.ml.core import arguments
from pumice.ml.core.matrix import Matrix
from pumice.ml.core.state import refuse_in_capture
from pumice.ml.io.files import atomic_write
from pumice.ml.ops.creation import matrix

__all__ = ["load_weights", "save_weights"]

VERSION_KEY, VERSION = "pumice_format", 1
# For each of the format's dtypes: how it is stored, and the Matrix dtype that holds all its values.
_READABLE = {
    "F16": ("<f2", "float16"), "BF16": ("<u2", "float32"), "F32": ("<f4", "float32"), "F64": ("<f8", "float64"),
    "I8": ("i1", "int32"), "I16": ("<i2", "int32"), "I32": ("<i4", "int32"), "I64": ("<i8", "int64"),
    "U8": ("u1", "uint8"), "U16": ("<u2", "int32"), "U32": ("<u4", "int64"), "U64": ("<u8", "uint64"),
    "BOOL": ("u1", "bool"),
}  # fmt: skip


def load_weights(
    path: str | os.PathLike[str], dtype: DTypeLike | None = None, *, engine: Engine | None = None
) -> dict[str, Matrix]:
    """The tensors of a safetensors file, by name. bfloat16 becomes float32; `dtype` converts all the floats."""
    refuse_in_capture("load_weights")
    floats = None if dtype is None else arguments.as_dtype("load_weights", dtype)
    if floats is not None and floats.kind != "f":
        raise TypeError(f"load_weights: dtype must be a float dtype or None, not {floats}")
    with opened("load_weights", path) as (_, names, read):
        arrays = ((name, read(name)) for name in names)
        return {name: matrix(one, floats if one.dtype.kind == "f" else None, engine=engine) for name, one in arrays}


@contextlib.contextmanager
def opened(
    caller: str, path: str | os.PathLike[str]
) -> Iterator[tuple[dict[str, str], list[str], Callable[[str], Array]]]:
    """A file's metadata, the names of its tensors, and a function that reads one."""
    import safetensors

    shown = repr(os.fspath(path))
    with open(path, "rb") as file:
        # The library checks the file. It cannot give bfloat16 to NumPy, so the tensors are read here, one at a time.
        try:
            with safetensors.safe_open(path, "numpy") as checked:  # type: ignore[no-untyped-call, unused-ignore]
                metadata = checked.metadata() or {}
        except safetensors.SafetensorError as error:
            raise ValueError(f"{caller}: {shown} {_diagnosis(file.read(16))} ({error})") from None
        if (version := metadata.get(VERSION_KEY, str(VERSION))) != str(VERSION):
            raise ValueError(
                f"{caller}: {shown} has format version {version}, and this Pumice reads {VERSION}. Upgrade Pumice."
            )
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _READABLE:
                raise ValueError(
                    f"{caller}: {name} in {shown} is {entry['dtype']}; it must be one of {', '.join(_READABLE)}"
                )
        data_start = file.tell()
        yield metadata, sorted(header), lambda name: _read_tensor(file, data_start, header[name])


def _diagnosis(data: bytes) -> str:
    """Say what is wrong with a file that begins with these bytes."""
    if data[8:9] == b"{":
        return "is damaged or cut short. Fetch or save it again."
    if data.startswith((b"PK", b"\x80")):
        return "is a PyTorch or pickle file. Convert it to safetensors."
    if data.startswith(b"version "):
        return "is a Git LFS pointer. Fetch the file itself with git lfs pull."
    return "is not a safetensors file." if data else "is empty."


def _read_tensor(file: BinaryIO, data_start: int, entry: Mapping[str, Any]) -> Array:
    (stored, dtype), (begin, end) = _READABLE[entry["dtype"]], entry["data_offsets"]
    file.seek(data_start + begin)
    array = np.frombuffer(file.read(end - begin), stored).reshape(entry["shape"])
    return decoded(array, BFLOAT16) if entry["dtype"] == "BF16" else array.astype(dtype, copy=False)


def save_weights(state: Mapping[str, Matrix | Array], path: str | os.PathLike[str]) -> None:
    """Write Matrices or arrays, such as a `state_dict()`, to a safetensors file. It ends up whole or untouched."""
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
    write(state, path, {})


def write(state: Mapping[str, Matrix | Array], path: str | os.PathLike[str], metadata: Mapping[str, str]) -> None:
    """The library cannot take bfloat16 from NumPy, and would hold all tensors on the host twice."""
    # Hugging Face's loaders refuse a file that has metadata but no "format"; the names and layouts are PyTorch's.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", VERSION_KEY: str(VERSION), **metadata}}
    names, end = sorted(state, key=lambda name: (-state[name].dtype.itemsize, name)), 0  # which aligns each tensor
    for name in names:
        dtype, start = dtype_of(x := state[name]), end
        code = {"bool": "BOOL", "bfloat16": "BF16"}.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
        end += x.size * dtype.itemsize
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for x in map(state.__getitem__, names):
            file.write(encoded(np.asarray(x), dtype_of(x)).tobytes())
