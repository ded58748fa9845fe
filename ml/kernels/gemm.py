"""Lowers convolutions to the implicit GEMM kernels. See shaders/gemm/gemm_problem.glsl."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from pumice.engine.ir.sizes import all_same, divides, hint, same
from pumice.engine.ir.spec import FLOAT16, FLOAT32, FLOAT64, Spec, ceil_divide, round_up, sum_dtype
from pumice.engine.ir.storage import View
from pumice.engine.lowering.binding_packing import MAX_TENSORS
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.ml.kernels import mapping, pieces, prologues, tiles
from pumice.ml.kernels.convolving import (
    BATCH,
    CHANNEL,
    GROUP,
    HEIGHT,
    Geometry,
    Pair,
    channels_last_copy,
    image_push,
    per_axis,
    pixel_stride,
    readable,
)  # fmt: skip
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.prologues import Prologue
from pumice.ml.kernels.tiles import GemmProblem, GemmTiling, Patches, SlicedTile

_MOST_WARMED = 1 << 14  # pixels; with more, the wait for the weights is a small part of the time
_NARROW = 32  # columns of a tile; with no more, a row of its weights is less than a line of the cache
_GEMM_TENSORS = 4  # x, w, y and the record of overflow
# Microseconds on one unit of an H100: to apply a prologue to an element, for a dispatch, and to move a byte.
_PROLOGUE_COST, _DISPATCH_COST, _BYTE_COST = 5e-5, 3, 4.5e-5


def convolve(
    on: Lowering, x: View, w: View, y: View, geometry: Geometry, store: Store, shared_channels: bool = False
) -> None:
    """Lower a convolution. y's channels must adjoin, and its pixels be evenly spaced. With `shared_channels`, all
    groups have one bias."""
    given, prologue = x, prologues.of(x) if x.shape[GROUP] == geometry.taps == 1 else None
    x = prologue.source if prologue else readable(on, prologues.computed(on, x), x.shape[CHANNEL])
    is_line = _is_one_to_one(geometry, x, y.shape[HEIGHT:]) and _pixel_stride(x) is not None
    is_line = is_line and not (prologue and prologue.is_per_image)
    y = _in_one_line(y) if is_line else y
    batch, groups, columns, height, width = y.shape
    phases = geometry.stride if geometry.transposed else (1, 1)
    periods = _periods(geometry)
    grid = ceil_divide(height, phases[0]), ceil_divide(width, phases[1])
    channels, pixels = x.shape[CHANNEL], batch * grid[0] * grid[1]
    depth = channels * math.prod(
        ceil_divide(size, period) for size, period in zip(geometry.kernel, periods, strict=True)
    )
    product = _product(pixels, columns, depth, groups * phases[0] * phases[1], given, w, y)
    has_empty_phases = any(phase > size for phase, size in zip(phases, geometry.kernel, strict=True))
    product = replace(product, is_uneven=has_empty_phases or (columns > 128 and columns % 8 != 0))
    minds_residual = product.halves or not tiles.is_like_nvidia(on.device)  # elsewhere it decides what spills
    if minds_residual and any(sum(n > 1 for n in view.shape) > 1 for view in store.reads.values()):
        product = replace(product, residual=True)
    # Weights that a kernel can read as they are, such as the other operand of attention, are not worth packing.
    ready = geometry.taps == 1 and w.spec.is_aligned(8, 1)
    if (
        product.halves
        and not prologue
        and geometry.stride == (1, 1)
        and geometry.taps <= 64
        and x.spec.is_aligned(8, CHANNEL)
        and not ready
    ):
        reach = (geometry.kernel[0] - 1) * geometry.dilation[0], (geometry.kernel[1] - 1) * geometry.dilation[1]
        if 2 * math.prod(_fragments_shape(w, (8, 8, 8), True)) + on.red_zone <= on.device.limits.binding_range:
            product = replace(product, patches=Patches(batch, height, width, geometry.taps, reach))
    tiling = _choose(on, "conv", product, geometry, given, (bucket(pixels), columns, channels, min(bucket(width), 32)))
    if prologue and not _applies(on, prologue, tiling, product, store):
        x, prologue = prologues.computed(on, given), None
    x = _in_one_line(x) if is_line else x
    tile = tiling.tile
    is_narrow = isinstance(tile, SlicedTile) and tile.is_cooperative and tile.columns <= _NARROW
    along_depth = is_narrow and not (ready or geometry.transposed) and divides(8, channels)
    if tile.core == "patch" or along_depth:
        w = _by_columns(on, w) if along_depth else _fragments(on, w, tile.slices > 1)
        w_row, w_group = w.strides[1], w.strides[0]
    elif geometry.taps == 1 and w.spec.is_aligned(_chunk(tiling), 1) and min(w.strides) >= 0:
        w_row, w_group = w.strides[2], w.strides[0]
    else:
        w = _packed(on, w, periods)
        w_row, w_group = w.shape[-1], w.strides[0]
    push = {
        "w_row": w_row,
        "w_group": w_group,
        "y_group": y.strides[GROUP],
        "y_pixel": pixel_stride(y),
        "y_height": height,
        "y_width": width,
        "w_size": w.spec.size if w.spec.is_dense and hint(tiling.depth(product)) > tile.depth else 0,  # to be warmed
        "group_channels": 0 if shared_channels else columns,
    }
    defines = {"WEIGHT_GRADIENT": 0, "W_CHUNKED": 1, "Y_LANES": 4 if y.spec.is_aligned(4, CHANNEL) else 1}
    defines |= per_axis("PERIOD", periods) if geometry.transposed else {}
    defines |= {"B_ALONG_DEPTH": along_depth, "WARMS": product.halves and hint(pixels) <= _MOST_WARMED}
    defines["Y_EIGHTS"] = y.dtype == FLOAT16 and y.spec.is_aligned(8, CHANNEL)
    _multiply(on, x, w, y, geometry, grid, product, tiling, defines, push, store, prologue)


def _applies(on: Lowering, prologue: Prologue, tiling: GemmTiling, product: GemmProblem, store: Store) -> bool:
    """Whether the kernel should apply the prologue. It does so each time that it loads an element, which may cost more
    than a dispatch that does it once."""
    tile, device, source = tiling.tile, on.device, prologue.source
    if not isinstance(tile, SlicedTile) or _GEMM_TENSORS + len(prologue.factors) + len(store.reads) > MAX_TENSORS:
        return False
    if tiles.spills(tile, product, device, more=8 * len(prologue.factors) + 4):
        return False
    # Chunks of float16 move as they are stored, and a split product has no record of overflow.
    if tile.is_cooperative and (source.dtype != FLOAT16 or (on.overflow and tiling.splits(product, device) > 1)):
        return False
    product = hint(product)
    loaded = tile.rows * product.depth
    splits = tiling.splits(product, device)
    in_kernel = ceil_divide(tiling.tiles(product) * splits, device.units) * loaded / splits * _PROLOGUE_COST
    apart = _DISPATCH_COST + 2 * hint(source.spec.size) * source.dtype.itemsize * _BYTE_COST / device.units
    key = str(tile), bucket(product.rows), product.columns, product.depth
    return on.takes_first("conv_prologue", key, "loading", "apart", prologue.only_converts or in_kernel < apart)


def weight_gradient(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry) -> None:
    batch, groups, columns, height, width = dy.shape
    channels, pixels = x.shape[CHANNEL], batch * height * width
    if geometry.taps == 1 and _is_one_to_one(geometry, x, (height, width)) and dw.strides[1] > dw.strides[2] == 1:
        # Swap the operands, so that the results are stored along the axis that adjoins in memory.
        return weight_gradient(on, dy, x, dw.permute((0, 2, 1, 3, 4)), geometry)
    x = readable(on, x, channels)
    product = replace(_product(channels * geometry.taps, columns, pixels, groups, x, dy, dw), by_pixels=True)
    tiling = _choose(on, "conv_weights", product, geometry, x, (bucket(pixels), columns, channels))
    dy_pixel = _pixel_stride(dy)
    if dy_pixel is None or min(dy.strides) < 0 or (columns > 1 and dy.strides[CHANNEL] != 1):
        dy, dy_pixel = channels_last_copy(on, dy), groups * columns
    names = "y_group", "y_column", "y_channel", "y_tap_y", "y_tap_x"
    push = {"w_row": dy_pixel, "w_group": dy.strides[GROUP], **dict(zip(names, dw.strides, strict=True))}
    defines = {
        "WEIGHT_GRADIENT": 1,
        "WARMS": 0,
        "W_CHUNKED": dy.spec.is_aligned(_chunk(tiling), CHANNEL),
        "Y_LANES": 4 if dw.spec.is_aligned(4, 1) else 1,
    }
    _multiply(on, x, dy, dw, geometry, (height, width), product, tiling, defines, push, Store())


def _product(rows: int, columns: int, depth: int, count: int, a: View, b: View, c: View) -> GemmProblem:
    return GemmProblem(
        rows,
        columns,
        depth,
        count,
        sum_dtype(a.dtype, b.dtype, c.dtype).itemsize,
        a.dtype == b.dtype == FLOAT16 and c.dtype != FLOAT64,
    )


def _choose(
    on: Lowering, family: str, product: GemmProblem, geometry: Geometry, x: View, sizes: tuple[int, ...]
) -> GemmTiling:
    key = x.dtype.name, geometry.kernel, geometry.stride, geometry.transposed, product.count, product.residual, *sizes
    product = hint(product)
    ranked = (tiles.every if on.tuning.is_steered(family) else tiles.rank)(product, on.device)
    return on.choose(
        family,
        key,
        ranked if on.workspace_limit == math.inf else tiles.within(on.workspace_limit, ranked, product, on.device),
    )


def _chunk(tiling: GemmTiling) -> int:
    return 8 if tiling.tile.is_cooperative else 4


def _is_one_to_one(geometry: Geometry, x: View, grid: tuple[int, ...]) -> bool:
    return geometry.taps == 1 and geometry.stride == (1, 1) and geometry.before == (0, 0) and x.shape[HEIGHT:] == grid


def _in_one_line(x: View) -> View:
    batch, groups, channels, height, width = x.shape
    strides = 0, x.strides[GROUP], x.strides[CHANNEL], 0, _pixel_stride(x) or 0
    return x.restride((1, groups, channels, 1, batch * height * width), strides)


def _pixel_stride(x: View) -> int | None:
    """The distance between pixels, if those of all images are evenly spaced, and otherwise None."""
    pixels = Spec(x.shape[:1] + x.shape[HEIGHT:], x.strides[:1] + x.strides[HEIGHT:], x.dtype)
    strides = pixels.reshaped_strides((pixels.size,))
    return None if strides is None else strides[0]


def _multiply(
    on: Lowering,
    x: View,
    w: View,
    y: View,
    geometry: Geometry,
    grid: Pair,
    product: GemmProblem,
    tiling: GemmTiling,
    defines: Mapping[str, int],
    push: Mapping[str, int],
    store: Store,
    prologue: Prologue | None = None,
) -> None:
    device, tile = on.device, tiling.tile
    source = pieces.apart(on, x, 2 + len(store.reads)) if tile.core == "patch" else pieces.joined(on, x)
    is_chunked, x = x.spec.is_aligned(_chunk(tiling), CHANNEL), source.x
    reads = {**source.reads, "w": w, **(prologue.factors if prologue else {})}
    x_pixel = _pixel_stride(x) if _is_one_to_one(geometry, x, grid) else None
    splits = tiling.splits(product, device)
    push = {
        **push,
        **image_push(x, geometry),
        **({} if x_pixel is None else {"x_column": x_pixel}),
        "height": grid[0],
        "width": grid[1],
        "channels": x.shape[CHANNEL],
        "pixels": x.shape[BATCH] * grid[0] * grid[1],
        "columns": product.columns,
        "products": product.count,
        "splits": splits,
        "split_depth": tiling.split_depth(product, device),
    }
    dtype = FLOAT64 if product.itemsize == 8 else FLOAT32
    defines = {**geometry.defines(), "B_ALONG_DEPTH": 0, "WHOLE": 0, **defines}
    if is_whole := tile.kernel in ("gemm_tiled", "gemm_patch") and splits == 1 and same(product.count, 1):
        down, across = product.patches.tiles(tile) if tile.core == "patch" and product.patches else (1, 1)
        push |= {"tiles_across": ceil_divide(product.columns, tile.columns), "tiles_y": down, "tiles_x": across}
    multiply = functools.partial(
        on.dispatch,
        tile.kernel,
        push=push,
        groups=tiling.tiles(product) * splits,
        defines={
            **defines,
            **tile.defines(device, product.patches),
            **({"ROUND": tile.round(device, True)} if isinstance(tile, SlicedTile) else {}),
            "POINTWISE": x_pixel is not None,
            "X_CHUNKED": is_chunked,
            "WHOLE": is_whole,
            **source.defines,
            **(prologue.defines() if prologue else {}),
        },
        subgroup=device.subgroup if tile.is_cooperative else 0,
        unmoved=("w",) if tile.core == "patch" else (),
    )
    # A tile stores into large weights a few bytes at a time. That costs more than a second pass that writes in order.
    scatters = (
        product.by_pixels and y.strides[1] > 1 and y.spec.size >= 1 << 18 and splits <= 8 and device.kind != "cpu"
    )
    if splits == 1 and not scatters:
        multiply(reads={**reads, **store.reads}, writes={"y": y}, generated=store.generated)
        return
    shape = splits, product.count, product.rows, round_up(product.columns, 4)
    partial = on.scratch(Spec.dense(shape, dtype))
    multiply(reads=reads, writes={"partial": partial})
    defines, threads = {**defines, "ROWS_ADJOIN": scatters, "THREADS": 128}, math.prod(shape[1:]) // 4
    store.dispatch(on, "gemm_finish", {"partial": partial}, y, push=push, threads=threads, defines=defines)


def _periods(geometry: Geometry) -> Pair:
    """How far apart the taps are that reach one phase of a transposed convolution's output."""
    y, x = (
        s // math.gcd(s, d) if geometry.transposed else 1
        for s, d in zip(geometry.stride, geometry.dilation, strict=True)
    )
    return y, x


