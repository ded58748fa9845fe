"""The tilings of the attention kernels, and the rule that ranks them. attention.glsl explains the terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from pumice.engine.ir.spec import FLOAT16, FLOAT64, DType, ceil_divide, round_up
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels.tiles import compiles_slowly

FEW_QUERIES = 8
_CPU_ITERATIONS = 1 << 15  # lavapipe silently ends an invocation's loops after 65,535 iterations in all
_MAX_WIDE = 128
_MAX_PARTS = 64


class Pass(IntEnum):
    FORWARD = 0
    QUERY_GRADIENT = 1
    KEY_GRADIENT = 2


@dataclass(frozen=True)
class Work:
    """What the choice of a tiling depends on. Lengths are hints."""

    kind: Pass
    heads: int  # of all batch entries
    own: int
    other: int
    width_qk: int
    width_v: int
    dtype: DType  # float16 only if all the rows are

    @property
    def widest(self) -> int:
        return max(self.width_qk, self.width_v)

    @property
    def result_width(self) -> int:
        return (self.width_v, max(self.width_qk, 1), self.widest)[self.kind]


@dataclass(frozen=True)
class Tiling:
    kernel: str
    rows: int  # own rows of a workgroup
    step: int  # other rows
    wide: int  # columns of the result
    threads: int
    details: tuple[tuple[str, int], ...] = ()  # more of the kernel's defines
    parts: int = 1
    longest: int | None = None  # other rows in one part

    def __str__(self) -> str:
        details = "".join(
            f"-{name.lower()}{value}" for name, value in self.details if name in ("ACROSS", "BK", "RELAY")
        )
        return f"{self.kernel}/{self.rows}x{self.step}-t{self.threads}{details}/{self.parts}"

    def groups(self, work: Work) -> int:
        """Without parts."""
        return work.heads * ceil_divide(work.own, self.rows) * ceil_divide(work.result_width, self.wide)


def _direct(work: Work) -> Tiling:
    rolled = work.width_qk + work.width_v > 256
    longest = _CPU_ITERATIONS // (work.width_qk + work.width_v if rolled else 1)
    rows = 32 if work.own > 8 else 8
    return Tiling("direct", rows, 1, round_up(work.widest, 4), rows, (("ROLLED", rolled),), longest=max(longest, 1))


def _few(device: Device, work: Work) -> Iterator[Tiling]:
    wide, threads, size = max(bucket(work.widest), 32), 128, 8 if work.dtype == FLOAT64 else 4
    if work.kind != Pass.FORWARD or work.own > 2 * FEW_QUERIES or wide > 512:
        return
    team, most = wide // 8, min(bucket(work.own), 4)
    # A few keys are soon read again from the cache, and then a workgroup for each query finishes first.
    is_small = work.heads * work.own * work.other * work.widest <= device.units << 15
    for rows in dict.fromkeys((1, most) if is_small else (most, 1)):
        for turns in (8, 4, 2) if rows == 1 and team > 4 else (4, 2):
            step = turns * threads // team
            if (rows * step * (team + 2) + 10 * threads) * size <= device.limits.shared_memory:
                yield Tiling("few", rows, step, wide, threads, (("ROLLED", compiles_slowly(device)),))


def _tallest(device: Device, work: Work) -> int:
    """The most own rows for a workgroup that leave few rows empty and few of the device's units idle."""
    for rows in (64, 32):
        is_busy = work.heads * ceil_divide(work.own, rows) > device.units // 2 or work.other > 1024
        if is_busy and work.own > rows // 2:
            return rows
    return 16


