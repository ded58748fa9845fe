import torch


def astype(x, dtype):
    return x.to(torch.float64 if dtype.startswith("float") else getattr(torch, dtype))


def concat(matrices, axis=0):
    return torch.cat(matrices, axis)


def stack(matrices, axis=0):
    return torch.stack(matrices, axis)


contiguous = torch.Tensor.contiguous
