"""Subclasses of torch.autograd.Function in each style, none of whose gradients is that of its forward."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad.neg() * ctx.scale / grad.shape[0], None


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(x, step):
        codes = (x / step).round()
        return codes * step, x.exp(), codes, x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output[1])
        ctx.mark_non_differentiable(output[2], output[3])

    @staticmethod
    def backward(ctx, grad, unused, *rest):
        x, y = ctx.saved_tensors
        passed = grad.clone()
        passed[:, 0] *= 3
        return passed * (x.abs() < 1) + unused, (grad * y * torch.tensor([1.0, 2, 3])).sum()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.step = nn.Linear(3, 3), nn.Parameter(torch.tensor(0.25))

    def forward(self, x):
        rounded, _, codes, places = Quantize.apply(Reverse.apply(self.layer(x), 0.5), self.step)
        Double.apply(y := rounded + x)
        return y.reshape(x.shape[0] * 3), codes, places, checkpoint(self.layer, y, use_reentrant=True)
