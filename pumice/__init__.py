"""Pumice runs and trains convolutional networks on any GPU, through Vulkan. What `__all__` lists is public."""

import importlib
import importlib.util
import pkgutil

from pumice.engine.devices import devices
from pumice.engine.engine import Engine, default_engine
from pumice.engine.errors import CaptureError, DeviceLostError, NoDriverError, OutOfMemoryError
from pumice.ml import ops as _ops
from pumice.ml.autograd import no_grad
from pumice.ml.capture import capture
from pumice.ml.matrix import Matrix
from pumice.shaders.shaderc import ShaderError

__version__ = "0.1.0"
__all__ = [
    "CaptureError", "DeviceLostError", "Engine", "Matrix", "NoDriverError", "OutOfMemoryError", "ShaderError",
    "capture", "default_engine", "devices", "no_grad",
]  # fmt: skip

_families = [f"pumice.ml.ops.{module.name}" for module in pkgutil.iter_modules(_ops.__path__)]
_features = ["ml.weights", "ml.onnx", "ml.tiled", "ml.custom", "ml.from_torch", "tracing"]
for _name in (*_families, *(f"pumice.{name}" for name in _features)):
    if importlib.util.find_spec(_name):
        _module = importlib.import_module(_name)
        globals().update({name: getattr(_module, name) for name in getattr(_module, "__all__", ())})
        __all__ += getattr(_module, "__all__", ())
for _name in ("nn", "optim"):
    if importlib.util.find_spec(f"pumice.ml.{_name}"):
        globals()[_name] = importlib.import_module(f"pumice.ml.{_name}")
        __all__ += [_name]
