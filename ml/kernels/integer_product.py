"""Lowers exact products and convolutions of bytes to shaders/matmul/integer_product.comp, and dynamic quantization."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pumice.engine.ir.sizes import divides, hint, smallest
from pumice.engine.ir.spec import FLOAT32, INT32, UINT8, Shape, Spec, ceil_divide, channels_last
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import mapping
from pumice.ml.kernels.formula import Epilogue

_CHUNK = 16  # bytes that one load moves
_MOST_SUMS = 32  # of one invocation
_CORES = "plain", "dot", "cooperative"


class Tile(NamedTuple):
    core: str
    rows: int
    columns: int
    depth: int
    threads: int

    def fits(self, device: Device) -> bool:
        shared = (self.rows + self.columns) * (self.depth + _CHUNK + 4)
        if self.core == "cooperative":
            shared += 4 * self.rows * (self.columns + 4)
            own = self.rows // 2, self.columns // 2, self.depth  # of a subgroup
            if any(n % side for n, side in zip(own, device.integer_fragment, strict=True)):
                return False
        has_work = 4 <= self.rows * self.columns // self.threads <= _MOST_SUMS
        has_work &= self.rows * self.depth >= _CHUNK * self.threads
        return has_work and shared <= device.limits.shared_memory and self.threads <= device.limits.invocations

    def __str__(self) -> str:
        return f"{self.core}/{self.rows}x{self.columns}/{self.depth}"


def _tiles(on: Lowering, count: int, rows: int, columns: int, depth: int) -> list[Tile]:
    """The best core comes first. Small tiles lead where large ones would leave compute units idle."""
    device, tiles = on.device, list[Tile]()
    is_small = count * ceil_divide(rows, 64) * ceil_divide(columns, 64) < device.units or columns <= 32
    step = 32 if depth <= 32 else 64
    if "cooperative_matrix_int8" in device.features and device.kind != "cpu":
        threads = 4 * device.subgroup
        deep = min(256 if depth > 512 else 128, 2 * threads)
        sizes = [(64, 64, 128 if depth > 256 else 64), (32, 32, deep if depth > 64 else max(64, threads // 2))]
        tiles += [Tile("cooperative", *size, threads) for size in (sizes[::-1] if is_small else sizes)]
    for core in ("dot", "plain")["integer_dot_product" not in device.features :]:
        both = [Tile(core, 64, 64, step, 128), Tile(core, 32, 32, step, 64)]
        tiles += both[::-1] if is_small or core == "plain" else both
    return [one for one in tiles if one.fits(device)]


def _forward(on: Lowering, x: View, order: Sequence[int] | None = None) -> View:
    """Return x, or a dense copy if it has a negative stride or is not in the given order."""
    if all(stride >= 0 for stride in x.strides) and (order is None or x.spec.is_in_order(order)):
        return x
    return mapping.dense_copy(on, x, order)


def _reshaped(on: Lowering, x: View, shape: Shape) -> View:
    view = _forward(on, x).reshape(shape)
    return view or _reshaped(on, _forward(on, x, range(x.spec.rank)), shape)


def _lines(name: str, strides: Sequence[int]) -> dict[str, int]:
    return {f"{name}_{what}": stride for what, stride in zip(("product", "pitch", "step"), strides, strict=False)}


def multiply(on: Lowering, a: View, b: View, a_zero: View, b_zero: View, y: View, epilogue: Epilogue) -> None:
    """y, which is contiguous, gets (a - a_zero) @ (b - b_zero)."""
    batch, (rows, columns), depth = y.shape[:-2], y.shape[-2:], a.shape[-1]
    if not depth:  # the kernel needs something to read
        a, b, depth = a_zero, b_zero, 1
    is_shared = not any(n for x in (b, b_zero) for n in x.strides[:-2])  # then the batch is more rows of one product
    count = 1 if is_shared else math.prod(batch)

    def left(x: View, width: int) -> View:
        return _reshaped(on, x.broadcast((*batch, rows, width)), (count, math.prod(batch) // count * rows, width))

    def right(x: View, height: int) -> View:
        x = x.broadcast((*batch, height, columns))
        x = x.restride(x.shape[-2:], x.strides[-2:]) if is_shared else x
        return _reshaped(on, x, (count, height, columns)).permute((0, 2, 1))

    reads = {"a": left(a, depth), "b": right(b, depth), "a_zero": left(a_zero, 1), "b_zero": right(b_zero, 1)}
    rows = reads["a"].shape[1]
    push = {"rows": rows, "y_product": rows * columns, "y_pitch": columns, "channel_product": 0}
    _dispatch(on, reads, push | _lines("a", reads["a"].strides), {"WINDOWS": 0}, y, epilogue, -1)


def convolve(
    on: Lowering, x: View, w: View, x_zero: View, w_zero: View, y: View, window: Sequence[Shape], epilogue: Epilogue
) -> None:
    """y is channels-last. The window is the strides, the padding before each axis, and the dilations."""
    (outputs, channels, *kernel), (strides, (top, left), dilations) = w.shape, window
    groups = x.shape[1] // channels
    x, columns = _forward(on, x, channels_last(4) if channels % _CHUNK == 0 else None), outputs // groups
    image, step, down, across = x.strides
    reads = {
        "a": x.permute((0, 2, 3, 1)),
        "b": _reshaped(on, w.permute((0, 2, 3, 1)), (groups, columns, math.prod(kernel) * channels)),
        "a_zero": x_zero.broadcast((1, 1, 1)),
        "b_zero": _reshaped(on, w_zero.broadcast((outputs,)), (groups, columns, 1)),
    }
    push = {"rows": y.spec.size // outputs, "y_product": columns, "y_pitch": outputs, "channel_product": columns}
    push |= {"a_image": image, "a_down": down, "top": top, "left": left, **_lines("a", (channels * step, across, step))}
    push |= dict(zip(("height", "width", "out_height", "out_width"), (*x.shape[2:], *y.shape[2:]), strict=True))
    pairs = {name: f"{int(a)}, {int(b)}" for name, (a, b) in (("STRIDES", strides), ("DILATIONS", dilations))}
    defines = {"WINDOWS": 1, "CHANNELS": int(channels), "TAPS_ACROSS": int(kernel[1]), **pairs}
    _dispatch(on, reads, push, defines, y, epilogue, 1)


def _dispatch(
    on: Lowering,
    reads: Mapping[str, View],
    push: dict[str, int],
    defines: dict[str, Any],
    y: View,
    epilogue: Epilogue,
    axis: int,
) -> None:
    """All of `reads` but `a` are [products, lines, depth]. y's channels lie along `axis`."""
    count, columns, depth = reads["b"].shape
    for name, view in reads.items():
        if name != "a":
            push |= _lines(name, view.strides[: 2 if name.endswith("zero") else 3])
    for name in "ab":
        is_chunked = reads[name].spec.is_aligned(_CHUNK, -1) and divides(_CHUNK, defines.get("CHANNELS", depth))
        defines |= {f"{name}_CHUNKED": is_chunked, f"{name}_FLIP": "128u" if reads[name].dtype == UINT8 else "0u"}
    sizes = hint((count, push["rows"], columns, depth))
    tile = on.choose("integer_product", tuple(map(bucket, sizes)), _tiles(on, *sizes))
    if tile.core == "cooperative":
        defines |= dict(zip(("FM", "FN", "FK"), on.device.integer_fragment, strict=True))
    body = epilogue.body.replace("VALUE_int32(value)", "exact[at_lane]")
    store = replace(epilogue, body=body).generate(y.spec, axis)
    on.dispatch(
        "integer_product",
        reads={**reads, **store.reads},
        writes={"y": y},
        push={**push, "columns": columns, "depth": depth},
        groups=count * ceil_divide(push["rows"], tile.rows) * ceil_divide(columns, tile.columns),
        defines={
            **defines,
            "CORE": _CORES.index(tile.core),
            "DOT_PRODUCT": tile.core != "plain" and "integer_dot_product" in on.device.features,
            "THREADS": tile.threads,
            "BM": tile.rows,
            "BN": tile.columns,
            "BK": tile.depth,
            "IS_EXACT": y.dtype == INT32,
            "Y_BYTES": y.dtype.itemsize == 1,
            "Y_LANES": 4 if divides(4, columns) else 1,
        },
        generated=store.generated,
        subgroup=on.device.subgroup if tile.core == "cooperative" else 0,
    )


def quantize(on: Lowering, x: View, codes: View, scale: View, zero: View) -> None:
    """`codes` is dense, and not empty."""
    threads, turns, size = min(on.device.limits.invocations, 256), 4, x.spec.size
    x, groups = _forward(on, x, codes.spec.order()), ceil_divide(size, threads * turns)
    parts = smallest(groups, 2 * threads)
    ranges = on.scratch(Spec.dense((2 * parts,), FLOAT32))
    common: dict[str, Any] = {"push": {"size": size, "parts": parts}, "defines": {"THREADS": threads, "TURNS": turns}}
    on.dispatch("dynamic_quantize", reads={"x": x}, writes={"ranges": ranges}, groups=parts, **common)
    results = {"codes": codes, "scale": scale, "zero": zero}
    on.dispatch("dynamic_quantize", reads={"x": x, "ranges": ranges}, writes=results, groups=groups, **common)
