"""Decides where the tiles lie, and joins their results: checking that neighbours agree, or fading between them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pumice.engine.ir.spec import Array, round_up


class InexactError(ValueError):
    """Tiles cannot give the result of one run over the whole image."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return (
            f"tiled: {self.reason}, so tiles cannot give the result of one run. {self.remedy}, or pass blend=True for "
            "an approximation in which the tiles fade into each other."
        )


@dataclass(frozen=True)
class Span:
    """One tile along one axis, in the image's pixels."""

    start: int
    stop: int
    seam_start: int  # The seam is a stretch that both this tile and the one before it compute.
    seam_stop: int
    used_stop: int | None  # Where the tile's usable result ends, or None at the image's end.


def seam_width(overlap: int) -> int:
    return max(overlap // 2, 1)


def least_side(overlap: int, multiple: int) -> int:
    """The smallest tile that holds both overlaps, a seam of one pixel, and a step to the next tile."""
    return round_up(2 * overlap + 1, multiple) + multiple


def spans(length: int, side: int, overlap: int, multiple: int) -> list[Span]:
    if length <= side:
        return [Span(0, length, 0, 0, None)]
    if side < least_side(overlap, multiple):
        raise ValueError(
            f"tiled: a tile of {side} pixels leaves nothing between overlaps of {overlap}. It must be at least "
            f"{least_side(overlap, multiple)}: raise tile or memory, or lower overlap or multiple."
        )
    seam = min(seam_width(overlap), side - multiple - 2 * overlap)
    step = (side - 2 * overlap - seam) // multiple * multiple
    # The last tile is moved back to be nearly as large as the others, so that there are few shapes to plan.
    final = round_up(length - side, multiple)
    found, reached = [], 0
    for start in (*range(0, final, step), final):
        used_stop = None if start == final else start + side - overlap
        # The seam takes in a whole stride where it can, so that it has a pixel in a result that is smaller.
        seam_start = max(reached - max(seam, multiple), start + overlap) if start else 0
        found.append(Span(start, min(start + side, length), seam_start, reached, used_stop))
        reached = used_stop or 0
    return found


@dataclass
class Joiner:
    """Puts tiles in their places. Unless it blends, it raises InexactError at a seam where the two sides differ."""

    blend: bool
    is_picture: bool  # Whether integers are rounded intensities. Otherwise they are labels.
    tolerance: float = 0.0  # The difference that rounding can explain, as a share of `largest`.
    largest: float = 0.0  # The largest magnitude that the model has given.
    outliers: float = 0.0  # The share of a seam that may differ by more, since rounding can tip a threshold or argmax.
    remedy: str = ""

    def place(self, whole: Array, part: Array, span: Span, scale: Fraction) -> None:
        """Copy a part into the whole, along axis 2."""
        origin, first, last = int(span.start * scale), math.ceil(span.seam_start * scale), int(span.seam_stop * scale)
        end = whole.shape[2] if span.used_stop is None else int(span.used_stop * scale)
        whole[:, :, last:end] = part[:, :, last - origin : end - origin]
        if first < last:
            (self._fade if self.blend else self._check)(
                whole[:, :, first:last], part[:, :, first - origin : last - origin]
            )

    def _fade(self, old: Array, new: Array) -> None:
        if old.dtype.kind == "f" or self.is_picture:
            with np.errstate(invalid="ignore"):
                change = np.nan_to_num(new.astype(np.float64) - old, posinf=0, neginf=0)
            mixed = old + change * ((np.arange(old.shape[2])[:, None] + 0.5) / old.shape[2])
            old[...] = mixed if old.dtype.kind == "f" else np.rint(mixed)

    def _check(self, old: Array, new: Array) -> None:
        self.largest = max(self.largest, largest_finite(new))
        allowed = self.tolerance * self.largest
        if old.dtype.kind != "f":
            allowed = max(allowed, 1) if self.is_picture else 0
        differs = ~np.isclose(new, old, rtol=0, atol=allowed, equal_nan=True)
        if np.count_nonzero(differs) > self.outliers * differs.size:
            with np.errstate(invalid="ignore"):
                worst = np.abs(new[differs].astype(np.float64) - old[differs]).max()
            raise InexactError(
                f"neighbouring tiles differ by {worst:.3g} in values of up to {self.largest:.3g}", self.remedy
            )


def largest_finite(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)].astype(np.float64)).max(initial=0))
