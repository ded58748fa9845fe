"""PyTorch has these only in torchvision, so the peers are plain loops."""

import math

import torch


def suppress(boxes, candidates, threshold, most):
    if candidates.ndim > 1:
        return torch.stack([suppress(*pair, threshold, most) for pair in zip(boxes, candidates, strict=True)])
    corners = boxes.view(-1, 2, 2)
    low, high, kept = corners.amin(1), corners.amax(1), torch.zeros_like(candidates)
    for i in candidates.nonzero()[:, 0]:
        if kept.sum() >= most:
            break
        met = (high[kept].minimum(high[i]) - low[kept].maximum(low[i])).clamp(min=0).prod(1)
        kept[i] = not (met / ((high - low)[kept].prod(1) + (high - low)[i].prod() - met) > threshold).any()
    return kept


def _shares(start, end, bins, length, samples, aligned):
    """[bin, pixel]: each pixel's share in each bin's mean along one axis."""
    side = (end - start if aligned else max(end - start, 1)) / bins
    count, shares = samples or math.ceil(side), torch.zeros(bins, length, dtype=torch.float64)
    for i in range(bins * count):
        if -1 <= (at := start + (i + 0.5) * side / count) <= length:
            shares[i // count] += (1 - (torch.arange(length).double() - min(max(at, 0), length - 1)).abs()).clamp(min=0)
    return shares / count


def roi_align(x, boxes, images, size, scale=1.0, samples=0, aligned=True):
    pooled = []
    for box, picture in zip((boxes * scale - 0.5 * aligned).tolist(), images, strict=True):
        down, across = (_shares(box[1 - i], box[3 - i], size[i], x.shape[2 + i], samples, aligned) for i in range(2))
        pooled.append(down @ x[picture] @ across.T)
    return torch.stack(pooled)
