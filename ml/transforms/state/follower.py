"""Follows the user's code from frame to frame, to note the state that it reads and writes."""

from __future__ import annotations

import collections
import gc
import inspect
import logging
import operator
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

from pumice.engine.ir.errors import CaptureError
from pumice.ml.core.matrix import Matrix, current_tracer
from pumice.ml.transforms.state import refusals
from pumice.ml.transforms.state.effects import Notes
from pumice.ml.transforms.state.frames import Frame
from pumice.ml.transforms.state.journal import Journal
from pumice.ml.transforms.state.lookups import is_ours
from pumice.ml.transforms.state.places import (
    ABSENT,
    Cell,
    Flag,
    is_a,
    is_module,
)
from pumice.ml.transforms.state.scope import QUIET, is_followed, is_transparent, package_of

# Pumice's setters that a replay must repeat, with the attribute that they set
_FLAGS = {
    ("pumice.ml.core.matrix", "requires_grad"): "_requires_grad",
    ("pumice.ml.nn.module", "training"): "_training",
}
_MODULE_CALL = "pumice.ml.nn.module", "__call__"
_ROOT = __name__, "call_from_root"
_WAITS = ("threading", "join"), ("concurrent.futures._base", "result")
_NOTICED = frozenset((*_FLAGS, *_WAITS, _MODULE_CALL, _ROOT))
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


log = logging.getLogger("pumice.compiler")


