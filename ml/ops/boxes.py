"""What detectors do with boxes: drop those that overlap a better one, and pool features inside each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.sizes import are_known, hint, smallest
from pumice.engine.ir.spec import BOOL, FLOAT64, INT32, Array, Shape, Spec, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Node
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.index_check import check_indices
from pumice.ml.operator import Operator, apply, apply_all
from pumice.ml.ops.arithmetic import clamp
from pumice.ml.ops.copies import stack
from pumice.ml.ops.indexing import index_record, require_record, scatter_into_zeros
from pumice.ml.ops.logic import where
from pumice.ml.ops.sequences import arange
from pumice.ml.ops.warping import GridTaps
from pumice.ml.samples import BadSample, Sample, constant, draw, image

_BLOCK = 128  # boxes that one pass settles: a bit for each in a uvec4
_MAX_CPU_SAMPLES = 8192  # for each of four lanes: lavapipe silently ends an invocation's loops after 65,535 iterations


def suppress(boxes: Matrix, candidates: Matrix, threshold: Matrix, most: Matrix) -> Matrix:
    """Non-maximum suppression: which of the candidates [..., N] overlap no earlier one that is kept.

    `boxes` [..., N, 4] has two opposite corners of each, the best box first. Two boxes overlap if their intersection
    over their union is above `threshold`. A row keeps only its first `most`, an int32. Neither has axes.
    """
    return apply(Suppress(), boxes.detach().contiguous(), candidates, threshold.detach(), most)


_BOX = """
#define BOX(at, i) real(boxes_load(4 * (at) + i))
#define CORNERS(at) real4(BOX(at, 0), BOX(at, 1), BOX(at, 2), BOX(at, 3))
#define ORDERED(box) real4(min(box.xy, box.zw), max(box.xy, box.zw))
real4 own = CORNERS(row + place); own = ORDERED(own);
"""
_OVERLAPS = """
real4 other = CORNERS(row + first + i); other = ORDERED(other);
real4 both = real4(max(own.xy, other.xy), min(own.zw, other.zw));
precise real met = max(both.z - both.x, 0) * max(both.w - both.y, 0);
precise real joined = (own.z - own.x) * (own.w - own.y) + (other.z - other.x) * (other.w - other.y) - met;
bool overlaps = met > 0 && op_less(real(threshold), op_div(met, joined));
"""
# A word of bits that say which earlier boxes of its own block a box overlaps.
_RIVALS = f"""{_BOX}
uint first = place / {_BLOCK} * {_BLOCK} + 32 * word;
rival = 0;
if (alive != 0) for (uint i = 0; i < 32 && first + i < place; i++) {{ {_OVERLAPS} rival |= int(overlaps) << i; }}
"""
# A box's state is 0 once it is out. Until then it is how many more boxes its row may keep, so a row that has its fill
# costs the later passes no work.
_START = "state = candidate != 0 ? max(most, 0) : 0;"
# Which of the `count` boxes from `first` on are kept, once every earlier block has struck out its rivals.
_SETTLE = """
uvec4 kept = uvec4(0);
for (uint i = 0; i < count; i++) if (states_load(row + first + i) != 0) {
    uint at = 4 * (row + first + i);
    uvec4 theirs = uvec4(rivals_load(at), rivals_load(at + 1), rivals_load(at + 2), rivals_load(at + 3));
    if ((theirs & kept) == uvec4(0)) kept[i / 32] |= 1u << i % 32;
}
int taken = bitCount(kept.x) + bitCount(kept.y) + bitCount(kept.z) + bitCount(kept.w);
"""
_STRIKE = f"""
uint first = p.first, count = {_BLOCK}, place = later + p.start;
state = alive;
if (state != 0 && place >= first + count) {{
    {_BOX} {_SETTLE}
    state = max(state - taken, 0);
    for (uint i = 0; i < count && state != 0; i++) if ((kept[i / 32] >> i % 32 & 1) != 0) {{
        {_OVERLAPS} state = overlaps ? 0 : state;
    }}
}}
"""
_FINISH = f"""
uint first = place / {_BLOCK} * {_BLOCK}, count = alive != 0 ? place - first + 1 : 0;
{_SETTLE}
y = taken <= alive ? int(kept[(place - first) / 32] >> place % 32 & 1) : 0;
"""


class Suppress(Operator, name="suppress"):
    """Non-maximum suppression of boxes that are sorted already."""

    def infer(self, boxes: Spec, candidates: Spec, threshold: Spec, most: Spec) -> Spec:
        arguments.floats(self.name, boxes=boxes, threshold=threshold)
        fits = candidates.rank and boxes.shape == (*candidates.shape, 4) and candidates.dtype == BOOL
        if not fits or threshold.rank or most.rank or most.dtype != INT32 or not boxes.is_contiguous:
            raise ValueError(
                f"suppress: boxes {boxes}, candidates {candidates}, threshold {threshold} and most {most} must be "
                "[..., N, 4] and contiguous, bool [..., N], [] and int32 []"
            )
        return Spec.dense(candidates.shape, BOOL)

    def reference(self, boxes: Array, candidates: Array, threshold: Array, most: Array) -> Array:
        low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
        kept, areas = candidates.copy(), (high - low).prod(-1)
        for i in range(kept.shape[-1]):
            sides = np.minimum(high, high[..., i, None, :]) - np.maximum(low, low[..., i, None, :])
            met = np.maximum(sides, 0).prod(-1)
            overlaps = (met > 0) & (met / (areas + areas[..., i, None] - met) > threshold)
            kept[..., i + 1 :] &= ~(overlaps & kept[..., i, None])[..., i + 1 :]
        return kept & (kept.cumsum(-1) <= most)

    def lower(self, on: Lowering, boxes: View, candidates: View, threshold: View, most: View, y: View) -> None:
        """Each pass strikes out the later boxes that overlap a kept box of one block."""
        last, length = y.spec.rank - 1, y.shape[-1]
        states, rivals = on.scratch(Spec.dense(y.shape, INT32)), on.scratch(Spec.dense((*y.shape, 4), INT32))
        row, place = (*states.strides[:-1], 0), (*[0] * last, 1)
        mapping.map_elements(on, _START, reads={"candidate": candidates, "most": most}, writes={"state": states})
        mapping.map_elements(
            on,
            _RIVALS,
            reads={"alive": states.unsqueeze(-1), "threshold": threshold},
            writes={"rival": rivals},
            indices={"row": (*row, 0), "place": (*place, 0), "word": (*[0] * y.spec.rank, 1)},
            tables={"boxes": boxes},
        )
        first, covered = 0, length if are_known([length]) else 2 * hint(length)  # a pass too many changes nothing
        while first + _BLOCK < covered or first + _BLOCK < length:
            start = smallest(first + _BLOCK, length - 2)
            later = states.narrow(last, start, length - start)
            mapping.map_elements(
                on,
                _STRIKE,
                reads={"alive": later, "threshold": threshold},
                writes={"state": later},
                parameters=Parameters(first=first, start=start),
                indices={"row": row, "later": place},
                tables={"boxes": boxes, "rivals": rivals, "states": states},
            )
            first += _BLOCK
        tables, indices = {"rivals": rivals, "states": states}, {"row": row, "place": place}
        mapping.map_elements(on, _FINISH, reads={"alive": states}, writes={"y": y}, indices=indices, tables=tables)

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        third = constant(dtype="float32", values=(0.3,))
        boxes, candidates = constant(2, 300, 4, dtype="float32"), draw(2, 300, dtype="bool")
        plenty, *limits = (constant(dtype="int32", values=(n,)) for n in (1000, 70, 3, -1))
        for most in (plenty, *limits):
            yield Sample(suppress, boxes, candidates, third, most)
        yield Sample(suppress, constant(5, 4), draw(5, dtype="bool", values=(1,)), third, plenty)
        yield BadSample(ValueError, r"\[..., N, 4\]", suppress, draw(5, 3), draw(5, dtype="bool"), third, plenty)


def roi_align(
    x: Matrix,
    boxes: Matrix,
    images: Matrix,
    size: Sequence[int],
    scale: float = 1.0,
    samples: int = 0,
    aligned: bool = True,
    largest: bool = False,
) -> Matrix:
    """[R, C, *size]: each box (x1, y1, x2, y2) of boxes [R, 4], in the image of x that `images` [R] names, in bins.

    A bin is the mean of `samples` × `samples` bilinear samples, or with 0 of about one for each pixel. With `largest`
    it is the largest weighted tap of any sample, as in onnxruntime.
    """
    contract = RoiAlign(tuple(size), float(scale), samples, bool(aligned), bool(largest))
    return apply(contract, x, boxes.detach(), images, index_record("roi_align", x))


# Samples more than a pixel outside the image are zero, so only the others are visited, however large the box.
_BIN = """
real4 box;
UNROLLED(i, 4) box[i] = real(boxes_load(entry + i * {step}{boxes})) * {scale} - {offset};
real start[2], gap[2], counts[2];
uint inside[2], sizes[] = {{{height}, {width}}}, strides[] = {{{down}, {across}}}, bin[] = {{row, column}};
UNROLLED(i, 2) {{
    real side = op_div(op_max(box[3 - i] - box[1 - i], real({least})), real(uvec2({bins})[i]));
    counts[i] = {samples} > 0 ? real({samples}) : max(ceil(side), 0);
    gap[i] = side / max(counts[i], 1);
    start[i] = box[1 - i] + real(bin[i]) * side + gap[i] / 2;
    real low = 0, high = counts[i];
    if ({samples} == 0 && high > real(sizes[i])) {{
        low = clamp(floor((-1 - start[i]) / gap[i]), 0, high);
        high = min(high, low + real(sizes[i] + 4) / gap[i]);
    }}
    start[i] += low * gap[i];
    inside[i] = op_less(low, high) && !isinf(side) ? uint(high - low) : 0;
}}
uint picture = uint(to_int32(images)), count = picture < {batch} ? inside[0] * inside[1] : 0;
bool skips = count == 0 || real(count) < counts[0] * counts[1];
real total = {first} ? ({largest} && !skips ? -real(INFINITY) : real(0)) : real(sofar);
for (uint n = {skipped}; n < min(count, {skipped} + {most}); n++) {{
    uint own[] = {{n / inside[1], n % inside[1]}}, places[2][2];
    real weights[2][2];
    bool outside = false;
    UNROLLED(i, 2) {{
        real at = start[i] + real(own[i]) * gap[i];
        outside = outside || !op_less_equal(real(-1), at) || at > real(sizes[i]);
        at = outside ? real(0) : clamp(at, 0, real(sizes[i] - 1));
        places[i][0] = uint(at) * strides[i]; places[i][1] = min(uint(at) + 1, sizes[i] - 1) * strides[i];
        weights[i][1] = fract(at); weights[i][0] = 1 - fract(at);
    }}
    UNROLLED(i, 2) UNROLLED(j, 2) {{
        uint at = plane + picture * {apart} + places[0][i] + places[1][j]{x};
        real term = outside ? real(0) : weights[0][i] * weights[1][j] * x_load(at);
        total = {largest} ? op_max(total, term) : total + term / (counts[0] * counts[1]);
    }}
}}
y = VALUE(y)(total);
"""


@dataclass(frozen=True)
class RoiAlign(Operator, name="roi_align"):
    """Pools the inside of each box into a fixed number of bins."""

    size: Shape
    scale: float
    sampling: int
    aligned: bool
    largest: bool
    saves = (1, 2)

    def infer(self, x: Spec, boxes: Spec, images: Spec, record: Spec | None = None) -> Spec:
        require_record(self.name, record)
        arguments.floats(self.name, x=x, boxes=boxes)
        if x.rank != 4 or images.rank != 1 or boxes.shape != (*images.shape, 4) or images.dtype.kind != "i":
            raise ValueError(
                f"roi_align: x {x}, boxes {boxes} and images {images} must be [N, C, H, W], [R, 4] and integers [R]"
            )
        if len(self.size) != 2 or min(*self.size, *x.shape[2:]) < 1 or not 0 <= self.sampling < 2**15:
            raise ValueError(f"roi_align: size {self.size} and x {x.shape} must not be empty, nor samples negative")
        return x.like((boxes.shape[0], x.shape[1], *self.size))

    def terms(self, *inputs: Spec) -> int:
        return 4 * (self.sampling**2 or 4)

    def reference(self, x: Array, boxes: Array, images: Array, record: Array | None = None) -> Array:
        y = np.zeros((len(boxes), x.shape[1], *self.size))
        for out, box, picture in zip(y, boxes * self.scale - 0.5 * self.aligned, images, strict=True):
            down, across = (self._taps(box[1 - i], box[3 - i], self.size[i], x.shape[2 + i]) for i in range(2))
            if 0 <= picture < len(x) and down[0][0].size and across[0][0].size:
                terms = [  # each [C, bins, samples, bins, samples]
                    x[picture][:, rows][..., columns] * np.multiply.outer(a, b)
                    for (rows, a), (columns, b) in itertools.product(down, across)
                ]
                out[:] = np.max(terms, (0, 3, 5)) if self.largest else np.sum(terms, 0).mean((2, 4))
        return y

    def _taps(self, start: float, end: float, bins: int, length: int) -> list[tuple[Array, Array]]:
        """The places and weights [bin, sample] of the lower and of the upper taps along one axis."""
        side = (end - start if self.aligned else max(end - start, 1)) / bins
        count = self.sampling or (max(math.ceil(side), 0) if math.isfinite(side) else 0)
        at = start + side * (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1))
        inside = (at >= -1) & (at <= length)
        low, fraction = np.divmod(np.where(inside, at, 0).clip(0, length - 1), 1)
        return [
            (low.astype(int), inside * (1 - fraction)),
            (np.minimum(low + 1, length - 1).astype(int), inside * fraction),
        ]

    def magnitudes(self, inputs: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
        """A coordinate is rounded at the scale of the image's size."""
        return [np.abs(finite(inputs[0])).max(initial=0) * max(inputs[0].shape[2:])]

    def backward(self, node: Node) -> list[Matrix]:
        if self.largest or not self.sampling:
            raise NotImplementedError("roi_align has a gradient only for the mean of a fixed number of samples")
        (n, channels, height, width), grad, each = node.specs[0].shape, node.grad, self.sampling
        box, lines = node.input(1).astype(sum_dtype(grad.dtype)) * self.scale - 0.5 * self.aligned, []
        for i, bins in enumerate(self.size):
            start, side = box[:, 1 - i, None], box[:, 3 - i, None] - box[:, 1 - i, None]
            middles = arange(0.5 / (bins * each), 1 / (bins * each), bins * each, box.dtype, box.engine)
            lines.append(start + middles * (side if self.aligned else clamp(side, 1)))
        shape = box.shape[0], self.size[0], each, self.size[1], each
        down = lines[0].reshape(*shape[:3], 1, 1).expand(shape)
        across = lines[1].reshape(shape[0], 1, 1, *shape[3:]).expand(shape)
        taps = GridTaps("bilinear", "border", "pixels", (height, width))
        index, weight = apply_all(taps, [stack([across, down], -1)])
        inside = (down >= -1) & (down <= height) & (across >= -1) & (across <= width)
        weight = where(inside.unsqueeze(-1), weight / each**2, 0)
        shares = (grad.transpose(0, 1)[:, :, :, None, :, None, None] * weight).flatten(1)
        index = index + node.input(2).reshape(shape[0], 1, 1, 1, 1, 1) * (height * width)
        sums = scatter_into_zeros((channels, n * height * width), 1, index.reshape(1, index.size, 1), shares)
        return [sums.reshape(channels, n, height, width).transpose(0, 1)]

    def lower(self, on: Lowering, x: View, boxes: View, images: View, *rest: View) -> None:
        *records, y = rest
        for record in records:
            check_indices(on, images.unsqueeze(-1), x.shape[:1], record, wraps=False)
        # Where a bin has more samples than the image has pixels, they are at least half a pixel apart.
        most = self.sampling**2 or 4 * (x.shape[2] + 4) * (x.shape[3] + 4)
        each = _MAX_CPU_SAMPLES if on.device.kind == "cpu" else 2**31
        working, skipped, sofar, is_last = sum_dtype(x.dtype, boxes.dtype), 0, None, False
        while not is_last:
            is_last, parameters = skipped + each >= most, Parameters()
            result = y if is_last else sofar or on.scratch(y.spec.like(dtype=working))
            numbers = {"step": boxes.strides[1], "batch": x.shape[0], "height": x.shape[2], "width": x.shape[3]}
            numbers |= {"apart": x.strides[0], "down": x.strides[2], "across": x.strides[3], "skipped": skipped}
            body = _BIN.format(
                **{name: parameters.add(name, value % 2**32) for name, value in numbers.items()},
                boxes=origin(boxes, "boxes", parameters),
                x=origin(x, "x", parameters),
                scale=f"real({self.scale!r}{'lf' * (working == FLOAT64)})",
                offset=0.5 * self.aligned,
                least="-INFINITY" if self.aligned else 1,
                bins=f"{self.size[0]}, {self.size[1]}",
                samples=self.sampling,
                largest=str(self.largest).lower(),
                first=str(sofar is None).lower(),
                most=f"{each}u",
            )
            reads = {"images": images.unsqueeze(-1, 3)}
            indices = {"entry": (boxes.strides[0], 0, 0, 0), "plane": (0, x.strides[1], 0, 0)}
            mapping.map_elements(
                on,
                f"real sofar = 0; {body}" if sofar is None else body,
                reads=reads if sofar is None else reads | {"sofar": sofar},
                writes={"y": result},
                parameters=parameters,
                indices=indices | {"row": (0, 0, 1, 0), "column": (0, 0, 0, 1)},
                tables={"x": x, "boxes": boxes},
            )
            skipped, sofar = skipped + each, result

    @classmethod
    def samples(cls) -> Iterator[Sample]:
        corners = (0.3, 1.1, 7.2, 6.4, -3.3, -2.2, 4.1, 3.7, 2.2, 2.1, 2.6, 2.4, -40.3, -30.1, 50.2, 60.4)
        boxes, images = constant(4, 4, dtype="float32", values=corners), draw(4, dtype="int64", values=(1, 0))
        yield Sample(roi_align, image(2, 4, 7, 9, grad=False), boxes, images, (2, 3))
        yield Sample(roi_align, draw(2, 3, 7, 9, dtype="float32"), boxes, images, (3, 2), 0.5, 2, False)
        yield Sample(roi_align, constant(2, 1, 150, 140, dtype="float32"), boxes, images, (1, 1), 19.7)
        yield BadSample(ValueError, r"\[R, 4\]", roi_align, draw(2, 3, 7, 9), draw(4, 5), images, (3, 2))
