"""Importing these modules, which import the others, fills the table of operators."""

from pumice.ml.torch.aten import complex_numbers, gradients, layers, numbers, special, vision, windows

__all__ = ["complex_numbers", "gradients", "layers", "numbers", "special", "vision", "windows"]
