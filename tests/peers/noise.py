"""PyTorch draws other numbers, so the peer is Philox once more, in plain Python."""

import math

import torch


def philox(counter, key):
    key = [key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def noise_from(state, distribution, shape, dtype, p=0.0):
    (seed, draw), size = (n % 2**64 for n in state.tolist()), math.prod(shape)
    high, low = (
        torch.tensor([philox([run, part, draw % 2**32, draw >> 32], seed) for run in range(size // 4 + 1)]).flatten()
        for part in (0, 1)
    )
    values = (high >> 8).double() / 2**24 + (dtype == "float64") * (low >> 3).double() / 2**53
    if distribution == "normal":
        values = torch.view_as_real(torch.polar((-2 * (1 - values[::2]).log()).sqrt(), 2 * math.pi * values[1::2]))
    values = values.flatten()[:size].reshape(shape)
    return values >= p if distribution == "mask" else values


def masked(x, mask, p):
    return x * mask / (1 - p)


def increment(count):
    return count + 1
