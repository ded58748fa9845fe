"""The converters, by family. Importing the package registers them."""

from pumice.ml.onnx.nodes import elementwise, indexing, layers, reductions, shapes, windows

__all__ = ["elementwise", "indexing", "layers", "reductions", "shapes", "windows"]
