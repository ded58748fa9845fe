import torch


def arange(start, step, count, dtype):
    return start + step * torch.arange(count, dtype=torch.int64 if dtype == "int64" else torch.float64)


def cumsum(x, axis, exclusive=False):
    return x.cumsum(axis) - x if exclusive else x.cumsum(axis)
