"""The ways to run a matrix product, and the rule that ranks them until they have been timed.

streaming     few rows: B goes straight to registers. It is also the fallback, since it runs anywhere
shared        many rows: tiles in shared memory, whose depth several teams of invocations may share
cooperative   the same in float16, on the cooperative matrices of a subgroup
workgroup     the same on GL_NV_cooperative_matrix2
convolution   a 1×1 convolution, which may pack B first
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from pumice.engine.ir.sizes import are_known, divides, hint
from pumice.engine.ir.spec import ceil_divide, round_up
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels import tiles
from pumice.ml.kernels.tiles import MAX_TERMS, GemmProblem, GemmTiling, Patches, SlicedTile, Tile, TileCosts, sliced

FEW_ROWS = 8
WORKGROUP_FEATURE = "cooperative_matrix2"
# A product with few rows and a size that comes at launch reads a cache, which was short when it was recorded and
# will grow. So the rule takes it to be this long, and a longer sum is split into parts of this length.
CACHE_LENGTH = 1024
_LEAST_SPLIT_DEPTH = 256  # a shorter sum takes less time than a second dispatch
_WORKSPACE_PER_UNIT = 64 << 10  # bytes of partial sums that are always allowed, since without them the device idles


@dataclass(frozen=True)
class Product:
    """A GemmProblem, with how its operands are stored."""

    problem: GemmProblem
    b_bits: int  # of one value of B; fewer than 16 means quantized
    b_along_depth: bool  # B's values adjoin along the depth, as those of a linear layer's weights do
    is_aligned: bool = False  # for matmul_workgroup.comp
    a_is_transposed: bool = False
    b_is_scattered: bool = False  # B cannot be read in aligned runs as it is
    b_skew: int = 0  # see matmul_streaming.comp


@dataclass(frozen=True)
class Streaming:
    """For matmul_streaming.comp. An invocation sums `rows` by `own_columns` results, `run` terms at a step."""

    rows: int
    own_columns: int
    run: int
    slots: int  # invocations side by side, along the columns
    parts: int  # invocations that share out the depth
    dispatch_splits: int = 1  # workgroups that share it out

    def tiles(self, problem: GemmProblem) -> int:
        across = ceil_divide(problem.columns, self.slots * self.own_columns)
        return ceil_divide(problem.rows, self.rows) * across * problem.count

    def split_depth(self, problem: GemmProblem, device: Device) -> int:
        step = self.parts * self.run
        if not are_known([problem.depth]):
            return MAX_TERMS if device.kind == "cpu" else round_up(CACHE_LENGTH, step)
        return min(round_up(ceil_divide(problem.depth, self.dispatch_splits), step), MAX_TERMS * self.parts)

    def splits(self, problem: GemmProblem, device: Device) -> int:
        return ceil_divide(problem.depth, self.split_depth(problem, device))

    def spills(self, problem: GemmProblem, device: Device) -> bool:
        """An invocation holds its sums, and a run of A for each row."""
        registers = self.rows * (self.own_columns + self.run) * problem.itemsize // 4 + 24
        return registers > tiles.register_budget(device, self.slots * self.parts)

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
            "SKEW": product.b_skew % self.run,
            "RAGGED": not (whole_columns and divides(self.run, problem.depth)),
        }

    def shared_bytes(self, problem: GemmProblem, at_once: int = 1) -> int:
        return self.parts * (at_once * self.slots + 1) * 4 * problem.itemsize

    def __str__(self) -> str:
        return (
            f"streaming/{self.rows}x{self.own_columns}x{self.run}-{self.slots}x{self.parts}/split{self.dispatch_splits}"
        )


@dataclass(frozen=True)
class WorkgroupTile(Tile):
    """For matmul_workgroup.comp.

    The driver shares out the sums, so `own_rows` and `own_columns` only set the number of subgroups. `buffers` is how
    many steps are unrolled.
    """

    def shared_bytes(self, itemsize: int, patches: Patches | None) -> int:
        return 2 * self.depth * (self.rows + self.columns)

    def defines(self, device: Device, patches: Patches | None) -> dict[str, int]:
        sizes = {"BM": self.rows, "BN": self.columns, "BK": self.depth}
        return sizes | {"STEPS": self.buffers, "THREADS": self.threads(device)}

    def __str__(self) -> str:
        return (
            f"workgroup/{self.rows}x{self.columns}x{self.depth}-{self.own_rows}x{self.own_columns}-unroll{self.buffers}"
        )


Way: TypeAlias = Streaming | GemmTiling | str


def _workgroup(*sizes: int) -> Tile:
    return WorkgroupTile("workgroup", *sizes)


_FOR_GRADIENTS = _workgroup(128, 128, 64, 64, 64, 4)  # of weights: it wins on a busy device if A is transposed

# From benchmarks/fit_products.py, on an H200 and an H100. Only the order that they give matters.
TILES = {
    _FOR_GRADIENTS: TileCosts(2, 2, 0.5, 3.7, 0.18, 0.45),
    _workgroup(96, 128, 64, 48, 64, 4): TileCosts(2, 2, 0.725, 3.19, 0.4, 0),
    sliced("cooperative", 144, 128, 64, 48, 32, 1): TileCosts(1, 0, 1.08, 3.34, 0, 0.0677),
    sliced("cooperative", 128, 128, 64, 64, 64, 1): TileCosts(2, 2.09, 0.725, 1.16, 0.366, 0.169),
    sliced("cooperative", 128, 128, 64, 64, 32, 1): TileCosts(1, 3.14, 0.972, 0, 0, 0.1),
    sliced("cooperative", 128, 96, 64, 32, 48, 1): TileCosts(2, 0, 0.0611, 2.51, 0.754, 0.114),
    sliced("cooperative", 128, 64, 64, 32, 32, 1): TileCosts(3, 0.755, 0.223, 0.689, 0.474, 0.0547),
    sliced("cooperative", 96, 128, 64, 48, 64, 1): TileCosts(2, 1.99, 0.618, 1.13, 0.24, 0.19),
    sliced("cooperative", 80, 64, 128, 80, 32, 4): TileCosts(2, 0.27, 0.0509, 2.84, 0.722, 0.0266),
    sliced("cooperative", 64, 64, 128, 32, 32, 2): TileCosts(1, 0, 0.732, 1.54, 0, 0.111),
    sliced("cooperative", 64, 64, 64, 32, 32, 1): TileCosts(3, 0, 0.347, 0.471, 0.269, 0),
    sliced("cooperative", 48, 128, 128, 48, 32, 2): TileCosts(1, 0, 0.982, 1.91, 0, 0.172),
    sliced("cooperative", 48, 64, 128, 48, 32, 4): TileCosts(1, 0, 0.594, 1.82, 0, 0.0775),
    sliced("cooperative", 48, 32, 256, 48, 32, 8): TileCosts(1, 1.83, 0.702, 0, 0, 0.255),
    sliced("cooperative", 32, 64, 128, 32, 32, 4): TileCosts(2, 0.202, 0.321, 0.809, 0.285, 0.0121),
    sliced("cooperative", 32, 64, 128, 32, 32, 2): TileCosts(2, 0, 0.344, 0.439, 0.303, 0),
    sliced("cooperative", 16, 48, 256, 16, 48, 8): TileCosts(2, 0.168, 0.36, 0.709, 0.454, 0),
    sliced("cooperative", 16, 32, 256, 16, 32, 8): TileCosts(2, 0.802, 0.311, 0, 0.375, 0.0793),
    sliced("cooperative", 16, 16, 256, 16, 16, 8): TileCosts(1, 0.6, 0.293, 0, 0, 0.0836),
    sliced("cooperative", 128, 16, 32, 32, 16, 1): TileCosts(6, 0.5, 0.4, 0.3, 0.2, 0.05),
    sliced("cooperative", 32, 32, 16, 16, 16, 1): TileCosts(8, 0.5, 0.4, 0.2, 0.1, 0.05),
    sliced("shared", 144, 96, 32, 9, 12, 2): TileCosts(1, 5.76, 2.68, 0, 0, 0),
    sliced("shared", 128, 128, 32, 8, 8, 1): TileCosts(1, 7.32, 2.94, 0, 0, 0.105),
    sliced("shared", 128, 96, 32, 8, 12, 2): TileCosts(1, 4.73, 2.39, 0, 0, 0),
    sliced("shared", 128, 64, 32, 8, 8, 2): TileCosts(1, 3.64, 1.62, 0, 0, 0),
    sliced("shared", 96, 128, 32, 6, 16, 2): TileCosts(1, 3.7, 2.39, 0, 0, 0),
    sliced("shared", 96, 96, 32, 6, 12, 2): TileCosts(1, 0, 1.78, 2.8, 0, 0.0084),
    sliced("shared", 96, 64, 32, 6, 8, 2): TileCosts(1, 0, 1.17, 1.92, 0, 0.0479),
    sliced("shared", 64, 64, 64, 8, 8, 4): TileCosts(1, 0, 1.63, 2.53, 0, 0.128),
    sliced("shared", 64, 64, 16, 8, 4, 1): TileCosts(4, 1.3, 0.263, 0.382, 0.309, 0.0403),
    sliced("shared", 48, 96, 64, 6, 12, 4): TileCosts(1, 0, 1.8, 2.7, 0, 0.052),
    sliced("shared", 40, 64, 64, 5, 8, 4): TileCosts(1, 0, 1.12, 1.72, 0, 0.0531),
    sliced("shared", 40, 32, 128, 10, 4, 8): TileCosts(1, 2.06, 1.2, 0, 0, 0.206),
    sliced("shared", 32, 96, 64, 8, 4, 4): TileCosts(1, 0, 1.26, 2.18, 0, 0.0504),
    sliced("shared", 32, 64, 64, 8, 8, 8): TileCosts(1, 0, 0.859, 2.12, 0, 0.0304),
    sliced("shared", 32, 48, 128, 4, 8, 8): TileCosts(1, 0.624, 1.58, 0, 0, 0.0401),
    sliced("shared", 32, 32, 32, 4, 4, 2): TileCosts(5, 0, 0.516, 0.439, 0.05, 0.102),
    sliced("shared", 32, 16, 128, 4, 4, 8): TileCosts(1, 0.987, 0.622, 0, 0, 0.0684),
    sliced("shared", 24, 32, 128, 6, 4, 8): TileCosts(2, 0.207, 0.181, 0.64, 0.644, 0.082),
    sliced("shared", 16, 48, 128, 4, 8, 8): TileCosts(2, 1.31, 0.49, 0.0734, 0.615, 0.0333),
    sliced("shared", 16, 16, 128, 4, 4, 16): TileCosts(2, 0, 0.184, 0.406, 0.259, 0.0245),
    sliced("shared", 128, 16, 16, 4, 4, 1): TileCosts(6, 0.5, 0.4, 0.4, 0.25, 0.05),
    sliced("shared", 256, 8, 8, 4, 4, 1): TileCosts(6, 0.5, 0.4, 0.4, 0.2, 0.05),
}
COOPERATIVE = [tile for tile in TILES if tile.is_cooperative]
SHARED = [tile for tile in TILES if not tile.is_cooperative]
_FINISH, _PARTIAL = 5.5, 2e-6  # microseconds for the second dispatch of a split, and for each sum that it reads
_UNPACK = 0.01  # microseconds for each quantized value that an invocation unpacks, where up to 256 of them work at once
_SPLIT_MARGIN = 1.07  # In float32, a split that was expected to gain less than this has mostly lost.


class StreamingCosts(NamedTuple):
    """Microseconds on one unit, as those of tiles.Costs are."""

    byte: float  # for each million bytes of B
    piece: float  # for each million runs of bytes that neighbouring invocations read
    value: float  # for each million values of B
    gather: float  # the same again for each column of an invocation, if B is read a value at a time
    product: float  # for each million multiplications
    a: float  # for each million values of A that a subgroup does not share
    hand_in: float  # for each million sums that go through shared memory
    latency: float  # of one step
    alone: float  # added to that for each thousand multiplications of an invocation
    wait: float  # added to it for each value of an invocation, if B is read a value at a time
    start: float  # of a workgroup
    finish: float  # the second dispatch of a split
    split: float  # added to that for each part
    registers: float  # of an invocation, beyond its sums


STREAMING_COSTS = StreamingCosts(4.39, 375, 19.2, 2.2, 2.35, 84.3, 284, 0.452, 3.62, 0.0886, 1.68, 4.13, 0.0522, 1.55)


def choose(on: Lowering, product: Product) -> Way:
    problem = product.problem
    if problem.rows <= FEW_ROWS:
        rows = problem.rows if are_known([problem.rows]) else FEW_ROWS // 2
        columns, depth = (n if are_known([n]) else CACHE_LENGTH for n in (problem.columns, problem.depth))
    else:
        rows, columns, depth = rounded(hint(problem.rows)), hint(problem.columns), hint(problem.depth)
    # Features come in multiples of 16. Other sizes are mostly lengths, and near ones get one answer.
    columns, depth = (rounded(n) if n % 16 else n for n in (columns, depth))
    usual = replace(
        product, problem=replace(problem, rows=rows, columns=columns, depth=depth, count=hint(problem.count))
    )
    ways = (every if on.tuning.is_steered("matmul") else rank)(usual, on.device)
    room = workspace(on)
    if room < math.inf and not _is_within(room, ways[0], usual.problem, on.device):
        ways = [way for way in every(usual, on.device) if _is_within(room, way, usual.problem, on.device)] or ways
    layout = product.b_bits, product.b_along_depth, product.a_is_transposed
    sizes = map(bucket, (usual.problem.count, rows, columns, depth))
    return on.choose("matmul", (problem.itemsize, problem.halves, problem.residual, *layout, *sizes), ways)


def rounded(size: int) -> int:
    """Up, by at most a sixteenth."""
    return round_up(size, max(bucket(size) // 32, 1))


def workspace(on: Lowering) -> float:
    """The bytes of scratch memory that a product may take."""
    return max(on.workspace_limit, _WORKSPACE_PER_UNIT * on.device.units)


def _is_within(room: float, way: Way, problem: GemmProblem, device: Device) -> bool:
    splits = 1 if isinstance(way, str) else way.splits(problem, device)
    return splits == 1 or splits * problem.count * problem.rows * problem.columns * problem.itemsize <= room


@functools.lru_cache(maxsize=4096)
def rank(product: Product, device: Device) -> Sequence[Way]:
    """The rule's choice and its near rivals."""
    problem = product.problem
    if problem.rows <= FEW_ROWS:
        # With this much work, cooperative matrices win though most of their rows are empty.
        is_heavy = problem.rows > FEW_ROWS // 2 and problem.columns * problem.depth >= 1 << 23 and device.kind != "cpu"
        rivals: Sequence[Way] = tilings(product, device, COOPERATIVE)[:2] if is_heavy else []
        return [*rivals, *streaming(product, device)][: tiles.SHORTLIST]
    if device.kind == "cpu":
        return ["convolution"] if product.b_bits >= 16 else streaming(product, device)[:1]
    ranked = tilings(product, device, COOPERATIVE) or tilings(product, device, SHARED)
    return ranked[: tiles.SHORTLIST] or streaming(product, device)[:1]