class Follower(Notes):
    """The Listener of one recording."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self.root: types.FrameType | None = None  # the frame that calls the function
        self.frames: dict[types.FrameType, Frame] = {}
        self._all_ours: dict[int, tuple[Any, bool]] = {}  # by a module's id
        self._enclosing: dict[int, Frame] = {}  # by the id of a nested function's code
        self._collector: int | None = None  # the thread in which the garbage collector is running

    def note_collection(self, phase: str, details: object) -> None:
        """For `gc.callbacks`. What a collection calls, such as any library's finalizers, is no part of the function."""
        self._collector = threading.get_ident() if phase == "start" else None

    def call_from_root(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.is_complete &= self.root is not None  # or else the start of this very frame was not reported
        return fn(*args, **kwargs)

    def close(self) -> None:
        self.root = self.lookups.latest = None
        self.frames.clear()
        self._enclosing.clear()
        self._all_ours.clear()

    @staticmethod
    def ignores(frame: types.FrameType) -> bool:
        name = frame.f_globals.get("__name__")
        return is_transparent(name) and (name, frame.f_code.co_name) not in _NOTICED

    def ignores_callees(self, frame: types.FrameType) -> bool:
        is_module_call = (frame.f_globals.get("__name__"), frame.f_code.co_name) == _MODULE_CALL
        return is_module_call and self.is_all_ours(frame.f_locals["self"])

    def is_all_ours(self, module: Any) -> bool:
        """Whether calling the module runs Pumice's code alone."""
        if (known := self._all_ours.get(id(module))) is None:
            own = vars(module)
            known = self._all_ours[id(module)] = (
                module,
                (
                    is_ours(type(module))
                    and not is_followed(type(module).forward)
                    and "forward" not in own
                    and all(is_ours(value) for value in own.values() if callable(value))
                    and all(self.is_all_ours(child) for child in own["_modules"].values() if child is not None)
                ),
            )
        return known[1]

    def enter(self, frame: types.FrameType) -> bool:
        if self._collector == threading.get_ident():
            return False
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if (module, code.co_name) in _NOTICED:
            if (module, code.co_name) == _ROOT:
                self.root = frame
            if (module, code.co_name) in _WAITS:
                self._refuse_wait(frame)
            if code.co_argcount == 2 and (name := _FLAGS.get((module, code.co_name))):
                self._set_flag(frame.f_locals["self"], name)
            return False
        if frame in self.frames:
            return True
        caller, package = self.frames.get(frame.f_back), package_of(frame.f_globals)  # type: ignore[arg-type]
        is_library = package in sys.stdlib_module_names or package == "numpy"
        if is_library and caller is None and frame.f_back is not self.root:  # Pumice is using it.
            return False
        if self._is_inside_quiet(frame) or code.co_name == "__del__":
            return False
        if reason := refusals.PYTHON_FUNCTIONS.get((package, code.co_name)):
            self.journal.frame = frame
            self.journal.refuse(reason)
        if package in QUIET:
            return False
        first = frame.f_locals.get(code.co_varnames[0], ABSENT) if code.co_argcount else ABSENT
        if code.co_name == "__init__" and id(first) not in self.journal.outer:
            self.journal.made[id(first)] = first
        elif is_module(first):
            self.journal.meet(first, is_outer=id(first) not in self.journal.made)
        is_expected = caller is not None and caller.awaited is code
        if not is_expected and first is not ABSENT:  # Python or Pumice has looked the method up
            name = "forward" if is_module(first) and caller is None else code.co_name
            if name.isidentifier() and hasattr(type(first), name):
                self.lookups.in_classes(type(first).__mro__, name)
        self.frames[frame] = followed = Frame(self, frame, self._cells(frame))
        self._enclosing.update({id(inner): followed for inner in code.co_consts if type(inner) is types.CodeType})
        return True

    def _refuse_wait(self, frame: types.FrameType) -> None:
        """What another thread reads is not followed. Pumice and the quiet packages may wait for their own threads."""
        while frame.f_back is not None and package_of(frame.f_globals) in ("threading", "concurrent"):
            frame = frame.f_back
        if (waiting := self.frames.get(frame)) is not None and not waiting.is_quiet:
            self.journal.frame = frame
            self.journal.refuse(refusals.THREAD)

    def _is_inside_quiet(self, frame: types.FrameType) -> bool:
        outer = frame.f_back
        while outer is not None and outer is not self.root:
            if (followed := self.frames.get(outer)) is not None:
                return followed.is_quiet
            if package_of(outer.f_globals) in QUIET or outer.f_code.co_name == "__del__":
                return True
            if (earlier := outer.f_back) in self.frames and self.frames[earlier].is_quiet:
                return True
            outer = earlier
        return False

    def _set_flag(self, owner: Any, name: str) -> None:
        tracer: Any = current_tracer()
        if tracer is None or (is_a(owner, Matrix) and tracer.has_made(owner)):
            return
        tracer.note_used([owner]) if is_a(owner, Matrix) else tracer.guards.add(owner, name)
        self.journal.meet(owner, is_outer=True)
        self.journal.write(owner, Flag(name))

    def _cells(self, frame: types.FrameType) -> dict[str, list[types.CellType]]:
        """The cells of the frame's free variables. A frame does not say which function it runs, so some may match."""
        code, journal = frame.f_code, self.journal
        if code.co_freevars in ((), ("__class__",)):
            return {}
        values = [frame.f_locals.get(name, ABSENT) for name in code.co_freevars]

        def matches(function: Any) -> bool:
            if type(function) is not types.FunctionType or function.__code__ is not code:
                return False
            return all(map(operator.is_, map(Cell().get, function.__closure__ or ()), values))

        functions = list(filter(matches, journal.functions[id(code)].values()))
        if not functions and (outer := self._enclosing.get(id(code))) is not None:
            return {name: outer.cells[name] for name in code.co_freevars if name in outer.cells}
        cells = collections.defaultdict(list)
        for function in functions or filter(matches, gc.get_referrers(code)):
            journal.meet(function, is_outer=False)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                journal.meet(cell, is_outer=id(function) in journal.outer)
                cells[name].append(cell)
        return dict(cells)

    def step(self, frame: types.FrameType, offset: int) -> None:
        if (followed := self.frames.get(frame)) is not None:
            self.journal.frame = frame
            try:
                followed.run(offset)
            except CaptureError:
                raise
            except Exception as error:  # An unusual object must not make the user's code fail.
                log.debug("capture could not follow %s:%d", frame.f_code.co_filename, frame.f_lineno, exc_info=error)
                self.is_complete = False

    def leave(self, frame: types.FrameType, value: Any) -> None:
        if (followed := self.frames.get(frame)) is None:
            return
        if not frame.f_code.co_flags & _RESUMABLE or (followed.latest and followed.latest.name.startswith("RETURN")):
            del self.frames[frame]
            followed.close()
        caller = self.frames.get(frame.f_back)  # type: ignore[arg-type]
        if caller is not None and caller.awaited is frame.f_code and not frame.f_code.co_flags & _RESUMABLE:
            caller.stack[caller.awaited_slot] = value
        elif not refusals.of_use(value):
            self.journal.expose(value)
