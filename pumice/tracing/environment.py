"""PUMICE_TRACE: records every thread of a process, and of its workers, until each ends."""

import atexit
import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import BinaryIO

from pumice.engine.hooks.context import set_default_hook
from pumice.engine.traces.writer import DataWriter, Writer
from pumice.tracing.record import open_alone, version

log = logging.getLogger("pumice")
# Workers inherit this: the file as the first process found it. Only that is an earlier run's, and may be overwritten.
_FOUND = "_PUMICE_TRACE_FOUND"


def trace_from_environment() -> None:
    """The file is made at the first dispatch, so that `pumice show` leaves it alone while the variable is still set."""
    path, wanted = Path(os.environ["PUMICE_TRACE"]).absolute(), os.environ.get("PUMICE_TRACE_DATA") or "1"
    if wanted not in ("0", "1"):
        raise ValueError(f"PUMICE_TRACE_DATA must be 0 or 1, not {wanted!r}")
    if os.environ.get(_FOUND, "").partition(" ")[2] != str(path):
        os.environ[_FOUND] = f"{_stamp(path)} {path}"
    found = os.environ[_FOUND].partition(" ")[0]
    _start(path, wanted == "1", found, is_forked=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _start(path, wanted == "1", found, is_forked=True))


def _stamp(path: Path) -> str:
    """Empty if there is nothing to lose."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns}:{status.st_size}" if status.st_size else ""


def _start(path: Path, data: bool, found: str, is_forked: bool) -> None:
    files = contextlib.ExitStack()

    def opened() -> BinaryIO:
        try:
            file = open_alone(path, lambda: _stamp(path) in ("", found))
            file = file or path.with_name(f"{path.stem}.{os.getpid()}{path.suffix}").open("wb", 0)
        except OSError as error:
            raise OSError(error.errno, f"PUMICE_TRACE cannot be written: {error.strerror}", str(path)) from None
        if is_forked and (util := sys.modules.get("multiprocessing.util")):  # whose workers end without atexit
            util.Finalize(None, end, exitpriority=0)
        return files.enter_context(file)

    def end() -> None:
        try:
            with files:
                writer.close()
        except OSError as error:
            log.warning("The trace in %s is not complete: %s", path, error)

    writer = (DataWriter if data else Writer)(opened, version)
    set_default_hook(writer)
    atexit.register(end)
