import torch


def bit_cast(x, dtype):
    return (x.float() if x.is_floating_point() else x).view(getattr(torch, dtype))
