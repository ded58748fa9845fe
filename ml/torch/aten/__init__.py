"""Importing these modules fills the table of operators."""

from pumice.ml.torch.aten import complex_numbers, layers, numbers, vision, windows

__all__ = ["complex_numbers", "layers", "numbers", "vision", "windows"]  # which import the others
