def hardsigmoid(x):
    """PyTorch's own backward multiplies by a float32 sixth, even in float64."""
    return (x + 3).clamp(0, 6) / 6
