"""The operators that torchvision adds to PyTorch."""

from typing import Any

from pumice.engine.ir.spec import INT32, INT64
from pumice.ml.composites import windows
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import boxes, creation, indexing, ordering, sequences
from pumice.ml.torch.table import OPERATORS, implements


@implements("torchvision.nms")
def non_maximum_suppression(corners: Matrix, scores: Matrix, threshold: float) -> Matrix:
    return _survivors(corners, scores, creation.ones((1, scores.size), "bool"), threshold)


@implements("pumice.batched_nms")
def suppress_within_classes(corners: Matrix, scores: Matrix, classes: Matrix, threshold: float) -> Matrix:
    return _survivors(corners, scores, OPERATORS["_unique"](classes, True)[0].unsqueeze(1) == classes, threshold)


def _survivors(corners: Matrix, scores: Matrix, members: Matrix, threshold: float) -> Matrix:
    """Their places, the best first. `members` [classes, boxes] says which boxes compete with one another."""
    order = ordering.sort(scores.detach(), descending=True).indices
    ranked = indexing.index_select(corners.detach(), 0, order).expand(*members.shape, 4)
    limits = creation.full((), float(threshold)), creation.full((), 2**31 - 1, INT32)
    kept = boxes.suppress(ranked, indexing.index_select(members, 1, order), *limits)
    return indexing.index_select(order, 0, sequences.nonzero(kept.sum(0))[:, 0])


@implements("torchvision.roi_align")
def roi_align(x: Matrix, regions: Matrix, scale: float, height: int, width: int, samples: int, aligned: bool) -> Matrix:
    images, corners = regions[:, 0].astype(INT64), regions.detach()[:, 1:]
    return boxes.roi_align(x, corners, images, (height, width), scale, max(samples, 0), aligned)


@implements("torchvision.deform_conv2d")
def deformable_convolution(x: Matrix, w: Matrix, offset: Matrix, mask: Matrix, bias: Matrix, *settings: Any) -> Matrix:
    """The settings are two each of stride, padding and dilation, the weights' and offsets' groups, and `use_mask`."""
    strides, pads, dilations = (list(settings[i : i + 2]) for i in (0, 2, 4))
    groups, offset_groups, uses_mask = settings[6:]
    window = strides, [(n, n) for n in pads], dilations
    return windows.deformable_convolution(
        x, w, offset, bias, mask if uses_mask else None, *window, groups, offset_groups
    )
