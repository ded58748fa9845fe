"""Loads the onnx package's protobuf classes without the rest of it.

Importing the whole package can take longer than loading and running a model, and most files need none of the rest.
"""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _generated_module() -> Any:
    if sys.modules.get("onnx") is None and (package := importlib.util.find_spec("onnx")) and package.origin:
        path = Path(package.origin).with_name("onnx_ml_pb2.py")
        spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
        if path.is_file() and spec and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto, ValueInfoProto
else:
    _module = _generated_module()
    AttributeProto, ModelProto = _module.AttributeProto, _module.ModelProto
    TensorProto, ValueInfoProto = _module.TensorProto, _module.ValueInfoProto

__all__ = ["AttributeProto", "ModelProto", "TensorProto", "ValueInfoProto"]