def _shared(device: Device, work: Work) -> Iterator[Tiling]:
    size, tallest = 8 if work.dtype == FLOAT64 else 4, _tallest(device, work)
    slices = ceil_divide(work.result_width, _MAX_WIDE)
    width = ceil_divide(work.result_width, slices)
    # Own rows, other rows, invocations, how many of those share a row, and the columns multiplied at once.
    narrow = [(64, 64, 128, 8, 32), (64, 32, 128, 8, 32), (32, 32, 64, 8, 32)]
    broad = [(64, 64, 256, 16, 32), (32, 64, 128, 16, 32), (16, 64, 128, 16, 64)]
    if width <= 32:
        shapes = [*narrow[1:], narrow[0]]
    else:
        shapes = [*broad, *narrow] if width > 96 else [narrow[0], *broad, *narrow[1:]]
    for rows, step, threads, across, depth in sorted([*shapes, (16, 32, 64, 8, 16)], key=lambda one: one[0] > tallest):
        wide, depth = round_up(width, 4 * across), min(depth, max(bucket(work.widest), 16))
        summed = max(min(step, depth * 64 // bucket(wide)), 4)
        memory = max((rows + step) * (depth + 4), rows * (step + 4) + summed * wide) + rows * across
        held = step * (1 if work.kind == Pass.FORWARD else 2) + wide * (2 if work.kind == Pass.KEY_GRADIENT else 1)
        fits = memory * size <= device.limits.shared_memory and threads <= device.limits.invocations
        if fits and (rows * held * size <= 4 * 128 * threads or rows == 16):  # 128 registers for sums
            details = ("ACROSS", across), ("BK", depth), ("BJ", summed), ("ROLLED", compiles_slowly(device))
            yield Tiling("shared", rows, step, wide, threads, details)


def _cooperative(device: Device, work: Work) -> Iterator[Tiling]:
    if work.dtype != FLOAT16 or "cooperative_matrix" not in device.features or device.subgroup < device.fragment[0]:
        return
    tall, chunks = device.fragment[0], ceil_divide(work.widest, _MAX_WIDE)
    wide = round_up(ceil_divide(work.widest, chunks), 16)
    common = (*zip(("FM", "FN", "FK"), device.fragment, strict=True), ("SUBGROUP", device.subgroup), ("CHUNKS", chunks))
    # Subgroups, the own rows of each, other rows, and whether weights always become operands through shared memory.
    shapes = [(4, 16, 64, False), (4, 16, 32, False), (2, 16, 32, False), (8, 16, 64, False), (4, 16, 32, True)]
    is_crowded = work.heads * ceil_divide(work.own, 64) >= 3 * device.units
    if _tallest(device, work) < 64:
        shapes.insert(0, shapes.pop(2))
    elif work.kind == Pass.FORWARD and wide <= 64 and (is_crowded or wide <= 32):
        shapes.insert(0, shapes.pop(1))  # with fewer registers each, more workgroups fit on a unit
    if compiles_slowly(device):
        shapes = [(1, tall, 16, False), (2, tall, 8, True), (1, 2 * tall, 8, True)]
    for subgroups, rows, step, relay in shapes:
        threads = subgroups * device.subgroup
        held = step * (1 if work.kind == Pass.FORWARD else 2) + wide * (1.5, 2, 3)[work.kind]
        registers = (rows * held + step * wide / subgroups) / max(device.subgroup, 32)
        # lavapipe takes a subgroup's barrier for the workgroup's, so there all subgroups must take the same branches.
        is_lazy = subgroups == 1 or device.vendor != "Mesa"
        for piece in (step, min(step, 32)):
            memory = 4 * step * (wide + 8) + 4 * subgroups * tall * (piece + 4) + 12 * step
            if memory <= device.limits.shared_memory and threads <= device.limits.invocations and registers <= 260:
                details = (*common, ("PIECE", piece), ("RELAY", int(relay)), ("LAZY", int(is_lazy)))
                yield Tiling("cooperative", subgroups * rows, step, wide, threads, details)
                break


def most_parts(device: Device, work: Work, tiling: Tiling) -> int:
    """As many as fill the device, however short the walk is."""
    return min(max(2 * device.units // tiling.groups(work), 1), _MAX_PARTS)


def _best_parts(device: Device, work: Work, tiling: Tiling) -> int:
    most = most_parts(device, work, tiling)
    if tiling.kernel in ("direct", "few"):
        return 1 if work.other <= 256 else min(most, ceil_divide(work.other, 128))
    # In steps of 64 rows: what a workgroup costs besides its walk, and what joining costs. Measured on an H200.
    setup, joining = (2, 2.5) if tiling.kernel == "cooperative" else (0.5, 0.8)

    def cost(parts: int) -> float:
        # A unit runs 128 own rows at once, and half as many somewhat sooner.
        rows = ceil_divide(tiling.groups(work) * parts, device.units) * tiling.rows
        turns = ceil_divide(rows, 128) if rows > 64 else 0.7
        return turns * (ceil_divide(work.other, 64 * parts) + setup) + joining * (parts > 1)

    return min(range(1, max(most, 8) + 1), key=cost) if tiling.groups(work) < 4 * device.units else 1


def tilings(device: Device, work: Work) -> list[Tiling]:
    """The rule's choice comes first."""
    few, tiled = list(_few(device, work)), [*_cooperative(device, work), *_shared(device, work)]
    tiled = few + tiled if work.own <= FEW_QUERIES else tiled + few
    found = []
    for tiling in [_direct(work), *tiled] if device.kind == "cpu" else [*tiled, _direct(work)]:
        best = _best_parts(device, work, tiling)
        found += [replace(tiling, parts=parts) for parts in dict.fromkeys((best, 1, 2 * best))]
    return found
