"""PythonState: the Python state that one recording has read, and the writes to it that each replay repeats."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pumice.engine.ir.errors import CaptureError
from pumice.ml.core.guards import Guards
from pumice.ml.transforms import nests
from pumice.ml.transforms.state import events, refusals
from pumice.ml.transforms.state.checks import Check, reference
from pumice.ml.transforms.state.follower import Follower
from pumice.ml.transforms.state.journal import Access, Journal
from pumice.ml.transforms.state.places import CONTAINERS, Contents, Place, Position, Tail, is_a, is_module

KEEPS_STATE = (
    "capture: the function keeps state in a Matrix that it makes, so every call would start from the same "
    "values. Make the Matrix outside the function, and update it in place: state.copy_(new) or state += step."
)
_HOLDERS = frozenset(("Module", "Sequential", "ModuleList", "ModuleDict"))  # Pumice's modules that have no settings


class NeedsRealInts(Exception):
    """The function does something in which a symbolic size differs from an int, such as `type(n) is int`."""


class PythonState:
    """`call` the function, take the values that it has `stored`, then `close`.

    That undoes its writes, since a call may be recorded more than once before the replay that does them.
    """

    def __init__(self) -> None:
        self.changed: Callable[[], str] = str  # the name of something that has changed, or an empty string
        self.is_constant = False  # whether there is nothing to check
        self.outer: dict[int, Any] = {}  # until `close`: by id, objects that are older than the call
        self._references: list[weakref.ref[Any]] = []
        self._writes: list[tuple[Callable[[], Any], Place]] = []
        self._accesses: list[Access] = []
        self._changes: list[Access] = []
        self._compared: set[int] = set()
        self._caches: list[Any] = []
        self._is_spent = False

    def call(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any], given: Iterable[Any], symbolic: bool) -> Any:
        """`given` are the objects among the arguments that are the caller's own, and no copies."""
        follower = Follower(journal := Journal())
        for value in (fn, *given):
            journal.meet(value, is_outer=True)
            if type(held := reference(value)) is weakref.ref and value is not fn:
                self._references.append(held)
        result = None
        try:
            gc.callbacks.append(follower.note_collection)
            follower.callee(fn, [], {})
            if is_module(fn) and follower.is_all_ours(fn):
                result = fn(*args, **kwargs)
            else:
                result = events.run(follower, functools.partial(follower.call_from_root, fn, args, kwargs))
        finally:
            with contextlib.suppress(ValueError):  # Ctrl-C may have come before it was added.
                gc.callbacks.remove(follower.note_collection)
            follower.close()
            self._accesses = journal.close((result, args, kwargs))
            self._changes = _changes(self._accesses)
            self.outer, self._compared, self._caches = journal.outer, journal.compared, journal.caches
        if journal.refusal is not None:  # The function has caught the error.
            raise CaptureError(journal.refusal)
        for access in self._accesses:
            if type(access.place) is Position and not _is_garbage(access):
                journal.refuse(access.place.key, access.location)
        if (drawn := follower.torch_state) is not None and not drawn.equal(sys.modules["torch"].get_rng_state()):
            journal.refuse(refusals.RANDOM, "a call of PyTorch")
        if symbolic and follower.needs_real_ints:
            raise NeedsRealInts
        if not follower.is_complete:
            self.use_once("something that it cannot follow")
        return result

    def stored(self, guards: Guards) -> list[Any]:
        """A value for each write."""
        values, wholly = [], {id(access.owner) for access in self._changes if type(access.place) is Contents}
        for access in self._changes:
            owner, place = access.owner, access.place
            if id(owner) in wholly and type(place) is not Contents:
                continue
            values.append(list(owner)[access.before :] if type(place) is Tail else place.get(owner))
            self._writes.append((_held(owner), place))
            if access.reads:
                old, new = ({id(x): x for x in nests.matrices_in(value)} for value in (access.before, values[-1]))
                is_fed_back = any(guards.has(old[key], "_view") for key in old.keys() - new.keys())
                if is_fed_back and any(x._view.storage.tracer is not None for x in new.values()):
                    raise CaptureError(KEEPS_STATE)
        return values

    def _undo(self) -> None:
        while self._changes:
            access = self._changes.pop()
            if type(access.place) is Tail:
                while len(access.owner) > access.before:
                    access.owner.pop()
            else:
                access.place.set(access.owner, access.before)

    def close(self, guards: Guards, kept: Iterable[int]) -> None:
        """`kept` are the ids of outer objects that each replay returns or stores as they are."""
        changed = {id(access.owner) for access in self._changes}
        self._undo()
        reads = [access for access in self._accesses if access.reads and type(access.place) is not Position]
        for access in reads:
            if id(access.owner) in changed:  # It may have been read after a write to another part.
                access.before = access.place.get(access.owner)
        if reads and not self._is_spent:
            check = Check(reads, {*changed, *kept, *self._compared})
            self.changed = check.changed
            self._references += check.references
        self.is_constant = not (reads or self._is_spent)
        self._accesses, self.outer, self._compared = [], {}, set()
        guards.narrow("_revision", _has_no_settings, _structure)

    def discard(self, keeps_appended: bool = False) -> None:
        """The recording will not run, so the Matrices that it has stored and cached will never have values."""
        # A traceback keeps the function's own objects alive, so only those that are known to be outer are put back.
        self._changes = [
            access
            for access in self._changes
            if id(access.owner) in self.outer and not (keeps_appended and type(access.place) is Tail)
        ]
        self._undo()
        while self._caches:
            self._caches.pop().cache_clear()

    def use_once(self, reason: str) -> None:
        """The call has done something that no replay would."""
        self.changed, self.is_constant, self._is_spent = functools.partial(str, reason), False, True

    def lost(self) -> bool:
        """Whether it can never hold again."""
        return self._is_spent or any(held() is None for held in self._references)

    def write(self, values: Sequence[Any]) -> None:
        for (held, place), value in zip(self._writes, values, strict=True):
            if (owner := held()) is not None:
                place.set(owner, value)


