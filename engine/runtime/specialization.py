"""Decides, for a compiled function, when to record it with fixed sizes and when with symbolic ones.

The first call is recorded with fixed sizes, which run fastest. A call with other sizes is recorded with a symbol for
each size that has varied so far, and that recording serves every call for which its guards hold. Sizes that keep coming
get a fixed recording after all. A function that needs the value of a varying size gains nothing from symbols, so after
a few recordings that served no other call, symbols are tried ever less often.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from pumice.engine.ir.sizes import Symbols
from pumice.engine.runtime.executable import Executable
from pumice.engine.runtime.region import Sizes

HOT, RECENT = 16, 128  # sizes get a fixed recording once they are HOT of the last RECENT calls that had none
FREE_TRIES = 3  # symbolic recordings in a row that may prove useless before the next ones are delayed
# Kernels are chosen for one amount of work. They stay good within NEAR times that, and beyond it a new recording pays
# after FAR_CALLS. Past TOO_LARGE times, the scratch memory of their split sums is out of proportion.
NEAR, TOO_LARGE, FAR_CALLS = 4, 16, 64
_LITTLE_WORK = 1 << 24  # operations: any kernels will do for less
_HISTORY = 32  # calls whose sizes say which vary


class Fit(NamedTuple):
    executable: Executable
    sized: Sizes
    distance: float  # from the work that the kernels were chosen for, in factors of NEAR


def best_fit(executables: Iterable[Executable], numbers: Sequence[int]) -> Fit | None:
    """The first dynamic executable that holds and is near, or else the nearest."""
    best = None
    for executable in executables:
        if (sized := executable.sized(numbers)) is not None:
            growth = max(executable.work_at(sized), _LITTLE_WORK) / max(executable.work, _LITTLE_WORK)
            fit = Fit(executable, sized, abs(math.log(growth, NEAR)))
            if fit.distance <= 1:
                return fit
            if growth <= TOO_LARGE and (best is None or fit.distance < best.distance):
                best = fit
    return best


class Specializer:
    """Hears of each call that has no fixed recording. Its sizes are its `numbers`, and the rest is its `key`."""

    def __init__(self) -> None:
        self._history: deque[tuple[Hashable, tuple[int, ...]]] = deque(maxlen=_HISTORY)
        self._recent: deque[Hashable] = deque()
        self._counts: Counter[Hashable] = Counter()
        self._tried: deque[tuple[int, ...]] = deque(maxlen=8)  # the numbers of the latest symbolic recordings
        self._useless = self._misses = self._far_calls = 0

    def is_hot(self, signature: Hashable) -> bool:
        """Count a call that a dynamic executable could serve."""
        self._recent.append(signature)
        self._counts[signature] += 1
        if len(self._recent) > RECENT:
            self._counts[oldest := self._recent.popleft()] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        return self._counts[signature] >= HOT

    def cool(self) -> None:
        """Let all sizes earn a fixed recording anew."""
        self._recent.clear()
        self._counts.clear()

    def accepts(self, fit: Fit, numbers: tuple[int, ...]) -> bool:
        """Whether to run the fit, and not to record for these sizes."""
        if self._useless and numbers not in self._tried:
            self._useless = 0
        self._far_calls += fit.distance > 1
        return fit.distance <= 1 or self._far_calls % FAR_CALLS != 0

    def symbols_for(self, key: Hashable, numbers: tuple[int, ...], ints: int) -> tuple[Symbols, list[int]] | None:
        """For a call that must be recorded: a symbol or a constant for each number, or None for fixed sizes.

        Numbers that have always been equal share a symbol. The first `ints` are plain arguments, and the rest describe
        tensors. There 0 and 1 stay constant, since they change what broadcasts.
        """
        self._history.append((key, numbers))
        columns = list(zip(*(seen for other, seen in self._history if other == key), strict=True))
        varies = [len(set(seen)) > 1 and (i < ints or seen[-1] not in (0, 1)) for i, seen in enumerate(columns)]
        if not any(varies):
            return None
        self._misses += 1
        if self._misses < 2 ** max(self._useless + 1 - FREE_TRIES, 0):
            return None
        self._useless, self._misses = self._useless + 1, 0
        self._tried.append(numbers)
        symbols, shared = Symbols(), dict[tuple[int, ...], int]()
        unknowns = [symbols.unknown(n) for n in numbers]
        chosen = zip(columns, unknowns, varies, strict=True)
        return symbols, [shared.setdefault(column, n) if vary else column[-1] for column, n, vary in chosen]
