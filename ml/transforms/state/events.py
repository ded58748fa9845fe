"""Reports the instructions that this thread runs to a Listener, beside any debugger or coverage tool."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol


class Listener(Protocol):
    is_complete: bool  # set to False if some instructions may have gone unreported

    @staticmethod
    def ignores(frame: FrameType) -> bool:
        """Whether `enter` would never want this frame's code."""

    def ignores_callees(self, frame: FrameType) -> bool:
        """Whether it wants neither this frame nor any that it calls."""

    def enter(self, frame: FrameType) -> bool:
        """A frame starts or resumes. Returns whether to report its instructions."""

    def step(self, frame: FrameType, offset: int) -> None:
        """An instruction is about to run."""

    def leave(self, frame: FrameType, value: Any) -> None:
        """A frame returns or yields the value."""


def run(listener: Listener, function: Callable[[], Any]) -> Any:
    """Python reports nothing for a call that is made at a debugger's prompt."""
    return (_traced if sys.version_info < (3, 12) else _monitored)(listener, function)


def _traced(listener: Listener, function: Callable[[], Any]) -> Any:
    """With sys.settrace. A thread has one trace function, so ours passes the events on to the one that it replaces."""
    theirs, pauses = sys.gettrace(), list[Any]()

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if listener.ignores(frame):
            return None
        if listener.ignores_callees(frame):
            return _Pause(listener, frame, pauses)
        return _FrameTracer(listener, frame, None) if listener.enter(frame) else None

    def on_call_with_theirs(frame: FrameType, event: Any, argument: Any) -> Any:
        ours = sys.gettrace()
        local = theirs(frame, event, argument)  # type: ignore[misc]
        sys.settrace(ours)  # coverage.py installs itself again
        is_wanted = not listener.ignores(frame) and listener.enter(frame)
        return _FrameTracer(listener, frame, local) if is_wanted else local

    ours = on_call if theirs is None else on_call_with_theirs
    try:
        sys.settrace(ours)
        return function()
    finally:
        pauses.clear()
        now = sys.gettrace()
        if now is ours or now is None:  # otherwise a debugger has started, and stays
            sys.settrace(theirs)
        listener.is_complete &= now is ours


class _Pause:
    """Turns tracing off, since it slows all code. As a frame's trace function, it dies when that frame has returned."""

    def __init__(self, listener: Listener, frame: FrameType, pauses: list[Any]) -> None:
        """`pauses` holds the trace function in the meantime. Once it is emptied, tracing stays off."""
        self._listener, self._pauses = listener, pauses
        caller: Any = frame.f_back
        self._caller, self._offset = caller, caller.f_lasti
        pauses.append(sys.gettrace())
        sys.settrace(None)

    def __call__(self, *event: Any) -> None:
        pass

    def __del__(self) -> None:
        if self._pauses and sys.gettrace() is None:
            # The traceback of an exception keeps the frame alive while its caller goes on.
            self._listener.is_complete &= sys._getframe(1) is self._caller and self._caller.f_lasti == self._offset
            sys.settrace(self._pauses.pop())


class _FrameTracer:
    def __init__(self, listener: Listener, frame: FrameType, theirs: Any) -> None:
        self._listener, self._theirs = listener, theirs
        frame.f_trace_opcodes, frame.f_trace_lines = True, theirs is not None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> _FrameTracer:
        if event == "opcode":
            self._listener.step(frame, frame.f_lasti)
            return self
        if event == "return":
            frame.f_trace_opcodes, frame.f_trace_lines = False, True
            self._listener.leave(frame, argument)
        if self._theirs is not None:
            self._theirs = self._theirs(frame, event, argument) or self._theirs
        return self


class _Thread(threading.local):
    listener: Listener | None = None


class _Monitor:
    """With sys.monitoring, whose events come from every thread. They are on while any thread has a Listener."""

    def __init__(self) -> None:
        self._api: Any = getattr(sys, "monitoring", None)
        self._lock, self._thread = threading.RLock(), _Thread()
        self._listeners: set[int] = set()
        self._codes: dict[int, CodeType] = {}  # by id, those whose instructions are reported
        self._tool: int | None = None

    def __call__(self, listener: Listener, function: Callable[[], Any]) -> Any:
        outer = self._thread.listener
        try:
            with self._lock:
                self._listeners.add(id(listener))
                listener.is_complete &= self._start()
            self._thread.listener = listener
            return function()
        finally:
            self._thread.listener = outer
            with self._lock:
                self._listeners.discard(id(listener))
                if not self._listeners and self._tool is not None:
                    self._api.set_events(self._tool, 0)
                    while self._codes:
                        self._api.set_local_events(self._tool, self._codes.popitem()[1], 0)

    def _start(self) -> bool:
        api, events = self._api, self._api.events
        if self._tool is None:
            # The others of the six ids are meant for debuggers, coverage, profilers and optimizers.
            if (tool := next((tool for tool in (4, 3, 5) if api.get_tool(tool) is None), None)) is None:
                return False
            api.use_tool_id(tool, "pumice")
            for event in (events.PY_START, events.PY_RESUME):
                api.register_callback(tool, event, self._enter)
            for event in (events.PY_RETURN, events.PY_YIELD):
                api.register_callback(tool, event, self._leave)
            api.register_callback(tool, events.INSTRUCTION, self._step)
            self._tool = tool
        api.set_events(self._tool, events.PY_START | events.PY_RESUME)
        return True

    def _enter(self, code: CodeType, offset: int) -> Any:
        if (listener := self._thread.listener) is None:
            return None
        if listener.ignores(frame := sys._getframe(1)):
            return self._api.DISABLE
        if listener.enter(frame) and id(code) not in self._codes:
            events = self._api.events
            with self._lock:
                self._codes[id(code)] = code
                self._api.set_local_events(self._tool, code, events.INSTRUCTION | events.PY_RETURN | events.PY_YIELD)
        return None

    def _step(self, code: CodeType, offset: int) -> None:
        if (listener := self._thread.listener) is not None:
            listener.step(sys._getframe(1), offset)

    def _leave(self, code: CodeType, offset: int, value: Any) -> None:
        if (listener := self._thread.listener) is not None:
            listener.leave(sys._getframe(1), value)


_monitored = _Monitor()
