"""Lowering that several operators share: the Python side of the shader families."""
