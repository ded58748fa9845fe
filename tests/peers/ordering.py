import torch


def sort(x, axis=-1, descending=False):
    return x.sort(dim=axis, descending=descending, stable=True)


def count_not_above(rows, values):
    return torch.searchsorted(rows, values, right=True)
