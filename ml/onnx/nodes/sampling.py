"""Nodes that read an image between its pixels, and those of detectors."""

from collections.abc import Sequence
from typing import Any, Literal

from pumice.engine.ir.spec import FLOAT32, INT32
from pumice.ml.composites.windows import deformable_convolution
from pumice.ml.core.matrix import Matrix
from pumice.ml.onnx.converters import Context, converts
from pumice.ml.onnx.nodes.checks import bad_window, not_positive
from pumice.ml.onnx.nodes.windows import window
from pumice.ml.ops import arithmetic, boxes, copies, creation, indexing, logic, ordering, parts, sequences, warping

Ints = Sequence[int]
_MODES: dict[str, Any] = {"linear": "bilinear", "cubic": "bicubic"}


@converts("GridSample")
def grid_sample(
    x: Matrix,
    grid: Matrix,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: warping.Outside = "zeros",
) -> Matrix:
    real = x if x.dtype.kind == "f" else x.astype(FLOAT32)
    return warping.grid_sample(real, grid, _MODES.get(mode, mode), padding_mode, bool(align_corners)).astype(x.dtype)


@converts("AffineGrid", sizes=(1,))
def affine_grid(theta: Matrix, size: Ints, *, align_corners: int = 0) -> Matrix:
    axes = len(size) - 2
    if theta.shape != (*size[:1], axes, axes + 1):
        raise ValueError(f"theta has shape {theta.shape}, but must be [N, {axes}, {axes + 1}] for size {size}")
    theta = theta.reshape(size[0], *[1] * axes, axes, axes + 1)
    grid = theta[..., axes]
    for k, n in enumerate(reversed(size[2:])):
        doubled = sequences.arange(0 if align_corners else 1, 2, n, theta.dtype, theta.engine)
        line = doubled / (max(n - 1, 1) if align_corners else n) - 1
        grid = grid + line.reshape(n, *[1] * (k + 1)) * theta[..., k]
    return grid


@converts("DeformConv", refuses=bad_window)
def deform_conv(
    x: Matrix,
    w: Matrix,
    offset: Matrix,
    bias: Matrix | None = None,
    mask: Matrix | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Matrix:
    axes = window(x, w.shape[2:], strides, dilations, pads, "NOTSET")
    return deformable_convolution(x, w, offset, bias, mask, *axes, group, offset_group)


@converts("RoiAlign", refuses=not_positive("output_height", "output_width"))
def roi_align(
    x: Matrix,
    rois: Matrix,
    images: Matrix,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    context: Context,
) -> Matrix:
    aligned, size = (
        context.opset >= 16 and coordinate_transformation_mode == "half_pixel",
        (output_height, output_width),
    )
    return boxes.roi_align(x, rois, images, size, spatial_scale, max(sampling_ratio, 0), aligned, mode == "max")


@converts("NonMaxSuppression")
def non_max_suppression(
    corners: Matrix,
    scores: Matrix,
    most: Matrix | None = None,
    overlap: Matrix | None = None,
    least_score: Matrix | None = None,
    *,
    center_point_box: int = 0,
) -> Matrix:
    """A row (image, class, box) for every score, best first, with box -1 if it is dropped. A Compress follows."""
    if scores.ndim != 3 or corners.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes {corners.shape} and scores {scores.shape} must be [B, N, 4] and [B, classes, N]")
    corners, (ranked, order) = corners.detach(), ordering.sort(scores.detach(), descending=True)
    if center_point_box:
        centres, halves = corners[..., :2], corners[..., 2:] / 2
        corners = copies.concat([centres - halves, centres + halves], -1)
    candidates = ~logic.isnan(ranked) if least_score is None else ranked > least_score.reshape(())
    threshold = creation.zeros((), engine=scores.engine) if overlap is None else overlap.reshape(())
    most = creation.zeros((), INT32, engine=scores.engine) if most is None else arithmetic.clamp(most, 0, 2**31 - 1)
    ranked_corners = indexing.gather_nd(corners, order.unsqueeze(-1), 1)
    kept = boxes.suppress(ranked_corners, candidates, threshold, most.reshape(()).astype(INT32))
    columns = [*(parts.along(order, axis).expand(order.shape) for axis in range(2)), logic.where(kept, order, -1)]
    return copies.stack(columns, -1).flatten(0, 2)


@converts("pumice.IsChosen")
def is_chosen(rows: Matrix) -> Matrix:
    return rows[:, 2] >= 0
