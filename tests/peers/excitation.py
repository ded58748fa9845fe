import torch.nn.functional as F


def squeeze_excite(x, activation, w1, b1, w2, b2):
    return F.linear(getattr(F, activation)(F.linear(x.flatten(2).mean(2), w1, b1)), w2, b2)
