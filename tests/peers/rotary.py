import torch


def rotary(xs, cos, sin, is_interleaved, axis=0, skipped=0):
    cos, sin = ((one.mT if is_interleaved else one).flatten(-2) for one in (cos, sin))

    def turned(x):
        prefix, x = x.tensor_split([skipped], axis)
        x, rest = x.tensor_split([cos.shape[-1]], -1)
        a, b = (x[..., 0::2], x[..., 1::2]) if is_interleaved else x.chunk(2, -1)
        swapped = torch.stack([-b, a], -1 if is_interleaved else -2).flatten(-2)
        return torch.cat([prefix, torch.cat([x * cos + swapped * sin, rest], -1)], axis)

    return [turned(x) for x in xs]
