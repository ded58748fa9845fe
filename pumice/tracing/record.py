"""`pm.trace`: starts and ends the recording of a block."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import pumice
from pumice.engine.hooks.context import context, observe
from pumice.engine.ir.errors import CaptureError
from pumice.ml.core.module_paths import forget_models


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], data: bool = True) -> Iterator[None]:
    """Record what this thread runs inside the block into a .pmtrace file.

    With `data`, the file holds each dispatch's inputs and results, so that `pumice check` and `pumice replay` can
    judge them, and the program runs much slower. Without, it holds no tensor values and the program runs as usual.
    """
    from pumice.engine.traces.writer import DataWriter, Writer

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace: path must be a file name, not {path!r}")
    if not isinstance(data, bool):
        raise TypeError(f"trace: data must be True or False, not {data!r}")
    if context.recording is not None:
        raise CaptureError("trace: nothing runs while pm.capture records. Put pm.trace around the captured call.")
    file = open_alone(Path(path))
    if file is None:
        raise ValueError(f"trace: another trace is being written to {path}. Give each its own file.")
    writer, error = (DataWriter if data else Writer)(lambda: file, version), None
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


def version() -> str:
    """Asked for late, since PUMICE_TRACE is read while the package is still being imported."""
    return pumice.__version__


def open_alone(path: Path, may_empty: Callable[[], bool] = lambda: True) -> BinaryIO | None:
    """Emptied, unless another trace is being written to it, or it is to be kept."""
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
        if not may_empty():
            file.close()
            return None
        file.truncate(0)
    return file
