import torch


def group_moments(x, groups, weight=None):
    grouped = x.reshape(len(x), groups, -1)
    mean, variance = (
        one.repeat_interleave(x.shape[1] // groups, 1) for one in (grouped.mean(2), grouped.var(2, unbiased=False))
    )
    scale = (1 if weight is None else weight) / (variance + 1e-5).sqrt()
    return [one.reshape(*one.shape, *[1] * (x.ndim - 2)) for one in (mean, scale)]


def whole_group_norm(x, groups, weight=None, bias=None):
    y = torch.nn.functional.group_norm(x, groups, weight)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))