def every(product: Product, device: Device) -> Sequence[Way]:
    """The ranking, then the other kernels: for when variants are forced or turned off by name, or memory is short.

    A GPU is offered every tile that it might take at other sizes. A CPU driver never takes those.
    """
    kernels: list[Sequence[Way]] = [tilings(product, device, some) for some in (COOPERATIVE, SHARED)]
    kernels.append(streaming(product, device))
    rest = [way for ways in kernels for way in ways[: 1 if device.kind == "cpu" else None]]
    return list(dict.fromkeys([*rank(product, device), *rest, *["convolution"] * (product.b_bits >= 16)]))


def tilings(product: Product, device: Device, offered: Iterable[Tile]) -> list[GemmTiling]:
    """The tilings that can run this product on the device, best first."""
    problem = product.problem

    def fits(tile: Tile) -> bool:
        if tile == _FOR_GRADIENTS and not product.a_is_transposed:
            return False
        if not isinstance(tile, SlicedTile):
            is_full = tile.rows <= problem.rows and tile.columns <= problem.columns  # else every load is checked
            return product.is_aligned and problem.halves and is_full and "cooperative_matrix" in device.features
        can_read = not product.a_is_transposed or tile.takes_transposed(problem.itemsize, device)
        return can_read and tiles.fits(tile, problem, device)

    def costs(tile: Tile) -> TileCosts:
        """Unpacking shows only beside the short steps of cooperative matrices."""
        unpacked = tile.columns * tile.depth / min(tile.threads(device), 256) * (product.b_bits < 16)
        return TILES[tile]._replace(step=TILES[tile].step + _UNPACK * unpacked * tile.is_cooperative)

    fills = tiles.FILLS[::-1] if problem.depth >= _LEAST_SPLIT_DEPTH else (0,)
    every_fill = (GemmTiling(tile, fill) for tile in offered if fits(tile) for fill in fills)
    distinct = {(tiling.tile, tiling.splits(problem, device)): tiling for tiling in every_fill}
    ranked = sorted(distinct.values(), key=lambda way: tiled_estimate(way, problem, device, costs(way.tile)))
    special = next((way for way in ranked if way.tile == _FOR_GRADIENTS), None)
    is_busy = special and 2 * special.tiles(problem) * special.splits(problem, device) >= device.units
    return sorted(ranked, key=lambda way: way.tile != _FOR_GRADIENTS) if is_busy else ranked


