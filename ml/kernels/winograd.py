"""Lowers float32 3×3 stride-1 convolutions to two transforms around 36 matrix products. See winograd.glsl.

The staged way runs each of the three steps as a dispatch. With few channels, the trips through memory between them cost
more than the arithmetic, so the fused way does all three in one kernel.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pumice.engine.ir.contract import finite
from pumice.engine.ir.sizes import hint
from pumice.engine.ir.spec import FLOAT32, Array, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import gemm, pieces, winograd_direct, winograd_fused
from pumice.ml.kernels.convolving import (
    BATCH,
    CHANNEL,
    GROUP,
    HEIGHT,
    WIDTH,
    Geometry,
    Pair,
    blocks_of,
    per_axis,
    readable,
)
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.pieces import ConvInput

MAX_SCRATCH = 128 << 20  # the most bytes of transformed tiles; a larger image goes through in several rounds
LEAST_CHANNELS, LEAST_TILES = 16, 16  # below these the transforms cost more than they save
FUSED, STAGED = "winograd/fused", "winograd/staged"
_PLANES, _THREADS = 36, 128
_MAX_DILATION = 64
_LEAST_ROUND = 256  # the fewest tiles in a round, however low the workspace limit is


def may_run(geometry: Geometry, groups: int, channels: int, columns: int) -> bool:
    plain = (geometry.kernel, geometry.stride, groups) == ((3, 3), (1, 1), 1) and max(
        geometry.dilation
    ) <= _MAX_DILATION
    return plain and min(channels, columns) >= LEAST_CHANNELS and channels % 4 == columns % 4 == 0


def spread(magnitudes: Array, dilation: Sequence[int]) -> Array:
    """Widen magnitudes for an error bound. The transforms mix a tile's inputs, so an output's error follows the
    largest magnitude near it."""
    magnitudes = finite(magnitudes)  # a tile with a NaN or an infinity is computed directly
    for axis, d in enumerate(dilation, 2):
        padded = np.pad(magnitudes, [(4 * d, 4 * d) if i == axis else (0, 0) for i in range(4)])
        magnitudes = np.lib.stride_tricks.sliding_window_view(padded, 8 * d + 1, axis)[..., ::d].max(-1)
    return magnitudes


def _tiles(y: View, geometry: Geometry) -> int:
    shape = hint(y.shape)
    return shape[BATCH] * math.prod(blocks_of(shape, 4, geometry.dilation))


def _can_run(x: View, y: View, w: View, geometry: Geometry) -> bool:
    channels, columns = x.shape[CHANNEL], y.shape[CHANNEL]
    if not (x.dtype == y.dtype == w.dtype == FLOAT32 and may_run(geometry, x.shape[GROUP], channels, columns)):
        return False
    if channels > winograd_direct.MAX_TILE_CHANNELS:
        return False
    if (tiles := _tiles(y, geometry)) < LEAST_TILES or 2 * hint(y.spec.size) < 16 * tiles * hint(columns):
        return False
    # Sums of padding alone must stay exactly zero.
    axes = zip((HEIGHT, WIDTH), geometry.flipped().before, geometry.dilation, strict=True)
    return all(max(before, y.shape[axis] - x.shape[axis] + 2 * d - before) <= 2 * d for axis, before, d in axes)


def _pays(device: Device, tiles: int, channels: int, columns: int) -> bool:
    """Whether the staged way beats the GEMM."""
    return (tiles >= 256 or device.kind == "cpu") and min(channels, columns) >= 32


def _estimate(device: Device, tiles: int, channels: int, columns: int) -> float:
    """The staged way's time in microseconds, on compute units like an H200's."""
    return 13 + tiles * (0.29 * channels * columns + 12 * channels + 9 * columns) / 1000 / device.units


def _choose(on: Lowering, family: str, x: View, y: View, tiles: int, variants: list[str]) -> str | None:
    # Timing would wrongly favour Winograd: alone, its larger weights stay in the cache, and in a network they don't.
    if variants[0] == "gemm" and tiles < 32 and not on.tuning.is_steered(family):
        return None
    chosen = on.choose(family, (bucket(tiles), x.shape[CHANNEL], y.shape[CHANNEL]), variants)
    return None if chosen == "gemm" else chosen


def method(on: Lowering, x: View, y: View, w: View, geometry: Geometry) -> str | None:
    """Choose FUSED or STAGED, or None to leave the convolution to the GEMM."""
    if not _can_run(x, y, w, geometry):
        return None
    device, tiles, (channels, columns) = on.device, _tiles(y, geometry), hint((x.shape[CHANNEL], y.shape[CHANNEL]))
    is_deep = tiles >= 32 and bucket(tiles) * min(channels, columns) ** 2 >= 1 << 22
    pays = _pays(device, tiles, channels, columns) or is_deep
    variants = [STAGED, "gemm"] if pays else ["gemm", STAGED]
    is_offered = device.kind != "cpu" or on.tuning.is_steered("conv3x3")
    if is_offered and winograd_fused.can_run(device, x.shape[CHANNEL]):
        is_best = (
            winograd_fused.suits(device)
            and (pays or winograd_fused.workgroups(hint(y.shape), geometry.dilation) >= device.units)
            and winograd_fused.estimate(device, channels, y.shape, geometry.dilation)
            < _estimate(device, tiles, channels, columns)
        )
        variants.insert(0 if is_best else len(variants), FUSED)
    return _choose(on, "conv3x3", x, y, tiles, variants)


def suits_weight_gradient(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry) -> bool:
    if not _can_run(x, dy, dw, geometry) or winograd_direct.team_for(dy) is None:
        return False
    pays = _pays(on.device, tiles := _tiles(dy, geometry), x.shape[CHANNEL], dy.shape[CHANNEL])
    return bool(_choose(on, "conv3x3_weights", x, dy, tiles, ["winograd", "gemm"] if pays else ["gemm", "winograd"]))


def _place(image: View, tiles: int, grid: Pair, first: int) -> dict[str, int]:
    """The push constants of winograd_planes.glsl, for `tiles` tiles of the image, starting with tile number `first`."""
    strides = zip(("image", "group", "channel", "row", "column"), image.strides, strict=True)
    return {name: stride % 2**32 for name, stride in strides} | {
        "channels": image.shape[CHANNEL],
        "tiles_y": grid[0],
        "tiles_x": grid[1],
        "first": first,
        "tiles": tiles,
        "height": image.shape[HEIGHT],
        "width": image.shape[WIDTH],
        "origin": image.spec.offset - image.spec.low,
    }


def _to_planes(
    on: Lowering,
    side: int,
    source: ConvInput,
    planes: View,
    grid: Pair,
    first: int = 0,
    before: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> None:
    """Transform tiles of side × side elements into planes: [36, tiles, channels], or the fused kernel's blocks."""
    defines: dict[str, int | str] = {"THREADS": _THREADS, "SIDE": side, "IN_BLOCKS": planes.spec.rank == 4}
    on.dispatch(
        "winograd_in",
        reads=source.reads,
        writes={"y": planes},
        push=_place(source.x, planes.shape[1], grid, first) | {"pad_y": before[0] % 2**32, "pad_x": before[1] % 2**32},
        threads=planes.shape[1] * source.x.shape[CHANNEL],
        defines={**defines, **per_axis("DILATION", dilation), **source.defines},
    )


