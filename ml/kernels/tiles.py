"""The tilings of the GEMM kernels, and the rule that ranks them for a product until it has been timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pumice.engine.ir.sizes import are_known, hint
from pumice.engine.ir.spec import ceil_divide, round_up
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device

# This is the most terms in one running sum. Tensor cores truncate as they add, so a longer one drifts; and lavapipe
# silently ends an invocation's loops after 65,535 iterations in all.
MAX_TERMS = 16_384
SHARED_PER_UNIT = 100_000  # bytes; timings on NVIDIA's Vulkan driver fit this, though the hardware has more
SHALLOW = 512  # in a deeper product, the waits of a store hide behind other workgroups' sums
FILLS = 0, 1, 2, 4, 8
SHORTLIST = 6  # how many of the best-ranked tilings `Engine.tune` times

Core = Literal["shared", "cooperative", "patch", "direct", "workgroup"]


def compiles_slowly(device: Device) -> bool:
    """Whether this is a CPU driver, to judge by its narrow subgroups. One takes minutes over a large unrolled tile."""
    return device.subgroup < 16


def is_like_nvidia(device: Device) -> bool:
    """Whether the timings behind these tiles hold for the device. Mesa's lavapipe stands in for it in tests."""
    return device.vendor in ("NVIDIA", "Mesa")


def register_budget(device: Device, threads: int) -> float:
    """The registers that a default variant may need for an invocation. On NVIDIA a spill is part of the timings."""
    return math.inf if is_like_nvidia(device) else device.registers_for(threads)


