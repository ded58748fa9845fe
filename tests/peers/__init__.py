"""PyTorch's counterparts of operators whose names or arguments differ, one module for each family."""
