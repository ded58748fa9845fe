"""The tilings of the attention kernels, and the rule that ranks them. attention.glsl explains the terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from pumice.engine.ir.spec import FLOAT16, FLOAT64, DType, ceil_divide, round_up
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device
from pumice.ml.kernels.tiles import compiles_slowly, register_budget

FEW_QUERIES = 8
_CPU_ITERATIONS = 1 << 15  # lavapipe silently ends an invocation's loops after 65,535 iterations in all
_MAX_WIDE = 128  # columns. A wider head is cut into slices or chunks.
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
    is_masked: bool = False
    is_causal: bool = False
    has_dropout: bool = False

    @property
    def widest(self) -> int:
        return max(self.width_qk, self.width_v)

    def tiles(self, rows: int) -> int:
        return self.heads * ceil_divide(self.own, rows)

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
        shown = "ACROSS", "BK", "TEAMS", "RELAY", "BY_ELEMENT"
        details = "".join(f"-{name.lower()}{value}" for name, value in self.details if name in shown)
        return f"{self.kernel}/{self.rows}x{self.step}-t{self.threads}{details}/{self.parts}"

    def groups(self, work: Work) -> int:
        """The number of workgroups, before any split into parts."""
        return work.tiles(self.rows) * ceil_divide(work.result_width, self.wide)


def _spills(device: Device, registers: float, threads: int) -> bool:
    """The counts are fitted to scripts/check-vendors."""
    return registers > register_budget(device, threads)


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
    if _spills(device, 4 * size * (most + 2) + 40, threads):
        most = min(most, 2)
    # A few keys are soon read again from the cache, and then a workgroup for each query finishes first.
    is_small = work.heads * work.own * work.other * work.widest <= device.units << 15
    for rows in dict.fromkeys((1, most) if is_small else (most, 1)):
        for turns in (8, 4, 2) if rows == 1 and team > 4 else (4, 2):
            if turns > 2 and _spills(device, 4 * size * (rows + turns) + 40, threads):
                continue
            step = turns * threads // team
            if (rows * step * (team + 2) + 10 * threads) * size <= device.limits.shared_memory:
                yield Tiling("few", rows, step, wide, threads, (("ROLLED", compiles_slowly(device)),))


def _tallest(device: Device, work: Work) -> int:
    """The most own rows for a workgroup that leave few rows empty and few of the device's units idle."""
    for rows in (64, 32):
        is_busy = work.tiles(rows) > device.units // 2 or work.other > 1024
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
    lean = [(32, 64, 256, 16, 32), (16, 64, 256, 16, 32)]  # for devices with few registers
    shapes = sorted([*shapes, (16, 32, 64, 8, 16), *lean], key=lambda one: one[0] > tallest)
    if work.kind == Pass.FORWARD and width <= 32:
        shapes[:0] = [(rows, 64, 128, 8, 32) for rows in (16, 32) if work.tiles(rows) <= 3 * device.units]
    elif work.kind == Pass.FORWARD and width <= 64 and work.other > 128:
        # One wave of workgroups is quicker than parts that must be joined.
        fitting = [((rows, 128, 256, 16, 32), 1) for rows in (32, 48, 64)]
        fitting += [((40, 128, 128, 16, 32), 2), ((96, 64, 256, 8, 32), 1)]
        shapes[:0] = [shape for shape, resident in fitting if work.tiles(shape[0]) <= resident * device.units]
    for rows, step, threads, across, depth in shapes:
        wide, depth = round_up(width, 4 * across), min(depth, max(bucket(work.widest), 16))
        summed = max(min(step, depth * 64 // bucket(wide)), 4)
        memory = max((rows + step) * (depth + 4), rows * (step + 4) + summed * wide) + rows * across
        held = step * (1 if work.kind == Pass.FORWARD else 2) + wide * (2 if work.kind == Pass.KEY_GRADIENT else 1)
        fits = memory * size <= device.limits.shared_memory and threads <= device.limits.invocations
        live = (rows * held + (rows + step) * depth + summed * wide) * size / 4 / threads
        # The leanest shape is the last resort of a device with still fewer registers.
        fits &= (rows, step, threads) == lean[-1][:3] or not _spills(device, 1.2 * live + 56, threads)
        if fits and (rows * held * size <= 4 * 128 * threads or rows == 16):  # 128 registers for sums
            details = ("ACROSS", across), ("BK", depth), ("BJ", summed), ("ROLLED", compiles_slowly(device))
            yield Tiling("shared", rows, step, wide, threads, details)


class _Shape(NamedTuple):
    """For attention_cooperative.comp."""

    subgroups: int  # in a team
    rows: int  # of a subgroup
    step: int  # of a team
    teams: int = 1
    relay: bool = False  # weights always become operands through shared memory
    needs_quick: bool = False  # It is only worth taking with QUICK.


def _cooperative_shapes(device: Device, work: Work) -> list[_Shape]:
    tall = device.fragment[0]
    if compiles_slowly(device):
        shapes = [_Shape(1, tall, 16), _Shape(2, tall, 8, relay=True), _Shape(1, 2 * tall, 8, relay=True)]
        return [
            *shapes,
            _Shape(1, 2 * tall, 16, needs_quick=True),
            *[_Shape(1, tall, 8, 2)] * (work.kind == Pass.FORWARD),
        ]
    usual = [_Shape(4, 16, 64), _Shape(4, 16, 32), _Shape(2, 16, 32), _Shape(8, 16, 64), _Shape(4, 16, 32, relay=True)]
    if work.widest > _MAX_WIDE:
        return [*[usual[1]] * (_tallest(device, work) == 64), usual[2], _Shape(2, 16, 16), _Shape(1, 16, 16)]
    if work.kind != Pass.FORWARD:
        return usual if _tallest(device, work) == 64 else [usual[2], *usual]
    # A subgroup that has its unit to itself mostly waits, so where the queries are few, teams share out the keys.
    in_teams = [_Shape(1, 16, 32, 4), _Shape(2, 16, 32, 4), _Shape(4, 16, 64, 2), _Shape(2, 16, 32, 2)]
    # One with twice the rows reads each key half as often, but then only two workgroups fit a unit.
    double = _Shape(4, 32, 64 if work.widest <= 32 else 32 if work.widest <= 64 else 16, needs_quick=True)
    waves = work.tiles(64) / device.units
    if work.other <= 64:
        best = [in_teams[3]] * (waves <= 2)
    elif waves <= 1:
        best = [one for one in in_teams if work.tiles(16 * one.subgroups) <= device.units or one is in_teams[3]]
    elif work.is_masked:
        best = []
    elif waves <= 2 and work.widest <= 64:
        best = [*[_Shape(6, 16, 64, 2, needs_quick=True)] * (work.tiles(96) <= device.units), _Shape(4, 16, 128)]
    else:
        fills_waves = 3 * ceil_divide(work.tiles(128), 2 * device.units) < math.ceil(waves)
        is_also_two = waves > 2 and "cooperative_matrix2_reductions" not in device.features  # the strips take room
        best = [double] * (fills_waves or is_also_two)
    return [*best, *usual, *in_teams, double]


def _cooperative(device: Device, work: Work) -> Iterator[Tiling]:
    if work.dtype != FLOAT16 or "cooperative_matrix" not in device.features or device.subgroup < device.fragment[0]:
        return
    ways = (True, False) if "cooperative_matrix2_reductions" in device.features else (False,)
    for shape in dict.fromkeys(_cooperative_shapes(device, work)):
        yield from filter(None, (_cooperative_tiling(device, work, shape, by_element) for by_element in ways))


def _cooperative_tiling(device: Device, work: Work, shape: _Shape, by_element: bool) -> Tiling | None:
    """None if it does not fit the device."""
    tall, chunks = device.fragment[0], ceil_divide(work.widest, _MAX_WIDE)
    chunk, subgroups = round_up(ceil_divide(work.widest, chunks), 16), shape.subgroups * shape.teams * chunks
    rows, step, threads = shape.subgroups * shape.rows, shape.step * shape.teams, subgroups * device.subgroup
    held = shape.step * (1 if work.kind == Pass.FORWARD else 2) + chunk * (1.5, 2, 3)[work.kind]
    registers = (shape.rows * held + step * chunk * chunks / subgroups) / max(device.subgroup, 32)
    if threads > device.limits.invocations or registers > 260 or (by_element and shape.relay):
        return None
    if _spills(device, registers + 112, threads):  # RDNA3 stores each float16 operand twice.
        return None
    if chunks > 1 and (shape.teams > 1 or shape.rows > tall):
        return None
    # lavapipe takes a subgroup's barrier for the workgroup's, so all its subgroups must take the same branches.
    may_diverge = subgroups == 1 or device.vendor != "Mesa"
    is_plain = work.kind == Pass.FORWARD and not (work.is_masked or work.is_causal or work.has_dropout)
    # QUICK takes more registers, and in the other shapes one more workgroup on a unit is worth more.
    is_quick = is_plain and may_diverge and (shape.needs_quick or chunks > 1) and work.other >= 3 * step
    is_quick = is_quick and not _spills(device, registers + 160, threads)
    if shape.needs_quick and not is_quick:
        return None
    operands = 2 * max(rows, 2 * step) * (chunks * chunk + 8)
    others = 4 * is_quick + 12 * step * (work.kind == Pass.KEY_GRADIENT)
    pieces = [shape.step] if chunks > 1 else [min(shape.step, most) for most in (64, 32, 16)]
    for drains, piece in itertools.product((1, 2)[: 2 - chunk // 16 % 2], pieces):
        results = 4 * shape.teams * shape.subgroups * tall * (chunk // drains + 12)
        strips = 4 * subgroups * tall * (piece + 4) * (work.is_masked or not by_element or chunks > 1)
        if max(operands, results) + strips + others <= device.limits.shared_memory:
            details = dict(zip(("FM", "FN", "FK"), device.fragment, strict=True), SUBGROUP=device.subgroup)
            details |= {"CHUNKS": chunks, "DOWN": shape.rows // tall, "PIECE": piece, "PIECES": shape.step // piece}
            details |= {"TEAMS": shape.teams, "RELAY": int(shape.relay), "BY_ELEMENT": int(by_element)}
            details |= {"DRAINS": drains, "QUICK": int(is_quick)}
            details["LAZY"] = int(may_diverge and not is_quick and not (chunks > 1 and by_element))
            details["IDLES"] = int(may_diverge and chunks == 1)
            return Tiling("cooperative", rows, step, chunks * chunk, threads, tuple(details.items()))
    return None


def most_parts(device: Device, work: Work, tiling: Tiling) -> int:
    """The number of splits that would fill the device, however short the sequence is."""
    return min(max(2 * device.units // tiling.groups(work), 1), _MAX_PARTS)


def _best_parts(device: Device, work: Work, tiling: Tiling) -> int:
    most = most_parts(device, work, tiling)
    if tiling.kernel in ("direct", "few"):
        return 1 if work.other <= 256 else min(most, ceil_divide(work.other, 128))
    if tiling.step >= 128 and (2 * tiling.groups(work) > device.units or work.other <= 4 * tiling.step):
        return 1
    # These have filled the device's units, each with as many workgroups as run together.
    is_narrow = tiling.kernel == "cooperative" and work.kind == Pass.FORWARD and tiling.wide <= 64
    if (is_narrow and work.tiles(64) > 2 * device.units) or (tiling.kernel == "shared" and tiling.rows > 64):
        return 1
    # In steps of 64 rows: what a workgroup costs besides its walk, and what joining costs. Measured on an H200.
    setup, joining = (2, 2.5) if tiling.kernel == "cooperative" else (0.5, 0.8)
    chunks = ceil_divide(tiling.wide, _MAX_WIDE)

    def cost(parts: int) -> float:
        # A unit runs 128 own rows at once, and half as many somewhat sooner.
        rows = ceil_divide(tiling.groups(work) * parts, device.units) * tiling.rows * chunks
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