@dataclass(frozen=True)
class Patches:
    """The output of a stride-1 convolution, for the kernel that loads the input under a tile once."""

    images: int
    height: int
    width: int
    taps: int
    reach: tuple[int, int]  # how much larger the input under a tile is

    def line(self, tile: Tile) -> int:
        return tile.rows if self.height == 1 else 16

    def tiles(self, tile: Tile) -> tuple[int, int]:
        """Down and across one image."""
        return ceil_divide(self.height, tile.rows // self.line(tile)), ceil_divide(self.width, self.line(tile))


@dataclass(frozen=True)
class Tile:
    """The rows, columns and depth that a workgroup covers in one step, and the rows and columns of sums that one
    invocation (or subgroup) owns."""

    core: Core
    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    buffers: int = 1
    slices: int = 1  # teams within the workgroup that share out the depth of a step

    @property
    def is_cooperative(self) -> bool:
        return self.core in ("cooperative", "patch", "workgroup")

    @property
    def kernel(self) -> str:
        return f"gemm_{self.core}"

    @property
    def owners(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns) * self.slices

    def threads(self, device: Device) -> int:
        return self.owners * device.subgroup if self.is_cooperative else self.owners

    def shared_bytes(self, itemsize: int, patches: Patches | None) -> int:
        if not self.is_cooperative:
            return self.buffers * self.depth * (self.rows + 4 + self.columns) * itemsize * (self.core == "shared")
        strips = self.owners * 16 * (min(self.own_columns, 32) + 4) * 4
        if self.core == "patch" and patches:
            line, shares = patches.line(self), self.slices * self.rows * (self.columns + 4) * 4
            cells = (self.rows // line + patches.reach[0]) * (line + patches.reach[1])
            return max(cells * (self.depth + 8) * 2, shares if self.slices > 1 else strips)
        a = max(self.rows * (self.depth + 8), self.depth * (self.rows + 8))
        return max((a + self.depth * (self.columns + 8)) * 2, strips)

    def defines(self, device: Device, patches: Patches | None) -> dict[str, int]:
        sizes = {"BM": self.rows, "BN": self.columns, "BK": self.depth, "TM": self.own_rows, "TN": self.own_columns}
        if self.is_cooperative:
            sizes |= dict(zip(("FM", "FN", "FK"), device.fragment, strict=True), SUBGROUP=device.subgroup)
        if self.core == "patch" and patches:
            sizes["LINE"] = patches.line(self)
        sizes |= {"BUFFERS": self.buffers, "SLICES": self.slices}
        return sizes | {"ROLLED": compiles_slowly(device), "THREADS": self.threads(device)}

    def __str__(self) -> str:
        extras = "-double" * (self.buffers > 1) + f"-slices{self.slices}" * (
            self.slices > 1 or self.kernel == "gemm_tiled"
        )
        return f"{self.core}/{self.rows}x{self.columns}x{self.depth}-{self.own_rows}x{self.own_columns}{extras}"


@dataclass(frozen=True)
class SlicedTile(Tile):
    """A tile of tiled.glsl, in which teams of a workgroup each take a slice of the depth."""

    @property
    def kernel(self) -> str:
        return "gemm_tiled"

    def shared_bytes(self, itemsize: int, patches: Patches | None) -> int:
        """Whichever way the operands lie, but see `takes_transposed`."""
        run, size = (8, 2) if self.is_cooperative else (4, itemsize)
        operands = sum(max(side * (self.depth + run), self.depth * (side + run)) for side in (self.rows, self.columns))
        return max(operands * size, self._band_bytes(16 if self.is_cooperative else 1) * itemsize // 4)

    def takes_transposed(self, itemsize: int, device: Device) -> bool:
        """Whether A's values may adjoin across the depth. An invocation then owns its rows in bands of four."""
        has_room = self._band_bytes(4) * itemsize // 4 <= device.limits.shared_memory
        return self.is_cooperative or (self.own_rows % 4 == 0 and has_room)

    def _band_bytes(self, band_rows: int) -> int:
        """The shared memory that holds one band of float32 sums from each owner."""
        return self.slices * self.rows // self.own_rows * min(band_rows, self.own_rows) * (self.columns + 4) * 4

    def round(self, device: Device, a_along_depth: bool) -> int:
        """How many bands are stored at a time: as many as fit where the operands were, but at most 32 sums for each
        invocation."""
        band_rows = device.fragment[0] if self.is_cooperative else 1 if a_along_depth else 4
        bands, sums = self.own_rows // band_rows, self.rows * self.columns // self.threads(device)
        most = min(self.shared_bytes(4, None) // self._band_bytes(band_rows), 32 * bands // max(sums, 1))
        return ceil_divide(bands, ceil_divide(bands, max(most, 1)))


# These two lists are for weight gradients, and for the convolutions that `offered` gives no sliced tiles.
SHARED = [
    Tile("shared", *sizes)
    for sizes in (
        (128, 128, 16, 8, 8, 2), (128, 128, 16, 8, 8), (128, 64, 16, 8, 8), (64, 128, 16, 8, 8), (64, 64, 16, 8, 8),
        (128, 64, 16, 8, 4), (256, 32, 16, 8, 8), (128, 32, 16, 8, 4), (64, 64, 16, 8, 4, 2), (64, 64, 16, 8, 4),
        (64, 64, 32, 4, 4), (64, 32, 32, 4, 4), (32, 64, 32, 4, 4), (32, 32, 32, 4, 4), (128, 16, 16, 4, 4),
        (16, 64, 32, 4, 4), (256, 8, 8, 4, 4),
    )
]  # fmt: skip
COOPERATIVE = [
    Tile("cooperative", *sizes)
    for sizes in (
        (128, 128, 32, 64, 64), (64, 128, 32, 64, 32), (128, 128, 64, 64, 32), (256, 128, 32, 64, 64),
        (128, 256, 32, 64, 64), (128, 64, 32, 64, 32), (64, 128, 32, 32, 64), (64, 64, 32, 32, 32),
        (128, 32, 32, 32, 32), (128, 32, 64, 32, 32), (64, 64, 64, 32, 32), (64, 64, 128, 32, 16),
        (64, 32, 128, 16, 16), (32, 64, 128, 16, 16), (32, 32, 128, 16, 16), (32, 32, 256, 16, 16),
        (64, 32, 64, 16, 16), (128, 16, 32, 32, 16), (16, 64, 128, 16, 16), (32, 32, 16, 16, 16),
    )
]  # fmt: skip


class TileCosts(NamedTuple):
    """Microseconds on one unit. Registers decide how many workgroups run together, so each tile has its own."""

    resident: int  # workgroups in a wave
    start: float  # of a wave
    latency: float  # of one step of a wave
    store: float  # of a workgroup's result
    step: float  # of a workgroup
    crowding: float  # added to a step, if the other units are as busy


def sliced(core: Core, *sizes: int) -> Tile:
    return replace(SlicedTile(core, *sizes[:-1]), slices=sizes[-1])


# The tiles of a convolution, from benchmarks/fit.py on an H100 for float16 and an H200 for float32. A patch's step is
# for nine taps. The last of each kind is for devices that fit no other.
FORWARD = {
    Tile("patch", 128, 128, 64, 128, 32): TileCosts(3, 3.16, 2.928, 0.048, 4.319, 0.134),
    Tile("patch", 256, 32, 32, 64, 32): TileCosts(3, 3.302, 1.278, 0.289, 1.57, 0.003),
    Tile("patch", 128, 64, 32, 128, 16): TileCosts(3, 3.398, 1.078, 0.264, 1.06, 0.028),
    Tile("patch", 128, 64, 32, 128, 32): TileCosts(5, 3.107, 2.356, 0, 0.999, 0.003),
    Tile("patch", 256, 16, 32, 64, 16): TileCosts(7, 1.242, 0.841, 0.56, 1.274, 0.022),
    Tile("patch", 128, 32, 64, 128, 16, slices=2): TileCosts(2, 2.073, 1.696, 0.403, 0.831, 0.16),
    Tile("patch", 64, 32, 64, 64, 16, slices=4): TileCosts(4, 0, 0.373, 1.224, 1.554, 0.11),
    Tile("patch", 128, 16, 64, 128, 16, slices=4): TileCosts(3, 1.835, 0.989, 0.758, 0.492, 0.008),
    Tile("patch", 64, 16, 128, 64, 16, slices=8): TileCosts(2, 0.041, 0.545, 0.934, 1.796, 0.208),
    Tile("patch", 32, 16, 256, 32, 16, slices=16): TileCosts(2, 0.644, 0.049, 1.162, 2.515, 0.336),
    Tile("patch", 32, 16, 128, 32, 16, slices=8): TileCosts(4, 0.135, 1.123, 0.658, 0.199, 0.709),
    Tile("patch", 32, 16, 64, 32, 16, slices=4): TileCosts(4, 0.616, 0.997, 0.419, 0.041, 0.216),
    Tile("patch", 32, 32, 16, 16, 16): TileCosts(4, 1.5, 1.5, 0.2, 0.4, 0.1),
    sliced("cooperative", 128, 128, 64, 64, 64, 1): TileCosts(2, 4.051, 0.894, 0.776, 0.1, 0.464),
    sliced("cooperative", 128, 64, 32, 64, 32, 1): TileCosts(3, 1.98, 0.504, 0.356, 0.151, 0.07),
    sliced("cooperative", 64, 64, 64, 32, 32, 1): TileCosts(5, 0.993, 0.362, 0.216, 0.302, 0),
    sliced("cooperative", 128, 32, 32, 32, 32, 1): TileCosts(8, 1.139, 0.278, 0.242, 0.219, 0),
    sliced("cooperative", 32, 64, 128, 32, 32, 2): TileCosts(3, 0.743, 0.611, 0.116, 0.303, 0),
    sliced("cooperative", 64, 32, 64, 16, 32, 2): TileCosts(3, 0.573, 0.371, 0.237, 0.067, 0.107),
    sliced("cooperative", 128, 16, 32, 32, 16, 1): TileCosts(5, 0.435, 0.236, 0.318, 0.146, 0.018),
    sliced("cooperative", 32, 32, 256, 16, 16, 4): TileCosts(2, 0.039, 0.087, 0.98, 0.735, 0.067),
    sliced("cooperative", 32, 32, 128, 16, 32, 4): TileCosts(2, 0, 0.449, 0.599, 0.094, 0.044),
    sliced("cooperative", 32, 32, 32, 16, 16, 1): TileCosts(8, 0.573, 0.307, 0.061, 0.03, 0.04),
    sliced("cooperative", 16, 32, 256, 16, 32, 8): TileCosts(2, 0.334, 0.325, 0.417, 0.312, 0),
    sliced("cooperative", 16, 16, 256, 16, 16, 8): TileCosts(3, 1.018, 0.275, 0, 0, 0.23),
    sliced("shared", 64, 64, 32, 8, 4, 2): TileCosts(2, 0.864, 0.77, 0.672, 0.502, 0.115),
    sliced("shared", 128, 32, 16, 8, 4, 1): TileCosts(5, 2.43, 0.733, 0.617, 0.465, 0.144),
    sliced("shared", 64, 64, 16, 8, 4, 1): TileCosts(4, 1.4, 0.529, 0.31, 0.305, 0.056),
    sliced("shared", 128, 16, 16, 4, 4, 1): TileCosts(2, 0.754, 0.417, 0.185, 0.095, 0.018),
    sliced("shared", 32, 32, 64, 4, 4, 4): TileCosts(2, 0.161, 0.77, 0.436, 0.279, 0),
    sliced("shared", 32, 32, 32, 4, 4, 2): TileCosts(5, 0.727, 0.657, 0.141, 0.026, 0.111),
    sliced("shared", 24, 32, 128, 6, 4, 8): TileCosts(6, 0, 0.285, 0.784, 1.08, 0.025),
    sliced("shared", 16, 32, 128, 4, 4, 8): TileCosts(2, 0.451, 0.752, 0.187, 0.41, 0.004),
    sliced("shared", 16, 16, 128, 4, 4, 16): TileCosts(2, 0.175, 0.767, 0.261, 0.117, 0.197),
}
_WIDE = Tile("shared", 64, 128, 16, 8, 8)  # On an H200 it beats those by 6 to 17% with many pixels and whole tiles.
PATCH_PADDING = 128, 64  # packed weights serve every tile, so their columns and channels are padded for the largest


@dataclass(frozen=True)
class GemmProblem:
    """`count` matrix products of one size."""

    rows: int
    columns: int
    depth: int
    count: int
    itemsize: int  # of the sums
    halves: bool  # both operands are float16
    by_pixels: bool = False  # the depth is pixels, as in a weight gradient
    patches: Patches | None = None
    residual: bool = False  # the store reads a tensor as large as the result
    is_uneven: bool = False  # some of the products have no depth, or the columns are taps that fill no tile


@dataclass(frozen=True)
class GemmTiling:
    tile: Tile
    fill: int  # the depth is split until each unit of the device has this many workgroups

    def tiles(self, product: GemmProblem) -> int:
        tile, down = self.tile, ceil_divide(product.rows, self.tile.rows)
        if tile.core == "patch" and (patches := product.patches):
            down = patches.images * math.prod(patches.tiles(tile))
        return down * ceil_divide(product.columns, tile.columns) * product.count

    def taps(self, product: GemmProblem) -> int:
        """How many taps one step covers."""
        return product.patches.taps if self.tile.core == "patch" and product.patches else 1

    def depth(self, product: GemmProblem) -> int:
        return product.depth // self.taps(product)

    def split_depth(self, product: GemmProblem, device: Device) -> int:
        steps = max(ceil_divide(self.depth(product), self.tile.depth), 1)
        # A symbolic depth is not split, since at launch it may turn out too short.
        splits = max(device.units * self.fill // hint(self.tiles(product)), 1) if are_known([product.depth]) else 1
        most = max(MAX_TERMS // (self.tile.depth * self.taps(product)), 1)
        return min(ceil_divide(steps, splits), most) * self.tile.depth

    def splits(self, product: GemmProblem, device: Device) -> int:
        return max(ceil_divide(self.depth(product), self.split_depth(product, device)), 1)

    def __str__(self) -> str:
        return f"{self.tile}/fill{self.fill}"


class Costs(NamedTuple):
    """Microseconds on one unit of an H200, fitted to benchmarks/sweep.py. Only the order that they give matters."""

    product: float  # for each million multiplications
    operand: float  # for each million values that invocations read from shared memory
    a: float  # for each million values fetched
    b: float
    latency: float  # the same for the second operand
    alone: float  # the wait of one step
    start: float  # the cost of starting a workgroup
    store: float  # for each million results
    finish: float  # the second dispatch of a split
    partial: float  # for each million partial sums
    wait: float  # for each million results of a workgroup, if the store reads a residual
    single: float  # added to the latency of a step when there is one buffer
    registers: float  # the registers of an invocation, beyond its sums and fetched values


COSTS = {
    "shared": Costs(5.2, 0.00255, 84.7, 88.5, 0.253, 0.715, 2.51, 147, 4.94, 0.355, 0.01, 0.001, 48),
    "cooperative": Costs(0.238, 3.48e-05, 38.1, 29.9, 0.377, 0.851, 1.84, 166, 4.62, 0.665, 427, 0.0103, 41.3),
}
_FINISH, _PARTIAL = 4.5, 0.7e-6  # microseconds for the second dispatch of a split, and for each sum that it reads
_RESIDUAL, _GATHER = 7e-5, 1e-4  # for each result that reads a residual, and each value of x that is loaded by itself
_CODE = 0.04  # for each sum of an invocation. A network must fetch a kernel's code, which a sweep finds in the cache.


def _resident(tile: Tile, product: GemmProblem, device: Device, on_nvidia: float) -> float:
    """The workgroups that one unit holds at once. NVIDIA's count is scaled to another device's registers and memory."""
    if is_like_nvidia(device):
        return on_nvidia
    by_memory = device.limits.shared_memory // max(tile.shared_bytes(product.itemsize, product.patches), 1)
    return max(min(on_nvidia * device.register_file // 65536, by_memory), 1)


def unit_estimate(tiling: GemmTiling, product: GemmProblem, device: Device, costs: TileCosts, work: float = 1) -> float:
    """How long the busiest unit takes over its workgroups, if a step is `work` times the one that `costs` is for."""
    steps = work * ceil_divide(min(tiling.split_depth(product, device), tiling.depth(product)), tiling.tile.depth)
    average = tiling.tiles(product) * tiling.splits(product, device) / device.units
    waves = math.ceil((most := math.ceil(average)) / _resident(tiling.tile, product, device, costs.resident))
    summing = waves * (costs.start + steps * costs.latency) + most * (costs.store + steps * costs.step)
    return summing + average * steps * costs.crowding


def tile_estimate(tiling: GemmTiling, product: GemmProblem, device: Device, costs: TileCosts) -> float:
    tile, splits, work = tiling.tile, tiling.splits(product, device), 1.0
    if tile.core == "patch" and (patches := product.patches):  # Under a widely dilated filter, loading takes longest.
        work = (max(patches.taps, (patches.reach[0] + 1) * (patches.reach[1] + 1) / 5) + 1) / 10
    gathering = (
        round_up(product.depth, tile.depth) / splits * _GATHER * (tile.is_cooperative and product.depth % 8 != 0)
    )
    storing = tile.rows * (gathering + tile.columns * _RESIDUAL * (product.residual and splits == 1))
    finish = _FINISH + splits * product.count * product.rows * product.columns * _PARTIAL
    costs = costs._replace(store=costs.store + storing)
    return unit_estimate(tiling, product, device, costs, work) + finish * (splits > 1)


def estimate(tiling: GemmTiling, product: GemmProblem, device: Device, fitted: Mapping[str, Costs] = COSTS) -> float:
    if own := FORWARD.get(tiling.tile):
        at_once = 4 * device.subgroup if tiling.tile.is_cooperative else 1  # the sums that one instruction adds to
        sums = tiling.tile.own_rows * tiling.tile.own_columns / at_once
        return tile_estimate(tiling, product, device, own) + sums * _CODE
    tile, splits = tiling.tile, tiling.splits(product, device)
    costs, area, threads = fitted[tile.core], tile.rows * tile.columns, tile.threads(device)
    reads = 1 / tile.own_columns + 1 / tile.own_rows
    work = area * (costs.product + costs.operand * reads) + tile.rows * costs.a + tile.columns * costs.b
    work *= tile.depth * 1e-6
    fetched = tile.depth * (tile.rows + tile.columns) * (0.5 if tile.is_cooperative else 1)
    registers = threads * costs.registers + area + fetched
    shared = SHARED_PER_UNIT if is_like_nvidia(device) else device.limits.shared_memory
    resident = min(device.register_file // registers, shared // tile.shared_bytes(product.itemsize, product.patches))
    per_unit = ceil_divide(tiling.tiles(product) * splits, device.units)
    waves = math.ceil(per_unit / max(resident, 1))
    steps = min(tiling.split_depth(product, device), round_up(tiling.depth(product), tile.depth)) / tile.depth
    busy = per_unit * (steps * work + area * 1e-6 * costs.store)
    latency = costs.latency + costs.single * (tile.buffers == 1)
    waits = (product.residual and product.depth <= SHALLOW) * waves * area * costs.wait * 1e-6
    stalled = waves * (steps * (latency + work * costs.alone * max(128 / threads, 1)) + costs.start) + waits
    finish = costs.finish + splits * (0.02 + product.rows * product.columns * product.count * 1e-6 * costs.partial)
    return math.hypot(busy, stalled) + finish * (splits > 1)


def spills(tile: Tile, product: GemmProblem, device: Device, more: int = 0) -> bool:
    """Whether an invocation needs more registers than it can have, if it holds `more` beside the product's own.

    The counts are from scripts/check-vendors. On NVIDIA, what a spill costs is part of the timings. The smallest tiles
    are kept as a last resort.
    """
    threads, own = tile.threads(device), tile.own_rows * tile.own_columns
    if is_like_nvidia(device) or own <= 16:
        return False
    fetched = tile.depth * (tile.rows + tile.columns) / threads
    if not tile.is_cooperative:
        needed = (own + fetched) * product.itemsize / 4 + 70
        needed += 20 * (product.residual and isinstance(tile, SlicedTile))  # It fetches the residual early.
    elif tile.core == "patch":  # It holds all of a step's fragments of the input, and RDNA3 stores each value twice.
        needed = (own + tile.own_rows * tile.depth / tile.slices) / device.subgroup + 72
    else:
        needed = own / device.subgroup + fetched / 2 + 72
    return needed + more > device.registers_for(threads)


def fits(tile: Tile, product: GemmProblem, device: Device) -> bool:
    if tile.is_cooperative:
        slices = tile.slices * (1 + isinstance(tile, SlicedTile))  # whose code is shorter, too
        small = not compiles_slowly(device) or tile.own_rows * tile.own_columns * tile.depth <= slices << 12
        if not (product.halves and "cooperative_matrix" in device.features and small):
            return False
    elif product.itemsize == 8 and tile.own_rows * tile.own_columns > 32:
        return False
    if (tile.core == "patch" and product.patches is None) or spills(tile, product, device):
        return False
    needed = tile.shared_bytes(product.itemsize, product.patches)
    return tile.threads(device) <= device.limits.invocations and needed <= device.limits.shared_memory


def candidates(product: GemmProblem, device: Device, tiles: Sequence[Tile]) -> list[GemmTiling]:
    """The tilings of these tiles that fit the device, with the fastest estimate first."""
    distinct = {
        (tile, tiling.splits(product, device)): tiling
        for tile in tiles
        if fits(tile, product, device)
        for tiling in (GemmTiling(tile, fill) for fill in FILLS[::-1])
    }
    return sorted(distinct.values(), key=lambda tiling: estimate(tiling, product, device))


def _middle(size: int) -> int:
    return size if size <= 32 else bucket(size) * 7 // 8


def _typical(size: int, usual: float = 7 / 8) -> int:
    """One of two sizes in each bucket: its end, or the share of it that networks for 224×224 pictures have."""
    end = bucket(size)
    return size if size <= 32 else int(end * usual) if size <= end * (usual + 1 / 32) else end


def _is_unsliced(product: GemmProblem) -> bool:
    """Whether the kernels of weight gradients are the faster, as they were on an H100 for these."""
    rows, columns, depth = product.rows, product.columns, product.depth
    if product.halves:  # Their stores are wider, which counts where a picture's few channels become many.
        return product.is_uneven or (rows > 1 << 14 and depth < 32 < columns and depth % 8 != 0)
    is_large = rows * columns * depth * product.count >= 1 << 29 and (product.count > 1 or depth > 2560)
    is_narrow = rows > 1 << 14 and min(columns, depth) <= 32
    return product.is_uneven or is_narrow or is_large


def rank(product: GemmProblem, device: Device) -> list[GemmTiling]:
    """The default tiling, followed by its near rivals.

    All numbers of pixels in a bucket get one of two answers, so that a new image size seldom needs a new kernel.
    """
    if product.by_pixels:
        return _rank(replace(product, depth=_middle(product.depth)), device)
    unsliced = _is_unsliced(product)
    # Batches are left out: a Winograd layer's, rounded as sliced, took a tile that was 12 to 21% slower on an H200.
    if unsliced and product.count == 1 and not _is_unsliced(replace(product, rows=_middle(product.rows))):
        unsliced = False  # The middle of its bucket would be sliced, so it is rounded as sliced sizes are.
    if patches := product.patches:
        usual = 49 / 64 if patches.taps == patches.height == 1 else 7 / 8  # A 1×1 filter has all pixels in one line.
        sizes = patches.images, patches.height, patches.width
        images, height, width = (_middle(n) if unsliced else _typical(n, usual) for n in sizes)
        patches = Patches(images, height, width, patches.taps, patches.reach)
        return _rank(replace(product, rows=images * height * width, patches=patches), device)
    # Channels come in multiples of 16. Other columns and depths are mostly lengths, as in attention.
    columns, depth = (_typical(n) if n % 16 else n for n in (product.columns, product.depth))
    rows = _middle(product.rows) if unsliced else _typical(product.rows, 49 / 64)
    return _rank(replace(product, rows=rows, columns=columns, depth=depth), device)


def _direct(product: GemmProblem, device: Device) -> list[GemmTiling]:
    columns = 8 if product.columns > 4 else 4
    narrow, wide = ((4, columns), (4, 16)) if product.by_pixels else ((2, columns), (2, 16))
    sizes = [narrow] if product.columns < 32 else [narrow, wide] if product.by_pixels else [wide, narrow]
    threads = 8 if device.kind == "cpu" and product.rows <= 256 else 32  # one vector's worth, so that few lanes idle
    fill = 2 if product.rows * product.columns * product.depth >= 1 << 20 else 0
    return [GemmTiling(Tile("direct", threads * rows, columns, 4, rows, columns), fill) for rows, columns in sizes]


@functools.lru_cache(maxsize=4096)
def _rank(product: GemmProblem, device: Device) -> list[GemmTiling]:
    if device.kind == "cpu":
        return _direct(product, device)
    patches, cooperative, shared = offered(product)
    if product.patches and product.patches.taps == 1:  # With no taps to share its loads, only a narrow patch gains.
        patches = [tile for tile in patches if tile.columns == 16 and tile.slices == 1]
    ranked = candidates(product, device, [*patches, *cooperative]) or candidates(product, device, shared)
    is_wide = product.rows >= 1 << 14 and product.columns % _WIDE.columns == 0 and product.count == 1
    if is_wide and not (product.halves or product.by_pixels or product.residual) and fits(_WIDE, product, device):
        ranked = list(dict.fromkeys([GemmTiling(_WIDE, 0), *ranked]))
    return ranked[:SHORTLIST] or _direct(product, device)


def offered(product: GemmProblem) -> list[list[Tile]]:
    """The tiles of each core: patch, cooperative and shared."""
    if product.by_pixels:
        return [[], COOPERATIVE, SHARED]
    patches, cooperative, shared = (
        [t for t in FORWARD if t.core == core] for core in ("patch", "cooperative", "shared")
    )
    cooperative = COOPERATIVE if _is_unsliced(product) else cooperative
    return [patches, cooperative, SHARED if _is_unsliced(replace(product, halves=False)) else shared]


def every(product: GemmProblem, device: Device) -> list[GemmTiling]:
    """The ranked tilings, followed by those of the other kernels, for when variants are forced or disabled by name.

    A GPU is offered every tile that it might take at other sizes. A CPU driver never takes those.
    """
    others = [candidates(product, device, tiles) for tiles in offered(product)]
    rest = [GemmTiling(t.tile, fill) for some in others for t in some for fill in FILLS if device.kind != "cpu"]
    return list(
        dict.fromkeys([*rank(product, device), *(some[0] for some in others if some), *_direct(product, device), *rest])
    )


def within(limit: float, ranked: Sequence[GemmTiling], product: GemmProblem, device: Device) -> list[GemmTiling]:
    """Keep the tilings whose partial sums take at most `limit` bytes, then add the same tiles with fewer splits."""
    part = product.rows * product.columns * product.count * product.itemsize
    fewer = [GemmTiling(one.tile, fill) for fill in FILLS[::-1] for one in ranked if fill < one.fill]
    splits = {tiling: tiling.splits(product, device) for tiling in (*ranked, *fewer)}
    return [tiling for tiling, count in splits.items() if count == 1 or count * part <= limit] or list(ranked)