def _packed(on: Lowering, w: View, periods: Pair) -> View:
    """Prepack the weights as [group, first tap y, first tap x, tap, input channel, output channel padded to 8], with
    zeros in the gaps."""
    groups, columns, channels, *kernel = w.shape
    firsts = [min(period, size) for period, size in zip(periods, kernel, strict=True)]
    taps = math.prod(ceil_divide(size, period) for size, period in zip(kernel, periods, strict=True))
    shape = groups if w.strides[0] else 1, *firsts, taps, channels, round_up(columns, 8)
    numbers = {"height": kernel[0], "width": kernel[1], "row": w.strides[3], "column": w.strides[4], "live": columns}
    across = f"ceil_divide(p.width - firstx, {periods[1]}u)"
    ky, kx = f"(firsty + tap / {across} * {periods[0]}u)", f"(firstx + tap % {across} * {periods[1]}u)"
    axes = {"firsty": 1, "firstx": 2, "tap": 3, "n": 5}
    units = {name: [int(axis == i) for i in range(6)] for name, axis in axes.items()}
    indices = {"at": (w.strides[0], 0, 0, 0, w.strides[2], w.strides[1]), **units}
    exists, place = f"{ky} < p.height && n < p.live", f"at + {ky} * p.row + {kx} * p.column"
    return mapping.padded_weight(on, ("gemm", periods), w, shape, exists, place, indices, **numbers)


