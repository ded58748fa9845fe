"""The ways to run a matrix product, and the rule that ranks them until they have been timed.

streaming     few rows: B goes straight to registers. It is also the fallback, since it runs anywhere
shared        many rows: tiles in shared memory
cooperative   the same in float16, on the cooperative matrices of a subgroup
workgroup     the same on GL_NV_cooperative_matrix2
convolution   a 1×1 convolution, which may pack B first
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from pumice.engine.ir.sizes import are_known, divides, hint
from pumice.engine.ir.spec import ceil_divide, round_up
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import tiles
from pumice.ml.kernels.tiles import MAX_TERMS, Costs, Patches, Problem, Tile, Tiling

FEW_ROWS = 8
WORKGROUP_FEATURE = "cooperative_matrix2"
# A product with few rows and a size that comes at launch reads a cache, which was short when it was recorded and
# will grow. So the rule takes it to be this long, and a longer sum is split into parts of this length.
CACHE_LENGTH = 1024
_WORKSPACE_PER_UNIT = 64 << 10  # bytes of partial sums that are always allowed, since without them the device idles


@dataclass(frozen=True)
class Product:
    """A Problem, with how its B is stored."""

    problem: Problem
    b_bits: int  # of one value; fewer than 16 means quantized
    b_along_depth: bool  # its values adjoin along the depth, as those of a linear layer's weights do
    is_aligned: bool = False  # for matmul_workgroup.comp
    is_worth_packing: bool = False  # it looks like a weight, and cannot be read in vectors where it lies


@dataclass(frozen=True)
class Streaming:
    """For matmul_streaming.comp. An invocation sums `rows` by `own_columns` results, `run` terms at a step."""

    rows: int
    own_columns: int
    run: int
    slots: int  # invocations side by side, along the columns
    parts: int  # invocations that share out the depth
    dispatch_splits: int = 1  # workgroups that share it out

    def tiles(self, problem: Problem) -> int:
        across = ceil_divide(problem.columns, self.slots * self.own_columns)
        return ceil_divide(problem.rows, self.rows) * across * problem.count

    def split_depth(self, problem: Problem, device: Device) -> int:
        step = self.parts * self.run
        if not are_known([problem.depth]):
            return MAX_TERMS if device.kind == "cpu" else round_up(CACHE_LENGTH, step)
        return min(round_up(ceil_divide(problem.depth, self.dispatch_splits), step), MAX_TERMS * self.parts)

    def splits(self, problem: Problem, device: Device) -> int:
        return ceil_divide(problem.depth, self.split_depth(problem, device))

    def defines(self, product: Product, device: Device) -> dict[str, int]:
        problem, at_once = product.problem, min(self.rows * self.own_columns // 4, self.parts, 4)
        while at_once > 1 and self.shared_bytes(problem, at_once) > device.limits.shared_memory:
            at_once //= 2
        whole_columns = product.b_along_depth or divides(self.own_columns, problem.columns)
        return {
            "BM": self.rows,
            "BN": self.slots * self.own_columns,
            "TN": self.own_columns,
            "V": self.run,
            "PARTS": self.parts,
            "AT_ONCE": at_once,
            "THREADS": self.slots * self.parts,
            "RAGGED": not (whole_columns and divides(self.run, problem.depth)),
        }

    def shared_bytes(self, problem: Problem, at_once: int = 1) -> int:
        return self.parts * (at_once * self.slots + 1) * 4 * problem.itemsize

    def __str__(self) -> str:
        return (
            f"streaming/{self.rows}x{self.own_columns}x{self.run}-{self.slots}x{self.parts}/split{self.dispatch_splits}"
        )


@dataclass(frozen=True)
class WorkgroupTile(Tile):
    """For matmul_workgroup.comp. The driver shares out the sums: `own_rows` and `own_columns` count subgroups."""

    steps: int = 1  # that are unrolled

    def shared_bytes(self, itemsize: int, patches: Patches | None) -> int:
        return 2 * self.depth * (self.rows + self.columns)

    def defines(self, device: Device, patches: Patches | None) -> dict[str, int]:
        sizes = {"BM": self.rows, "BN": self.columns, "BK": self.depth}
        return sizes | {"STEPS": self.steps, "THREADS": self.threads(device)}

    def __str__(self) -> str:
        return f"{super().__str__()}-unroll{self.steps}"


Way: TypeAlias = Streaming | Tiling | str

WORKGROUP = [
    WorkgroupTile("workgroup", *sizes[:5], steps=sizes[5])
    for sizes in (
        (128, 128, 64, 64, 64, 4), (128, 128, 64, 64, 64, 2), (128, 128, 32, 64, 64, 4), (128, 128, 64, 64, 32, 4),
        (128, 256, 32, 64, 64, 4), (128, 256, 64, 64, 64, 2), (256, 128, 32, 64, 64, 4), (128, 128, 64, 64, 64, 1),
        (128, 64, 64, 64, 32, 4), (64, 128, 64, 32, 64, 4), (64, 64, 64, 32, 32, 4), (64, 64, 128, 32, 32, 2),
        (64, 64, 64, 32, 32, 1), (64, 64, 128, 32, 16, 2), (64, 32, 128, 32, 16, 2), (32, 64, 128, 16, 32, 2),
        (32, 32, 128, 16, 16, 2), (32, 32, 256, 16, 16, 1), (64, 64, 64, 32, 32, 12), (32, 32, 128, 16, 16, 6),
    )
]  # fmt: skip
COSTS = tiles.COSTS | {"workgroup": Costs(0.238, 3.48e-05, 20, 20, 0.3, 0.851, 1.84, 166, 4.62, 0.665, 427, 0.01, 41)}


def choose(on: Lowering, product: Product) -> Way:
    problem = product.problem
    if problem.rows <= FEW_ROWS:
        rows = problem.rows if are_known([problem.rows]) else FEW_ROWS // 2
        columns, depth = (n if are_known([n]) else CACHE_LENGTH for n in (problem.columns, problem.depth))
    else:
        rows, columns, depth = tiles.typical(hint(problem.rows)), hint(problem.columns), hint(problem.depth)
    # Features come in multiples of 16. Other sizes are mostly lengths, and all those in a bucket get one answer.
    columns, depth = (tiles.typical(n) if n % 16 else n for n in (columns, depth))
    usual = replace(
        product, problem=replace(problem, rows=rows, columns=columns, depth=depth, count=hint(problem.count))
    )
    ways = (every if on.tuning.is_steered("matmul") else rank)(usual, on.device)
    room = max(on.workspace_limit, _WORKSPACE_PER_UNIT * on.device.units)
    if room < math.inf and not _is_within(room, ways[0], usual.problem, on.device):
        ways = [way for way in every(usual, on.device) if _is_within(room, way, usual.problem, on.device)] or ways
    kind = problem.itemsize, problem.halves, problem.residual, product.b_bits, product.b_along_depth
    return on.choose("matmul", (*kind, usual.problem.count, rows, columns, depth), ways)


def _is_within(room: float, way: Way, problem: Problem, device: Device) -> bool:
    splits = 1 if isinstance(way, str) else way.splits(problem, device)
    return splits == 1 or splits * problem.count * problem.rows * problem.columns * problem.itemsize <= room


@functools.lru_cache(maxsize=4096)
def rank(product: Product, device: Device) -> Sequence[Way]:
    """The rule's choice and its near rivals."""
    if product.problem.rows <= FEW_ROWS:
        return streaming(product, device)[: tiles.SHORTLIST]
    if device.kind == "cpu":
        return ["convolution"] if product.b_bits >= 16 else streaming(product, device)[:1]
    ranked = tilings(product, device, [*WORKGROUP, *tiles.COOPERATIVE]) or tilings(product, device, tiles.SHARED)
    return [*["convolution"] * product.is_worth_packing, *ranked[: tiles.SHORTLIST]] or streaming(product, device)[:1]


