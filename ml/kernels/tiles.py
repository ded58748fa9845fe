"""The tilings of the GEMM kernels, and the rule that ranks them for a product until it has been timed."""

import functools
from dataclasses import dataclass
from typing import Literal

from pumice.engine.devices import Device
from pumice.engine.spec import ceil_divide

MAX_STEPS = 8192  # of one invocation's loop; lavapipe silently ends loops after 65,535 iterations in all
SHORTLIST = 10  # of the rule's ranking, that `Engine.tune` times

Core = Literal["shared", "cooperative", "direct"]


@dataclass(frozen=True)
class Tile:
    """A workgroup's rows, columns and depth at each step, and the sums of one invocation (or subgroup)."""

    core: Core
    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    buffers: int = 1

    def threads(self, device: Device) -> int:
        owners = self.rows // self.own_rows * (self.columns // self.own_columns)
        return owners * device.subgroup if self.core == "cooperative" else owners

    def shared_bytes(self, itemsize: int) -> int:
        if self.core == "shared":
            return self.buffers * self.depth * (self.rows + 4 + self.columns) * itemsize
        if self.core == "direct":
            return 0
        a = max(self.rows * (self.depth + 8), self.depth * (self.rows + 8))
        strips = self.rows // self.own_rows * (self.columns // self.own_columns) * 16 * (self.own_columns + 4) * 4
        return max(self.buffers * (a + self.depth * (self.columns + 8)) * 2, strips)

    def defines(self, device: Device) -> dict[str, int]:
        sizes = {"BM": self.rows, "BN": self.columns, "BK": self.depth, "TM": self.own_rows, "TN": self.own_columns}
        if self.core == "cooperative":
            sizes |= dict(zip(("FM", "FN", "FK"), device.fragment, strict=True), SUBGROUP=device.subgroup)
        return sizes | {"BUFFERS": self.buffers, "THREADS": self.threads(device)}

    def __str__(self) -> str:
        return f"{self.core}/{self.rows}x{self.columns}x{self.depth}-{self.own_rows}x{self.own_columns}" + "-double" * (
            self.buffers > 1
        )


SHARED = [
    Tile("shared", *sizes)
    for sizes in (
        (128, 128, 16, 8, 8, 2), (128, 128, 8, 8, 8, 2), (128, 64, 16, 8, 8, 2), (64, 128, 16, 8, 8, 2),
        (256, 32, 8, 8, 8, 2), (128, 32, 16, 8, 4, 2), (64, 64, 16, 8, 4, 2), (64, 64, 32, 4, 4, 2),
        (64, 32, 32, 4, 4, 1), (32, 64, 32, 4, 4, 1), (32, 32, 32, 4, 4, 1), (128, 16, 16, 4, 4, 1), (16, 64, 32, 4, 4, 1),
    )
]  # fmt: skip
COOPERATIVE = [
    Tile("cooperative", *sizes)
    for sizes in (
        (128, 128, 32, 64, 64, 1), (128, 128, 32, 64, 64, 2), (128, 128, 64, 64, 64, 1), (128, 128, 32, 64, 32, 2),
        (128, 128, 64, 64, 32, 1), (128, 64, 32, 64, 32, 2), (128, 64, 64, 64, 32, 1), (64, 128, 64, 32, 64, 1),
        (256, 32, 32, 64, 32, 1), (128, 32, 64, 32, 32, 1), (64, 64, 64, 32, 32, 1), (64, 64, 128, 32, 16, 1),
        (64, 32, 128, 16, 16, 1), (32, 64, 128, 16, 16, 1), (32, 32, 128, 16, 16, 1), (32, 32, 256, 16, 16, 1),
        (128, 16, 32, 32, 16, 1), (16, 64, 128, 16, 16, 1), (32, 32, 32, 16, 16, 1),
    )
]  # fmt: skip
DIRECT = [Tile("direct", 128, columns, 4, 4, columns) for columns in (16, 8, 4)]


