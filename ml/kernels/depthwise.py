"""Lowers convolutions whose groups have one input or one output channel, or just a few of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import FLOAT16, Spec, ceil_divide, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import depthwise_sliding, depthwise_sums, mapping
from pumice.ml.kernels.convolving import (
    BATCH,
    CHANNEL,
    CHANNELS_LAST,
    GROUP,
    HEIGHT,
    WIDTH,
    Geometry,
    Pair,
    image_push,
    per_axis,
    readable,
)
from pumice.ml.kernels.depthwise_sliding import Slide
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.tiles import is_like_nvidia, register_budget

MAX_WINDOW = 128  # the most inputs under one invocation's outputs, since the kernels unroll the window
MAX_FAN = 16
MAX_ROW, MAX_WIDE_FAN = 32, 32  # of depthwise_rows.comp: the weights in one job, and the channels in a group
_THREADS = 128
_ITEMS, _MAX_SLICES = 32, 12  # in one of its workgroups
MAX_SUMS = 28  # sums of four channels that an invocation of the weight gradient keeps in registers
MAX_TILES = 256  # the most tiles that one invocation of the weight gradient sums


@dataclass(frozen=True)
class Run:
    """The outputs of one invocation, and the window of inputs under them."""

    size: Pair
    window: Pair
    pitch: Pair
    spread: int = 1  # how far apart its outputs are along a row

    def quads_held(self, sums: int) -> int:
        """The fours of values in its registers: its outputs, and its whole window or a row beside a gradient's sums."""
        return math.prod(self.size) + max(math.prod(self.window), self.window[1] + sums)

    def defines(self) -> dict[str, int]:
        return per_axis("RUN", self.size) | per_axis("WINDOW", self.window) | per_axis("PITCH", self.pitch)

    def __str__(self) -> str:
        return "{}x{}".format(*self.size)


@dataclass(frozen=True)
class Rows:
    """For depthwise_rows.comp: a run along one row, whose terms several invocations share."""

    run: Run
    slices: int

    def __str__(self) -> str:
        return f"rows/{self.run.size[1]}x{self.slices}"


