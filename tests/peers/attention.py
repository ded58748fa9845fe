"""PyTorch's dropout draws other numbers, so with a seed the weights that survive are taken from our reference."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pumice.ml.ops.attention import survivals


def scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """PyTorch's plain form, which has every gradient, but takes only one of a mask and is_causal."""
    if is_causal and attn_mask is not None:
        seen, is_causal = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(), False
        attn_mask = attn_mask & seen if attn_mask.dtype == torch.bool else attn_mask.where(seen, -torch.inf)
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)


def attend_with_seed(q, k, v, mask, seed, p):
    weights = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1)
    return weights * torch.tensor(survivals(seed.numpy(), tuple(weights.shape), p)) @ v
