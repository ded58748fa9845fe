"""Reads a model's file and its external data, and refuses what is damaged or points elsewhere."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from pumice.engine.ir.dtypes import named
from pumice.engine.ir.spec import Array, DType, ceil_divide
from pumice.ml.models.feeds import numpy_dtype
from pumice.ml.onnx.messages import ModelProto, TensorProto

# By their numbers in TensorProto.DataType, since older onnx releases lack the later names.
_NAMES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz",
    19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu",
    25: "uint2", 26: "int2",
}  # fmt: skip
ELEMENT_TYPES: dict[int, DType] = {number: named(name) for number, name in _NAMES.items()}
_NARROW_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2}  # A file packs these, and an array has a byte for each.
_LFS_POINTER = b"version https://git-lfs"
_PULL = "is a Git LFS pointer, not the data. Fetch it with `git lfs pull`."


def _dtype_of(tensor: TensorProto) -> DType:
    if tensor.data_type in ELEMENT_TYPES:
        return numpy_dtype(ELEMENT_TYPES[tensor.data_type])
    from onnx.helper import tensor_dtype_to_np_dtype

    return np.dtype(tensor_dtype_to_np_dtype(tensor.data_type))


class ModelFile:
    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        if not isinstance(source, str | os.PathLike | bytes):
            raise TypeError(f"load_onnx: path must be a file's path or its bytes, not {type(source).__name__}")
        self.path = None if isinstance(source, bytes) else Path(source)
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        if not data:
            raise self.error("it is empty")
        if data.startswith(_LFS_POINTER):
            raise self.error(f"it {_PULL}")
        self.proto = ModelProto()
        try:
            self.proto.ParseFromString(data)
            # The opsets come last, so a file that was cut between two fields lacks them.
            whole = self.proto.HasField("graph") and len(self.proto.opset_import) > 0
        except DecodeError:
            whole = False
        if not whole:
            raise self.error(
                f"its {len(data):,} bytes are truncated, damaged or not an ONNX model. Download or export it again."
            )

    def error(self, problem: str) -> ValueError:
        return ValueError(f"cannot load {'the model' if self.path is None else repr(str(self.path))}: {problem}")

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._external(tensor)
        try:
            if tensor.data_type in ELEMENT_TYPES.keys() - _NARROW_BITS and tensor.HasField("raw_data"):
                return np.frombuffer(tensor.raw_data, _dtype_of(tensor)).reshape(tuple(tensor.dims))
            from onnx.numpy_helper import to_array

            return to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise self.error(f"tensor {tensor.name!r} of shape {list(tensor.dims)} is damaged ({error})") from None

    def _external(self, tensor: TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"the external data of {tensor.name!r}, {location!r},"
        path = self._beside(location, subject)
        try:
            dtype = _dtype_of(tensor)
            bits = _NARROW_BITS.get(tensor.data_type, 8 * dtype.itemsize)
            size = ceil_divide(int(np.prod(tensor.dims, dtype=object)) * bits, 8)
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        except (ValueError, KeyError):
            raise self.error(f"{subject} is described wrongly: {entries}") from None
        if offset < 0 or length != size or min(tensor.dims, default=0) < 0:
            raise self.error(f"{subject} is {length:,} bytes at {offset:,}, but {dtype}{list(tensor.dims)} is {size:,}")
        with open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise self.error(f"{subject} {_PULL}")
            if offset + size > (present := os.fstat(file.fileno()).st_size):
                raise self.error(f"{subject} is truncated: it has {present:,} bytes, and {offset + size:,} are needed")
            file.seek(offset)
            if bits < 8:
                return self.array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=file.read(size)))
            return np.fromfile(file, dtype, size // dtype.itemsize).reshape(tuple(tensor.dims))

    def _beside(self, location: str, subject: str) -> Path:
        if self.path is None:
            raise self.error(f"{subject} cannot be found from bytes. Give the model's path.")
        outside = self.error(f"{subject} points outside the model's folder. Keep the data beside the model.")
        if os.path.isabs(location) or "\0" in location or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise outside
        path = Path(os.path.realpath(self.path.parent / location))
        # A download cache links both the model and its data to files that lie together in another folder.
        linked_together = path.parent == self.path.resolve().parent
        if not (path.is_relative_to(self.path.parent.resolve()) or linked_together):
            raise outside
        if not path.is_file():
            raise self.error(f"{subject} is missing. Copy it into the model's folder.")
        return path
