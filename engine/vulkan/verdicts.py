"""What the self-check has found of a driver's optional paths, kept on disk for each device and driver version."""

import dataclasses
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from pumice.shaders import cache
from pumice.version import __version__

_FORMAT = 1
_CHECK_SECONDS = 20  # a check that began longer ago than this is no longer running in another process
_CRASHES = 2  # One check that never ended may have been killed for another reason.

Outcome = Literal["passed", "unsure", "wrong", "failed", "slow", "crashed"]


@dataclass(frozen=True)
class Verdict:
    feature: str  # empty if the path needs none, or could not be tried
    path: str  # the kernel that was tried, with the defines that turn its optional code on
    outcome: Outcome
    detail: str = ""

    @property
    def is_bad(self) -> bool:
        return self.outcome not in ("passed", "unsure")

    def leaves_out(self, feature: str) -> bool:
        """A feature that builds on another has that one's name as its prefix, and goes with it."""
        return self.is_bad and feature.startswith(self.feature)

    def __str__(self) -> str:
        said = f"{self.feature} in {self.path}: {self.outcome}" + f" ({self.detail})" * bool(self.detail)
        return said + ", so it is left out" * self.is_bad


def is_enabled() -> bool:
    return os.environ.get("PUMICE_SELF_CHECK") != "0"


def _key(driver: str) -> str:
    """A new release is checked again too. Its shaders may meet another of the driver's faults, or avoid this one."""
    return f"{_FORMAT} {__version__} {driver}"


def load_verdicts(driver: str) -> list[Verdict]:
    stored = cache.load("verdicts", _key(driver)) if is_enabled() else None
    return [Verdict(*fields) for fields in json.loads(stored or b"[]")]


def save_verdict(driver: str, verdict: Verdict) -> None:
    known = {one.path: one for one in (*load_verdicts(driver), verdict)}
    fields = [dataclasses.astuple(one) for one in known.values()]
    cache.store("verdicts", _key(driver), json.dumps(fields).encode())


@contextmanager
def attempt(driver: str, path: str) -> Iterator[bool]:
    """Keep a note on disk while the block runs, which stays if the driver takes the process down.

    Gives whether that has happened so often that the path should not be tried again.
    """
    key, now = f"{_key(driver)} {path}", time.time()
    count, latest = json.loads(cache.load("verdicts", key) or b"[0, 0]")
    is_shared = abs(now - latest) < _CHECK_SECONDS  # Workers that start together make one attempt.
    if not is_shared:
        cache.store("verdicts", key, json.dumps([count + 1, now]).encode())
    try:
        yield count >= _CRASHES and not is_shared
    finally:
        cache.store("verdicts", key, b"")
