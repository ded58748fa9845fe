"""Lowers float32 3×3 stride-1 convolutions to two transforms around 36 matrix products. See shaders/winograd.glsl."""

from collections.abc import Iterator

import numpy as np

from pumice.engine.lowering import Lowering
from pumice.engine.sizes import example
from pumice.engine.spec import FLOAT32, Array, Spec, ceil_divide
from pumice.engine.storage import View
from pumice.engine.tuning import bucket
from pumice.ml.kernels import gemm, pieces
from pumice.ml.kernels.convolving import BATCH, CHANNEL, GROUP, HEIGHT, WIDTH, Geometry, Pair, readable
from pumice.ml.kernels.formula import Store
from pumice.ml.kernels.pieces import Source

MAX_SCRATCH = 128 << 20  # bytes of transformed tiles; a larger image goes through in several rounds
LEAST_CHANNELS, LEAST_TILES = 16, 16  # below these the transforms cost more than they save
_PLANES = 36
_LEAST_ROUND = 256  # tiles, however little room there is


def may_run(geometry: Geometry, groups: int, channels: int, columns: int) -> bool:
    plain = (geometry.kernel, geometry.stride, geometry.dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and min(channels, columns) >= LEAST_CHANNELS and channels % 4 == columns % 4 == 0


def spread(magnitudes: Array) -> Array:
    """For error bounds. The transforms mix a tile's inputs, so an output's error follows the largest near it."""
    for axis in (2, 3):
        padded = np.pad(magnitudes, [(4, 4) if i == axis else (0, 0) for i in range(4)])
        magnitudes = np.lib.stride_tricks.sliding_window_view(padded, 9, axis).max(-1)
    return magnitudes


def is_chosen(on: Lowering, family: str, x: View, y: View, w: View, geometry: Geometry) -> bool:
    channels, columns = x.shape[CHANNEL], y.shape[CHANNEL]
    tiles = example(y.shape[BATCH] * ceil_divide(y.shape[HEIGHT], 4) * ceil_divide(y.shape[WIDTH], 4))
    if not (x.dtype == y.dtype == w.dtype == FLOAT32 and may_run(geometry, x.shape[GROUP], channels, columns)):
        return False
    if tiles < LEAST_TILES or 2 * example(y.spec.size) < 16 * tiles * example(columns):
        return False
    for axis, pad in zip((HEIGHT, WIDTH), geometry.before, strict=True):
        before = 2 - pad if geometry.transposed else pad
        if max(before, y.shape[axis] - x.shape[axis] + 2 - before) > 2:  # sums of padding alone must stay exactly zero
            return False
    pays = (tiles >= 256 or on.device.kind == "cpu") and min(channels, columns) >= 32
    if not pays and tiles < 32:  # timed alone, its larger weights would stay in the cache, which a network's do not
        return False
    variants = ["winograd", "gemm"] if pays else ["gemm", "winograd"]
    return on.choose(family, (bucket(tiles), channels, columns), variants) == "winograd"


def _transform(
    on: Lowering,
    kernel: str,
    side: int,
    image: View | Source,
    planes: View,
    grid: Pair,
    first: int = 0,
    before: Pair = (0, 0),
    store: Store | None = None,
) -> None:
    """Between the tiles of an image from `first` on, and planes of [..., tiles, channels]."""
    tiles, channels = planes.shape[-2:]
    image, reads, defines = image if isinstance(image, Source) else pieces.joined(on, image)
    strides = zip(("image", "group", "channel", "row", "column"), image.strides, strict=True)
    push = {name: stride % 2**32 for name, stride in strides} | {
        "channels": channels,
        "tiles_y": grid[0],
        "tiles_x": grid[1],
        "first": first,
        "tiles": tiles,
        "parts": planes.spec.size // (_PLANES * tiles * channels),
        "height": image.shape[HEIGHT],
        "width": image.shape[WIDTH],
        "origin": image.spec.offset - image.spec.low,
        "pad_y": before[0] % 2**32,
        "pad_x": before[1] % 2**32,
    }
    reads, y = (reads, planes) if kernel == "winograd_in" else ({"x": planes}, image)
    store = store or Store()
    on.dispatch(
        kernel,
        reads={**reads, **store.reads},
        writes={"y": y},
        push=push,
        threads=tiles * channels,
        defines={"SIDE": side, "THREADS": 128, **defines},
        generated=store.generated,
    )


def _rounds(on: Lowering, x: View, y: View) -> tuple[Pair, list[tuple[int, View, View]]]:
    """The grid of tiles, and for each round its first tile and room for the planes of x and of y."""
    grid = ceil_divide(y.shape[HEIGHT], 4), ceil_divide(y.shape[WIDTH], 4)
    total, widths = y.shape[BATCH] * grid[0] * grid[1], (x.shape[CHANNEL], y.shape[CHANNEL])
    tiles, tile_bytes = example((total, sum(widths) * _PLANES * 4))
    room = int(min(max(on.room, _LEAST_ROUND * tile_bytes), MAX_SCRATCH))
    count = ceil_divide(tiles, ceil_divide(tiles, ceil_divide(tiles * tile_bytes, room)))
    each = ceil_divide(total, count)
    if (last := total - (count - 1) * each) < 1:  # only a symbolic size can be, and this guards against that
        raise ValueError(f"{total} tiles do not fill {count} rounds")
    rooms = [on.scratch(Spec.dense((_PLANES * each * width,), FLOAT32)) for width in widths]

    def planes(tiles: int) -> Iterator[View]:
        return (room.restride((_PLANES, tiles, n), (tiles * n, n, 1)) for room, n in zip(rooms, widths, strict=True))

    return grid, [(i * each, *planes(each if i < count - 1 else last)) for i in range(count)]  # type: ignore[misc]


def _as_image(planes: View) -> View:
    """Each plane is a group of a 1×1 convolution, and each tile a pixel."""
    (count, tiles, channels), (plane, tile, _) = planes.shape, planes.strides
    return planes.restride((1, count, channels, 1, tiles), (0, plane, 1, 0, tile))


def _as_weights(planes: View) -> View:
    return _as_image(planes).permute((1, 2, 4, 0, 3))


def _taps_as_image(w: View) -> View:
    """Each input channel is an image of one tile."""
    return w.permute((2, 0, 1, 3, 4))


def convolve(on: Lowering, x: View, w: View, y: View, geometry: Geometry, store: Store) -> None:
    x, before = readable(on, x, x.shape[CHANNEL]), geometry.before
    if geometry.transposed:
        w, before = w.narrow(HEIGHT, 2, 3, -1).narrow(WIDTH, 2, 3, -1), (2 - before[0], 2 - before[1])
    spec = Spec.dense((_PLANES, x.shape[CHANNEL], y.shape[CHANNEL]), FLOAT32)
    weights = on.derived(
        "winograd", w, spec, lambda on, w, out: _transform(on, "winograd_in", 3, _taps_as_image(w), out, (1, 1))
    )
    source = pieces.apart(on, x, 1)
    grid, rounds = _rounds(on, x, y)
    for first, inputs, products in rounds:
        _transform(on, "winograd_in", 6, source, inputs, grid, first, before)
        gemm.convolve(on, _as_image(inputs), _as_weights(weights), _as_image(products), Geometry(), Store())
        _transform(on, "winograd_out", 4, y, products, grid, first, store=store)


def weight_gradient(on: Lowering, x: View, dy: View, dw: View, geometry: Geometry) -> None:
    x, dy = (readable(on, one, one.shape[CHANNEL]) for one in (x, dy))
    grid, rounds = _rounds(on, x, dy)
    products = on.scratch(Spec.dense((len(rounds), _PLANES, x.shape[CHANNEL], dy.shape[CHANNEL]), FLOAT32))
    for i, (first, inputs, grads) in enumerate(rounds):
        _transform(on, "winograd_in", 6, x, inputs, grid, first, geometry.before)
        _transform(on, "winograd_in", 4, dy, grads, grid, first)
        part = products.restride(products.shape[1:], products.strides[1:], i * products.strides[0])
        gemm.weight_gradient(on, _as_image(inputs), _as_image(grads), _as_weights(part), Geometry())
    _transform(on, "winograd_out", 3, _taps_as_image(dw), products, (1, 1))
