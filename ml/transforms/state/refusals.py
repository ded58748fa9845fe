"""What a captured function may not do, because a replay could not tell that the answer has changed."""

from __future__ import annotations

import datetime
import io
import os
import random
import time
import types
from typing import Any

from pumice.ml.transforms.state.places import is_a

_PASS_IT = "Do it outside the captured function, and pass the result as an argument."
RANDOM = (
    "draws random numbers on the host, and every later call would get the same. "
    "Use pm.rand or pm.randn, or draw them outside the captured function and pass them as an argument."
)
CLOCK = f"reads a clock, and every later call would get the same time. {_PASS_IT}"
FILE = f"reads a file, which later calls would not do. {_PASS_IT}"
ITERATOR = f"advances an iterator or a queue from outside, which later calls would not do. {_PASS_IT}"
THREAD = f"waits for another thread, which later calls would not do. {_PASS_IT}"

_CLOCKS = "time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime"
_FUNCTIONS = {
    getattr(module, name): reason
    for module, names, reason in (
        (time, [name + unit for name in _CLOCKS for unit in ("", "_ns")], CLOCK),
        (os, ["times"], CLOCK),
        (os, ["urandom", "getrandom"], RANDOM),
        (os, ["read", "pread", "listdir", "scandir"], FILE),
    )
    for name in names
    if hasattr(module, name)
} | {input: FILE}
# These read the clock unless they are given a time, as their last argument.
_TIME_FORMATS: dict[Any, int] = {time.localtime: 1, time.gmtime: 1, time.ctime: 1, time.asctime: 1, time.strftime: 2}
# Python functions, by their module and name
PYTHON_FUNCTIONS = {("queue", "get"): ITERATOR, ("queue", "get_nowait"): ITERATOR, ("multiprocessing", "get"): THREAD}
PYTHON_FUNCTIONS |= {("uuid", f"uuid{n}"): RANDOM for n in (1, 4, 6, 7)}


def of_call(function: Any, args: list[Any], keywords: dict[str, Any]) -> str | None:
    """Why a function that is written in C may not be called."""
    if type(function) is not types.BuiltinFunctionType:
        return None
    name = function.__name__
    owner: Any = function.__self__
    if function is open:
        mode = args[1] if len(args) > 1 else keywords.get("mode", "r")
        return FILE if type(mode) is str and "r" in mode else None
    if is_a(owner, type):
        return CLOCK if issubclass(owner, datetime.date) and name in ("now", "utcnow", "today") else None
    if is_a(owner, random.Random):
        return RANDOM if name == "seed" and (not args or args[0] is None) else None
    if name == "fromfile" or (name.startswith("get") and type(owner).__name__ == "SimpleQueue"):
        return FILE if name == "fromfile" else ITERATOR
    if is_a(owner, types.ModuleType):
        return CLOCK if len(args) < _TIME_FORMATS.get(function, 0) else _FUNCTIONS.get(function)
    return None


def of_use(value: Any) -> str | None:
    """Why C code may not use this object, if it comes from outside the function."""
    kind = type(value)
    if issubclass(kind, random.Random) or any(base.__module__.startswith("numpy.random") for base in kind.__mro__):
        return RANDOM
    if kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
        return RANDOM
    if issubclass(kind, io.IOBase):
        return None if value.closed or value.writable() else FILE
    return ITERATOR if type(getattr(kind, "__next__", None)) is types.WrapperDescriptorType else None
