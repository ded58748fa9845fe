"""The operators that torchvision adds to PyTorch."""

from typing import Any

from pumice.engine.ir.spec import INT64
from pumice.ml.composites import windows
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops import boxes, creation, indexing, ordering, sequences
from pumice.ml.torch.table import implements


@implements("torchvision.nms")
def non_maximum_suppression(corners: Matrix, scores: Matrix, threshold: float) -> Matrix:
    order = ordering.sort(scores.detach(), descending=True).indices
    ranked = indexing.index_select(corners.detach(), 0, order)
    kept = boxes.suppress(ranked, creation.ones(order.shape, "bool"), creation.full((), float(threshold)))
    return indexing.index_select(order, 0, sequences.nonzero(kept)[:, 0])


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
