import torch.nn.functional as F


def min_pool1d(x, *args, **kwargs):
    return -F.max_pool1d(-x, *args, **kwargs)


def min_pool2d(x, *args, **kwargs):
    return -F.max_pool2d(-x, *args, **kwargs)


def max_pool_indices(x, kernel_size, *args, **kwargs):
    pool = F.max_pool1d if len(kernel_size) == 1 else F.max_pool2d
    return pool(x, kernel_size, *args, **kwargs, return_indices=True)[1]