def _by_columns(on: Lowering, w: View) -> View:
    """The weights as [group, output channel, tap, input channel], which is how those of a 1×1 convolution come."""
    packed = Spec.dense(w.shape, w.dtype, (0, 1, 3, 4, 2))
    is_packed = all_same(w.strides, packed.strides) and w.spec.is_aligned(8, 2)
    return w if is_packed else on.prepacked("columns", w, packed, mapping.copy)


def _fragments_shape(w: View, fragment: tuple[int, ...], ends_in_zeros: bool) -> tuple[int, ...]:
    groups, columns, channels, height, width = w.shape
    columns, channels = round_up(columns, tiles.PATCH_PADDING[0]), round_up(channels, tiles.PATCH_PADDING[1])
    deep = channels // fragment[2] + ends_in_zeros
    return groups, columns // fragment[1], deep, height, width, fragment[1], fragment[2]


def _fragments(on: Lowering, w: View, ends_in_zeros: bool) -> View:
    """Prepack the weights so that each cooperative matrix is contiguous, and those that a subgroup reads in turn lie
    side by side. With `ends_in_zeros`, a fragment of zeros follows the last channel."""
    _, across, deep = on.device.fragment
    group, column, channel, *tap = w.strides
    indices = {
        "at": (group, across * column, deep * channel, *tap, column, channel),
        "n": (0, across, 0, 0, 0, 1, 0),
        "c": (0, 0, deep, 0, 0, 0, 1),
    }
    shape, exists = _fragments_shape(w, on.device.fragment, ends_in_zeros), "n < p.columns && c < p.channels"
    sizes = {"columns": w.shape[1], "channels": w.shape[2]}
    return mapping.padded_weight(on, "fragments", w, shape, exists, "at", indices, **sizes)