def _run(geometry: Geometry, wanted: Pair, kernel: Pair) -> Run:
    axes = []
    for run, size, stride, dilation in zip(wanted, kernel, geometry.stride, geometry.dilation, strict=True):
        if geometry.transposed and stride > 1:
            run = round_up(run, stride)
            axes.append((run, (size - 1) * dilation // stride + run // stride, 1))
        elif run == 1 or dilation > 2:  # neighbouring outputs would share few inputs
            axes.append((1, size, dilation))
        else:
            axes.append((run, (run - 1) * stride + (size - 1) * dilation + 1, 1))
    sizes, window, pitch = zip(*axes, strict=True)
    return Run(sizes, window, pitch)


def _runs(geometry: Geometry, kernel: Pair, wanted: list[Pair]) -> list[Run]:
    runs = dict.fromkeys(_run(geometry, size, kernel) for size in wanted)
    return [run for run in runs if max(math.prod(run.window), 4 * math.prod(run.size)) <= MAX_WINDOW]


def _rows(on: Lowering, x: View, y: View, geometry: Geometry) -> list[Rows]:
    """The variants of depthwise_rows.comp that can run, with the best first."""
    device, (height, width), fan_in, fan_out = on.device, geometry.kernel, x.shape[CHANNEL], y.shape[CHANNEL]
    is_depthwise = fan_in == fan_out == 1 and height > 1 and width <= MAX_ROW
    is_wide = fan_in % 4 == fan_out % 4 == 0 and max(fan_in, fan_out) <= MAX_WIDE_FAN and 4 * width <= MAX_ROW
    if geometry.transposed or y.shape[GROUP] == 1 or not (is_depthwise or (is_wide and _is_chunked(x))):
        return []
    jobs, quads = height * ceil_divide(fan_in, 4), ceil_divide(hint(y.spec.size), 4)
    variants = []
    is_full = device.kind == "cpu" or quads >= 4096 * device.units
    long = sorted((8, 7), key=lambda n: round_up(hint(y.shape[WIDTH]), n))
    for length in (*long, 4) if is_full and is_like_nvidia(device) else (4, *long):
        run = _run(geometry, (1, length), geometry.kernel)
        if geometry.stride[1] == 1 < (dilation := geometry.dilation[1]):
            run = Run((1, length), (height, length + width - 1), geometry.dilation, dilation)
        room = device.limits.shared_memory // (_ITEMS * run.size[1] * 4 * sum_dtype(y.dtype).itemsize)
        most = max(min(device.limits.invocations // _ITEMS, room, _MAX_SLICES), 1)
        if run.window[1] <= MAX_ROW + 16:
            variants += [Rows(run, slices) for slices in (ceil_divide(jobs, ceil_divide(jobs, most)), 1)]
    return sorted(dict.fromkeys(variants), key=lambda rows: (rows.slices == 1) != is_full)


def prefers_rows(on: Lowering, x: View, y: View, geometry: Geometry) -> bool:
    """For the convolutions that `suits` refuses: whether depthwise_rows.comp is better than a GEMM."""
    if not _rows(on, x, y, geometry.flipped()):
        return False
    fans = x.shape[CHANNEL], y.shape[CHANNEL]
    cooperates = x.dtype == FLOAT16 and "cooperative_matrix" in on.device.features and fans[0] % 8 == 0
    pays = max(fans) <= (8 if cooperates else 16)
    key = y.dtype.name, geometry.kernel, geometry.stride, fans, bucket(y.spec.size)
    return on.takes_first("conv_groups", key, "rows", "gemm", pays)


def suits(w: View, geometry: Geometry) -> bool:
    groups, fan_out, fan_in = w.shape[:3]
    return _suits(groups, fan_in, fan_out, geometry)


def _suits(groups: int, fan_in: int, fan_out: int, geometry: Geometry) -> bool:
    narrow = min(fan_in, fan_out) == 1 and max(fan_in, fan_out) <= (MAX_FAN if groups > 1 else 1)
    return narrow and bool(_runs(geometry, geometry.kernel, [(1, 1)]))


def _is_large(on: Lowering, y: View) -> bool:
    """Whether reading each element once matters more than keeping the device busy."""
    return hint(y.spec.size) >= on.device.units * 16384


def _choose(
    on: Lowering, family: str, geometry: Geometry, kernel: Pair, y: View, slide: Slide | None, rows: Sequence[Rows] = ()
) -> Run | Rows | Slide:
    """Choose a variant. Large runs load less in all, but on a small image only small ones keep the device busy."""
    quads, weights = ceil_divide(hint(y.spec.size), 4), family == "depthwise_weights"
    wanted = [(1, 8), (1, 4), (1, 2)] if y.shape[HEIGHT] == 1 else [(2, 4), (4, 2), (2, 2), (4, 4), (1, 4), (1, 2)]
    if on.device.kind == "cpu" or geometry.transposed:  # compilers give up on unrolling a large transposed run
        wanted = [(1, 2), (1, 4)]
    elif weights and not _is_large(on, y):
        wanted.insert(0, (1, 4))
    elif weights and y.shape[HEIGHT] > 1 and kernel == (3, 3) and geometry.stride == (1, 1):
        wanted.insert(0, (4, 4))
    runs = _runs(geometry, kernel, [*wanted, (1, 1)])
    room = (register_budget(on.device, _THREADS) - 40) / 4
    runs = [run for run in runs if run.quads_held(math.prod(kernel) * weights) <= room] or runs[-1:]
    enough = 0 if weights else on.device.units * 256
    runs.sort(key=lambda run: math.prod(run.size) if quads < enough * math.prod(run.size) else 0)
    key = (
        y.dtype.name,
        geometry.kernel,
        geometry.stride,
        geometry.dilation,
        geometry.transposed,
        y.shape[GROUP],
        bucket(quads),
        slide and slide.planar,
    )
    variants: list[Run | Rows | Slide] = [] if slide and slide.planar else [*runs]
    if slide:
        # The sliding kernel repays the loading of its weights on large images. It gains nothing with a filter along one
        # axis, where runs already share all the inputs that they can.
        pays = _is_large(on, y) and (min(kernel) > 1 or weights)
        variants.insert(0 if pays and on.device.kind != "cpu" else len(variants), slide)
    # Up to this many quads, the others gain less than a network waits for their longer code.
    most = on.device.units * (32768 if geometry.taps >= 25 else 8192)
    is_best = on.device.kind != "cpu" and (quads <= most or (geometry.taps >= 25 and not slide))
    return on.choose(family, key, [*rows, *variants] if is_best else [*variants, *rows])


def _forwards(on: Lowering, x: View) -> View:
    """Return x, or a plain copy if it has a negative stride."""
    return mapping.dense_copy(on, x) if min(x.strides) < 0 else x


def _is_chunked(x: View) -> bool:
    """Whether the channels of all groups together can be read in fours."""
    merged = x.reshape((x.shape[BATCH], x.shape[GROUP] * x.shape[CHANNEL], *x.shape[HEIGHT:]))
    return merged is not None and merged.spec.is_aligned(4, 1)


def _push(x: View, y: View, geometry: Geometry, run: Run) -> dict[str, int]:
    channels = y.shape[GROUP] * y.shape[CHANNEL]
    shifts = [
        pad % stride if geometry.transposed else 0 for pad, stride in zip(geometry.before, geometry.stride, strict=True)
    ]
    tiles_y, tiles_x = (
        ceil_divide(n + shift, size) for n, shift, size in zip(y.shape[HEIGHT:], shifts, run.size, strict=True)
    )
    tiles_x = round_up(tiles_x, run.spread)
    return image_push(x, geometry) | {
        "pad_y": geometry.before[0] % 2**32,
        "pad_x": geometry.before[1] % 2**32,
        "x_channel": x.strides[CHANNEL] or x.strides[GROUP],
        "quads": ceil_divide(channels, 4),
        "channels": channels,
        "tiles_y": tiles_y,
        "tiles_x": tiles_x,
        "tiles": y.shape[BATCH] * tiles_y * tiles_x,
        "y_height": y.shape[HEIGHT],
        "y_width": y.shape[WIDTH],
        "parts": 1,
        "y_image": y.strides[BATCH],
        "y_row": y.strides[HEIGHT],
        "y_column": y.strides[WIDTH],
        "y_channel": y.strides[CHANNEL] or y.strides[GROUP],
    }


def _defines(x: View, y: View, geometry: Geometry, run: Run) -> dict[str, int]:
    fans = {"FAN_IN": x.shape[CHANNEL], "FAN_OUT": y.shape[CHANNEL]}
    return (
        geometry.defines()
        | run.defines()
        | fans
        | {"X_CHUNKED": max(fans.values()) == 1 and _is_chunked(x), "THREADS": _THREADS}
    )


def keeps_planes(x: Spec, channels: int, groups: int, geometry: Geometry) -> bool:
    """Whether the result keeps x's plain layout, because changing it would cost more than the convolution does."""
    if groups == 1 or x.strides[-1] != 1:
        return False
    fan_in, fan_out = x.shape[1] // groups, channels // groups
    return _suits(groups, fan_in, fan_out, geometry) and depthwise_sliding.can_run(geometry.flipped(), fan_in)


def _packed(on: Lowering, w: View) -> View:
    """Prepack the weights as [input, height, width, output channel], with the channels padded to a multiple of 4."""
    groups, fan_out, fan_in, height, width = w.shape
    shape = fan_in, height, width, round_up(groups * fan_out, 4)
    numbers = {"live": groups * fan_out, "per_group": w.strides[0], "per_output": w.strides[1]}
    place = f"at + c / {fan_out}u * p.per_group + c % {fan_out}u * p.per_output"
    indices = {"at": (*w.strides[2:], 0), "c": (0, 0, 0, 1)}
    return mapping.padded_weight(on, "depthwise", w, shape, "c < p.live", place, indices, **numbers)


def _prepared(on: Lowering, x: View, w: View, y: View, geometry: Geometry) -> tuple[View, View, Geometry, bool]:
    """x, the packed weights and the geometry as the kernels take them, and whether y is plain."""
    groups, _, fan_in, height, width = w.shape
    if (plain := geometry.flipped()) is not geometry:
        w = w.narrow(HEIGHT, height - 1, height, -1).narrow(WIDTH, width - 1, width, -1)
    planar = not y.spec.like().is_in_order(CHANNELS_LAST)
    return _forwards(on, x) if planar else readable(on, x, groups * fan_in), _packed(on, w), plain, planar


def convolve(on: Lowering, x: View, w: View, y: View, geometry: Geometry, store: Store) -> None:
    """Lower a depthwise convolution. y is plain where `keeps_planes` says so, and channels-last otherwise."""
    x, packed, geometry, planar = _prepared(on, x, w, y, geometry)
    slide = depthwise_sliding.choose(on, x, y, geometry, planar, "result") if suits(w, geometry) else None
    if planar and not slide:
        x = readable(on, x, x.shape[GROUP] * x.shape[CHANNEL])
    rows = [] if planar and slide else _rows(on, x, y, geometry)
    run: Run | Rows | Slide
    if suits(w, geometry):
        run = _choose(on, "depthwise", geometry, geometry.kernel, y, slide, rows)
    else:
        run = on.choose("depthwise", (y.dtype.name, geometry, *w.shape[:3], bucket(y.spec.size)), rows)
    if isinstance(run, Slide):
        run.convolve(on, x, packed, y, geometry, store)
        return
    kernel, slices, run = ("depthwise_rows", run.slices, run.run) if isinstance(run, Rows) else ("depthwise", 1, run)
    push, defines = _push(x, y, geometry, run), _defines(x, y, geometry, run)
    defines |= {
        "Y_LANES": 4 if _is_chunked(y) and not planar else 1,
        "Y_PLAIN": planar,
        "LOADS_LATE": 4 * (run.window[1] + run.size[1]) + 24 > register_budget(on.device, _ITEMS * slices),
    }
    if kernel == "depthwise_rows":
        defines |= {
            "X_CHUNKED": _is_chunked(x),
            "SLICES": slices,
            "SPREAD": run.spread,
            "THREADS": _ITEMS * slices if slices > 1 else _THREADS,
        }
    threads = push["tiles"] * push["quads"] * slices
    store.dispatch(on, kernel, {"x": x, "w": packed}, y, push=push, threads=threads, defines=defines)


def suits_weight_gradient(dw: View, geometry: Geometry) -> bool:
    return suits(dw, geometry) and dw.shape[2] == 1 and geometry.kernel[1] <= MAX_SUMS + 4


def weight_gradient(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry) -> None:
    groups, fan_out, _, height, width = dw.shape
    lines = x.strides[WIDTH] == 1 and (dy.strides[CHANNEL] or dy.strides[GROUP]) != 1
    slide = None
    if lines and groups > 1 and depthwise_sliding.can_run(geometry, 1):
        x, dy = _forwards(on, x), _forwards(on, dy)
        slide = depthwise_sliding.choose(on, x, dy, geometry, True, "gradient")
    if not slide:
        x, dy = readable(on, x, groups), readable(on, dy, groups * fan_out)
        slide = depthwise_sliding.choose(on, x, dy, geometry, False, "gradient")
    room = max((register_budget(on.device, on.device.threads) - 72) / 4, 4)  # for sums of four channels
    taps_x = ceil_divide(width, ceil_divide(width, int(min(width, room))))
    most = max(int(min(MAX_SUMS, room)) // taps_x, 1) if on.device.kind == "cpu" or _is_large(on, dy) else 1
    taps = ceil_divide(height, ceil_divide(height, most)), taps_x
    run = _choose(on, "depthwise_weights", geometry, taps, dy, slide)
    if isinstance(run, Slide):
        run.gradient(on, x, dy, dw, geometry)
    elif isinstance(run, Run):
        _sum_runs(on, x, dy, dw, geometry, run, taps)


def _arrange(on: Lowering, tiles: int, quads: int, bands: int) -> tuple[int, int]:
    """Choose how many quads of channels a workgroup takes, and into how many parts the sums are cut. A single part
    saves a dispatch, so it is allowed to be long."""
    threads, units = on.device.threads, on.device.units
    across = 8 if quads > 4 else 2
    groups = ceil_divide(quads, across) * bands
    if on.device.kind == "cpu":
        return across, max(min(tiles, 8 * units // groups), ceil_divide(tiles, MAX_TILES))
    if threads // 4 < tiles <= 2 * threads and 2 * groups < units:
        across = 2
    along = threads // across
    if tiles <= (2 if across == 2 else 1) * threads:
        return across, 1
    return across, max(min(ceil_divide(tiles, along), 2 * units // groups), ceil_divide(tiles, MAX_TILES * along))


def _sum_runs(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry, run: Run, taps: Pair) -> None:
    push, dtype = _push(x, dy, geometry, run), sum_dtype(x.dtype, dy.dtype, dw.dtype)
    bands = math.prod(map(ceil_divide, geometry.kernel, taps))
    across, parts = _arrange(on, push["tiles"], push["quads"], bands)
    blocks = ceil_divide(push["quads"], across)
    defines = _defines(x, dy, geometry, run) | per_axis("TAPS", taps) | {"DY_CHUNKED": _is_chunked(dy)}
    with depthwise_sums.partial(on, dw, parts, dtype) as partial:
        on.dispatch(
            "depthwise_weights",
            reads={"x": x, "dy": dy},
            writes={"partial": partial},
            push=push | {"quads": blocks, "parts": parts},
            groups=blocks * bands * parts,
            defines=defines | depthwise_sums.defines(on, 4 * math.prod(taps), across, on.device.threads, dtype),
        )


def both_gradients(on: Lowering, geometry: Geometry, dy: View, x: View, dx: View, w: View, dw: View) -> bool:
    """Compute dx and dw in one kernel, which reads dy once. Returns False, having done nothing, if two are better.

    `geometry` is the transposed one that gives dx, and each group has one channel in and one out.
    """
    planar, plain = not dx.spec.is_in_order(CHANNELS_LAST), geometry.flipped()
    if x.spec != dx.spec or dy.dtype != dx.dtype or min(dy.strides) < 0 or not suits(w, geometry):
        return False
    if (slide := depthwise_sliding.choose(on, dy, dx, plain, planar, "both")) is None:
        return False
    # A large window leaves too few registers for both gradients. A small channels-last image has faster kernels.
    cells = geometry.taps * min(geometry.dilation[0], 2)
    pays = cells <= 49 if planar else cells <= 25 and _is_large(on, dx) and on.device.kind != "cpu"
    key = dx.dtype.name, geometry.kernel, geometry.stride, geometry.dilation, planar, bucket(dx.spec.size)
    if not on.takes_first("depthwise_gradients", key, str(slide), "apart", pays):
        return False
    dy, packed, _, _ = _prepared(on, dy, w, dx, geometry)
    slide.gradient(on, dy, x, dw, plain, (packed, dx), flipped=plain is not geometry)
    return True
