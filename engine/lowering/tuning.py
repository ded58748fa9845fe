"""Picks a kernel's variant: a forced one, else the one that was timed fastest, else the lowering's default."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.engine.ir.sizes import hint
from pumice.shaders import cache


@dataclass(frozen=True)
class Choice:
    family: str
    key: str  # the family and the size bucket
    variants: tuple[str, ...]
    chosen: str


def bucket(size: int) -> int:
    """Sizes within a factor of two share a tuning."""
    return 1 << max(hint(size) - 1, 0).bit_length()


def _is_named(name: str, family: str, variant: str) -> bool:
    """A variant is "family/kernel/details", and any leading part of that names it."""
    return f"{family}/{variant}/".startswith(f"{name}/")


class Tuning:
    def __init__(self, device_key: str) -> None:
        self.disabled = {name.strip() for name in os.environ.get("PUMICE_DISABLE", "").split(",") if name.strip()}
        self.forced: set[str] = set()  # names of variants that are taken wherever they can run
        self.taken: set[str] = set()  # the forced names that have matched a variant that was picked
        self._key = f"1 {device_key}"
        self.timed = self._load()  # the fastest variant's name, for each Choice.key that has been timed

    def _load(self) -> dict[str, str]:
        return dict(json.loads(cache.load("tuning", self._key) or b"{}"))

    def save(self) -> None:
        cache.store("tuning", self._key, json.dumps(self._load() | self.timed).encode())

    def is_steered(self, family: str) -> bool:
        """Whether the user forces or disables variants. If so, a lowering should offer more than its best few."""
        return bool(self.forced) or any(name.partition("/")[0] == family for name in self.disabled)

    def allowed(self, family: str, variants: Sequence[str]) -> list[str]:
        left = [v for v in variants if not any(_is_named(name, family, v) for name in self.disabled)]
        if not left:
            raise RuntimeError(
                f"PUMICE_DISABLE turns off every variant of {family} that can do this work: {', '.join(variants)}"
            )
        return left

    def pick(self, family: str, key: str, variants: Sequence[str]) -> str:
        allowed = self.allowed(family, variants) if self.disabled else variants
        for variant in allowed if self.forced else ():
            if names := {name for name in self.forced if _is_named(name, family, variant)}:
                self.taken |= names
                return variant
        timed = self.timed.get(key, "")
        return timed if timed in allowed else allowed[0]