def every(product: Product, device: Device) -> Sequence[Way]:
    """The ranking, then the other kernels: for when variants are forced or turned off by name, or memory is short.

    A GPU is offered every tile that it might take at other sizes. A CPU driver never takes those.
    """
    others = [tilings(product, device, some) for some in ([*WORKGROUP, *tiles.COOPERATIVE], tiles.SHARED)]
    rest = [
        way for some in (*others, streaming(product, device)) for way in (some[:1] if device.kind == "cpu" else some)
    ]
    return list(dict.fromkeys([*rank(product, device), *rest, *["convolution"] * (product.b_bits >= 16)]))


def tilings(product: Product, device: Device, offered: Sequence[Tile]) -> list[Tiling]:
    """Those that can run, best first."""
    problem = product.problem

    def fits(tile: Tile) -> bool:
        if tile.core == "workgroup":
            return product.is_aligned and problem.halves
        # B's lines are padded differently when they run along the depth.
        padding = (
            16 * (tile.columns - tile.depth)
            if tile.is_cooperative
            else 4 * tile.buffers * tile.depth * problem.itemsize
        )
        needed = tile.shared_bytes(problem.itemsize, None) + max(padding, 0) * product.b_along_depth
        return tiles.fits(tile, problem, device) and needed <= device.limits.shared_memory

    every_fill = (Tiling(tile, fill) for tile in offered if fits(tile) for fill in tiles.FILLS[::-1])
    distinct = {(tiling.tile, tiling.splits(problem, device)): tiling for tiling in every_fill}
    return sorted(distinct.values(), key=lambda tiling: tiles.estimate(tiling, problem, device, COSTS))


