"""Decides which shapes are worth a captured graph, and keeps a bounded number of those."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from pumice.ml.capture import Captured
from pumice.ml.core.matrix import Matrix

MAX_GRAPHS = 8  # for each stage
MAX_SIGHTINGS = 1024
# Capturing costs as much as several eager runs, so a shape that comes back only by chance must come back often.
SIGHTINGS_TO_CAPTURE = 4
# Beside a template a graph saves little. There a shape must come that often in a row, or take so large a share of this
# many latest calls that all such shapes can be kept.
RECENT = 64


@dataclass(eq=False)
class Replay:
    """A stage for one signature."""

    captured: Captured[..., dict[int, Matrix]]
    host: dict[int, Any] = field(default_factory=dict)  # the results that follow from the signature alone
    nbytes: int = 0


class Replays:
    def __init__(self, room: int) -> None:
        self.kept: OrderedDict[Hashable, Replay] = OrderedDict()
        self._room = room  # bytes of the graphs that are kept besides the newest
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        self._recent: deque[Hashable] = deque(maxlen=RECENT)
        self._lock = threading.Lock()

    def find(self, signature: Hashable) -> Replay | None:
        with self._lock:
            if (replay := self.kept.get(signature)) is not None:
                self.kept.move_to_end(signature)
                self._recent.append(signature)
            return replay

    def earn(self, signature: Hashable, has_template: bool, make: Callable[[], Replay]) -> Replay | None:
        """Count a call that `find` had nothing for. None until its signature is worth a graph."""
        with self._lock:
            recent, sightings = self._recent, self._sightings.pop(signature, 0) + 1
            # The first shape is likely to be the usual one, and a capture compiles its kernels side by side.
            is_due = not recent or signature == recent[-1] or sightings >= SIGHTINGS_TO_CAPTURE
            recent.append(signature)
            if has_template:
                latest = list(itertools.islice(reversed(recent), SIGHTINGS_TO_CAPTURE))
                is_due = latest == [signature] * SIGHTINGS_TO_CAPTURE or recent.count(signature) >= RECENT // MAX_GRAPHS
            if is_due:
                return self.kept.setdefault(signature, make())
            self._sightings[signature] = sightings
            if len(self._sightings) > MAX_SIGHTINGS:
                self._sightings.popitem(last=False)
            return None

    def measure(self, replay: Replay) -> None:
        """After its first run."""
        replay.nbytes = 1 + sum(arena.nbytes for graph in replay.captured.graphs() for arena in graph.arenas)
        with self._lock:
            while len(self.kept) > MAX_GRAPHS or sum(old.nbytes for old in list(self.kept.values())[:-1]) > self._room:
                self.kept.popitem(last=False)

    def drop(self, signature: Hashable) -> None:
        with self._lock:
            self.kept.pop(signature, None)

    def clear(self) -> None:
        with self._lock:
            self.kept.clear()
