"""`pm.trace`: starts and ends the recording of a block."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pumice.engine.hooks.context import context, observe
from pumice.engine.ir.errors import CaptureError
from pumice.ml.core.module_paths import forget_models
from pumice.version import __version__


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], data: bool = True) -> Iterator[None]:
    """Record what this thread runs inside the block into a .pmtrace file.

    With `data`, the file holds each dispatch's inputs and results, so that `pumice check` and `pumice replay` can
    judge them, and the program runs much slower. Without, it holds no tensor values and the program runs as usual.
    """
    from pumice.engine.traces.archive import ArchiveWriter
    from pumice.engine.traces.writer import DataWriter, Writer

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace: path must be a file name, not {path!r}")
    if not isinstance(data, bool):
        raise TypeError(f"trace: data must be True or False, not {data!r}")
    if context.tracer is not None:
        raise CaptureError("trace: nothing runs while pm.capture records. Put pm.trace around the captured call.")
    file = open_empty(Path(path))
    if file is None:
        raise ValueError(f"trace: another trace is being written to {path}. Give each its own file.")
    writer, error = (DataWriter if data else Writer)(lambda: ArchiveWriter(file), __version__), None
    forget_models()  # A layer may have been given another forward since the last trace.
    with file:
        writer.open()
        try:
            with observe(writer):
                yield
        except BaseException as raised:
            # A message may quote values, which a trace without data promises not to hold.
            error = f"{type(raised).__name__}: {raised}" if data else type(raised).__name__
            raise
        finally:
            writer.close(error)


def _lock(file: BinaryIO) -> None:
    """Lock a file until it is closed, or raise BlockingIOError if it is locked already."""
    if sys.platform == "win32":
        import msvcrt

        try:
            file.seek(1 << 40)  # Nobody else can read a locked byte, so it lies far past the end.
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
        finally:
            file.seek(0, os.SEEK_END)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def open_locked(path: Path) -> BinaryIO | None:
    """Open a file for appending, or return None if another trace is being written to it."""
    file = open(path, "ab", buffering=0)  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        try:
            _lock(file)
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # It may have been renamed meanwhile.
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:  # The file system has no locks.
            is_ours = True
        if not is_ours:
            file.close()
            return None
    return file


def open_empty(path: Path, may_overwrite: bool = True) -> BinaryIO | None:
    """As `open_locked`, and the file is emptied. Also None if that would overwrite something and must not."""
    if (file := open_locked(path)) is not None and path.is_file() and os.fstat(file.fileno()).st_size:
        if not may_overwrite:
            file.close()
            return None
        file.truncate(0)
    return file
