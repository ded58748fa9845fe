"""Keeps a model's file without its weights, so that it can be written again with the weights as they are by then."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Array
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.files import ModelFile
from pumice.ml.onnx.graph import OnnxGraph
from pumice.ml.onnx.messages import ModelProto, TensorProto

MAX_BYTES = 2**31 - 2**20  # Protobuf takes 2 GiB. A larger model keeps its tensors in a second file.
_SMALL = 1024  # bytes. Such a tensor always stays in the model's own file, where shape inference looks for it.
_ALIGNMENT = 1 << 16  # of external data, so that it can be mapped on every system
_DATA = "raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "external_data"
_MARK = "pumice"  # the key of the external_data entry that numbers a tensor which was taken out


@dataclass(frozen=True)
class Template:
    """A file whose weights and large tensors have been taken out."""

    model: bytes
    taken: list[str | Array]  # a weight's name, or the array of a constant, which the running model mostly shares

    def filled(self, weights: Mapping[str, Matrix], data_name: str) -> tuple[bytes, list[bytes]]:
        """The file, and the pieces of its external data under that name. A model that fits one file has none."""
        from onnx.helper import tensor_dtype_to_np_dtype
        from onnx.numpy_helper import from_array

        model, data, unsaved = ModelProto.FromString(self.model), [], set(weights)
        for message in _messages(model.graph):
            if isinstance(message, TensorProto):
                if [entry.key for entry in message.external_data] == [_MARK]:
                    dtype = tensor_dtype_to_np_dtype(message.data_type)
                    if isinstance(source := self.taken[int(message.external_data.pop().value)], str):
                        unsaved.discard(source)
                        source = _values(source, weights[source], dtype)
                    data.append((message, from_array(source.astype(dtype, copy=False)).raw_data))
            elif message.op_type == "Constant" and message.output[0] in weights and message.attribute[0].floats:
                unsaved.discard(name := message.output[0])
                message.attribute[0].floats[:] = _values(name, weights[name], np.float32).tolist()
        if unsaved:
            raise ValueError(
                f"save_model: the file has no tensor for the weight {min(unsaved)!r}. Use pm.save_weights."
            )
        fits, pieces, end = len(self.model) + sum(len(raw) + 8 for _, raw in data) <= MAX_BYTES, list[bytes](), 0
        for tensor, raw in data:
            if fits or len(raw) <= _SMALL:
                tensor.raw_data = raw
                continue
            pieces += bytes(-end % _ALIGNMENT), raw
            end += len(pieces[-2]) + len(raw)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", data_name), ("offset", end - len(raw)), ("length", len(raw)):
                tensor.external_data.add(key=key, value=str(value))
        return model.SerializeToString(), pieces


class SourceFile(ModelFile):
    """Notes which array each of its tensors was read into."""

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        super().__init__(source)
        self._read: list[tuple[TensorProto, Array]] = []

    def array(self, tensor: TensorProto) -> Array:
        self._read.append((tensor, array := super().array(tensor)))
        return array

    def template(self, graph: OnnxGraph) -> Template:
        """The graph's weights must still be the arrays that were read. This empties the file's own tensors."""
        names, taken = {id(graph.constants[name]): name for name in graph.weights}, list[str | Array]()
        for tensor, array in self._read:
            is_large = array.nbytes > _SMALL and tensor.data_type != TensorProto.STRING
            if id(array) in names or is_large or tensor.data_location == TensorProto.EXTERNAL:
                for field in (*_DATA, "data_location"):
                    tensor.ClearField(field)
                tensor.external_data.add(key=_MARK, value=str(len(taken)))
                taken.append(names.get(id(array), array))
        return Template(self.proto.SerializeToString(), taken)


def _messages(graph: Any) -> Iterator[Any]:
    """The tensors and the nodes of a GraphProto, and of the graphs inside it."""
    yield from graph.initializer
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _messages(attribute.g)


def _values(name: str, weight: Matrix, dtype: Any) -> Array:
    """In the dtype that the file has for it."""
    with np.errstate(over="ignore"):
        values = (exact := weight.numpy()).astype(dtype, copy=False)
    if values is not exact and (lost := np.isfinite(exact) & ~np.isfinite(values)).any():
        raise ValueError(
            f"save_model: the weight {name!r} has grown to {exact[lost][0]}, but is {values.dtype} in the model's "
            "file, which cannot hold that. Use pm.save_weights, or start from a float32 file."
        )
    return values
