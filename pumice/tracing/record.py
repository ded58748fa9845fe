"""Starts and ends recordings: `pm.trace`, and PUMICE_TRACE."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pumice
from pumice.engine.context import attended, context, set_defaults
from pumice.engine.errors import CaptureError

log = logging.getLogger("pumice")


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], data: bool = True) -> Iterator[None]:
    """Record what this thread runs inside the block into a .pmtrace file.

    With `data`, the file holds each dispatch's inputs and results, so that `pumice check` and `pumice replay` can
    judge them, and the program runs much slower. Without, it holds no tensor values and the program runs as usual.
    """
    from pumice.engine.traces.writer import Writer

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace: path must be a file name, not {path!r}")
    if not isinstance(data, bool):
        raise TypeError(f"trace: data must be True or False, not {data!r}")
    if context.recording is not None:
        raise CaptureError("trace: nothing runs while pm.capture records. Put pm.trace around the captured call.")
    file = _open_alone(Path(path))
    if file is None:
        raise ValueError(f"trace: another trace is being written to {path}. Give each its own file.")
    writer, error = Writer(lambda: file, data, _version), None
    with file:
        writer.open()
        try:
            with attended((*context.listeners, writer), (*context.observers, *[writer] * data)):
                yield
        except BaseException as raised:
            # A message may quote values, which a trace without data promises not to hold.
            error = f"{type(raised).__name__}: {raised}" if data else type(raised).__name__
            raise
        finally:
            writer.close(error)


def _version() -> str:
    """Asked for late, since PUMICE_TRACE is read while the package is still being imported."""
    return pumice.__version__


def _open_alone(path: Path) -> BinaryIO | None:
    """Emptied, unless another trace is being written to it."""
    file = open(path, "ab", buffering=0)  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                return None
            except OSError:
                pass  # a file system without locks
        file.truncate(0)
    return file


def trace_from_environment() -> None:
    """With PUMICE_TRACE, record every thread until the process ends.

    The file is made at the first dispatch, so that `pumice show` leaves it alone while the variable is still set.
    """
    if not (name := os.environ.get("PUMICE_TRACE")):
        return
    from pumice.engine.traces.writer import Writer

    path, wanted = Path(name).absolute(), os.environ.get("PUMICE_TRACE_DATA") or "1"
    if wanted not in ("0", "1"):
        raise ValueError(f"PUMICE_TRACE_DATA must be 0 or 1, not {wanted!r}")
    files = contextlib.ExitStack()

    def opened() -> BinaryIO:
        """Worker processes inherit the variable, and each gets a file of its own."""
        try:
            file = _open_alone(path) or path.with_name(f"{path.stem}.{os.getpid()}{path.suffix}").open("wb", 0)
        except OSError as error:
            raise OSError(error.errno, f"PUMICE_TRACE cannot be written: {error.strerror}", str(path)) from None
        return files.enter_context(file)

    def end() -> None:
        try:
            with files:
                writer.close()
        except OSError as error:
            log.warning("The trace in %s is not complete: %s", path, error)

    writer = Writer(opened, wanted == "1", _version)
    set_defaults((writer,), (writer,) * writer.data)
    atexit.register(end)
