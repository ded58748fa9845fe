import torch


def numbers(x, bits):
    is_packed = bits == 4 and x.dtype == torch.uint8
    return (torch.stack([x % 16, x // 16], -1).flatten(-2) if is_packed else x).double()


def dequantized(codes, scales, zero_points, bits):
    rows, blocks, _ = codes.shape
    zeros = 2 ** (bits - 1) if zero_points is None else numbers(zero_points.reshape(rows, -1), bits)[:, :blocks, None]
    return ((numbers(codes, bits) - zeros) * scales.reshape(rows, blocks, 1)).flatten(1)


def quantized_linear(x, codes, scales, zero_points=None, bias=None, bits=4):
    return torch.nn.functional.linear(x, dequantized(codes, scales, zero_points, bits)[:, : x.shape[-1]], bias)


def quantized_embedding(index, codes, scales, zero_points=None, bits=4, features=None):
    table, rows = dequantized(codes, scales, zero_points, bits)[:, :features], len(codes)
    return table[index.long() % rows] * ((index >= -rows) & (index < rows))[..., None]
