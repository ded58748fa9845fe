import torch


def lstm_cell(from_input, from_hidden, c, order="ifgo"):
    gates = dict(zip(order, (from_input + from_hidden).chunk(4, 1), strict=True))
    c = gates["f"].sigmoid() * c + gates["i"].sigmoid() * gates["g"].tanh()
    return gates["o"].sigmoid() * c.tanh(), c


def gru_cell(from_input, from_hidden, h, order="rzn"):
    x, hidden = (dict(zip(order, sums.chunk(3, 1), strict=True)) for sums in (from_input, from_hidden))
    r, z = ((x[gate] + hidden[gate]).sigmoid() for gate in "rz")
    return torch.lerp((x["n"] + r * hidden["n"]).tanh(), h, z)
