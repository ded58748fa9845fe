import torch


def lstm_cell(from_input, from_hidden, c, order="ifgo"):
    gates = dict(zip(order, (from_input + from_hidden).chunk(4, 1), strict=True))
    c = gates["f"].sigmoid() * c + gates["i"].sigmoid() * gates["g"].tanh()
    return gates["o"].sigmoid() * c.tanh(), c


def gru_cell(from_input, from_hidden, h, order="rzn"):
    x, hidden = (dict(zip(order, sums.chunk(3, 1), strict=True)) for sums in (from_input, from_hidden))
    r, z = ((x[gate] + hidden[gate]).sigmoid() for gate in "rz")
    return torch.lerp((x["n"] + r * hidden["n"]).tanh(), h, z)


def lstm_sequence(from_input, weight, h, c, order="ifgo", reverse=False):
    states = {}
    for i in range(len(from_input))[:: -1 if reverse else 1]:
        states[i], c = h, _ = lstm_cell(from_input[i], h @ weight.T, c, order)
    return torch.stack([states[i] for i in range(len(states))]), h, c