def streaming(product: Product, device: Device) -> list[Streaming]:
    """Those that can run, best first."""
    problem, run = product.problem, 8 if product.b_bits <= 16 else 4
    rows = min(1 << (problem.rows - 1).bit_length(), FEW_ROWS if problem.itemsize == 4 else 4)
    own_columns = 4 if product.b_along_depth else run
    if device.kind == "cpu":
        whole = Streaming(min(rows, 4), own_columns, run, 8, 1)
        is_long = problem.columns * problem.depth >= 1 << 20
        return [replace(whole, dispatch_splits=max(2 * device.units // whole.tiles(problem), 1) if is_long else 1)]
    ways = [
        way
        for way in _streaming_shapes(product, rows, own_columns, run)
        if way.slots * way.parts <= device.limits.invocations
        and way.shared_bytes(problem) <= device.limits.shared_memory
    ]
    return sorted(ways, key=lambda way: estimate(way, product, device))


def _streaming_shapes(product: Product, rows: int, own_columns: int, run: int) -> Iterator[Streaming]:
    runs = ceil_divide(product.problem.depth, run)
    for threads in (64, 128, 256, 512):
        for parts in (1 << n for n in range(threads.bit_length())):
            for splits in (1, 2, 4, 8, 16, 32, 64):
                if parts * splits < 2 * runs:
                    yield Streaming(rows, own_columns, run, threads // parts, parts, splits)


def estimate(way: Streaming, product: Product, device: Device) -> float:
    """Microseconds on an H100, fitted to benchmarks/products.py. Only the order that they give matters."""
    problem, threads = product.problem, way.slots * way.parts
    splits = way.splits(problem, device)
    steps = ceil_divide(min(way.split_depth(problem, device), problem.depth), way.parts * way.run)
    per_unit = ceil_divide(way.tiles(problem) * splits, device.units)
    adjoining = (way.parts if product.b_along_depth else way.slots) * way.run * product.b_bits / 8
    values = threads * way.own_columns * way.run
    work = values * (product.b_bits * 5e-6 * (1 + 32 / adjoining) + way.rows * 5e-6)
    waves = math.ceil(per_unit * threads / 1024)
    return math.hypot(per_unit * (steps + 0.3) * work, waves * (1 + 0.5 * steps)) + 3 * (splits > 1)
