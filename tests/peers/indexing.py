import torch


def index_select(x, axis, index):
    """An index out of range picks an added slice of zeros."""
    axis, n = axis % x.ndim, x.shape[axis]
    padded = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
    return padded[(slice(None),) * axis + (torch.where((index >= -n) & (index < n), index % n, n).long(),)]


def gather_nd(x, index, batch_axes=0):
    if batch_axes:
        return torch.stack([gather_nd(*pair, batch_axes - 1) for pair in zip(x, index, strict=True)])
    return x[index.unbind(-1)]


def scatter(x, axis, index, updates, reduction):
    names = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
    return x.scatter_reduce(axis, index, updates, names[reduction])


def scatter_nd(x, index, updates, reduction="none"):
    inside = (index < torch.tensor(x.shape[: index.shape[-1]])).all(-1)
    return x.index_put(index[inside].long().unbind(-1), updates[inside], accumulate=reduction == "add")
