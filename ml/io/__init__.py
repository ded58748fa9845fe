"""Weights files, and models from PyTorch."""