def _rounds(on: Lowering, x: View, y: View, dilation: Pair) -> tuple[Pair, list[tuple[int, View, View]]]:
    """The grid of tiles, and for each round its first tile and scratch memory for the planes of x and of y."""
    grid = blocks_of(y.shape, 4, dilation)
    total, widths = y.shape[BATCH] * grid[0] * grid[1], (x.shape[CHANNEL], y.shape[CHANNEL])
    tiles, tile_bytes = hint((total, sum(widths) * _PLANES * 4))
    limit = int(min(max(on.workspace_limit, _LEAST_ROUND * tile_bytes), MAX_SCRATCH))
    count = ceil_divide(tiles, ceil_divide(tiles, ceil_divide(tiles * tile_bytes, limit)))
    each = ceil_divide(total, count)
    if (last := total - (count - 1) * each) < 1:  # For symbolic sizes, this guards against an empty last round.
        raise ValueError(f"{total} tiles do not fill {count} rounds")
    buffers = [on.scratch(Spec.dense((_PLANES * each * width,), FLOAT32)) for width in widths]

    def planes(tiles: int) -> Iterator[View]:
        return (
            buffer.restride((_PLANES, tiles, n), (tiles * n, n, 1)) for buffer, n in zip(buffers, widths, strict=True)
        )

    return grid, [(i * each, *planes(each if i < count - 1 else last)) for i in range(count)]  # type: ignore[misc]


