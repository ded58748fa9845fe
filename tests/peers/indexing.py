import torch


def index_select(x, axis, index):
    return x[(slice(None),) * (axis % x.ndim) + (index.long(),)]


def gather_nd(x, index, batch_axes=0):
    if batch_axes:
        return torch.stack([gather_nd(*pair, batch_axes - 1) for pair in zip(x, index, strict=True)])
    return x[index.unbind(-1)]


def scatter(x, axis, index, updates, reduction):
    if reduction == "none":
        return x.scatter(axis, index, updates)
    names = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
    return x.scatter_reduce(axis, index, updates, names[reduction])


def scatter_nd(x, index, updates, reduction="none"):
    return x.index_put(index.long().unbind(-1), updates, accumulate=reduction == "add")


def put_nd(x, index, updates):
    return x.index_put_(tuple(index.unbind(-1)), updates)
