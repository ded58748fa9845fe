"""The tilings of the attention kernels, and the rule that ranks them. attention.glsl explains the terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from pumice.engine.ir.spec import FLOAT16, FLOAT64, DType, ceil_divide, round_up
from pumice.engine.lowering.tuning import bucket
from pumice.engine.vulkan.devices import Device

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
        details = "".join(f"-{name.lower()}{value}" for name, value in self.details if name in ("BK", "RELAY"))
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
    if work.kind == Pass.FORWARD and work.own <= 16 and wide <= 512:
        rows, team = min(bucket(work.own), 4), wide // 8
        for turns in (4, 2, 8):
            step = turns * threads // team
            if (rows * step * (team + 2) + 10 * threads) * size <= device.limits.shared_memory:
                yield Tiling("few", rows, step, wide, threads, (("ROLLED", device.kind == "cpu"),))


def _shared(device: Device, work: Work) -> Iterator[Tiling]:
    size = 8 if work.dtype == FLOAT64 else 4
    # Own rows, other rows, invocations, how many of those share a row, and the columns multiplied at once.
    for rows, step, threads, across, depth in (
        (128, 64, 128, 8, 16),
        (128, 64, 256, 8, 16),
        (64, 128, 128, 16, 16),
        (64, 64, 128, 16, 32),
        (64, 64, 128, 8, 16),
        (64, 64, 128, 8, 32),
        (64, 64, 256, 16, 32),
        (64, 64, 256, 16, 64),
        (64, 32, 128, 8, 32),
        (32, 64, 128, 16, 32),
        (32, 64, 128, 16, 64),
        (32, 32, 64, 8, 32),
        (16, 64, 128, 16, 64),
        (16, 32, 64, 8, 16),
    ):
        slices = ceil_divide(work.result_width, _MAX_WIDE)
        wide = round_up(ceil_divide(work.result_width, slices), 4 * across)
        depth = min(depth, max(bucket(work.widest), 16))
        summed = max(min(step, depth * 64 // bucket(wide)), 4)
        memory = max((rows + step) * (depth + 4), rows * (step + 4) + summed * wide) + rows * across
        held = step * (1 if work.kind == Pass.FORWARD else 2) + wide * (2 if work.kind == Pass.KEY_GRADIENT else 1)
        fits = memory * size <= device.limits.shared_memory and threads <= device.limits.invocations
        if fits and (rows * held * size <= 4 * 128 * threads or rows == 16):
            details = ("ACROSS", across), ("BK", depth), ("BJ", summed), ("ROLLED", device.kind == "cpu")
            yield Tiling("shared", rows, step, wide, threads, details)


def _cooperative(device: Device, work: Work) -> Iterator[Tiling]:
    if work.dtype != FLOAT16 or "cooperative_matrix" not in device.features or device.subgroup < device.fragment[0]:
        return
    tall, chunks = device.fragment[0], ceil_divide(work.widest, _MAX_WIDE)
    wide = round_up(ceil_divide(work.widest, chunks), 16)
    common = (*zip(("FM", "FN", "FK"), device.fragment, strict=True), ("SUBGROUP", device.subgroup), ("CHUNKS", chunks))
    # Subgroups, the lines of fragments that each owns, and other rows.
    shapes = [
        (4, 1, 64),
        (4, 2, 64),
        (4, 2, 32),
        (4, 1, 32),
        (4, 1, 128),
        (8, 1, 64),
        (8, 1, 32),
        (2, 1, 64),
        (2, 1, 32),
        (1, 1, 32),
    ]
    for subgroups, lines, step in [(1, 1, 16), (2, 1, 8)] if device.subgroup < 16 else shapes:
        threads = subgroups * device.subgroup
        # lavapipe takes a subgroup's barrier for the workgroup's, so there all subgroups must take the same branches.
        is_lazy = subgroups == 1 or device.vendor != "Mesa"
        held = step * (1 if work.kind == Pass.FORWARD else 2) + wide * (1.5, 2, 3)[work.kind]
        registers = (lines * tall * held + step * wide / subgroups) / max(device.subgroup, 32)
        for piece in dict.fromkeys((min(step, 64), min(step, 32))):
            memory = 4 * step * (wide + 8) + 4 * subgroups * tall * (piece + 4) + 12 * step
            if memory <= device.limits.shared_memory and threads <= device.limits.invocations and registers <= 260:
                for relay in (False, True) if (subgroups, lines) in ((4, 1), (2, 1)) else (False,):
                    details = (*common, ("PIECE", piece), ("RELAY", int(relay)), ("LAZY", int(is_lazy)))
                    yield Tiling("cooperative", subgroups * lines * tall, step, wide, threads, details)
                break


def _with_parts(tiling: Tiling, parts: int) -> Tiling:
    return Tiling(**{**vars(tiling), "parts": parts})


def best_parts(device: Device, work: Work, tiling: Tiling) -> int:
    """As many as fill the device, however short the walk is."""
    each = {"direct": 2, "few": 4}.get(tiling.kernel, 2)
    return min(max(each * device.units // tiling.groups(work), 1), _MAX_PARTS)


def tilings(device: Device, work: Work) -> list[Tiling]:
    """The rule's choice comes first."""
    few, direct = list(_few(device, work)), [_direct(work)]
    tiled = [*_cooperative(device, work), *_shared(device, work)]
    ranked = [*direct, *few, *tiled] if device.kind == "cpu" else [*few, *tiled, *direct]
    found = []
    for tiling in ranked:
        steps = ceil_divide(work.other, max(tiling.step, 64))
        best = max(min(best_parts(device, work, tiling), steps // 2), 1)
        found += [
            _with_parts(tiling, parts) for parts in dict.fromkeys((best, 1, max(best // 2, 1), 2 * best, 4 * best))
        ]
    return found
