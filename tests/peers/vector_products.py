import torch
from torch.nn import functional as F

from peers.quantized import quantized_linear


def vector_product(x, *side, affine=(), up=(), angles=(), into=None, norm="", eps=0.0, gate=""):
    def product(w, *rest):
        if w.is_floating_point():
            return F.linear(x, w, *rest)
        bias = rest[-1] if rest[-1].ndim == 1 else None
        return quantized_linear(x, w, *(one for one in rest if one is not bias), bias=bias)

    x = getattr(F, norm)(x, x.shape, *affine, eps=eps) if norm else x
    y = product(*side)
    if gate:
        y = (F.gelu(y, approximate="tanh") if gate == "gelu_tanh" else getattr(F, gate)(y)) * product(*up)
    if angles:
        heads = y.reshape(-1, *angles[0].shape)
        y = torch.flatten(heads * angles[0] + heads.flip(1) * angles[1])
    return y