def _held(owner: Any) -> Callable[[], Any]:
    return (lambda: owner) if is_a(owner, CONTAINERS) else reference(owner)


def _is_garbage(access: Access) -> bool:
    """Whether only a cycle has kept the owner alive."""
    held, access.owner = reference(access.owner), None
    gc.collect()
    return held() is None


def _changes(accesses: list[Access]) -> list[Access]:
    """The writes to undo and to repeat, in order. It may add reads to `accesses`."""
    groups: dict[int, dict[Place, Access]] = defaultdict(dict)
    for access in accesses:
        groups[id(access.owner)][access.place] = access
    changes = []
    for places in groups.values():
        if (tail := places.get(Tail())) is not None and len(places) == 1:
            # A list that is only appended to counts recordings, unless it collects Matrices.
            if nests.matrices_in(list(tail.owner)[tail.before :]):
                changes.append(tail)
            continue
        if tail is not None and Contents() not in places:
            places[Contents()] = Access(tail.owner, Contents(), Contents().get(tail.owner), sys.maxsize, "", reads=1)
            accesses.append(places[Contents()])
        whole = places.get(Contents())
        for access in places.values():
            is_changed = access.is_written or (access.is_counted and (access.reads > 0 or whole is not None))
            if is_changed and access.reads and access.place.is_unchanged(access.before, access.place.get(access.owner)):
                continue
            if access is whole:
                is_changed = tail is not None or not Contents().is_unchanged(whole.before, Contents().get(whole.owner))
            if is_changed:
                changes.append(access)
    return sorted(changes, key=lambda access: access.number)


def _has_no_settings(owner: Any) -> bool:
    """Whether Pumice reads none of this module's plain attributes. Those that the user's code reads have been noted."""
    ours = (kind.__name__ for kind in type(owner).__mro__ if kind.__module__.startswith("pumice."))
    return is_module(owner) and _HOLDERS.issuperset(ours)


def _structure(module: Any) -> Any:
    """Whatever it names by id has a guard of its own, which fails when it dies."""
    own = vars(module)
    tables = ([(name, id(x)) for name, x in own[table].items()] for table in ("_modules", "_parameters", "_buffers"))
    return id(type(module)), own["_revision"] if "forward" in own else None, *tables
