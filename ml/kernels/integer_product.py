"""Lowers exact products and convolutions of bytes, and dynamic quantization, to the kernels of shaders/matmul."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pumice.engine.ir.sizes import are_known, divides, hint, smallest
from pumice.engine.ir.spec import FLOAT32, INT32, UINT8, Shape, Spec, ceil_divide, channels_last, round_up
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import mapping, tiles
from pumice.ml.kernels.codegen import Parameters, origin
from pumice.ml.kernels.formula import Epilogue
from pumice.ml.kernels.matmul_tiles import rounded
from pumice.ml.kernels.tiles import GemmProblem, GemmTiling, SlicedTile, Tile, TileCosts, sliced

_CHUNK, _WORD = 16, 4  # bytes that one load moves
# The most runs that one dispatch quantizes, its invocations in a workgroup, and the loads that each has under way.
_ONE_PASS_RUNS, _ONE_PASS_THREADS, _ONE_PASS_LOADS = 1 << 14, 512, 8
# For one row, a few and many. Each workgroup is one vector's worth of invocations.
_FOR_CPUS = Tile("direct", 1, 32, 4, 1, 4), Tile("direct", 4, 32, 4, 4, 4), Tile("direct", 32, 16, 4, 4, 16)
_DEEP = sliced("shared", 32, 32, 64, 4, 4, 4)
_MAX_DIRECT_DEPTH = 1 << 17  # lavapipe may end an invocation's loops after 65,535 iterations, and each adds four terms.
# From benchmarks/sweep_integers.py, on an H200. Each is the tile of floats whose room in shared memory the bytes take,
# so its depth counts float16 values if it is cooperative, and otherwise float32 ones. `_step` gives it in bytes.
TILES = {
    sliced("cooperative", 128, 128, 64, 64, 64, 1): TileCosts(2, 7.77, 1.29, 2.83, 0, 0.184),
    sliced("cooperative", 128, 64, 32, 64, 32, 1): TileCosts(3, 5.14, 0.362, 1.01, 0, 0.227),
    sliced("cooperative", 128, 32, 32, 32, 32, 1): TileCosts(4, 4.03, 0.186, 0.291, 0.141, 0.0732),
    sliced("cooperative", 64, 64, 64, 32, 32, 1): TileCosts(4, 3.88, 0.506, 0.748, 0, 0.175),
    sliced("cooperative", 32, 64, 128, 32, 32, 4): TileCosts(2, 1.81, 0.523, 1.2, 0, 0.255),
    sliced("cooperative", 32, 64, 64, 16, 32, 2): TileCosts(2, 2.31, 0.296, 0.00728, 0.0484, 0.0944),
    sliced("cooperative", 32, 32, 256, 32, 32, 8): TileCosts(4, 0.703, 0.0972, 1.75, 0.685, 0.059),
    sliced("cooperative", 32, 32, 128, 16, 32, 4): TileCosts(5, 1.27, 0.24, 0.918, 0.189, 0.0863),
    sliced("cooperative", 32, 32, 64, 16, 16, 2): TileCosts(5, 1.6, 0.305, 0.241, 0, 0.0983),
    sliced("cooperative", 32, 32, 32, 16, 16, 1): TileCosts(8, 2.12, 0.253, 0.0621, 0.00571, 0.0755),
    sliced("cooperative", 16, 32, 256, 16, 16, 8): TileCosts(4, 0.664, 0, 1.32, 0.477, 0.0938),
    sliced("cooperative", 16, 16, 256, 16, 16, 8): TileCosts(5, 2.03, 0.156, 0.0303, 0.196, 0.0766),
    sliced("shared", 64, 64, 16, 8, 4, 1): TileCosts(6, 5.95, 0.308, 0.175, 0.504, 0.129),
    _DEEP: TileCosts(5, 2.32, 0.28, 0.507, 0.553, 0.151),
    sliced("shared", 32, 32, 32, 4, 4, 2): TileCosts(5, 2.86, 0.281, 0, 0.278, 0.0146),
    sliced("shared", 16, 16, 128, 4, 4, 16): TileCosts(5, 2.15, 0.143, 0.181, 0.415, 0.0599),
    sliced("shared", 32, 32, 16, 4, 4, 1): TileCosts(8, 3.39, 0.439, 0, 0, 0.126),
}


def _run(tile: Tile, device: Device) -> int:
    """The bytes of a chunk in shared memory."""
    if tile.is_cooperative:
        return min(_CHUNK, device.integer_fragment[2])
    return _CHUNK if "integer_dot_product" in device.features else _WORD


def _step(tile: Tile, device: Device) -> int:
    """The bytes of a line in one step."""
    return tile.depth * _run(tile, device) // (8 if tile.is_cooperative else 4)


def _fits(tile: Tile, problem: GemmProblem, device: Device) -> bool:
    if tile.is_cooperative:
        if "cooperative_matrix_int8" not in device.features:
            return False
        own = tile.own_rows, tile.own_columns, _step(tile, device) // tile.slices
        if any(n % side for n, side in zip(own, device.integer_fragment, strict=True)):
            return False
    totals = 4 * (tile.rows + tile.columns)
    return tiles.fits(tile, problem, device) and tile.shared_bytes(4, None) + totals <= device.limits.shared_memory


def estimate(way: GemmTiling, problem: GemmProblem, device: Device, costs: TileCosts) -> float:
    depth = ceil_divide(problem.depth * way.tile.depth, _step(way.tile, device))
    return tiles.unit_estimate(way, replace(problem, depth=depth), device, costs)


@functools.lru_cache(maxsize=1024)
def rank(problem: GemmProblem, device: Device) -> list[Tile]:
    """The tiles that fit the device, with the fastest estimate first. Those of cooperative matrices lead."""
    if device.kind == "cpu":
        return [_FOR_CPUS[(problem.rows > 1) + (problem.rows > 12)], _DEEP]
    fitting = [GemmTiling(tile, 0) for tile in TILES if _fits(tile, problem, device)]
    fitting.sort(key=lambda way: (not way.tile.is_cooperative, estimate(way, problem, device, TILES[way.tile])))
    return [way.tile for way in fitting]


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
    push = {"rows": rows, "y_pitch": columns}
    _dispatch(on, reads, push | _lines("a", reads["a"].strides), {"WINDOWS": 0}, y, epilogue, -1)


def _widen(on: Lowering, x: View, wide: View, zero: View | None = None) -> None:
    """Copy x into a tensor with more channels. Those hold its zero point, and so add nothing to a sum."""
    parameters, reads = Parameters(), {"zero": zero} if zero else {}
    body = f"y = channel < {int(x.shape[1])} ? x_load(at{origin(x, 'x', parameters)}) : {'zero' if zero else 0};"
    indices = {"at": x.strides, "channel": (0, 1, 0, 0)}
    mapping.map_elements(
        on, body, reads=reads, writes={"y": wide}, parameters=parameters, indices=indices, tables={"x": x}
    )


def convolve(
    on: Lowering, x: View, w: View, x_zero: View, w_zero: View, y: View, window: Sequence[Shape], epilogue: Epilogue
) -> None:
    """y is channels-last. The window is the strides, the padding before each axis, and the dilations."""
    (outputs, channels, *kernel), (strides, (top, left), dilations) = w.shape, window
    groups = x.shape[1] // channels
    if groups == 1 and channels % _WORD:  # A picture's three channels become four, which one load fetches.
        channels = round_up(channels, _WORD)
        wide_x, wide_w = (
            Spec.dense((one.shape[0], channels, *one.shape[2:]), one.dtype, channels_last(4)) for one in (x, w)
        )
        _widen(on, x, copy := on.scratch(wide_x), x_zero)
        x, w = copy, on.prepacked("widened", w, wide_w, _widen)
    x, columns = _forward(on, x, channels_last(4) if channels % _WORD == 0 else None), outputs // groups
    image, step, down, across = x.strides
    reads = {
        "a": x.permute((0, 2, 3, 1)),
        "b": _reshaped(on, w.permute((0, 2, 3, 1)), (groups, columns, math.prod(kernel) * channels)),
        "a_zero": x_zero.broadcast((1, 1, 1)),
        "b_zero": _reshaped(on, w_zero.broadcast((outputs,)), (groups, columns, 1)),
    }
    push = {"rows": y.spec.size // outputs, "y_pitch": outputs}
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
        line, spec = defines.get("CHANNELS", depth), reads[name].spec
        run = next((n for n in (_CHUNK, _WORD) if spec.is_aligned(n, -1) and divides(n, line)), 1)
        defines |= {f"{name}_RUN": run, f"{name}_FLIP": "128u" if reads[name].dtype == UINT8 else "0u"}
    sizes = rounded(hint(push["rows"])), *hint((columns, depth, count))
    device, problem = on.device, GemmProblem(*sizes, 4, True)
    offered = [tile for tile in rank(problem, device) if tile.core != "direct" or depth <= _MAX_DIRECT_DEPTH]
    tile = on.choose("integer_product", tuple(map(bucket, sizes)), offered)
    for_bytes = replace(device, fragment=device.integer_fragment)
    defines |= tile.defines(for_bytes, None)
    if isinstance(tile, SlicedTile):
        defines |= {"ROUND": tile.round(for_bytes, True), "V": _run(tile, device), "BK": _step(tile, device)}
        defines["DOT_PRODUCT"] = "integer_dot_product" in device.features
    down, across = ceil_divide(push["rows"], tile.rows), ceil_divide(columns, tile.columns)
    body = epilogue.body.replace("VALUE_int32(value)", "exact[at_lane]")
    store = replace(epilogue, body=body).generate(y.spec, axis)
    store.dispatch(
        on,
        "integer_direct" if tile.core == "direct" else "integer_product",
        reads,
        y,
        push={**push, "columns": columns, "depth": depth, "down": down, "across": across},
        groups=count * down * across,
        defines={
            **defines,
            "IS_EXACT": y.dtype == INT32,
            "Y_BYTES": y.dtype.itemsize == 1,
            "Y_LANES": 4 if divides(4, columns) else 1,
        },
        subgroup=device.subgroup if tile.is_cooperative else 0,
    )


def quantize(on: Lowering, x: View, codes: View, scale: View, zero: View) -> None:
    """`codes` is dense, and not empty."""
    x = _forward(on, x, codes.spec.order())
    lanes = 4 if all(divides(4, n) for n in (x.spec.size, x.spec.offset, codes.spec.offset)) else 1
    runs = x.spec.size // lanes
    # A few workgroups that each read all of x take less time than a second dispatch.
    is_small = are_known([runs]) and runs <= min(_ONE_PASS_RUNS, _ONE_PASS_THREADS * on.device.units)
    threads = min(on.device.limits.invocations, _ONE_PASS_THREADS if is_small else 256)
    turns = 4 if lanes == 1 or hint(runs) >= 8 * threads * on.device.units else 1
    parts = smallest(groups := ceil_divide(runs, threads * turns), 2 * threads)
    defines = {"THREADS": threads, "TURNS": turns, "LOADS": _ONE_PASS_LOADS if is_small else turns, "LANES": lanes}
    common: dict[str, Any] = {"push": {"runs": runs, "parts": parts}, "defines": defines}
    ranges = {} if is_small else {"ranges": on.scratch(Spec.dense((2 * parts,), FLOAT32))}
    if ranges:
        on.dispatch("dynamic_quantize", reads={"x": x}, writes=ranges, groups=parts, **common)
    results = {"codes": codes, "scale": scale, "zero": zero}
    on.dispatch("dynamic_quantize", reads={"x": x, **ranges}, writes=results, groups=groups, **common)