def _as_image(planes: View) -> View:
    """View the planes as the image of a 1×1 convolution, with each plane a group and each tile a pixel."""
    (count, tiles, channels), (plane, tile, _) = planes.shape, planes.strides
    return planes.restride((1, count, channels, 1, tiles), (0, plane, 1, 0, tile))


def _as_weights(planes: View) -> View:
    return _as_image(planes).permute((1, 2, 4, 0, 3))


def _transformed(on: Lowering, w: View, in_blocks: bool) -> View:
    _, columns, channels, *_ = w.shape
    block = winograd_fused.COLUMNS
    shape = (ceil_divide(columns, block), channels, _PLANES, block) if in_blocks else (_PLANES, channels, columns)

    def pack(on: Lowering, w: View, packed: View) -> None:
        images = w.permute((2, 0, 1, 3, 4))  # of one tile, one for each input channel
        _to_planes(on, 3, pieces.joined(on, images), packed, (1, 1))

    return on.prepacked("winograd", w, Spec.dense(shape, FLOAT32), pack)


def convolve(on: Lowering, x: View, w: View, y: View, geometry: Geometry, store: Store, way: str) -> None:
    x, before, dilation = readable(on, x, x.shape[CHANNEL]), geometry.flipped().before, geometry.dilation
    if geometry.transposed:
        w = w.narrow(HEIGHT, 2, 3, -1).narrow(WIDTH, 2, 3, -1)
    weights = _transformed(on, w, way == FUSED)
    fallback = winograd_direct.Fallback(w, before, dilation, geometry.transposed)
    if way == FUSED:
        winograd_fused.convolve(on, x, weights, y, fallback, store)
        return
    source = pieces.apart(on, x, 3 + len(store.reads))
    grid, rounds = _rounds(on, x, y, dilation)
    fetches_late = 16 * len(store.reads) + 64 > on.device.registers_for(_THREADS)
    defines = {"THREADS": _THREADS, **fallback.defines(), **source.defines, "FETCHES_LATE": fetches_late}
    for first, inputs, products in rounds:
        _to_planes(on, 6, source, inputs, grid, first, before, dilation)
        gemm.convolve(on, _as_image(inputs), _as_weights(weights), _as_image(products), Geometry(), Store())
        push = _place(y, products.shape[1], grid, first) | fallback.push(source.x)
        reads, threads = {"products": products, **source.reads, "taps": w}, products.shape[1] * y.shape[CHANNEL]
        store.dispatch(on, "winograd_out", reads, y, push=push, threads=threads, defines=defines)


def weight_gradient(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry) -> None:
    images, outputs = (pieces.joined(on, readable(on, one, one.shape[CHANNEL])) for one in (x, dy))
    grid, rounds = _rounds(on, x, dy, geometry.dilation)
    shape = len(rounds), _PLANES, x.shape[CHANNEL], dy.shape[CHANNEL]
    products = on.scratch(Spec.dense(shape, FLOAT32))
    for i, (first, inputs, grads) in enumerate(rounds):
        _to_planes(on, 6, images, inputs, grid, first, geometry.before, geometry.dilation)
        _to_planes(on, 4, outputs, grads, grid, first, (0, 0), geometry.dilation)
        part = products.restride(products.shape[1:], products.strides[1:], i * products.strides[0])
        gemm.weight_gradient(on, _as_image(inputs), _as_image(grads), _as_weights(part), Geometry())
    winograd_direct.finish_weight_gradient(on, products, images.x, outputs.x, dw, geometry)
