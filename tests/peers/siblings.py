import torch


def linears(x, weights, biases):
    return [torch.nn.functional.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def gated_linear(x, weights, biases, activation):
    value, gate = linears(x, weights, biases)
    return value * getattr(torch.nn.functional, activation)(gate)
