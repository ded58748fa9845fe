import torch


def speeds(rates, uniform):
    return torch.where((rates < 0) | rates.isinf(), torch.nan, rates / -uniform.clamp(min=2.0**-25).log())
