import torch.nn.functional as F


def squeeze_excite(x, activation, w1, b1, w2, b2):
    return F.linear(getattr(F, activation)(F.linear(x.flatten(2).mean(2), w1, b1)), w2, b2)


def gate_by_excitation(x, gate, w1, w2, b2):
    gates = getattr(F, gate)(squeeze_excite(x, "relu", w1, None, w2, b2))
    return x * gates.reshape(*gates.shape, *[1] * (x.ndim - 2))
