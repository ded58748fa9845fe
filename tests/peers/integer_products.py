import torch


def integer_matmul(a, b, a_zero, b_zero):
    return ((a.long() - a_zero.long()) @ (b.long() - b_zero.long())).int()


def integer_convolution(x, w, x_zero, w_zero, strides, pads, dilations, groups):
    x = torch.nn.functional.pad(x.double() - x_zero, [n for pair in pads[::-1] for n in pair])
    w = w.double() - w_zero.reshape(-1, *[1] * (w.ndim - 1))
    return getattr(torch, f"conv{x.ndim - 2}d")(x, w, None, strides, 0, dilations, groups).round().int()


def dynamic_quantize(x):
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).round()
    return ((x / scale).round() + zero).clamp(0, 255).byte(), scale, zero.byte()
