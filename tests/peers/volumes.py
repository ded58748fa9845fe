import torch


def unfold(x, axis, taps_at, kernel, stride=1, dilation=1, padding=(0, 0)):
    padded = torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + padding)
    return padded.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation].movedim(-1, taps_at)