@dataclass(frozen=True)
class Product:
    """`count` matrix products of one size."""

    rows: int
    columns: int
    depth: int
    count: int
    itemsize: int  # of the sums
    halves: bool  # both operands are float16


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    fill: int  # the depth is split until each unit of the device has this many workgroups

    def tiles(self, product: Product) -> int:
        return (
            ceil_divide(product.rows, self.tile.rows) * ceil_divide(product.columns, self.tile.columns) * product.count
        )

    def split_depth(self, product: Product, device: Device) -> int:
        steps = max(ceil_divide(product.depth, self.tile.depth), 1)
        splits = max(device.units * self.fill // self.tiles(product), 1)
        return min(ceil_divide(steps, splits), MAX_STEPS // (4 if self.tile.core == "direct" else 1)) * self.tile.depth

    def splits(self, product: Product, device: Device) -> int:
        return max(ceil_divide(product.depth, self.split_depth(product, device)), 1)

    def __str__(self) -> str:
        return f"{self.tile}/fill{self.fill}"


def estimate(tiling: Tiling, product: Product, device: Device) -> float:
    """Microseconds, on a GPU whose units are like an H100's. Only the order matters."""
    tile, splits = tiling.tile, tiling.splits(product, device)
    steps = tiling.split_depth(product, device) / tile.depth
    per_unit = ceil_divide(tiling.tiles(product) * splits, device.units)
    area, rim = tile.rows * tile.columns, tile.rows + tile.columns
    own = 1 / tile.own_rows + 1 / tile.own_columns
    if tile.core == "cooperative":
        work = tile.depth * (area * (0.6e-6 + 8e-6 * own) + rim * 2e-5)
    else:
        work = tile.depth * (area * (4e-6 + 8e-6 * own) + rim * 4e-5)
    together = min(per_unit, 2 if area >= 128 * 128 else 4)
    seconds = per_unit * (steps * max(work, (0.5 + work) / together) + area * 1e-4 + 1 / together)
    return seconds + (
        2.5 + splits * (0.03 + product.rows * product.columns * product.count * 2e-6) if splits > 1 else 0
    )


def _fits(tile: Tile, product: Product, device: Device) -> bool:
    if tile.core == "cooperative":
        # A large unrolled tile takes a CPU driver minutes to compile.
        small = device.fragment[:1] == (16,) or tile.own_rows * tile.own_columns * tile.depth <= 1 << 13
        if not (product.halves and "cooperative_matrix" in device.features and small):
            return False
    elif product.itemsize == 8 and tile.own_rows * tile.own_columns > 32 and tile.core == "shared":
        return False
    limits = device.limits
    return tile.threads(device) <= limits.invocations and tile.shared_bytes(product.itemsize) <= limits.shared_memory


@functools.lru_cache(maxsize=16)
def _usable(device: Device, itemsize: int, halves: bool) -> list[Tile]:
    return [tile for tile in (*COOPERATIVE, *SHARED) if _fits(tile, Product(1, 1, 1, 1, itemsize, halves), device)]


@functools.lru_cache(maxsize=4096)
def rank(product: Product, device: Device) -> list[Tiling]:
    """Best first, with each kernel that can do the work somewhere in the list."""
    tiles = _usable(device, product.itemsize, product.halves)
    ranked: list[Tiling] = []
    for core in ("cooperative", "shared"):
        distinct = {
            (tile, tiling.splits(product, device)): tiling
            for tile in tiles
            if tile.core == core
            for tiling in (Tiling(tile, fill) for fill in (8, 4, 2, 1, 0))
        }
        best = sorted(distinct.values(), key=lambda tiling: estimate(tiling, product, device))
        ranked += best[: 1 if ranked else SHORTLIST]
    direct = Tiling(next((tile for tile in DIRECT if tile.columns < 2 * product.columns), DIRECT[-1]), 2)
    if device.kind != "cpu":
        return [*ranked, direct]
    if product.rows * product.columns * product.depth < 1 << 20:
        direct = Tiling(direct.tile, 0)
    return [direct, *{tiling.tile.core: tiling for tiling in reversed(ranked)}.values()]
