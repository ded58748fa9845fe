import torch


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    return torch.nn.functional.grid_sample(x, grid, mode, padding_mode, align_corners)