def tiled_estimate(way: GemmTiling, problem: GemmProblem, device: Device, costs: TileCosts) -> float:
    splits = way.splits(problem, device)
    finish = _FINISH + splits * problem.count * problem.rows * problem.columns * _PARTIAL
    summing = tiles.unit_estimate(way, problem, device, costs)
    return summing if splits == 1 else (summing + finish) * (1 if problem.halves else _SPLIT_MARGIN)


def streaming(product: Product, device: Device) -> list[Streaming]:
    """The streaming variants that can run this product on the device, best first."""
    problem, run = product.problem, 8 if product.b_bits <= 16 else 4
    rows = min(1 << (problem.rows - 1).bit_length(), FEW_ROWS if problem.itemsize == 4 else 4)
    own_columns = 4 if product.b_along_depth else run
    if device.kind == "cpu":
        whole = Streaming(min(rows, 4), own_columns, run, 8, 1)
        is_long = problem.columns * problem.depth >= 1 << 20
        return [replace(whole, dispatch_splits=max(2 * device.units // whole.tiles(problem), 1) if is_long else 1)]
    owned = [(own_columns, run), *[(4, 4)] * (own_columns > 4)]
    ways = [
        way
        for own in owned
        for way in _streaming_shapes(product, rows, *own)
        if way.slots * way.parts <= device.limits.invocations
        and way.shared_bytes(problem) <= device.limits.shared_memory
    ]
    return sorted(ways, key=lambda way: (way.spills(problem, device), estimate(way, product, device)))


def _streaming_shapes(product: Product, rows: int, own_columns: int, run: int) -> Iterator[Streaming]:
    runs = ceil_divide(product.problem.depth, run)
    for threads in (128, 256, 512):
        for parts in (1 << n for n in range(threads.bit_length())):
            # Workgroups share out the depth only once the invocations that read neighbouring memory are many.
            may_split = threads < 512 and (parts >= 32 or not product.b_along_depth)
            for splits in (1, 2, 4, 8, 16, 32, 64) if may_split else (1,):
                if parts * splits < 2 * runs:
                    yield Streaming(rows, own_columns, run, threads // parts, parts, splits)


def estimate(way: Streaming, product: Product, device: Device, costs: StreamingCosts = STREAMING_COSTS) -> float:
    problem, threads = product.problem, way.slots * way.parts
    splits, depth = way.splits(problem, device), min(way.split_depth(problem, device), problem.depth)
    per_unit = ceil_divide(way.tiles(problem) * splits, device.units)
    size, sums = product.b_bits / 8, way.rows * way.own_columns
    adjoining = (way.parts if product.b_along_depth else way.slots) * way.run * size
    a_values = way.rows * depth * threads / way.parts / (1 if product.b_along_depth else min(way.slots, 32))
    for_each = size * (costs.byte + costs.piece / adjoining) + costs.value + way.rows * costs.product
    is_gathered = product.b_is_scattered and not product.b_skew  # a value at a time
    for_each += is_gathered * way.own_columns * costs.gather
    work = depth * way.slots * way.own_columns * for_each + a_values * costs.a + threads * sums * costs.hand_in
    resident = min(max(device.register_file / (threads * (costs.registers + sums + way.rows * way.run)), 1), per_unit)
    step = costs.latency + sums * way.run * 1e-3 * costs.alone + is_gathered * way.own_columns * way.run * costs.wait
    stalled = per_unit / resident * (costs.start + ceil_divide(depth, way.parts * way.run) * step)
    return math.hypot(per_unit * work * 1e-6, stalled) + (costs.finish + splits * costs.split) * (splits > 1)
