import torch

from peers.vector_products import vector_product


def vector_products(x, sides, into, angles=(), turns=0, **norm):
    results = (vector_product(x, *side, angles=angles if i < turns else (), **norm) for i, side in enumerate(sides))
    return [y.reshape(target.shape) for y, target in zip(results, into, strict=True)]


def attended_product(q, k, v, *side, mask=None):
    x = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.25, enable_gqa=True)
    return vector_product(x.flatten(), *side)
